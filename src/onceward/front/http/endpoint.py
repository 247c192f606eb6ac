"""One MCP endpoint: tells the eras and the transports apart."""

import asyncio
from urllib.parse import parse_qs, quote

from onceward.front.http.exchange import HttpError, HttpExchange
from onceward.front.http.posts import Post, SessionPost
from onceward.front.http.session import HttpSession
from onceward.front.http.sessions import Sessions
from onceward.front.mcp.duplex import Duplex
from onceward.front.mcp.intake import Intake
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import Phase, Session
from onceward.protocol import framing, jsonrpc, mcp
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Incoming, Malformed, Request
from onceward.protocol.rawjson import members


class Endpoint:
    def __init__(self, mcp_server: McpServer, base: str) -> None:
        self.mcp_server, self.base = mcp_server, base
        self._max_message = mcp_server.engine.settings.max_message
        # A session of `serve` outlasts a change of its servers, on whichever replica it goes on.
        stands_for = "" if mcp_server.merges else mcp_server.router.backends[0].name
        self.sessions = Sessions(mcp_server, f"{base}/mcp {stands_for}")
        self._duplexes: dict[str, Duplex] = {}

    async def streamable(self, exchange: HttpExchange) -> None:
        if exchange.verb == "POST":
            return await self._post(exchange)
        is_new = exchange.headers.get("mcp-protocol-version") == mcp.NEW
        if (
            exchange.verb not in ("GET", "DELETE")
            or is_new
            or "mcp-session-id" not in exchange.headers
        ):
            exchange.response_headers.append((b"allow", b"POST"))
            raise HttpError(
                405, f"{exchange.verb} is not allowed here, outside a session. Use POST"
            )
        http_session = await self._http_session(exchange, None)
        if exchange.verb == "DELETE":
            await self.sessions.end(http_session)
            return await exchange.reply(200)
        with http_session:
            return await http_session.stream(exchange)

    async def _post(self, exchange: HttpExchange) -> None:
        data = await exchange.json(self._max_message)
        parsed = jsonrpc.read(data, self._max_message)
        if isinstance(parsed, Malformed) and not parsed.is_response:
            status = 413 if isinstance(data, Oversized) else 400
            raise HttpError(status, parsed.cause, parsed.code, parsed.id)
        if _is_new(exchange, parsed):
            post = Post(self.mcp_server, exchange)
            session = Session(None, exchange.caller, self.mcp_server.engine.ledger, post)
            return await post.answer(session, parsed)
        if isinstance(parsed, Request) and parsed.method == "initialize":
            return await self._initialize(exchange, parsed)
        http_session = await self._http_session(
            exchange, parsed if isinstance(parsed, Request) else None
        )
        with http_session:
            return await SessionPost(self.mcp_server, exchange, http_session.session).answer(
                http_session.session, parsed
            )

    async def _initialize(self, exchange: HttpExchange, request: Request) -> None:
        http_session = self.sessions.new(exchange.caller)
        reply = await Intake(
            self.mcp_server, http_session.session, http_session.session.channel, request
        ).reply()
        assert reply is not None
        if http_session.session.phase is Phase.READY:
            await self.sessions.add(http_session)
            exchange.response_headers.append((b"mcp-session-id", http_session.id.encode()))
        await exchange.reply(200, reply.body)

    async def _http_session(self, exchange: HttpExchange, request: Request | None) -> HttpSession:
        request_id = request.id if request else None
        revision = exchange.headers.get("mcp-protocol-version", mcp.OLD)
        if revision not in mcp.OLD_REVISIONS:
            cause = f"MCP-Protocol-Version must be one of {', '.join(mcp.REVISIONS)}"
            raise HttpError(400, cause, request_id=request_id)
        if (session_id := exchange.headers.get("mcp-session-id")) is None:
            cause = "The Mcp-Session-Id header is missing. Send initialize first"
            raise HttpError(400, cause, request_id=request_id)
        return await self.sessions.find(session_id, exchange.caller, request)

    async def sse(self, exchange: HttpExchange) -> None:
        """The transport of 2024-11-05. Its session ends with its one stream."""
        if exchange.verb != "GET":
            exchange.response_headers.append((b"allow", b"GET"))
            raise HttpError(405, f"This is the HTTP+SSE transport. POST to {self.base}/mcp instead")
        duplex = Duplex(self.mcp_server, exchange.caller)
        self._duplexes[duplex.id] = duplex
        exchange.on_close(duplex.outbox.discard)
        try:
            await exchange.open_stream()
            address = f"{quote(self.base)}/messages?session={duplex.id}"
            await exchange.write(framing.event(address.encode(), name=b"endpoint"))
            await exchange.stream(duplex.outbox)
        finally:
            del self._duplexes[duplex.id]
            await duplex.close(within=0)

    async def messages(self, exchange: HttpExchange) -> None:
        session_id = parse_qs(exchange.query.decode("latin-1")).get("session", [""])[0]
        duplex, caller = self._duplexes.get(session_id), exchange.caller
        if (
            exchange.verb != "POST"
            or not duplex
            or duplex.session.origin.principal != caller.principal
        ):
            raise HttpError(404, f"This session has ended. Open {self.base}/sse again")
        data = await exchange.json(self._max_message)
        duplex.session.go_on_as(caller)
        duplex.receive(data)
        await exchange.reply(202)

    async def close(self) -> None:
        """Sessions stay in the ledger, for the next node."""
        await asyncio.gather(*(duplex.close(within=1) for duplex in list(self._duplexes.values())))
        self.sessions.stop_streams()


def _is_new(exchange: HttpExchange, parsed: Incoming | list[Incoming]) -> bool:
    if isinstance(parsed, Request):
        if mcp.PROTOCOL_VERSION in members(parsed.params.get("_meta")):
            return True
        if parsed.method == "initialize":
            return False
    return exchange.headers.get("mcp-protocol-version") == mcp.NEW
