"""A server as the engine sees it: its connections, its rules and its bounds."""

import functools
import hashlib
from pathlib import Path

from onceward.core.bounds import Gate
from onceward.core.operation import Effect
from onceward.core.policy import Limits
from onceward.protocol.rawjson import encode
from onceward.upstream.catalog import Tool
from onceward.upstream.server import Server


class Target:
    """`shared` are the gates that it has in common with the other servers."""

    def __init__(self, server: Server, secret: bytes, shared: tuple[Gate, ...] = ()) -> None:
        self.server, self.settings, self.name = server, server.settings, server.settings.name
        self._hasher = hashlib.blake2b(key=secret, digest_size=16)
        settings = self.settings
        self.folder = None if settings.url else Path(settings.cwd or ".").resolve()
        self.setup = self.digest(
            encode([self.name, settings.command, settings.args, settings.url, str(self.folder)])
        )
        self.policy = functools.lru_cache(1024)(settings.policy)
        self.reconciles = settings.defaults.reconcile is not None or any(
            "reconcile" in changes for _, changes in settings.tools
        )
        self._gates = Gate(f"server {self.name}", settings.limits), *shared
        self._tool_gates: dict[str, Gate] = {}

    def digest(self, data: bytes) -> str:
        hasher = self._hasher.copy()
        hasher.update(data)
        return hasher.hexdigest()

    def effect(self, name: str, tool: Tool | None) -> Effect:
        hint = tool.hint if tool and self.settings.trust_hints else Effect.WRITE
        return self.policy(name).effect or hint

    def gates(self, name: str) -> tuple[Gate, ...]:
        limits = self.policy(name).limits
        if limits == _NO_LIMITS:
            return self._gates
        if name not in self._tool_gates:
            self._tool_gates[name] = Gate(f"tool {name}", limits)
        return self._tool_gates[name], *self._gates


_NO_LIMITS = Limits()
