"""The old era's HTTP sessions. They live in the ledger, so any node can serve any of them."""

import asyncio
import contextlib
import hashlib
import math
from collections.abc import Awaitable

from msgspec import Raw

from onceward.core.callers import Caller
from onceward.engine.waiter import LAST_LOOK, ledger_within
from onceward.front.http import durable, orphans
from onceward.front.http.durable import Reader, Recorder
from onceward.front.http.exchange import HttpError, HttpExchange
from onceward.front.mcp.outbox import Outbox
from onceward.front.mcp.server import McpServer, deadline_in
from onceward.front.mcp.session import Session
from onceward.ledger import LedgerError
from onceward.ledger.database import Tx
from onceward.ledger.streams import sessions, streams
from onceward.ledger.streams.streams import Stream
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Notification, Request, Response, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import encode, members, plain

MAX_IN_MEMORY = 10_000  # Beyond this the idlest are set aside, and read back when they return.
BACKLOG = 1 << 16  # For a session that has not opened its stream, and may never do so.
_ENDED = "This session has ended, or never began. Send initialize again"


class HttpSession(Session):
    """A session as this node holds it, with its stream for unprompted messages."""

    id: str

    def __init__(self, mcp_server: McpServer, session_id: str, caller: Caller) -> None:
        stream_id = hashlib.sha256(session_id.encode()).hexdigest()[:32]
        self._recorder = Recorder(mcp_server, stream_id, Outbox(BACKLOG))
        super().__init__(session_id, caller, mcp_server.engine.ledger, self._recorder)
        self._mcp_server, self.cleanup = mcp_server, contextlib.ExitStack()
        self.seen_at = self.stored_at = self._ledger.world.monotonic()
        self.mail_read_at = 0.0
        self._readers: dict[str, Reader] = {}
        self._sent: int | None = None  # How much of the unprompted stream has gone out.

    @property
    def is_in_use(self) -> bool:
        return bool(self.requests or self._readers)

    def profile(self) -> bytes:
        client, uris = self.origin.client, sorted(self.uris)
        declared = {
            "revision": client.revision,
            "capabilities": client.capabilities,
            "info": client.info,
        }
        return encode({**declared, "log_level": client.log_level, "uris": uris})

    def read_profile(self, profile: bytes) -> Client:
        fields = members(Raw(profile))
        self.uris = set(plain(fields["uris"]))
        info = fields["info"] if plain(fields["info"]) else None
        capabilities = members(fields["capabilities"])
        return Client(plain(fields["revision"]), capabilities, info, plain(fields["log_level"]))

    async def stream(self, exchange: HttpExchange) -> None:
        """Answers a GET: the rest of one stream, or the unprompted messages from here on."""
        stream_id, after = self._recorder.id, None
        if last_event_id := exchange.headers.get("last-event-id"):
            stream, after = await durable.find(self._mcp_server, self.id, last_event_id)
            stream_id = stream.id
        is_unprompted = stream_id == self._recorder.id
        if earlier := self._readers.get(stream_id):
            earlier.stop()  # Each message goes on one connection only.
        start = await self._begin_recording(earlier) if is_unprompted else 0
        reader = Reader(self._mcp_server, exchange, stream_id, start if after is None else after)
        self._readers[stream_id] = reader
        try:
            await exchange.open_stream()
            if after is None and self.origin.client.revision >= mcp.OLD:
                await exchange.write(durable.priming_event(stream_id, start))
            await reader.run(self._finish_orphan, is_urgent=not is_unprompted)
        finally:
            self.seen_at = self._ledger.world.monotonic()
            if self._readers.get(stream_id) is reader:
                del self._readers[stream_id]
                self._sent = reader.sent if is_unprompted else self._sent

    async def _begin_recording(self, earlier: Reader | None) -> int:
        ledger, stream_id = self._ledger, self._recorder.id
        await ledger.commit(streams.create, stream_id, self.id, None, None)
        if self._sent is None:
            stream = await ledger.read(streams.get, stream_id)
            self._sent = stream.last if stream else 0
            self._recorder.pending.limit = self._mcp_server.engine.settings.max_stream_size
            self._mcp_server.helpers.start(self._recorder.record())
        return earlier.sent if earlier else self._sent

    def _finish_orphan(self, stream: Stream) -> None:
        self._mcp_server.helpers.start(orphans.finish(self._mcp_server, self, stream))

    def stop_streams(self) -> None:
        for reader in self._readers.values():
            reader.stop()

    def unload(self) -> None:
        self.cleanup.close()
        self.stop_streams()
        self._recorder.pending.close()
        self._mcp_server.end(self)


class Sessions:
    def __init__(self, mcp_server: McpServer, endpoint: str) -> None:
        self._mcp_server, self._endpoint = mcp_server, endpoint
        self._ledger = mcp_server.engine.ledger
        self._loaded: dict[str, HttpSession] = {}

    @property
    def _idle(self) -> float:
        return self._mcp_server.engine.settings.session_idle

    def new(self, caller: Caller) -> HttpSession:
        return HttpSession(self._mcp_server, self._ledger.world.token(), caller)

    async def add(self, session: HttpSession) -> None:
        self._keep(session)
        principal = session.origin.principal
        saving = self._ledger.commit_with_retry(  # Each try stores the profile as it is by then.
            lambda tx: sessions.save(tx, session.id, principal, self._endpoint, session.profile())
        )
        await asyncio.wait([self._mcp_server.helpers.start(saving)], timeout=1)

    def find(
        self, exchange: HttpExchange, request: Request | None
    ) -> HttpSession | Awaitable[HttpSession]:
        """The request's session, or the work of reading it from the ledger. Raises HttpError."""
        given, caller, request_id = (
            exchange.headers,
            exchange.caller,
            request.id if request else None,
        )
        if given.get("mcp-protocol-version", mcp.OLD) not in mcp.OLD_REVISIONS:
            cause = f"MCP-Protocol-Version must be one of {', '.join(mcp.REVISIONS)}"
            raise HttpError(400, cause, request_id=request_id)
        if (session_id := given.get("mcp-session-id")) is None:
            cause = "The Mcp-Session-Id header is missing. Send initialize first"
            raise HttpError(400, cause, request_id=request_id)
        if (session := self._loaded.get(session_id)) is None:
            return self._load(session_id, exchange, request)
        if caller is not session.origin.caller:
            if caller.principal != session.origin.principal:
                raise HttpError(404, _ENDED)
            session.set_caller(caller)
        session.seen_at = self._ledger.world.monotonic()
        return session

    async def _load(
        self, session_id: str, exchange: HttpExchange, request: Request | None
    ) -> HttpSession:
        def load(tx: Tx) -> tuple[bytes, float] | None:
            principal, since = exchange.caller.principal, tx.now - self._idle
            profile = sessions.load(tx, session_id, principal, self._endpoint, since)
            return (profile, sessions.latest_mail(tx, session_id)) if profile else None

        async with ledger_within(_time_to_load(request)):
            stored = await self._ledger.read(load)
        if session_id not in self._loaded:  # Another request may have loaded it meanwhile.
            if stored is None:
                raise HttpError(404, _ENDED)
            self._restore(HttpSession(self._mcp_server, session_id, exchange.caller), *stored)
        found = self.find(exchange, request)
        return found if isinstance(found, HttpSession) else await found

    def _restore(self, session: HttpSession, profile: bytes, mail_at: float) -> None:
        session.begin(session.read_profile(profile))
        session.initialized()
        session.is_greeted, session.stored_at, session.mail_read_at = True, 0, mail_at
        self._mcp_server.listeners.add(session)
        self._mcp_server.helpers.start(self._mcp_server.listeners.resubscribe(session))
        self._keep(session)

    def _keep(self, session: HttpSession) -> None:
        """Holds a session in memory, and keeps it in step with the other nodes that do."""

        async def save() -> None:
            with contextlib.suppress(LedgerError):
                await self._ledger.commit(sessions.update, session.id, session.profile())

        def changed_elsewhere() -> None:
            self._mcp_server.helpers.start(self._reload(session))

        def forward(message: Notification | Response) -> None:
            self._ledger.defer(sessions.post, session.id, jsonrpc.serialize(message))

        session.on_change, session.on_stray = save, forward
        listening = self._ledger.signals.listening([session.id], changed_elsewhere)
        session.cleanup.enter_context(listening)
        if len(self._loaded) >= MAX_IN_MEMORY:
            self._unload(min(self._loaded.values(), key=lambda s: (s.is_in_use, s.seen_at)))
        self._loaded[session.id] = session

    async def _reload(self, session: HttpSession) -> None:
        ledger, principal, uris = self._ledger, session.origin.principal, session.uris
        with contextlib.suppress(LedgerError):
            profile = await ledger.read(sessions.load, session.id, principal, self._endpoint, 0)
            if profile is None:
                return self._unload(session)
            for at, body in await ledger.read(sessions.mail, session.id, session.mail_read_at):
                session.mail_read_at = at
                if isinstance(message := jsonrpc.parse(body), Notification | Response):
                    session.apply(message)
            session.describe(session.read_profile(profile))
            if session.uris != uris:
                await self._mcp_server.listeners.resubscribe(session)
        return None

    def _unload(self, session: HttpSession) -> None:
        if loaded := self._loaded.pop(session.id, None):
            loaded.unload()

    async def end(self, session: HttpSession) -> None:
        self._unload(session)
        await self._ledger.commit(sessions.delete, session.id)

    async def expire_for_ever(self) -> None:
        ledger = self._ledger
        while True:
            period = min(self._idle / 4, 60)
            await asyncio.sleep(period)
            now, wall = ledger.world.monotonic(), ledger.world.now()
            for session in list(self._loaded.values()):
                session.seen_at = now if session.is_in_use else session.seen_at
                if session.seen_at < now - self._idle:
                    self._unload(session)
                elif session.seen_at > session.stored_at:
                    session.stored_at = session.seen_at
                    ledger.defer(sessions.touch, session.id, wall - (now - session.seen_at))
            ledger.defer(sessions.expire, self._endpoint, wall - self._idle - period)

    def stop_streams(self) -> None:
        for session in self._loaded.values():
            session.stop_streams()


def _time_to_load(request: Request | None) -> float:
    with contextlib.suppress(RpcError):  # A bad deadline is refused later, with its call.
        if request:
            return deadline_in(members(request.params.get("_meta"))) + LAST_LOOK
    return math.inf
