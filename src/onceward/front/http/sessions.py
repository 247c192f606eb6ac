"""The old era's HTTP sessions. They live in the ledger, so any node can serve any of them."""

import asyncio
import contextlib
import math

from onceward.core.callers import Caller
from onceward.engine.waiter import LAST_LOOK, ledger_within
from onceward.front.http.exchange import HttpError
from onceward.front.http.session import HttpSession
from onceward.front.mcp.calls import deadline_in
from onceward.front.mcp.server import McpServer
from onceward.ledger import LedgerError
from onceward.ledger.database import Tx
from onceward.ledger.streams import sessions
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
    def __init__(self, mcp_server: McpServer, endpoint: str) -> None:
        self._mcp_server, self._endpoint, self._ledger = (
            mcp_server,
            endpoint,
            mcp_server.engine.ledger,
        )
        self._http_sessions: dict[str, tuple[HttpSession, contextlib.ExitStack]] = {}

    @property
    def _idle(self) -> float:
        return self._mcp_server.engine.settings.session_idle

    def new(self, caller: Caller) -> HttpSession:
        return HttpSession(self._mcp_server, self._ledger.world.token(), caller)

    async def add(self, http_session: HttpSession) -> None:
        self._http_session(http_session)
        ledger, principal = self._ledger, http_session.session.origin.principal
        saving = ledger.commit_with_retry(  # Each try stores the profile as it is by then.
            lambda tx: sessions.save(
                tx, http_session.id, principal, self._endpoint, http_session.profile()
            )
        )
        await asyncio.wait([self._mcp_server.helpers.start(saving)], timeout=1)

    async def find(self, session_id: str, caller: Caller, request: Request | None) -> HttpSession:
        principal = caller.principal
        if session_id not in self._http_sessions:
            async with ledger_within(_patience(request)):
                found = await self._load(session_id, principal)
            if found:
                self._restore(session_id, caller, *found)
        http_session = (
            self._http_sessions[session_id][0] if session_id in self._http_sessions else None
        )
        if http_session is None or http_session.session.origin.principal != principal:
            raise HttpError(404, "This session has ended, or never began. Send initialize again")
        http_session.session.go_on_as(caller)
        return http_session

    async def _load(self, session_id: str, principal: str) -> tuple[bytes, float] | None:
        """Its profile, and the time of its latest mail."""

        def load(tx: Tx) -> tuple[bytes, float] | None:
            profile = sessions.load(tx, session_id, principal, self._endpoint, tx.now - self._idle)
            return (profile, sessions.latest_mail(tx, session_id)) if profile else None

        return await self._ledger.read(load)

    def _restore(self, session_id: str, caller: Caller, profile: bytes, mail_at: float) -> None:
        if session_id not in self._http_sessions:
            http_session = HttpSession(self._mcp_server, session_id, caller)
            http_session.session.begin(http_session.read_profile(profile))
            http_session.session.initialized()
            http_session.session.is_greeted, http_session.stored_at, http_session.mail_read_at = (
                True,
                0,
                mail_at,
            )
            self._mcp_server.join(http_session.session)
            self._mcp_server.helpers.start(self._mcp_server.resubscribe(http_session.session))
            self._http_session(http_session)

    def _http_session(self, http_session: HttpSession) -> None:
        async def save() -> None:
            with contextlib.suppress(LedgerError):
                await self._ledger.commit(sessions.update, http_session.id, http_session.profile())

        def changed_elsewhere() -> None:
            self._mcp_server.helpers.start(self._reload(http_session))

        def forward(message: Notification | Response) -> None:
            self._ledger.defer(sessions.post, http_session.id, jsonrpc.serialize(message))

        http_session.session.on_change, http_session.session.on_stray = save, forward
        cleanup = contextlib.ExitStack()
        cleanup.callback(http_session.vacate)
        cleanup.enter_context(self._ledger.signals.listening([http_session.id], changed_elsewhere))
        self._http_sessions[http_session.id] = http_session, cleanup
        if len(self._http_sessions) > MAX_IN_MEMORY:
            http_sessions = (each for each, _ in self._http_sessions.values())
            self._unseat(min(http_sessions, key=lambda each: (each.users, each.seen_at)))

    async def _reload(self, http_session: HttpSession) -> None:
        with contextlib.suppress(LedgerError):
            principal, uris = http_session.session.origin.principal, http_session.session.uris
            profile = await self._ledger.read(
                sessions.load, http_session.id, principal, self._endpoint, 0
            )
            if profile is None:
                return self._unseat(http_session)
            for at, body in await self._ledger.read(
                sessions.mail, http_session.id, http_session.mail_read_at
            ):
                http_session.mail_read_at = at
                if isinstance(message := jsonrpc.parse(body), Notification | Response):
                    http_session.session.apply(message)
            http_session.session.describe(http_session.read_profile(profile))
            if http_session.session.uris != uris:
                await self._mcp_server.resubscribe(http_session.session)
        return None

    def _unseat(self, http_session: HttpSession) -> None:
        if http_session.id in self._http_sessions:
            self._http_sessions.pop(http_session.id)[1].close()

    async def end(self, http_session: HttpSession) -> None:
        self._unseat(http_session)
        await self._ledger.commit(sessions.delete, http_session.id)

    async def expire_for_ever(self) -> None:
        ledger = self._ledger
        while True:
            period = min(self._idle / 4, 60)
            await asyncio.sleep(period)
            now, wall = ledger.world.monotonic(), ledger.world.now()
            for http_session, _ in list(self._http_sessions.values()):
                http_session.seen_at = now if http_session.users else http_session.seen_at
                if http_session.seen_at < now - self._idle:
                    self._unseat(http_session)
                elif http_session.seen_at > http_session.stored_at:
                    http_session.stored_at = http_session.seen_at
                    ledger.defer(
                        sessions.touch, http_session.id, wall - (now - http_session.seen_at)
                    )
            ledger.defer(sessions.expire, self._endpoint, wall - self._idle - period)

    def stop_streams(self) -> None:
        for http_session, _ in self._http_sessions.values():
            http_session.stop_streams()
