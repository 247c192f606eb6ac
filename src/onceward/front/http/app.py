"""The ASGI application: checks who is asking, and finds the route."""

from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from urllib.parse import urlsplit

import onceward
from onceward.config import Settings
from onceward.core.hosts import is_loopback
from onceward.front.gateway import Gateway
from onceward.front.http.endpoint import Endpoint
from onceward.front.http.wire import Asgi, Gone, HttpError, Receive, Send, Wire
from onceward.ledger import LedgerError
from onceward.protocol import jsonrpc
from onceward.protocol.rawjson import encode


class App:
    """`gateways` maps the start of a path to what is served under it."""

    def __init__(
        self, settings: Settings, gateways: Mapping[str, Gateway], *, is_local: bool
    ) -> None:
        self._origins = {origin.rstrip("/").lower() for origin in settings.allowed_origins}
        self._hosts = {host.lower() for host in settings.allowed_hosts}
        self._checks_host = is_local or bool(self._hosts)
        self.endpoints = {base: Endpoint(gateway, base) for base, gateway in gateways.items()}
        self._routes: dict[str, Callable[[Wire], Awaitable[None]]] = {"/healthz": _health}
        for base, endpoint in self.endpoints.items():
            self._routes[f"{base}/mcp"] = endpoint.streamable
            self._routes[f"{base}/sse"] = endpoint.sse
            self._routes[f"{base}/messages"] = endpoint.messages

    async def __call__(self, scope: Asgi, receive: Receive, send: Send) -> None:
        wire = Wire(scope, receive, send)
        try:
            self._check(wire.headers)
            if (route := self._routes.get(wire.path.removesuffix("/"))) is None:
                raise HttpError(404, "There is nothing at this path. MCP is served at /mcp")
            await route(wire)
        except HttpError as fault:
            await wire.reply(fault.status, fault.body)
        except LedgerError as fault:
            await wire.reply(503, HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR).body)
        except Gone:
            pass
        finally:
            wire.finish()

    def _check(self, headers: Mapping[str, str]) -> None:
        """Keeps web pages out, even one whose name has been pointed at this machine."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = _host_of(f"//{host}")
        if self._checks_host and not (is_loopback(name) or {host, name} & self._hosts):
            raise HttpError(403, "This Host is not allowed. The setting is allowed_hosts")
        if origin is not None and not (
            origin.lower() in self._origins or is_loopback(_host_of(origin))
        ):
            raise HttpError(403, "This Origin is not allowed. The setting is allowed_origins")


async def _health(wire: Wire) -> None:
    await wire.reply(200, encode({"status": "ok", "version": onceward.__version__}))


@lru_cache(64)
def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
