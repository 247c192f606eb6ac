"""A node's lease on its work. The database's clock decides when it has lapsed.

The node counts from when it asked for a renewal, so it stops trusting the lease before others can
take over.
"""

import asyncio
import contextlib
import math
import time
import zlib
from collections.abc import Awaitable, Callable

from onceward.ledger.database import LedgerError
from onceward.ledger.postgres.migration import WRITE_LOCK
from onceward.ledger.postgres.session import HeldUp, Session, statement

CHECK = "SELECT 1 FROM leases WHERE node = ?1"
TAKE = """INSERT INTO leases VALUES (?1, clock_timestamp(), make_interval(secs => ?2), ?3)
          ON CONFLICT (node) DO UPDATE SET renewed_at = excluded.renewed_at"""
_RENEW = "UPDATE onceward.leases SET renewed_at = clock_timestamp() WHERE node = ?1 RETURNING 1"
# A session that waits for a lock does not notice that its client has gone.
_LIMIT_WAIT = statement("SELECT set_config('lock_timeout', '4s', TRUE)")
_SHOW_PRESENCE = f"SELECT pg_try_advisory_lock({WRITE_LOCK}, ?1)"
IS_PRESENT = f"""SELECT 1 FROM leases WHERE node = ?1
                 AND (is_pooled OR NOT pg_try_advisory_xact_lock_shared({WRITE_LOCK}, ?2))"""

Moment = tuple[float, float]


def moment() -> Moment:
    """By two clocks, since one stops while the machine sleeps, and the other can be set back."""
    return time.monotonic(), time.time()


def number_of(node: str) -> int:
    return zlib.crc32(node.encode()) >> 1


class Lease:
    def __init__(self, node: str, duration: float) -> None:
        self.node, self.duration = node, duration
        self.is_listening = False
        self._since = math.inf
        self._renewed: Moment = -math.inf, -math.inf

    @property
    def age(self) -> float:
        return max(now - then for now, then in zip(moment(), self._renewed, strict=True))

    def covers(self, since: float) -> bool:
        """Whether the node has held it without a break since that monotonic time."""
        return self._since <= since and self.age < self.duration

    def restart(self) -> None:
        self._since, self._renewed = time.monotonic(), (-math.inf, -math.inf)

    def renewed(self, asked_at: Moment) -> None:
        self._renewed = max(self._renewed, asked_at)

    async def keep(
        self, connect: Callable[[], Awaitable[Session]], on_notification: Callable[[], None]
    ) -> None:
        """On a connection of its own, so that no wait for the write lock lets the lease lapse."""
        while True:
            with contextlib.suppress(LedgerError):
                await self._keep_on(await connect(), on_notification)
            await asyncio.sleep(min(self.duration / 8, 0.5))

    async def _keep_on(self, session: Session, on_notification: Callable[[], None]) -> None:
        session.on_notice = lambda sender: on_notification() if sender != self.node else None
        is_shown = session.is_pooled
        try:
            if not session.is_pooled:
                await session.query("LISTEN onceward")
                self.is_listening = True
            while True:
                with contextlib.suppress(HeldUp):
                    is_shown = is_shown or await self._show_presence(session)
                    await self._renew(session)
                    await session.listen(self.duration / 4)
        finally:
            self.is_listening = False
            session.close()

    async def _show_presence(self, session: Session) -> bool:
        return bool((await session.query(_SHOW_PRESENCE, number_of(self.node)))[0][0])

    async def _renew(self, session: Session) -> None:
        asked_at = moment()
        _, renewal = await session.exchange([_LIMIT_WAIT, statement(_RENEW, self.node)])
        if renewal.ntuples:
            self.renewed(asked_at)
