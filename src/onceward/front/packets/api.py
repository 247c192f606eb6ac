"""The packet API's routes."""

import re
from collections.abc import Awaitable, Callable
from functools import partial

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.front.gateway import Gateway
from onceward.front.http.authenticator import Authenticator
from onceward.front.http.routes import Route, Routes
from onceward.front.http.wire import HttpError, Wire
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
    def __init__(self, gateway: Gateway, authenticator: Authenticator) -> None:
        self._engine, self._authenticator = gateway.engine, authenticator
        self._calls = Calls(gateway.engine)
        self._streams = Streams(gateway, self._calls)
        self._batches = bulk.Batches(gateway, self._calls)

    def add_to(self, routes: Routes) -> None:
        routes.add_prefix("/v1", _route(self._tool))
        routes.add("/v1/ws", _route(self._socket, takes_websocket=True))
        routes.add_prefix("/schemas", _route(self._schema))
        routes.add(contract.INDEX, _route(self._index))
        routes.add("/openapi.json", _route(self._openapi))

    async def _tool(self, wire: Wire) -> None:
        endpoint = wire.path.removeprefix("/v1").strip("/")
        start, _, last = endpoint.rpartition("/")
        has_suffix = "/" in start
        if has_suffix and last == "bulk":
            return await self._bulk(wire, start)
        if has_suffix and wire.verb == "GET":
            patience = _patience(wire, 0) or 0
            return await _send(
                wire, await self._calls.poll(start, last, Sender(wire.caller), patience)
            )
        if not start:
            raise Refusal("NOT_FOUND", "A packet goes to /v1/SERVER/TOOL")
        return await self._call(wire, endpoint)

    async def _call(self, wire: Wire, endpoint: str) -> None:
        settings = self._engine.settings
        _allow(wire, "POST")
        contract.check_media_type(wire.headers.get("content-type"), "application/json")
        contract.check_length(wire.headers.get("content-length"), settings.max_payload)
        body = await wire.body(settings.max_payload + contract.ENVELOPE_ROOM)
        if isinstance(body, Oversized):
            if body.lacked_memory:
                raise contract.out_of_memory()
            raise contract.too_large(settings.max_payload)
        fields, patience = contract.parse(body), _patience(wire, settings.answer_within)
        sender = Sender(wire.caller, wire.headers)
        await _send(wire, await self._calls.call(endpoint, fields, sender, patience))

    async def _bulk(self, wire: Wire, endpoint: str) -> None:
        _allow(wire, "POST")
        contract.check_media_type(wire.headers.get("content-type"), *bulk.MEDIA_TYPES)
        tools.target_named(self._engine, endpoint.partition("/")[0])
        patience = _patience(wire, self._engine.settings.answer_within)
        await bulk.Batch(self._batches, wire, endpoint, patience).run()

    async def _socket(self, wire: Wire) -> None:
        if not wire.is_websocket:
            raise Refusal("METHOD_NOT_ALLOWED", "This path takes a WebSocket", status=426)
        identify = partial(self._authenticator.caller, wire.headers)
        await WebSocket(self._streams, wire, identify).run()

    async def _schema(self, wire: Wire) -> None:
        """A server's name may hold `_` too, so each that fits is asked."""
        _allow(wire, "GET")
        name, origin = wire.path.removeprefix("/schemas/"), Sender(wire.caller).origin
        refusal = Refusal("NOT_FOUND", f"There is no such schema. {contract.INDEX} lists the tools")
        for target in list(self._engine.targets.values()):
            if not name.startswith(f"{target.name}_"):
                continue
            try:
                endpoints = await tools.endpoints_of(target, origin)
            except Refusal as unavailable:
                refusal, endpoints = unavailable, []
            for endpoint in endpoints:
                for side in ("input", "output"):
                    if name == contract.schema_name(target.name, endpoint.tool.name, side):
                        return await wire.reply(200, encode(endpoint.schema(side)))
        raise refusal

    async def _index(self, wire: Wire) -> None:
        await wire.reply(200, encode(documents.index(await self._endpoints(wire))))

    async def _openapi(self, wire: Wire) -> None:
        endpoints, needs_token = await self._endpoints(wire), self._authenticator.is_on
        await wire.reply(200, encode(documents.openapi(endpoints, needs_token=needs_token)))

    async def _endpoints(self, wire: Wire) -> list[tools.Endpoint]:
        _allow(wire, "GET")
        return await tools.all_endpoints(self._engine, Sender(wire.caller).origin)


def _route(handle: Callable[[Wire], Awaitable[None]], *, takes_websocket: bool = False) -> Route:
    async def answer(wire: Wire) -> None:
        wire.response_headers += _HEADERS
        try:
            contract.check_version(wire.headers.get("x-mcp-version"))
            await handle(wire)
        except Refusal as refusal:
            await _send(wire, Reply(Envelope(), refusal))

    return Route(answer, takes_websocket=takes_websocket, refusal=_as_packet)


def _as_packet(wire: Wire, fault: HttpError) -> bytes:
    if _HEADERS[0] not in wire.response_headers:
        wire.response_headers += _HEADERS
    return Reply(Envelope(), Refusal(_CODES.get(fault.status, "INVALID_PACKET"), str(fault))).body


async def _send(wire: Wire, reply: Reply) -> None:
    if (refusal := reply.refusal) is None:
        await wire.reply(200, reply.body)
    else:
        if refusal.status == 202:
            wire.response_headers.append((b"location", refusal.error["details"]["poll"].encode()))
        if refusal.status in (202, 429, 503):
            wire.response_headers.append((b"retry-after", b"1"))
        await wire.refuse(refusal.status, reply.body)
    reply.report(written=not wire.is_closed)


def _allow(wire: Wire, verb: str) -> None:
    if wire.verb != verb:
        wire.response_headers.append((b"allow", verb.encode()))
        raise Refusal("METHOD_NOT_ALLOWED", f"This path takes {verb}")


def _patience(wire: Wire, default: float | None) -> float | None:
    """How long before 202, by RFC 7240."""
    if (prefer := wire.headers.get("prefer")) is None:
        return default
    if found := _WAIT.search(prefer):
        return int(found[1])
    return 0 if "respond-async" in prefer else default
