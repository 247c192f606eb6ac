"""One MCP endpoint: tells the eras and the transports apart."""

import asyncio
from urllib.parse import parse_qs, quote

from onceward.front.duplex import Duplex
from onceward.front.gateway import Gateway
from onceward.front.http.posts import Post, SessionPost
from onceward.front.http.seat import Seat
from onceward.front.http.sessions import Sessions
from onceward.front.http.wire import HttpError, Wire
from onceward.front.intake import Intake
from onceward.front.session import Phase, Session
from onceward.protocol import framing, jsonrpc, mcp
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Incoming, Malformed, Request
from onceward.protocol.rawjson import members


class Endpoint:
    def __init__(self, gateway: Gateway, base: str) -> None:
        self.gateway, self.base = gateway, base
        self._max_message = gateway.engine.settings.max_message
        # A session of `serve` outlasts a change of its servers, on whichever replica it goes on.
        stands_for = "" if gateway.merges else gateway.router.targets[0].name
        self.sessions = Sessions(gateway, f"{base}/mcp {stands_for}")
        self._duplexes: dict[str, Duplex] = {}

    async def streamable(self, wire: Wire) -> None:
        if wire.verb == "POST":
            return await self._post(wire)
        is_new = wire.headers.get("mcp-protocol-version") == mcp.NEW
        if wire.verb not in ("GET", "DELETE") or is_new or "mcp-session-id" not in wire.headers:
            wire.response_headers.append((b"allow", b"POST"))
            raise HttpError(405, f"{wire.verb} is not allowed here, outside a session. Use POST")
        seat = await self._seat(wire, None)
        if wire.verb == "DELETE":
            await self.sessions.end(seat)
            return await wire.reply(200)
        with seat:
            return await seat.stream(wire)

    async def _post(self, wire: Wire) -> None:
        data = await wire.json(self._max_message)
        parsed = jsonrpc.read(data, self._max_message)
        if isinstance(parsed, Malformed) and not parsed.is_response:
            status = 413 if isinstance(data, Oversized) else 400
            raise HttpError(status, parsed.cause, parsed.code, parsed.id)
        if _is_new(wire, parsed):
            post = Post(self.gateway, wire)
            session = Session(None, wire.caller, self.gateway.engine.ledger, post)
            return await post.answer(session, parsed)
        if isinstance(parsed, Request) and parsed.method == "initialize":
            return await self._initialize(wire, parsed)
        seat = await self._seat(wire, parsed if isinstance(parsed, Request) else None)
        with seat:
            return await SessionPost(self.gateway, wire, seat.session).answer(seat.session, parsed)

    async def _initialize(self, wire: Wire, request: Request) -> None:
        seat = self.sessions.new(wire.caller)
        reply = await Intake(self.gateway, seat.session, seat.session.channel, request).reply()
        assert reply is not None
        if seat.session.phase is Phase.READY:
            await self.sessions.add(seat)
            wire.response_headers.append((b"mcp-session-id", seat.id.encode()))
        await wire.reply(200, reply.body)

    async def _seat(self, wire: Wire, request: Request | None) -> Seat:
        request_id = request.id if request else None
        revision = wire.headers.get("mcp-protocol-version", mcp.OLD)
        if revision not in mcp.OLD_REVISIONS:
            cause = f"MCP-Protocol-Version must be one of {', '.join(mcp.REVISIONS)}"
            raise HttpError(400, cause, request_id=request_id)
        if (session_id := wire.headers.get("mcp-session-id")) is None:
            cause = "The Mcp-Session-Id header is missing. Send initialize first"
            raise HttpError(400, cause, request_id=request_id)
        return await self.sessions.find(session_id, wire.caller, request)

    async def sse(self, wire: Wire) -> None:
        """The transport of 2024-11-05. Its session ends with its one stream."""
        if wire.verb != "GET":
            wire.response_headers.append((b"allow", b"GET"))
            raise HttpError(405, f"This is the HTTP+SSE transport. POST to {self.base}/mcp instead")
        duplex = Duplex(self.gateway, wire.caller)
        self._duplexes[duplex.id] = duplex
        wire.on_close(duplex.outbox.discard)
        try:
            await wire.open_stream()
            address = f"{quote(self.base)}/messages?session={duplex.id}"
            await wire.write(framing.event(address.encode(), name=b"endpoint"))
            await wire.stream(duplex.outbox)
        finally:
            del self._duplexes[duplex.id]
            await duplex.close(within=0)

    async def messages(self, wire: Wire) -> None:
        session_id = parse_qs(wire.query.decode("latin-1")).get("session", [""])[0]
        duplex, caller = self._duplexes.get(session_id), wire.caller
        if wire.verb != "POST" or not duplex or duplex.session.origin.principal != caller.principal:
            raise HttpError(404, f"This session has ended. Open {self.base}/sse again")
        data = await wire.json(self._max_message)
        duplex.session.go_on_as(caller)
        duplex.receive(data)
        await wire.reply(202)

    async def close(self) -> None:
        """Sessions stay in the ledger, for the next node."""
        await asyncio.gather(*(duplex.close(within=1) for duplex in list(self._duplexes.values())))
        self.sessions.stop_streams()


def _is_new(wire: Wire, parsed: Incoming | list[Incoming]) -> bool:
    if isinstance(parsed, Request):
        if mcp.PROTOCOL_VERSION in members(parsed.params.get("_meta")):
            return True
        if parsed.method == "initialize":
            return False
    return wire.headers.get("mcp-protocol-version") == mcp.NEW
