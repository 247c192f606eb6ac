"""The old era's HTTP sessions. They live in the ledger, so any node can serve any of them."""

import asyncio
import contextlib
import math

from onceward.core.callers import Caller
from onceward.engine.watch import LAST_LOOK, ledger_within
from onceward.front.calls import deadline_in
from onceward.front.gateway import Gateway
from onceward.front.http.seat import Seat
from onceward.front.http.wire import HttpError
from onceward.ledger import LedgerError, sessions
from onceward.ledger.database import Tx
from onceward.protocol import jsonrpc
from onceward.protocol.jsonrpc import Notification, Request, Response, RpcError
from onceward.protocol.rawjson import members

MAX_IN_MEMORY = 10_000  # Beyond this the idlest are set aside, and read back when they return.


def _patience(request: Request | None) -> float:
    with contextlib.suppress(RpcError):  # A bad deadline is refused later, with its call.
        if request:
            return deadline_in(members(request.params.get("_meta"))) + LAST_LOOK
    return math.inf


class Sessions:
    def __init__(self, gateway: Gateway, endpoint: str) -> None:
        self._gateway, self._endpoint, self._ledger = gateway, endpoint, gateway.engine.ledger
        self._seats: dict[str, tuple[Seat, contextlib.ExitStack]] = {}

    @property
    def _idle(self) -> float:
        return self._gateway.engine.settings.session_idle

    def new(self, caller: Caller) -> Seat:
        return Seat(self._gateway, self._ledger.world.token(), caller)

    async def add(self, seat: Seat) -> None:
        self._seat(seat)
        ledger, principal = self._ledger, seat.session.origin.principal
        saving = ledger.insist(
            lambda: ledger.write(sessions.save, seat.id, principal, self._endpoint, seat.profile())
        )
        await asyncio.wait([self._gateway.helpers.start(saving)], timeout=1)

    async def find(self, session_id: str, caller: Caller, request: Request | None) -> Seat:
        principal = caller.principal
        if session_id not in self._seats:
            async with ledger_within(_patience(request)):
                found = await self._load(session_id, principal)
            if found:
                self._restore(session_id, caller, *found)
        seat = self._seats[session_id][0] if session_id in self._seats else None
        if seat is None or seat.session.origin.principal != principal:
            raise HttpError(404, "This session has ended, or never began. Send initialize again")
        seat.session.go_on_as(caller)
        return seat

    async def _load(self, session_id: str, principal: str) -> tuple[bytes, float] | None:
        """Its profile, and the time of its latest mail."""

        def load(tx: Tx) -> tuple[bytes, float] | None:
            profile = sessions.load(tx, session_id, principal, self._endpoint, tx.now - self._idle)
            return (profile, sessions.latest_mail(tx, session_id)) if profile else None

        return await self._ledger.read(load)

    def _restore(self, session_id: str, caller: Caller, profile: bytes, mail_at: float) -> None:
        if session_id not in self._seats:
            seat = Seat(self._gateway, session_id, caller)
            seat.session.begin(seat.read_profile(profile))
            seat.session.initialized()
            seat.session.is_greeted, seat.stored_at, seat.mail_read_at = True, 0, mail_at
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
            seats = (each for each, _ in self._seats.values())
            self._unseat(min(seats, key=lambda each: (each.users, each.seen_at)))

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
        ledger = self._ledger
        while True:
            period = min(self._idle / 4, 60)
            await asyncio.sleep(period)
            now, wall = ledger.world.monotonic(), ledger.world.now()
            for seat, _ in list(self._seats.values()):
                seat.seen_at = now if seat.users else seat.seen_at
                if seat.seen_at < now - self._idle:
                    self._unseat(seat)
                elif seat.seen_at > seat.stored_at:
                    seat.stored_at = seat.seen_at
                    ledger.later(sessions.touch, seat.id, wall - (now - seat.seen_at))
            ledger.later(sessions.expire, self._endpoint, wall - self._idle - period)

    def stop_streams(self) -> None:
        for seat, _ in self._seats.values():
            seat.stop_streams()
