"""The old era's HTTP sessions. They live in the ledger, so any node can serve any of them."""

import asyncio
import contextlib
import hashlib
from collections.abc import Iterator

from msgspec import Raw

from onceward.front.gateway import Gateway
from onceward.front.http import durable, orphans
from onceward.front.http.durable import Reader, Recorder
from onceward.front.http.wire import HttpError, Wire
from onceward.front.outbox import Outbox
from onceward.front.session import Session
from onceward.ledger import LedgerError, sessions, streams
from onceward.ledger.streams import Stream
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Notification, Response
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import encode, members, plain

MAX_IN_MEMORY = 10_000  # Beyond this the idlest are set aside, and read back when they return.
BACKLOG = 1 << 16  # For a session that has not opened its stream, and may never do so.


class Seat:
    """A session as this node holds it, with its stream for unprompted messages."""

    def __init__(self, gateway: Gateway, session_id: str, principal: str) -> None:
        self.id, self._gateway, self._ledger = session_id, gateway, gateway.engine.ledger
        stream_id = hashlib.sha256(session_id.encode()).hexdigest()[:32]
        self._recorder = Recorder(gateway, stream_id, Outbox(BACKLOG))
        self.session = Session(session_id, principal, self._ledger, self._recorder)
        self.seen_at = self.stored_at = self.mail_read_at = self._ledger.world.now()
        self.users = 0
        self._readers: dict[str, Reader] = {}
        self._sent: int | None = None  # How much of the unprompted stream has gone out.

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            self.seen_at = self._ledger.world.now()

    def profile(self) -> bytes:
        client, uris = self.session.origin.client, sorted(self.session.uris)
        declared = {
            "revision": client.revision,
            "capabilities": client.capabilities,
            "info": client.info,
        }
        return encode({**declared, "log_level": client.log_level, "uris": uris})

    def read_profile(self, profile: bytes) -> Client:
        fields = members(Raw(profile))
        self.session.uris = set(plain(fields["uris"]))
        info = fields["info"] if plain(fields["info"]) else None
        capabilities = members(fields["capabilities"])
        return Client(plain(fields["revision"]), capabilities, info, plain(fields["log_level"]))

    async def stream(self, wire: Wire) -> None:
        """Answers a GET: the rest of one stream, or the unprompted messages from here on."""
        stream_id, after = self._recorder.id, None
        if last_event_id := wire.headers.get("last-event-id"):
            stream, after = await durable.find(self._gateway, self.id, last_event_id)
            stream_id = stream.id
        is_unprompted = stream_id == self._recorder.id
        if earlier := self._readers.get(stream_id):
            earlier.stop()  # Each message goes on one connection only.
        start = await self._begin_recording(earlier) if is_unprompted else 0
        reader = self._readers[stream_id] = Reader(
            self._gateway, wire, stream_id, start if after is None else after
        )
        try:
            await wire.open_stream()
            if after is None and self.session.origin.client.revision >= mcp.OLD:
                await wire.write(durable.priming_event(stream_id, start))
            await reader.run(self._finish_orphan, is_urgent=not is_unprompted)
        finally:
            if self._readers.get(stream_id) is reader:
                del self._readers[stream_id]
                self._sent = reader.sent if is_unprompted else self._sent

    async def _begin_recording(self, earlier: Reader | None) -> int:
        ledger, stream_id = self._ledger, self._recorder.id
        await ledger.write(streams.create, stream_id, self.id, None, None)
        if self._sent is None:
            stream = await ledger.read(streams.get, stream_id)
            self._sent = stream.last if stream else 0
            self._recorder.pending.limit = self._gateway.engine.settings.max_stream_size
            self._gateway.helpers.start(self._recorder.record())
        return earlier.sent if earlier else self._sent

    def _finish_orphan(self, stream: Stream) -> None:
        self._gateway.helpers.start(orphans.finish(self._gateway, self.session, stream))

    def stop_streams(self) -> None:
        for reader in self._readers.values():
            reader.stop()

    def vacate(self) -> None:
        self.stop_streams()
        self._recorder.pending.close()
        self._gateway.end(self.session)


class Sessions:
    def __init__(self, gateway: Gateway, endpoint: str) -> None:
        self._gateway, self._endpoint, self._ledger = gateway, endpoint, gateway.engine.ledger
        self._idle = gateway.engine.settings.session_idle
        self._seats: dict[str, tuple[Seat, contextlib.ExitStack]] = {}

    def new(self, principal: str) -> Seat:
        return Seat(self._gateway, self._ledger.world.token(), principal)

    async def add(self, seat: Seat) -> None:
        self._seat(seat)
        ledger, principal = self._ledger, seat.session.origin.principal
        saving = ledger.insist(
            lambda: ledger.write(sessions.save, seat.id, principal, self._endpoint, seat.profile())
        )
        await asyncio.wait([self._gateway.helpers.start(saving)], timeout=1)

    async def find(self, session_id: str, principal: str) -> Seat:
        if session_id not in self._seats and (profile := await self._load(session_id, principal)):
            self._restore(session_id, principal, profile)
        seat = self._seats[session_id][0] if session_id in self._seats else None
        if seat is None or seat.session.origin.principal != principal:
            raise HttpError(404, "This session has ended, or never began. Send initialize again")
        return seat

    async def _load(self, session_id: str, principal: str) -> bytes | None:
        since = self._ledger.world.now() - self._idle
        return await self._ledger.read(sessions.load, session_id, principal, self._endpoint, since)

    def _restore(self, session_id: str, principal: str, profile: bytes) -> None:
        if session_id not in self._seats:
            seat = Seat(self._gateway, session_id, principal)
            seat.session.begin(seat.read_profile(profile))
            seat.session.initialized()
            seat.session.is_greeted, seat.stored_at = True, 0
            self._gateway.join(seat.session)
            self._gateway.helpers.start(self._gateway.resubscribe(seat.session))
            self._seat(seat)

    def _seat(self, seat: Seat) -> None:
        async def save() -> None:
            with contextlib.suppress(LedgerError):
                await self._ledger.write(sessions.update, seat.id, seat.profile())

        def changed_elsewhere() -> None:
            self._gateway.helpers.start(self._reload(seat))

        def forward(message: Notification | Response) -> None:
            self._ledger.later(sessions.post, seat.id, jsonrpc.serialize(message))

        seat.session.on_change, seat.session.on_stray = save, forward
        cleanup = contextlib.ExitStack()
        cleanup.callback(seat.vacate)
        cleanup.enter_context(self._ledger.signals.listening([seat.id], changed_elsewhere))
        self._seats[seat.id] = seat, cleanup
        if len(self._seats) > MAX_IN_MEMORY:
            self._unseat(
                min((s for s, _ in self._seats.values()), key=lambda s: (s.users, s.seen_at))
            )

    async def _reload(self, seat: Seat) -> None:
        with contextlib.suppress(LedgerError):
            principal, uris = seat.session.origin.principal, seat.session.uris
            profile = await self._ledger.read(sessions.load, seat.id, principal, self._endpoint, 0)
            if profile is None:
                return self._unseat(seat)
            for at, body in await self._ledger.read(sessions.mail, seat.id, seat.mail_read_at):
                seat.mail_read_at = at
                if isinstance(message := jsonrpc.parse(body), Notification | Response):
                    seat.session.apply(message)
            seat.session.describe(seat.read_profile(profile))
            if seat.session.uris != uris:
                await self._gateway.resubscribe(seat.session)
        return None

    def _unseat(self, seat: Seat) -> None:
        if seat.id in self._seats:
            self._seats.pop(seat.id)[1].close()

    async def end(self, seat: Seat) -> None:
        self._unseat(seat)
        await self._ledger.write(sessions.delete, seat.id)

    async def expire_for_ever(self) -> None:
        ledger, period = self._ledger, min(self._idle / 4, 60)
        while True:
            await asyncio.sleep(period)
            now = ledger.world.now()
            for seat, _ in list(self._seats.values()):
                seat.seen_at = now if seat.users else seat.seen_at
                if seat.seen_at < now - self._idle:
                    self._unseat(seat)
                elif seat.seen_at > seat.stored_at:
                    seat.stored_at = seat.seen_at
                    ledger.later(sessions.touch, seat.id, seat.seen_at)
            ledger.later(sessions.expire, self._endpoint, now - self._idle - period)

    def stop_streams(self) -> None:
        for seat, _ in self._seats.values():
            seat.stop_streams()
