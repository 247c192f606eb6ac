"""The servers that a node has now, and those that only finish what they were given."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

from onceward.config import ServerSettings
from onceward.config.changes import launch_of
from onceward.core.bounds import Gate
from onceward.core.policy import CallerRate, Limits
from onceward.engine.target import Gates, Target
from onceward.upstream.handshake import Dialer
from onceward.upstream.server import Server

MAX_PREDECESSORS = 8  # Each costs a write one read of the ledger, for as long as it is kept.


class Roster:
    """`on_health` is called when a server's health has changed."""

    def __init__(self, secret: bytes, on_health: Callable[[], None]) -> None:
        self.targets: dict[str, Target] = {}
        self.health: dict[str, str] = {}
        self._secret, self._on_health = secret, on_health
        self._gates: dict[str, Gates] = {}
        self._shared = Gate("this gateway", Limits())
        # Each lasts for as long as a call holds it, or it has a connection to close.
        self._former: WeakSet[Target] = WeakSet()
        self._leaving: WeakSet[Server] = WeakSet()

    def set_caller_rate(self, rules: tuple[CallerRate, ...]) -> None:
        """Over all servers together. Each gets it when it is next put."""
        self._shared.set_limits(Limits(caller_rate=rules))

    def put(self, settings: ServerSettings, dialer: Dialer) -> None:
        """Adds a server, or changes it. It is replaced only if it is started differently."""
        name = settings.name
        server = Server(settings, dialer, partial(self._report, name))
        target = Target(server, self._secret, self._gates.setdefault(name, Gates(name)))
        old = self.targets.pop(name, None)
        if old and (old.setup, launch_of(old.settings)) == (target.setup, launch_of(settings)):
            target = old
        else:
            self.health[name] = "not started"
            if old:
                self._retire(old)
                setups = {each.setup: each for each in (*reversed(old.predecessors), old)}
                setups.pop(target.setup, None)
                target.predecessors = [*reversed(setups.values())][:MAX_PREDECESSORS]
                old.predecessors = []  # Or they would form a chain without end.
        self.targets[name] = target
        shared = (self._shared,) if self._shared.caller_rates else ()
        for each in (target, *self._formerly(name)):  # Calls that wait there are under new rules.
            each.is_removed = False
            each.configure(settings, shared)

    def remove(self, name: str) -> None:
        target = self.targets.pop(name)
        del self.health[name]
        self._retire(target)
        for each in self._formerly(name):
            each.is_removed = True

    def successor(self, target: Target) -> Target:
        """What stands for it now. Another set-up is another server, and so cannot."""
        current = self.targets.get(target.name)
        return current if current and current.setup == target.setup else target

    async def close(self) -> None:
        servers = [*(target.server for target in self.targets.values()), *self._leaving]
        await asyncio.gather(*(server.close() for server in servers))

    def _retire(self, target: Target) -> None:
        target.server.retire()
        self._former.add(target)
        self._leaving.add(target.server)

    def _formerly(self, name: str) -> Sequence[Target]:
        return [target for target in self._former if target.name == name]

    def _report(self, name: str, health: str) -> None:
        self.health[name] = health
        self._on_health()
