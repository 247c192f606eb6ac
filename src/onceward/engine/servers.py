"""The servers that a node has, and the route that each tool's calls take to them."""

import asyncio
import errno
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from weakref import WeakSet

from msgspec import structs

from onceward.config import ConfigError, ServerSettings
from onceward.config.changes import launch_of
from onceward.config.secrets import credentials_in
from onceward.core.approvers import Approvers
from onceward.core.limits import Limiter
from onceward.core.operation import Effect
from onceward.core.policy import CallerRate, Limits
from onceward.core.text import printable
from onceward.engine.steps import STEPS
from onceward.protocol.rawjson import canonical, encode
from onceward.upstream.catalog import Tool
from onceward.upstream.handshake import Dialer
from onceward.upstream.server import Server

MAX_PREDECESSORS = 8  # Each costs a write one read of the ledger, for as long as it is kept.
MAX_ROUTES = 4096  # Of one server, since a caller can make up names of tools.

_NO_LIMITS = Limits()


def folder_of(settings: ServerSettings) -> Path | None:
    """Raises ConfigError."""
    try:
        return None if settings.is_remote else _resolve(Path(settings.cwd or "."))
    except (OSError, RuntimeError) as fault:  # Our own folder was deleted, or links form a loop.
        raise ConfigError(f"The working folder of {settings.name} is unusable: {fault}") from None


def _resolve(folder: Path) -> Path:
    """From Python 3.13 on, `resolve` passes over a loop of links unless it is strict."""
    try:
        return folder.resolve(strict=True)
    except OSError as fault:
        if fault.errno == errno.ELOOP:
            raise
    return folder.resolve()  # A missing folder may exist by the time its server starts.


def fingerprint_of(settings: ServerSettings, secret: bytes) -> str:
    """Tells apart servers that share a name. Raises ConfigError."""
    # A program's own functions are the same wherever it is started.
    folder = folder_of(settings) if settings.command or settings.cwd else None
    address = settings.url or settings.openapi
    setup = encode([settings.name, settings.command, settings.args, address, str(folder)])
    return hashlib.blake2b(setup, key=secret, digest_size=16).hexdigest()


def _credentials_of(settings: ServerSettings) -> dict[str, str]:
    if settings.command:
        return {**credentials_in(os.environ), **settings.env}
    return {name.lower(): value for name, value in settings.headers.items()}


class Limiters:
    """The limits of the server of one name. They outlast its processes and its settings."""

    def __init__(self, name: str) -> None:
        self.server = Limiter(f"server {name}", _NO_LIMITS)
        self.tools: dict[str, Limiter] = {}


class Route:
    """What the settings mean for one principal's calls to one tool. A reload drops it."""

    def __init__(self, backend: "Backend", tool: str, principal: str) -> None:
        self.settings, self.is_removed = backend.settings, backend.is_removed
        self.policy, self.limiters = backend.policy(tool), backend.limiters(tool)
        self.printable_tool = printable(tool)
        self.hasher = backend.call_hasher(principal, backend.fingerprint, tool)
        self.steps = tuple(step for step in STEPS if step.applies(self))

    def is_like(self, other: "Route") -> bool:
        return (self.settings, self.is_removed) == (other.settings, other.is_removed)


class Backend:
    """A server as the engine sees it: its connections, its rules and its limits.

    Its rules can change under a call. How its server is started cannot: that is another backend.
    """

    def __init__(self, server: Server, secret: bytes, limiters: Limiters | None = None) -> None:
        self.server, self.name = server, server.settings.name
        self._hasher = hashlib.blake2b(key=secret, digest_size=16)
        settings = server.settings
        self.folder = folder_of(settings)
        self.fingerprint = fingerprint_of(settings, secret)
        self.credentials = self.digest(canonical(_credentials_of(settings)))
        self.is_removed = False  # No server of its name is configured any more.
        self.predecessors: list[Backend] = []  # Its set-ups before a reload, the latest first.
        limiters = limiters or Limiters(self.name)
        self._server_limiter, self._tool_limiters = limiters.server, limiters.tools
        self._limiters: tuple[Limiter, ...] = (limiters.server,)
        self._take_rules(settings)

    def configure(self, settings: ServerSettings, shared: tuple[Limiter, ...]) -> None:
        """Takes all but how to start the server. `shared` are the limiters of every server."""
        secrets = tuple(dict.fromkeys((*settings.secrets, *self.settings.secrets)))
        self._take_rules(structs.replace(settings, **launch_of(self.settings), secrets=secrets))
        self.server.configure(self.settings)
        self._limiters = self._server_limiter, *shared
        self._server_limiter.set_limits(settings.limits)
        for name, limiter in self._tool_limiters.items():
            limiter.set_limits(self.policy(name).limits)

    def _take_rules(self, settings: ServerSettings) -> None:
        self.settings = settings
        self._routes: dict[tuple[str, str], Route] = {}
        self.policy = functools.lru_cache(1024)(settings.policy)
        self.reconciles = settings.defaults.reconcile is not None or any(
            "reconcile" in changes for _, changes in settings.tools
        )

    def remove(self) -> None:
        self.is_removed = True
        self._routes.clear()

    def route(self, tool: str, principal: str) -> Route:
        if (route := self._routes.get((tool, principal))) is None:
            if len(self._routes) >= MAX_ROUTES:
                self._routes.clear()
            route = self._routes[tool, principal] = Route(self, tool, principal)
        return route

    def hasher(self, prefix: bytes) -> "hashlib.blake2b":
        hasher = self._hasher.copy()
        hasher.update(prefix)
        return hasher

    def call_hasher(self, principal: str, fingerprint: str, tool: str) -> "hashlib.blake2b":
        """It takes a call's arguments next."""
        return self.hasher(encode([principal, fingerprint, tool]))

    def digest(self, data: bytes) -> str:
        return self.hasher(data).hexdigest()

    def effect(self, name: str, tool: Tool | None) -> Effect:
        hint = tool.hint if tool and self.settings.trust_hints else Effect.WRITE
        return self.policy(name).effect or hint

    def approvers(self, tool: str) -> Approvers | None:
        return self.policy(tool).approvers

    def limiters(self, name: str) -> tuple[Limiter, ...]:
        limits = self.policy(name).limits
        if limits == _NO_LIMITS:
            return self._limiters
        if name not in self._tool_limiters:
            self._tool_limiters[name] = Limiter(f"tool {name}", limits)
        return self._tool_limiters[name], *self._limiters


class ServerRegistry:
    """The servers that a node has now, and those that only finish what they were given."""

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
        server = Server(settings, dialer, functools.partial(self._report, name))
        backend = Backend(server, self._secret, self._limiters.setdefault(name, Limiters(name)))
        old = self.backends.pop(name, None)
        is_same_server = old is not None and old.fingerprint == backend.fingerprint
        if old and is_same_server and launch_of(old.settings) == launch_of(settings):
            backend = old
        else:
            self.health[name] = "not started"
            if old:
                self._retire(old)
                earlier = {each.fingerprint: each for each in (*reversed(old.predecessors), old)}
                earlier.pop(backend.fingerprint, None)
                backend.predecessors = [*reversed(earlier.values())][:MAX_PREDECESSORS]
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
            each.remove()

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
