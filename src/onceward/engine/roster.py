"""The servers that a node has now, and those that only finish what they were given."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakSet

from onceward.config import ServerSettings
from onceward.config.changes import launch_of
from onceward.core.limits import Limiter
from onceward.core.policy import CallerRate, Limits
from onceward.engine.target import Backend, Limiters
from onceward.upstream.handshake import Dialer
from onceward.upstream.server import Server

MAX_PREDECESSORS = 8  # Each costs a write one read of the ledger, for as long as it is kept.


class ServerRegistry:
    """`on_health` is called when a server's health has changed."""

    def __init__(self, secret: bytes, on_health: Callable[[], None]) -> None:
        self.backends: dict[str, Backend] = {}
        self.health: dict[str, str] = {}
        self._secret, self._on_health = secret, on_health
        self._limiters: dict[str, Limiters] = {}
        self._shared = Limiter("this gateway", Limits())
        # Each lasts for as long as a call holds it, or it has a connection to close.
        self._former: WeakSet[Backend] = WeakSet()
        self._leaving: WeakSet[Server] = WeakSet()

    def set_caller_rate(self, rules: tuple[CallerRate, ...]) -> None:
        """Over all servers together. Each gets it when it is next put."""
        self._shared.set_limits(Limits(caller_rate=rules))

    def put(self, settings: ServerSettings, dialer: Dialer) -> None:
        """Adds a server, or changes it. It is replaced only if it is started differently."""
        name = settings.name
        server = Server(settings, dialer, partial(self._report, name))
        backend = Backend(server, self._secret, self._limiters.setdefault(name, Limiters(name)))
        old = self.backends.pop(name, None)
        if old and (old.fingerprint, launch_of(old.settings)) == (
            backend.fingerprint,
            launch_of(settings),
        ):
            backend = old
        else:
            self.health[name] = "not started"
            if old:
                self._retire(old)
                fingerprints = {
                    each.fingerprint: each for each in (*reversed(old.predecessors), old)
                }
                fingerprints.pop(backend.fingerprint, None)
                backend.predecessors = [*reversed(fingerprints.values())][:MAX_PREDECESSORS]
                old.predecessors = []  # Or they would form a chain without end.
        self.backends[name] = backend
        shared = (self._shared,) if self._shared.caller_rates else ()
        for each in (backend, *self._formerly(name)):  # Calls that wait there are under new rules.
            each.is_removed = False
            each.configure(settings, shared)

    def remove(self, name: str) -> None:
        backend = self.backends.pop(name)
        del self.health[name]
        self._retire(backend)
        for each in self._formerly(name):
            each.is_removed = True

    def successor(self, backend: Backend) -> Backend:
        """What stands for it now. Another set-up is another server, and so cannot."""
        current = self.backends.get(backend.name)
        return current if current and current.fingerprint == backend.fingerprint else backend

    async def close(self) -> None:
        servers = [*(backend.server for backend in self.backends.values()), *self._leaving]
        await asyncio.gather(*(server.close() for server in servers))

    def _retire(self, backend: Backend) -> None:
        backend.server.retire()
        self._former.add(backend)
        self._leaving.add(backend.server)

    def _formerly(self, name: str) -> Sequence[Backend]:
        return [backend for backend in self._former if backend.name == name]

    def _report(self, name: str, health: str) -> None:
        self.health[name] = health
        self._on_health()
