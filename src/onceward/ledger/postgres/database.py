"""Reads and writes. As on SQLite, one node writes at a time: it holds an advisory lock.

So every change sees all earlier ones, and positions are in the order of commits.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from onceward.ledger import retention
from onceward.ledger.database import Busy, Connection, LedgerError, Row, T, Unstored
from onceward.ledger.postgres import lease, migration
from onceward.ledger.postgres.address import Address
from onceward.ledger.postgres.lease import Lease
from onceward.ledger.postgres.migration import WRITE_LOCK
from onceward.ledger.postgres.session import (
    SILENCE_TIMEOUT,
    Dropped,
    Rejected,
    Session,
    Silent,
    statement,
)
from onceward.ledger.postgres.transaction import ABOUT_SERVER, Transaction

READERS = 3
STALL_TIMEOUT = 2  # Seconds that a silent node may keep the write lock.
ROW_SIZE = 1000  # About what an operation takes with its history and indexes, without payloads.

_READ_CLOCK = """extract(epoch FROM pg_postmaster_start_time())::float8,
    extract(epoch FROM clock_timestamp() - pg_postmaster_start_time())::float8"""
# For one transaction only, so that they hold behind a pooler too. Every query is written for an
# index, and a plan that was made while a table was empty must not outlive that.
_SETTINGS = f"""SELECT {ABOUT_SERVER},
    set_config('search_path', 'onceward', TRUE),
    set_config('client_min_messages', 'warning', TRUE),
    set_config('idle_in_transaction_session_timeout', ?1, TRUE),
    set_config('lock_timeout', '1s', TRUE),
    set_config('plan_cache_mode', 'force_generic_plan', TRUE),
    set_config('enable_seqscan', 'off', TRUE),
    set_config('enable_bitmapscan', 'off', TRUE),
    set_config('jit', 'off', TRUE),
    set_config('extra_float_digits', '3', TRUE),
    set_config('bytea_output', 'hex', TRUE)"""
_BEGIN_READ = [
    statement("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"),
    statement(_SETTINGS, "60s"),
]
_BEGIN_WRITE = [
    statement("BEGIN ISOLATION LEVEL READ COMMITTED"),
    statement(_SETTINGS, f"{STALL_TIMEOUT}s"),
    statement(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})"),
]
# The idle timeout does not run for a node that froze halfway through sending or receiving.
_END_STALLED = f"""SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = 0 AND objid = {WRITE_LOCK} AND granted
    AND datname = current_database() AND state = 'active' AND wait_event_type = 'Client'
    AND query_start < clock_timestamp() - interval '{STALL_TIMEOUT} seconds'"""
# Finds a commit that waits for a synchronous standby. That wait is never cancelled:
# that would make a commit visible which the standby lacks.
_STANDBY_IS_AWAY = """SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'
    AND query_start < clock_timestamp() - interval '2 seconds' LIMIT 1"""


class Pool:
    def __init__(
        self, address: Address, size: int, connect: Callable[[], Awaitable[Session]]
    ) -> None:
        self.idle: list[Session] = []
        self._connect = connect
        self._address, self._room = address, asyncio.Semaphore(size)

    @contextlib.asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        try:
            async with asyncio.timeout(SILENCE_TIMEOUT):
                await self._room.acquire()
        except TimeoutError:
            raise LedgerError(self._address.explain("it does not keep up")) from None
        try:
            session = self.idle.pop() if self.idle else await self._connect()
            try:
                yield session
            except (Dropped, Silent):
                self.close()  # The idle connections have most likely ended too.
                raise
            finally:
                await self._put_back(session)
        finally:
            self._room.release()

    async def _put_back(self, session: Session) -> None:
        if session.is_held_up and not session.is_closed:
            self.idle.append(session)
            return
        if session.is_in_transaction:
            with contextlib.suppress(LedgerError):
                await session.query("ROLLBACK")
        if session.is_closed or session.is_in_transaction:
            session.close()
        else:
            self.idle.append(session)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


class Postgres:
    death_is_certain = False

    def __init__(self, address: Address, secret: bytes, session: Session) -> None:
        self.secret, self.lease_time = secret, 15.0
        self.on_notification: Callable[[], None] = lambda: None
        self._address = address
        self._writers = Pool(address, 1, self._connect_to_write)
        self._readers = Pool(address, READERS, lambda: Session.open(address))
        self._has_unreplicated_commit = False  # It is visible, but a failover may lose it.
        self._readers.idle.append(session)
        self._lease: Lease | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._clock_name, self._clock_offset = "", 0.0

    @classmethod
    async def open(cls, url: str, *, may_create: bool = True) -> "Postgres":
        address = Address(url, needs_primary=may_create)
        session = await Session.open(address)
        try:
            database = cls(address, await migration.prepare(address, session, may_create), session)
            database._set_clock(*(await session.query(f"SELECT {_READ_CLOCK}"))[0])
            return database
        except BaseException:
            session.close()
            raise

    async def _connect_to_write(self) -> Session:
        session = await Session.open(self._address)
        session.is_standby_away = self._is_standby_away
        session.on_unreplicated = self._note_unreplicated_commit
        return session

    def _note_unreplicated_commit(self) -> None:
        self._has_unreplicated_commit = True

    async def _is_standby_away(self) -> bool:
        async with self._readers.session() as session:
            return bool(await session.query(_STANDBY_IS_AWAY))

    async def write(self, work: Callable[[Connection], T], *, sync: bool) -> T:
        """Every commit is synced, since nodes outlive a crash of the database and rely on them.

        It tries once more if the connection had ended before the commit, or if a statement was
        rejected. Then it sends them one by one, so that the change at fault gets the error.
        """
        try:
            try:
                return await self._write(work, is_careful=False)
            except (Rejected, _Interrupted) as fault:
                return await self._write(work, is_careful=isinstance(fault, Rejected))
        except Busy:
            with contextlib.suppress(LedgerError):
                async with self._writers.session() as session:
                    await session.query(_END_STALLED)
            raise

    async def _write(self, work: Callable[[Connection], T], *, is_careful: bool) -> T:
        """Two round trips, if `work` asks only one query. The first takes the write lock, checks
        the lease and carries that query. The second carries what `work` wrote, and the commit."""
        held, is_committing = self._lease, False
        renewed_at: lease.Moment | None = None
        check = statement(f"SELECT EXISTS ({lease.CHECK}), {_READ_CLOCK}", held and held.node)

        def on_begin(row: Row) -> None:
            nonlocal renewed_at
            is_on_record, started, uptime = row
            self._set_clock(started, uptime)
            if held and not is_on_record:
                held.restart()
                transaction.is_evicted = True
            if held and held.age > held.duration / 2:
                renewed_at = lease.moment()
                transaction.hold_back(lease.TAKE, held.node, held.duration, session.is_pooled)

        try:
            async with self._writers.session() as session:
                transaction = Transaction(session, [*_BEGIN_WRITE, check], on_begin)
                transaction.is_careful = is_careful
                result = await transaction.perform(work)
                await transaction.begin()
                is_committing = True
                await transaction.commit()
                self._has_unreplicated_commit = False
        except LedgerError as fault:
            if is_committing or isinstance(fault, Busy | Rejected):
                raise
            raise (_Interrupted if isinstance(fault, Dropped) else Unstored)(str(fault)) from None
        if held and renewed_at:
            held.renewed(renewed_at)
        return result

    async def read(self, work: Callable[[Connection], T]) -> T:
        if self._has_unreplicated_commit:
            await self.write(lambda _: None, sync=True)  # Waits until the standby has it.
        try:
            return await self._read(work)
        except Dropped:
            return await self._read(work)

    async def _read(self, work: Callable[[Connection], T]) -> T:
        async with self._readers.session() as session:
            return await Transaction(session, _BEGIN_READ).perform(work)

    async def size(self) -> int:
        return await self.read(_size)

    async def scrub(self) -> bool:
        return False

    def clock(self) -> tuple[str, float]:
        return self._clock_name, time.monotonic() + self._clock_offset

    def _set_clock(self, started_at: float, uptime: float) -> None:
        """Replicas share the database's clock. Between writes it runs on this machine's."""
        self._clock_name, self._clock_offset = f"{started_at:.3f}", uptime - time.monotonic()

    def hold(self, node: str) -> None:
        self._address.needs_primary = True
        if self._lease is None:
            self._lease = Lease(node, self.lease_time)
            keeping = self._lease.keep(self._connect_to_write, lambda: self.on_notification())
            self._keeper = asyncio.create_task(keeping)

    def has_held(self, since: float) -> bool:
        return self._lease is not None and self._lease.covers(since)

    @property
    def notifies(self) -> bool:
        return self._lease is not None and self._lease.is_listening

    async def close(self) -> None:
        if self._keeper and self._lease:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
            with contextlib.suppress(LedgerError, TimeoutError):
                async with asyncio.timeout(1), self._writers.session() as session:
                    sql = "DELETE FROM onceward.leases WHERE node = ?1"
                    await session.query(sql, self._lease.node)
        self._writers.close()
        self._readers.close()


class _Interrupted(Unstored):
    """The connection ended. Another may work."""


def _size(connection: Connection) -> int:
    """Files do not shrink as rows go, so live rows are measured: in a large table, a sample."""
    size = 0.0
    for table, weight in [
        ("operations", f"{ROW_SIZE} + {retention.INLINE_BYTES}"),
        ("payloads", "length(body)"),
        ("events", "length(body)"),
    ]:
        sql = f"SELECT pg_relation_size('{table}'), pg_total_relation_size('{table}')"
        ((heap, files),) = connection.rows(sql)
        share = min(2**20 / max(heap, 1), 1)
        sample = f"{table} TABLESAMPLE SYSTEM (?1) REPEATABLE (0)"
        ((live,),) = connection.rows(f"SELECT sum({weight}) FROM {sample}", 100 * share)
        size += (live or 0) if share == 1 else min((live or 0) / share, files)
    return int(size)
