"""A server as the engine sees it: its connections, its rules and its bounds."""

import errno
import functools
import hashlib
from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from onceward.config import ConfigError, ServerSettings
from onceward.config.changes import launch_of
from onceward.core.limits import Limiter
from onceward.core.operation import Effect
from onceward.core.policy import Limits
from onceward.protocol.rawjson import encode
from onceward.upstream.catalog import Tool
from onceward.upstream.server import Server

_NO_LIMITS = Limits()


def folder_of(settings: ServerSettings) -> Path | None:
    """Raises ConfigError."""
    try:
        return None if settings.url else _resolve(Path(settings.cwd or "."))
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


class Limiters:
    """The bounds of the server of one name. They outlast its processes and its settings."""

    def __init__(self, name: str) -> None:
        self.server = Limiter(f"server {name}", _NO_LIMITS)
        self.tools: dict[str, Limiter] = {}


class Backend:
    """Its rules can change under a call. How its server is started cannot: that is another one."""

    def __init__(self, server: Server, secret: bytes, limiters: Limiters | None = None) -> None:
        self.server, self.name = server, server.settings.name
        self._hasher = hashlib.blake2b(key=secret, digest_size=16)
        settings = server.settings
        self.folder = folder_of(settings)
        self.fingerprint = self.digest(
            encode([self.name, settings.command, settings.args, settings.url, str(self.folder)])
        )
        self.is_removed = False  # No server of its name is configured any more.
        self.predecessors: list[Backend] = []  # Its set-ups before a reload, the latest first.
        limiters = limiters or Limiters(self.name)
        self._server_limiter, self._tool_limiters = limiters.server, limiters.tools
        self._limiters: tuple[Limiter, ...] = (limiters.server,)
        self._take_rules(settings)

    def configure(self, settings: ServerSettings, shared: tuple[Limiter, ...]) -> None:
        """Takes all but how to start the server. `shared` are the gates of every server."""
        secrets = tuple(dict.fromkeys((*settings.secrets, *self.settings.secrets)))
        self._take_rules(structs.replace(settings, **launch_of(self.settings), secrets=secrets))
        self.server.configure(self.settings)
        self._limiters = self._server_limiter, *shared
        self._server_limiter.set_limits(settings.limits)
        for name, limiter in self._tool_limiters.items():
            limiter.set_limits(self.policy(name).limits)

    def _take_rules(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.policy = functools.lru_cache(1024)(settings.policy)
        self.reconciles = settings.defaults.reconcile is not None or any(
            "reconcile" in changes for _, changes in settings.tools
        )

    def digest(self, data: bytes, more: Iterable[bytes] = ()) -> str:
        hasher = self._hasher.copy()
        hasher.update(data)
        for piece in more:
            hasher.update(piece)
        return hasher.hexdigest()

    def effect(self, name: str, tool: Tool | None) -> Effect:
        hint = tool.hint if tool and self.settings.trust_hints else Effect.WRITE
        return self.policy(name).effect or hint

    def limiters(self, name: str) -> tuple[Limiter, ...]:
        limits = self.policy(name).limits
        if limits == _NO_LIMITS:
            return self._limiters
        if name not in self._tool_limiters:
            self._tool_limiters[name] = Limiter(f"tool {name}", limits)
        return self._tool_limiters[name], *self._limiters
