"""Reads and writes. As on SQLite, one node writes at a time: it holds an advisory lock.

So every change sees all earlier ones, and positions are in the order of commits.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from onceward.ledger.database import Busy, Connection, LedgerError, Lookup, T, Unstored
from onceward.ledger.postgres import clock, lease, preparing
from onceward.ledger.postgres.address import Address
from onceward.ledger.postgres.clock import Clock
from onceward.ledger.postgres.lease import Lease
from onceward.ledger.postgres.preparing import WRITE_LOCK
from onceward.ledger.postgres.transaction import ABOUT_SERVER, Transaction
from onceward.ledger.postgres.wire import (
    SILENCE_TIMEOUT,
    Dropped,
    Rejected,
    Silent,
    Wire,
    statement,
)

READERS = 3
STALL = 2  # Seconds that a silent node may keep the write lock.
ROW_SIZE = 1000  # About what an operation takes with its history and indexes, without payloads.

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
    statement(_SETTINGS, f"{STALL}s"),
    statement(f"SELECT pg_advisory_xact_lock({WRITE_LOCK})"),
]
# The idle timeout does not run for a node that froze halfway through sending or receiving.
_END_STALLED = f"""SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = 0 AND objid = {WRITE_LOCK} AND granted
    AND datname = current_database() AND state = 'active' AND wait_event_type = 'Client'
    AND query_start < clock_timestamp() - interval '{STALL} seconds'"""
# Such a wait is never cancelled: that would make a commit visible which the standby lacks.
_STANDBY_IS_AWAY = """SELECT 1 FROM pg_stat_activity WHERE wait_event = 'SyncRep'
    AND query_start < clock_timestamp() - interval '2 seconds' LIMIT 1"""


class Pool:
    def __init__(self, address: Address, size: int, connect: Callable[[], Awaitable[Wire]]) -> None:
        self.idle: list[Wire] = []
        self._connect = connect
        self._address, self._room = address, asyncio.Semaphore(size)

    @contextlib.asynccontextmanager
    async def wire(self) -> AsyncIterator[Wire]:
        try:
            async with asyncio.timeout(SILENCE_TIMEOUT):
                await self._room.acquire()
        except TimeoutError:
            raise LedgerError(self._address.explain("it does not keep up")) from None
        try:
            wire = self.idle.pop() if self.idle else await self._connect()
            try:
                yield wire
            except (Dropped, Silent):
                self.close()  # The others have most likely gone the same way.
                raise
            finally:
                await self._put_back(wire)
        finally:
            self._room.release()

    async def _put_back(self, wire: Wire) -> None:
        if wire.is_held_up and not wire.is_closed:
            self.idle.append(wire)
            return
        if wire.is_in_transaction:
            with contextlib.suppress(LedgerError):
                await wire.query("ROLLBACK")
        if wire.is_closed or wire.is_in_transaction:
            wire.close()
        else:
            self.idle.append(wire)

    def close(self) -> None:
        while self.idle:
            self.idle.pop().close()


class Postgres:
    death_is_certain = False

    def __init__(self, address: Address, secret: bytes, wire: Wire) -> None:
        self.secret, self.lease_time = secret, 15.0
        self.on_news: Callable[[], None] = lambda: None
        self._address = address
        self._writers = Pool(address, 1, self._connect_to_write)
        self._readers = Pool(address, READERS, lambda: Wire.open(address))
        self._has_unreplicated_commit = False  # It is visible, but a failover may lose it.
        self._readers.idle.append(wire)
        self._lease: Lease | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._clock = Clock()

    @classmethod
    async def open(cls, url: str, *, may_create: bool = True) -> "Postgres":
        address = Address(url, needs_primary=may_create)
        wire = await Wire.open(address)
        try:
            database = cls(address, await preparing.prepare(address, wire, may_create), wire)
            database._clock.set(*(await wire.query(f"SELECT {clock.READING}"))[0])
            return database
        except BaseException:
            wire.close()
            raise

    async def _connect_to_write(self) -> Wire:
        wire = await Wire.open(self._address)
        wire.is_standby_away = self._is_standby_away
        wire.on_unreplicated = self._note_unreplicated_commit
        return wire

    def _note_unreplicated_commit(self) -> None:
        self._has_unreplicated_commit = True

    async def _is_standby_away(self) -> bool:
        async with self._readers.wire() as wire:
            return bool(await wire.query(_STANDBY_IS_AWAY))

    async def write(
        self, work: Callable[[Connection], T], *, sync: bool, lookups: Iterable[Lookup] = ()
    ) -> T:
        """Every commit is synced: nodes outlive a crash of the database, and rely on them all."""
        try:
            try:
                return await self._write(work, lookups, is_careful=False)
            except (Rejected, _Interrupted) as fault:
                return await self._write(work, (), is_careful=isinstance(fault, Rejected))
        except Busy:
            with contextlib.suppress(LedgerError):
                async with self._writers.wire() as wire:
                    await wire.query(_END_STALLED)
            raise

    async def _write(
        self, work: Callable[[Connection], T], lookups: Iterable[Lookup], *, is_careful: bool
    ) -> T:
        held, is_committing = self._lease, False
        check = statement(f"SELECT EXISTS ({lease.CHECK}), {clock.READING}", held and held.node)
        try:
            async with self._writers.wire() as wire:
                transaction = Transaction(wire, [*_BEGIN_WRITE, check])
                transaction.is_careful = is_careful
                ((is_on_record, started, uptime),) = await transaction.begin(lookups)
                self._clock.set(started, uptime)
                asked_at = lease.moment()
                if held and not is_on_record:
                    held.start_afresh()
                    transaction.was_evicted = True
                due = held if held and held.age > held.duration / 2 else None

                def renew_and_work(connection: Connection) -> T:
                    if due:
                        connection.run(lease.TAKE, due.node, due.duration, wire.is_pooled)
                    return work(connection)

                result = await transaction.perform(renew_and_work)
                is_committing = True
                await transaction.commit()
                self._has_unreplicated_commit = False
        except LedgerError as fault:
            if is_committing or isinstance(fault, Busy | Rejected):
                raise
            raise (_Interrupted if isinstance(fault, Dropped) else Unstored)(str(fault)) from None
        if due:
            due.renewed(asked_at)
        return result

    async def read(self, work: Callable[[Connection], T]) -> T:
        if self._has_unreplicated_commit:
            await self.write(lambda _: None, sync=True)  # Waits until the standby has it.
        try:
            return await self._read(work)
        except Dropped:
            return await self._read(work)

    async def _read(self, work: Callable[[Connection], T]) -> T:
        async with self._readers.wire() as wire:
            return await Transaction(wire, _BEGIN_READ).perform(work)

    async def size(self) -> int:
        return await self.read(_size)

    def clock(self) -> tuple[str, float]:
        return self._clock.read()

    def hold(self, node: str) -> None:
        self._address.needs_primary = True
        if self._lease is None:
            self._lease = Lease(node, self.lease_time)
            keeping = self._lease.keep(self._connect_to_write, lambda: self.on_news())
            self._keeper = asyncio.create_task(keeping)

    def has_held(self, since: float) -> bool:
        return self._lease is not None and self._lease.covers(since)

    @property
    def brings_news(self) -> bool:
        return self._lease is not None and self._lease.is_listening

    async def close(self) -> None:
        if self._keeper and self._lease:
            self._keeper.cancel()
            await asyncio.wait([self._keeper])
            with contextlib.suppress(LedgerError, TimeoutError):
                async with asyncio.timeout(1), self._writers.wire() as wire:
                    sql = "DELETE FROM onceward.leases WHERE node = ?1"
                    await wire.query(sql, self._lease.node)
        self._writers.close()
        self._readers.close()


class _Interrupted(Unstored):
    """The connection ended. Another may work."""


def _size(connection: Connection) -> int:
    """Files do not shrink as rows go, so live rows are measured: in a large table, a sample."""
    size = 0.0
    for table, weight in [
        ("operations", ROW_SIZE),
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
