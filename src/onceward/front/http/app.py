"""The ASGI application: finds the route, and checks who is asking."""

from collections.abc import Callable

import onceward
from onceward.config import Settings
from onceward.core import envelope
from onceward.front.http.authenticator import METADATA, Authenticator
from onceward.front.http.browsers import Browsers
from onceward.front.http.routes import Route, Routes
from onceward.front.http.wire import Asgi, Gone, HttpError, Receive, Send, Wire
from onceward.ledger import LedgerError
from onceward.protocol import jsonrpc
from onceward.protocol.rawjson import encode
from onceward.telemetry import request_log

MAX_HEAD = 64 * 1024


class App:
    def __init__(self, settings: Settings, *, is_local: bool) -> None:
        self._is_local = is_local
        self._browsers = Browsers(settings, is_local=is_local)
        self.authenticator = Authenticator(settings)
        self.keeps_connections = True
        routes = self.routes = Routes()
        routes.add("/healthz", Route(_health, is_public=True, takes_any_host=True))
        routes.add_prefix("/.well-known", Route(self._metadata, is_public=True))

    def prepare(self, settings: Settings) -> Callable[[], None]:
        authenticate = self.authenticator.prepare(settings)

        def apply() -> None:
            authenticate()
            self._browsers = Browsers(settings, is_local=self._is_local)

        return apply

    async def __call__(self, scope: Asgi, receive: Receive, send: Send) -> None:
        wire = Wire(scope, receive, send)
        route = self.routes.find(wire.path)
        if not (self.keeps_connections or wire.is_websocket) and scope["http_version"] < "2":
            wire.response_headers.append((b"connection", b"close"))
        try:
            await self._serve(wire, route)
        except HttpError as fault:
            await self._refuse(wire, route, fault)
        except LedgerError as fault:
            await self._refuse(wire, route, HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR))
        except Gone:
            pass
        finally:
            wire.finish()

    async def _serve(self, wire: Wire, route: Route) -> None:
        if _head_size(wire) > MAX_HEAD:
            raise HttpError(431, f"The address and the headers may have {MAX_HEAD // 1024} KiB")
        self._browsers.check(wire, route.takes_any_host)
        if self._browsers.is_preflight(wire):
            return await self._browsers.answer_preflight(wire)
        if not route.is_public:
            wire.caller = await self.authenticator.caller(wire.headers, route.resource)
        if wire.is_websocket and not route.takes_websocket:
            raise HttpError(404, "There is no WebSocket at this path")
        return await route.handle(wire)

    async def _refuse(self, wire: Wire, route: Route, fault: HttpError) -> None:
        path = next((path for path, each in self.routes if each is route), None)
        client, _ = wire.scope.get("client") or (None, None)
        request_log.refused(fault.status, path, client)
        wire.response_headers += fault.headers
        await wire.refuse(fault.status, route.refusal(wire, fault))

    async def _metadata(self, wire: Wire) -> None:
        """Says where a token for an endpoint comes from. Clients probe its neighbours too."""
        resource = wire.path.removesuffix("/").removeprefix(METADATA)
        is_known = not resource or self.routes.find(resource).resource == resource
        if not (is_known and (document := self.authenticator.metadata(resource))):
            raise HttpError(404, "There is no such document")
        if wire.verb not in ("GET", "HEAD"):
            raise HttpError(405, "Use GET", headers=[(b"allow", b"GET, HEAD")])
        await wire.reply(200, document)


def _head_size(wire: Wire) -> int:
    size = len(wire.path) + len(wire.query)
    for name, value in wire.scope["headers"]:
        size += len(name) + len(value)
    return size


async def _health(wire: Wire) -> None:
    wire.response_headers.append((b"x-mcp-version", envelope.VERSION.encode()))
    health = {"status": "ok", "version": onceward.__version__, "mcp_compatible": True}
    await wire.reply(200, encode(health))
