"""The HTTP application: from a request's head to the MCP server, and from its reply to a response.

    App.serve              Finds the route, and checks who is asking.
      Endpoint.streamable  Parses a POST to /mcp, and finds its session.
        Post               Hands its messages to the MCP server, and sends the reply.

These are plain functions. One that lacks something, such as the rest of a body, returns the work of
waiting for it, and only then does the request get a task.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from urllib.parse import parse_qs, quote

import onceward
from onceward.config import Settings
from onceward.core import envelope
from onceward.core.callers import LOCAL_USER, Caller
from onceward.front.http.authenticator import METADATA, Authenticator
from onceward.front.http.browsers import Browsers
from onceward.front.http.exchange import HttpError, HttpExchange, Rest, then
from onceward.front.http.post_streams import LiveStream, StoredStream, go_away
from onceward.front.http.routes import Route, Routes
from onceward.front.http.sessions import HttpSession, Sessions
from onceward.front.http.tracing import Tap
from onceward.front.mcp.duplex import Duplex
from onceward.front.mcp.outbox import Channel, OutboundMessage, outbound
from onceward.front.mcp.server import Intake, McpServer
from onceward.front.mcp.session import Phase, RequestContext, Session
from onceward.ledger import LedgerError
from onceward.protocol import framing, headers, jsonrpc, mcp
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Incoming, Malformed, Notification, Request, Response
from onceward.protocol.rawjson import as_object, encode
from onceward.telemetry import request_log
from onceward.upstream import trace

MAX_HEAD = 64 * 1024
# When a silent call turns into a stream. In the old era that lets it be resumed. In the new era
# it only keeps proxies from cutting it, at a price: once it is open, a later error cannot set
# the HTTP status.
OLD_ERA_STREAM_AFTER = 0.5
NEW_ERA_STREAM_AFTER = 10.0


class App:
    def __init__(self, settings: Settings, *, is_local: bool) -> None:
        self._is_local, self._max_message = is_local, settings.max_message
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

    def serve(self, exchange: HttpExchange) -> Rest:
        """Never raises. No handler runs before the page and the caller have passed their checks."""
        route, rest = self.routes.find(exchange.path), None
        if not self.keeps_connections:
            exchange.keeps_alive = False
        # The console is no hop of a call, and its pages would bury those that are.
        if trace.is_on and not exchange.path.startswith("/console"):
            exchange.tap = Tap(exchange, self._max_message)
        try:
            if exchange.head_size > MAX_HEAD:
                raise HttpError(431, f"The address and the headers may have {MAX_HEAD // 1024} KiB")
            if self._browsers.check(exchange, route.takes_any_host):
                return self._browsers.answer_preflight(exchange)
            handle = (
                route.handle if route.takes_websocket or not exchange.is_websocket else _no_socket
            )
            caller: Caller | Awaitable[Caller] = LOCAL_USER
            if self.authenticator.is_on and not route.is_public:
                caller = self.authenticator.check(exchange.headers, route.resource)
            if not isinstance(caller, Caller):
                rest = then(caller, partial(_handle_as, exchange, handle))
            else:
                if not route.is_public:
                    exchange.caller = caller
                rest = handle(exchange)
        except Exception as fault:
            return self._refuse(exchange, route, fault)
        return rest and self._finish(exchange, route, rest)

    async def _finish(self, exchange: HttpExchange, route: Route, rest: Awaitable[None]) -> None:
        try:
            await rest
        except (HttpError, LedgerError) as fault:
            await self._refuse(exchange, route, fault)

    async def _refuse(self, exchange: HttpExchange, route: Route, fault: Exception) -> None:
        if isinstance(fault, LedgerError):
            fault = HttpError(503, str(fault), jsonrpc.INTERNAL_ERROR)
        if not isinstance(fault, HttpError) or exchange.has_begun:
            raise fault
        path = next((path for path, each in self.routes if each is route), None)
        peer = exchange.watchdog.transport.get_extra_info("peername")
        request_log.refused(fault.status, path, peer[0] if peer else None)
        exchange.response_headers += fault.headers
        await exchange.reply(fault.status, route.refusal(exchange, fault))

    async def _metadata(self, exchange: HttpExchange) -> None:
        """Says where a token for an endpoint comes from. Clients probe its neighbours too."""
        resource = exchange.path.removesuffix("/").removeprefix(METADATA)
        is_known = not resource or self.routes.find(resource).resource == resource
        if not (is_known and (document := self.authenticator.metadata(resource))):
            raise HttpError(404, "There is no such document")
        if exchange.verb not in ("GET", "HEAD"):
            raise HttpError(405, "Use GET", headers=[(b"allow", b"GET, HEAD")])
        await exchange.reply(200, document)


def _handle_as(
    exchange: HttpExchange, handle: Callable[[HttpExchange], Rest], caller: Caller
) -> Rest:
    exchange.caller = caller
    return handle(exchange)


def _no_socket(exchange: HttpExchange) -> Rest:
    raise HttpError(404, "There is no WebSocket at this path")


async def _health(exchange: HttpExchange) -> None:
    exchange.response_headers.append((b"x-mcp-version", envelope.VERSION.encode()))
    health = {"status": "ok", "version": onceward.__version__, "mcp_compatible": True}
    await exchange.reply(200, encode(health))


class Endpoint:
    """One MCP endpoint. It tells the eras and the transports apart."""

    def __init__(self, mcp_server: McpServer, base: str) -> None:
        self.mcp_server, self.base = mcp_server, base
        self._max_message = mcp_server.engine.settings.max_message
        # A session of `serve` outlasts a change of its servers, on whichever replica it goes on.
        stands_for = "" if mcp_server.merges else mcp_server.router.backends[0].name
        self.sessions = Sessions(mcp_server, f"{base}/mcp {stands_for}")
        self._duplexes: dict[str, Duplex] = {}

    def streamable(self, exchange: HttpExchange, body: bytes | Oversized | None = None) -> Rest:
        if exchange.verb != "POST":
            return self._get_or_delete(exchange)
        if body is None and (body := exchange.json_at_hand(self._max_message)) is None:
            return then(exchange.body(self._max_message), partial(self.streamable, exchange))
        parsed, request = jsonrpc.read(body, self._max_message), None
        is_new = exchange.headers.get("mcp-protocol-version") == mcp.NEW
        if isinstance(parsed, Request):
            request, params = parsed, parsed.params
            if "_meta" in params and (meta := as_object(params["_meta"])):
                params["_meta"] = meta  # So that it is parsed only once.
            else:
                meta = {}
            if mcp.PROTOCOL_VERSION in meta:
                is_new = True
            elif request.method == "initialize":
                return self._initialize(exchange, request)
        elif isinstance(parsed, Malformed) and not parsed.is_response:
            status = 413 if isinstance(body, Oversized) else 400
            raise HttpError(status, parsed.cause, parsed.code, parsed.id)
        session = None if is_new else self.sessions.find(exchange, request)
        if session is not None and not isinstance(session, HttpSession):
            return then(session, partial(Post().start, self.mcp_server, exchange, parsed))
        Post().start(self.mcp_server, exchange, parsed, session)
        return None

    async def _initialize(self, exchange: HttpExchange, request: Request) -> None:
        session = self.sessions.new(exchange.caller)
        answer = await self.mcp_server.answer(RequestContext(request, session, session.channel))
        if session.phase is Phase.READY:
            await self.sessions.add(session)
            exchange.response_headers.append((b"mcp-session-id", session.id.encode()))
        await exchange.reply(
            200, jsonrpc.serialize(Response(request.id, answer or jsonrpc.INTERNAL))
        )

    async def _get_or_delete(self, exchange: HttpExchange) -> None:
        verb, is_new = exchange.verb, exchange.headers.get("mcp-protocol-version") == mcp.NEW
        if verb not in ("GET", "DELETE") or is_new or "mcp-session-id" not in exchange.headers:
            exchange.response_headers.append((b"allow", b"POST"))
            raise HttpError(405, f"{verb} is not allowed here, outside a session. Use POST")
        found = self.sessions.find(exchange, None)
        session = found if isinstance(found, HttpSession) else await found
        if verb == "GET":
            return await session.stream(exchange)
        await self.sessions.end(session)
        return await exchange.reply(200)

    async def sse(self, exchange: HttpExchange) -> None:
        """The transport of 2024-11-05. Its session ends with its one stream."""
        if exchange.verb != "GET":
            exchange.response_headers.append((b"allow", b"GET"))
            raise HttpError(405, f"This is the HTTP+SSE transport. POST to {self.base}/mcp instead")
        duplex = Duplex(self.mcp_server, exchange.caller)
        self._duplexes[duplex.id] = duplex
        exchange.watch(duplex.outbox.discard)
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
        data = exchange.json_at_hand(self._max_message) or await exchange.body(self._max_message)
        duplex.session.set_caller(caller)
        duplex.receive(data)
        await exchange.reply(202)

    async def close(self) -> None:
        """Sessions stay in the ledger, for the next node."""
        await asyncio.gather(*(duplex.close(within=1) for duplex in list(self._duplexes.values())))
        self.sessions.stop_streams()


class Post(Channel):
    """Answers one POST: as plain JSON if nothing else happens first, and otherwise as a stream.

    In the new era that stream is stored nowhere, and closing it gives the call up. In a session it
    is stored, and the call goes on.
    """

    _intake: Intake | None = None  # Until it is answered.
    _stream: LiveStream | None = None
    wants_operation = False  # Until it has a stream to store it with.

    def start(
        self,
        mcp_server: McpServer,
        exchange: HttpExchange,
        parsed: Incoming | list[Incoming],
        session: HttpSession | None,
    ) -> None:
        self._mcp_server, self._exchange, self._session = mcp_server, exchange, session
        engine = mcp_server.engine
        within = session or Session(None, exchange.caller, engine.ledger, self)
        intake = Intake(mcp_server, within, self, parsed, exchange.headers)
        if not intake.expects_reply:
            return exchange.respond(202)
        self._intake = intake
        exchange.on_close = partial(go_away if session else _give_up, intake.requests)
        if exchange.is_closed:
            exchange.lose()
        after = OLD_ERA_STREAM_AFTER if session else NEW_ERA_STREAM_AFTER
        engine.sweep.add(self._open, engine.ledger.world.monotonic() + after)
        return intake.start()

    def reply(self, message: OutboundMessage | None) -> None:
        intake, exchange, engine = self._intake, self._exchange, self._mcp_server.engine
        assert intake is not None
        engine.sweep.due.pop(self._open, None)
        if message is None:
            self._open()
        self._intake = None
        if self._session:
            self._session.seen_at = engine.ledger.world.monotonic()
            status = 200 if intake.requests or intake.is_batch else 400
        else:
            exchange.on_close = None
            status = headers.status_of(intake.responses[0].answer) if message else 200
        if self._stream:
            self._stream.end(message)
        elif message:
            exchange.respond(status, message.body, message.on_written)
        else:
            exchange.respond(202)

    def _open(self) -> None:
        """Turns the answer into a stream, if the client takes one."""
        intake, exchange = self._intake, self._exchange
        takes_stream = "text/event-stream" in exchange.headers.get("accept", "")
        if self._stream or intake is None or exchange.is_closed or not takes_stream:
            return
        if self._session is None:
            self._stream = LiveStream(self._mcp_server, exchange)
            return
        self._stream = StoredStream(self._mcp_server, exchange, self._session, intake.requests)
        self.wants_operation = not intake.is_batch
        if self.wants_operation and (waiter := intake.requests[0].waiter):
            waiter.on_operation = self.follows
            if waiter.operation_id:
                self.follows(waiter.operation_id)

    def send(self, message: Notification | Request) -> None:
        self._open()
        if self._intake and self._stream:
            self._stream.outbox.put(outbound(message))
        elif self._session and message.method != mcp.PROGRESS:
            self._session.channel.send(message)

    def follows(self, operation_id: str) -> None:
        if isinstance(self._stream, StoredStream):
            self._stream.follows(operation_id)

    def server_streams(self) -> None:
        if self._session:
            self._open()

    def server_polls(self) -> None:
        self.server_streams()
        if isinstance(self._stream, StoredStream):
            self._stream.close_for_polling()


def _give_up(requests: list[RequestContext]) -> None:
    for context in requests:
        context.cancel(timed_out=True)


class Endpoints:
    """The gateway's own endpoint at the root, and each server's under /servers/NAME."""

    def __init__(self, mcp_server: McpServer, routes: Routes) -> None:
        self._engine, self._routes = mcp_server.engine, routes
        self._by_base: dict[str, Endpoint] = {}
        self._open("", mcp_server)
        self.follow_servers()

    def __iter__(self) -> Iterator[Endpoint]:
        return iter(self._by_base.values())

    def follow_servers(self) -> None:
        """The endpoint of a server that was removed stays without routes, to finish its calls."""
        backends = {f"/servers/{name}": backend for name, backend in self._engine.backends.items()}
        for base in self._by_base.keys() - backends.keys() - {""}:
            for path in _routes_of(self._by_base[base]):
                self._routes.remove(path)
        for base, backend in backends.items():
            if endpoint := self._by_base.get(base):
                endpoint.mcp_server.reconfigure([backend])
                self._route(endpoint)
            else:
                self._open(base, McpServer(self._engine, [backend], merges=False))

    def _open(self, base: str, mcp_server: McpServer) -> None:
        endpoint = self._by_base[base] = Endpoint(mcp_server, base)
        mcp_server.helpers.start(endpoint.sessions.expire_for_ever())
        self._route(endpoint)

    def _route(self, endpoint: Endpoint) -> None:
        for path, route in _routes_of(endpoint).items():
            self._routes.add(path, route)


def _routes_of(endpoint: Endpoint) -> dict[str, Route]:
    base = endpoint.base
    return {
        f"{base}/mcp": Route(endpoint.streamable, resource=f"{base}/mcp"),
        f"{base}/sse": Route(endpoint.sse, resource=f"{base}/sse"),
        f"{base}/messages": Route(endpoint.messages, resource=f"{base}/sse"),
    }
