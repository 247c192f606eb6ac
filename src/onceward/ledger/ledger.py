"""The ledger's one interface: read, write in grouped commits, and listen for changes."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, TypeVarTuple

from msgspec import Struct

from onceward.concurrency import report
from onceward.core.operation import Moment, Operation
from onceward.ledger import signals
from onceward.ledger.database import (
    LOOKUPS,
    Busy,
    Connection,
    Database,
    Insisted,
    LedgerError,
    Lookup,
    T,
    Tx,
)
from onceward.world import World

Args = TypeVarTuple("Args")

log = logging.getLogger(__name__)

WRITE_LOCK_TIMEOUT = 5.0  # How long a change waits while another process holds the write lock.
TRIES = 3  # For a change that has nobody to report a failed commit to.
LINGER = 0.002  # How long a change that nobody waits for looks for a commit to share.


class Urgency(IntEnum):
    LATER = 0
    COMMIT = 1
    SYNC = 2


class _Item(Struct):
    change: Callable[..., Any]
    arguments: tuple[Any, ...]
    urgency: Urgency
    give_up_at: float
    done: asyncio.Future[Any] | None
    insisted: Insisted | None = None
    failures: int = 0

    def fail(self, fault: Exception) -> None:
        if self.done is not None and not self.done.done():
            self.done.set_exception(fault)
        elif not isinstance(fault, LedgerError):
            report("A change to the ledger failed", fault)


class _BadItem(Exception):
    pass


class Ledger:
    """A change is a function of a transaction. It may run twice, so it must allow for that.

    Changes take effect in the order they were handed in, whether or not anyone still awaits them.
    """

    def __init__(self, database: Database, world: World) -> None:
        self.database, self.world = database, world
        self.node = world.token(6)
        self.signals = signals.Signals(self.read, database)
        self.on_sync: Callable[[float], None] | None = None  # Told how long each one took.
        self._loop = asyncio.get_running_loop()
        self._queue: list[_Item] = []
        self._committer: asyncio.Task[None] | None = None
        self._enrolment: Callable[[Tx], object] | None = None
        self._is_enrolled = False
        self._linger: asyncio.TimerHandle | None = None
        self._insistences = itertools.count()

    def now(self) -> Moment:
        return Moment(self.world.now(), *self.database.clock())

    def deadline_of(self, operation: Operation) -> float:
        """Its deadline by this process's monotonic clock."""
        return self.world.monotonic() + operation.time_left(self.now())

    async def read(self, query: Callable[[Tx, *Args], T], *arguments: *Args) -> T:
        return await self.database.read(lambda connection: query(self._tx(connection), *arguments))

    def commit(
        self, change: Callable[[Tx, *Args], T], *arguments: *Args, durable: bool = False
    ) -> asyncio.Future[T]:
        """Done once the change would survive a crash of this process, or if `durable`, of the
        machine."""
        return self._submit(change, arguments, durable)

    def defer(self, change: Callable[[Tx, *Args], object], *arguments: *Args) -> None:
        """For a change that nobody waits for, and whose loss breaks no promise."""
        give_up_at = self._loop.time() + 12 * WRITE_LOCK_TIMEOUT
        self._queue.append(_Item(change, arguments, Urgency.LATER, give_up_at, None))
        if self._linger is None:
            self._linger = self._loop.call_later(LINGER, self._stop_lingering)

    def defer_once(self, change: Callable[[Tx, *Args], object], *arguments: *Args) -> None:
        """The same, for a change that must be told when an earlier try may have been stored."""
        self.defer(change, *arguments)
        self._queue[-1].insisted = self._new_insistence()

    def enrol(self, change: Callable[[Tx, *Args], object], *arguments: *Args) -> None:
        """Opens every transaction with `change` until one is stored, and again after an eviction.

        A node may start while the ledger is busy, but must own nothing before others know of it.
        """
        self._enrolment, self._is_enrolled = lambda tx: change(tx, *arguments), False
        self.defer(lambda _: None)

    async def commit_with_retry(
        self, change: Callable[[Tx, *Args], T], *arguments: *Args, durable: bool = False
    ) -> T:
        """Commits a change again and again, until the ledger takes it."""
        delay, insisted = 0.05, self._new_insistence()
        while True:
            try:
                return await self._submit(change, arguments, durable, insisted)
            except LedgerError as fault:
                if not insisted.is_retry:
                    log.warning("%s. Trying again until it works.", fault)
                insisted = Insisted(insisted.name, True)
                await asyncio.sleep(delay)
                delay = min(2 * delay, 1.0)

    async def aclose(self) -> None:
        await self.signals.close()
        give_up_at = self._loop.time() + 1
        self._start()
        while self._committer:  # It may stop short of changes that linger.
            for item in self._queue:
                item.give_up_at = min(item.give_up_at, give_up_at)
            await self._committer
            self._start()
        await self.database.close()

    def _new_insistence(self) -> Insisted:
        return Insisted(f"{self.node} {next(self._insistences)}", False)

    def _tx(self, connection: Connection) -> Tx:
        return Tx(connection, self.node, self.now())

    def _submit(
        self,
        change: Callable[..., T],
        arguments: tuple[Any, ...],
        durable: bool,
        insisted: Insisted | None = None,
    ) -> asyncio.Future[T]:
        urgency = Urgency.SYNC if durable else Urgency.COMMIT
        done: asyncio.Future[T] = self._loop.create_future()
        give_up_at = self._loop.time() + WRITE_LOCK_TIMEOUT
        self._queue.append(_Item(change, arguments, urgency, give_up_at, done, insisted))
        self._start()
        return done

    def _stop_lingering(self) -> None:
        self._linger = None
        self._start()

    def _start(self) -> None:
        if self._committer is None and self._queue:
            self._committer = self._loop.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        """Whatever arrives during one commit shares the next."""
        try:
            while self._queue:
                batch, self._queue = self._queue, []
                await self._commit(batch)
                if self._linger and all(item.urgency is Urgency.LATER for item in self._queue):
                    break
        finally:
            self._committer = None

    async def _commit(self, batch: list[_Item]) -> None:
        topics: dict[str, None] = {}

        def work(connection: Connection) -> list[Any]:
            tx = self._tx(connection)
            tx.topics = topics
            if enrolment and (connection.was_evicted or not self._is_enrolled):
                enrolment(tx)
            results = [_run(item, tx, batch) for item in batch]
            signals.publish(tx)
            return results

        enrolment = self._enrolment
        sync = any(item.urgency is Urgency.SYNC for item in batch)
        on_sync = self.on_sync if sync else None
        began = time.perf_counter() if on_sync else 0
        try:
            results = await self.database.write(work, sync=sync, lookups=_lookups(batch))
        except _BadItem:
            self._queue[:0] = batch
        except Busy as fault:
            await self._wait_for_lock(batch, fault)
        except Exception as fault:
            if isinstance(fault, MemoryError):  # No one change is to blame, so none can be refused.
                report("A commit failed", fault)
            for item in batch:
                item.fail(fault)
                item.failures += 1
                item.insisted = item.insisted and Insisted(item.insisted.name, True)
            self._queue[:0] = [i for i in batch if i.done is None and i.failures < TRIES]
        else:
            if on_sync:
                on_sync(time.perf_counter() - began)
            if enrolment is self._enrolment:
                self._is_enrolled = True
            for item, result in zip(batch, results, strict=True):
                if item.done is not None and not item.done.done():
                    item.done.set_result(result)
        self.signals.wake(topics)  # Even a commit that reports an error may have been stored.

    async def _wait_for_lock(self, batch: list[_Item], fault: Busy) -> None:
        now = self._loop.time()
        self._queue[:0] = [item for item in batch if item.give_up_at > now]
        for item in batch:
            if item.give_up_at <= now:
                item.fail(fault)
        await asyncio.sleep(0.001 + len(batch) / 100_000)


def _lookups(batch: list[_Item]) -> Iterator[Lookup]:
    for item in batch:
        if lookups := LOOKUPS.get(item.change):
            yield from lookups(*item.arguments)


def _run(item: _Item, tx: Tx, batch: list[_Item]) -> Any:
    """One bad item does not fail its batch: it is taken out, and the rest run again."""
    tx.insisted = item.insisted
    try:
        return item.change(tx, *item.arguments)
    except LedgerError:
        raise
    except Exception as fault:
        batch[:] = [other for other in batch if other is not item]
        item.fail(fault)
        raise _BadItem from fault
