"""The ASGI application: finds the route, and checks who is asking."""

from collections.abc import Callable

import onceward
from onceward.config import Settings
from onceward.core import envelope
from onceward.front.http.authenticator import METADATA, Authenticator
from onceward.front.http.browsers import Browsers
from onceward.front.http.exchange import Asgi, Gone, HttpError, HttpExchange, Receive, Send
from onceward.front.http.routes import Route, Routes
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
        exchange = HttpExchange(scope, receive, send)
        route = self.routes.find(exchange.path)
        if not (self.keeps_connections or exchange.is_websocket) and scope["http_version"] < "2":
            exchange.response_headers.append((b"connection", b"close"))
        try:
            await self._serve(exchange, route)
        except HttpError as fault:
            await self._refuse(exchange, route, fault)
        except LedgerError as fault:
            await self._refuse(exchange, route, HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR))
        except Gone:
            pass
        finally:
            exchange.finish()

    async def _serve(self, exchange: HttpExchange, route: Route) -> None:
        if _head_size(exchange) > MAX_HEAD:
            raise HttpError(431, f"The address and the headers may have {MAX_HEAD // 1024} KiB")
        self._browsers.check(exchange, route.takes_any_host)
        if self._browsers.is_preflight(exchange):
            return await self._browsers.answer_preflight(exchange)
        if not route.is_public:
            exchange.caller = await self.authenticator.caller(exchange.headers, route.resource)
        if exchange.is_websocket and not route.takes_websocket:
            raise HttpError(404, "There is no WebSocket at this path")
        return await route.handle(exchange)

    async def _refuse(self, exchange: HttpExchange, route: Route, fault: HttpError) -> None:
        path = next((path for path, each in self.routes if each is route), None)
        client, _ = exchange.scope.get("client") or (None, None)
        request_log.refused(fault.status, path, client)
        exchange.response_headers += fault.headers
        await exchange.refuse(fault.status, route.refusal(exchange, fault))

    async def _metadata(self, exchange: HttpExchange) -> None:
        """Says where a token for an endpoint comes from. Clients probe its neighbours too."""
        resource = exchange.path.removesuffix("/").removeprefix(METADATA)
        is_known = not resource or self.routes.find(resource).resource == resource
        if not (is_known and (document := self.authenticator.metadata(resource))):
            raise HttpError(404, "There is no such document")
        if exchange.verb not in ("GET", "HEAD"):
            raise HttpError(405, "Use GET", headers=[(b"allow", b"GET, HEAD")])
        await exchange.reply(200, document)


def _head_size(exchange: HttpExchange) -> int:
    size = len(exchange.path) + len(exchange.query)
    for name, value in exchange.scope["headers"]:
        size += len(name) + len(value)
    return size


async def _health(exchange: HttpExchange) -> None:
    exchange.response_headers.append((b"x-mcp-version", envelope.VERSION.encode()))
    health = {"status": "ok", "version": onceward.__version__, "mcp_compatible": True}
    await exchange.reply(200, encode(health))
