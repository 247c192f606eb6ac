"""The packet API's routes."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.model_clients import AnswerWithin
from onceward.front.http.authenticator import Authenticator
from onceward.front.http.exchange import HttpError, HttpExchange
from onceward.front.http.routes import Route, Routes
from onceward.front.mcp.server import McpServer
from onceward.front.packets import bulk, documents, tools
from onceward.front.packets.answers import Reply
from onceward.front.packets.calls import Calls, Sender
from onceward.front.packets.streams import Streams
from onceward.front.packets.websocket import WebSocket
from onceward.protocol.framing import Oversized
from onceward.protocol.rawjson import encode

_HEADERS = [
    (contract.VERSION_HEADER.lower().encode(), envelope.VERSION.encode()),
    (contract.RESEND_HEADER.lower().encode(), b"safe"),
]
_CODES = {
    401: "UNAUTHENTICATED",
    403: "DENIED",
    404: "NOT_FOUND",
    408: "REQUEST_TIMEOUT",
    413: "PAYLOAD_TOO_LARGE",
    429: "OVERLOADED",
    503: "SERVER_UNAVAILABLE",
}
_WAIT = re.compile(r"\bwait\s*=\s*\"?([0-9]{1,6})\b")


class PacketApi:
    def __init__(self, mcp_server: McpServer, authenticator: Authenticator) -> None:
        self._engine, self._authenticator = mcp_server.engine, authenticator
        self._calls = Calls(mcp_server.engine)
        self._streams = Streams(mcp_server, self._calls)
        self._batches = bulk.Batches(mcp_server, self._calls)

    def add_to(self, routes: Routes) -> None:
        routes.add_prefix("/v1", _route(self._tool))
        routes.add("/v1/ws", _route(self._socket, takes_websocket=True))
        routes.add_prefix("/schemas", _route(self._schema))
        routes.add(contract.INDEX, _route(self._index))
        routes.add("/openapi.json", _route(self._openapi))

    async def _tool(self, exchange: HttpExchange) -> None:
        endpoint = exchange.path.removeprefix("/v1").strip("/")
        start, _, last = endpoint.rpartition("/")
        has_suffix = "/" in start
        if has_suffix and last == "bulk":
            return await self._bulk(exchange, start)
        if has_suffix and exchange.verb == "GET":
            patience = _patience(exchange, 0) or 0
            return await _send(
                exchange, await self._calls.poll(start, last, Sender(exchange.caller), patience)
            )
        if not start:
            raise Refusal("NOT_FOUND", "A packet goes to /v1/SERVER/TOOL")
        return await self._call(exchange, endpoint)

    async def _call(self, exchange: HttpExchange, endpoint: str) -> None:
        settings = self._engine.settings
        _allow(exchange, "POST")
        contract.check_media_type(exchange.headers.get("content-type"), "application/json")
        contract.check_length(exchange.headers.get("content-length"), settings.max_payload)
        body = await exchange.body(settings.max_payload + contract.ENVELOPE_ROOM)
        if isinstance(body, Oversized):
            if body.lacked_memory:
                raise contract.out_of_memory()
            raise contract.too_large(settings.max_payload)
        fields, patience = contract.parse(body), _patience(exchange, settings.answer_within)
        sender = Sender(exchange.caller, exchange.headers)
        await _send(exchange, await self._calls.call(endpoint, fields, sender, patience))

    async def _bulk(self, exchange: HttpExchange, endpoint: str) -> None:
        _allow(exchange, "POST")
        contract.check_media_type(exchange.headers.get("content-type"), *bulk.MEDIA_TYPES)
        tools.backend_named(self._engine, endpoint.partition("/")[0])
        patience = _patience(exchange, self._engine.settings.answer_within)
        await bulk.Batch(self._batches, exchange, endpoint, patience).run()

    async def _socket(self, exchange: HttpExchange) -> None:
        if not exchange.is_websocket:
            raise Refusal("METHOD_NOT_ALLOWED", "This path takes a WebSocket", status=426)
        identify = partial(self._authenticator.caller, exchange.headers)
        await WebSocket(self._streams, exchange, identify).run()

    async def _schema(self, exchange: HttpExchange) -> None:
        """A server's name may hold `_` too, so each that fits is asked."""
        _allow(exchange, "GET")
        name, origin = exchange.path.removeprefix("/schemas/"), Sender(exchange.caller).origin
        refusal = Refusal("NOT_FOUND", f"There is no such schema. {contract.INDEX} lists the tools")
        for backend in list(self._engine.backends.values()):
            if not name.startswith(f"{backend.name}_"):
                continue
            try:
                endpoints = await tools.endpoints_of(backend, origin)
            except Refusal as unavailable:
                refusal, endpoints = unavailable, []
            for endpoint in endpoints:
                for side in ("input", "output"):
                    if name == contract.schema_name(backend.name, endpoint.tool.name, side):
                        return await exchange.reply(200, encode(endpoint.schema(side)))
        raise refusal

    async def _index(self, exchange: HttpExchange) -> None:
        await exchange.reply(200, encode(documents.index(await self._endpoints(exchange))))

    async def _openapi(self, exchange: HttpExchange) -> None:
        endpoints, needs_token = await self._endpoints(exchange), self._authenticator.is_on
        await exchange.reply(200, encode(documents.openapi(endpoints, needs_token=needs_token)))

    async def _endpoints(self, exchange: HttpExchange) -> list[tools.Endpoint]:
        _allow(exchange, "GET")
        return await tools.all_endpoints(self._engine, Sender(exchange.caller).origin)


def _route(
    handle: Callable[[HttpExchange], Awaitable[None]], *, takes_websocket: bool = False
) -> Route:
    async def answer(exchange: HttpExchange) -> None:
        exchange.response_headers += _HEADERS
        try:
            contract.check_version(exchange.headers.get("x-mcp-version"))
            await handle(exchange)
        except Refusal as refusal:
            await _send(exchange, Reply(Envelope(), refusal))

    return Route(answer, takes_websocket=takes_websocket, refusal=_as_packet)


def _as_packet(exchange: HttpExchange, fault: HttpError) -> bytes:
    if _HEADERS[0] not in exchange.response_headers:
        exchange.response_headers += _HEADERS
    return Reply(Envelope(), Refusal(_CODES.get(fault.status, "INVALID_PACKET"), str(fault))).body


async def _send(exchange: HttpExchange, reply: Reply) -> None:
    if (refusal := reply.refusal) is None:
        await exchange.reply(200, reply.body)
    else:
        if refusal.status == 202:
            exchange.response_headers.append(
                (b"location", refusal.error["details"]["poll"].encode())
            )
        if refusal.status in (202, 429, 503):
            exchange.response_headers.append((b"retry-after", b"1"))
        await exchange.reply(refusal.status, reply.body)
    reply.report(written=not exchange.is_closed)


def _allow(exchange: HttpExchange, verb: str) -> None:
    if exchange.verb != verb:
        exchange.response_headers.append((b"allow", verb.encode()))
        raise Refusal("METHOD_NOT_ALLOWED", f"This path takes {verb}")


def _patience(exchange: HttpExchange, default: AnswerWithin) -> AnswerWithin:
    """How long to wait before answering 202, from `Prefer: wait` (RFC 7240)."""
    if (prefer := exchange.headers.get("prefer")) is None:
        return default
    if found := _WAIT.search(prefer):
        return int(found[1])
    return 0 if "respond-async" in prefer else default
