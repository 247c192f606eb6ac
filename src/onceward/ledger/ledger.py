"""The ledger's one interface: read, write in grouped commits, and listen for changes."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Callable
from operator import attrgetter
from typing import TypeVarTuple

from onceward.concurrency import report
from onceward.core.operation import Moment, Operation
from onceward.ledger import signals
from onceward.ledger.database import Busy, Connection, Database, LedgerError, T, Tx
from onceward.ledger.operations import batch
from onceward.ledger.operations.batch import BadChange, Change
from onceward.world import World

Args = TypeVarTuple("Args")

log = logging.getLogger(__name__)

WRITE_LOCK_TIMEOUT = 5.0  # How long a change waits while another process holds the write lock.
DEFERRED_TRIES = 3  # A deferred change has nobody to report a failed commit to.
GATHER_FOR = 0.005  # The longest that a busy node puts a commit off, to make it larger.
LONE = 2  # One caller has at most this many changes in a batch: a delivery, and its next call.
LINGER = 0.002  # How long a deferred change waits for a commit to share.

_is_durable = attrgetter("is_durable")


class Ledger:
    """Group commit: whatever changes arrive during one commit share the next.

    A change is a function of a transaction. It may run twice, so it must allow for that. Changes
    take effect whether or not anyone still awaits them, and in the order they were handed in,
    except as operations/batch.py describes.
    """

    def __init__(self, database: Database, world: World) -> None:
        self.database, self.world = database, world
        self.node = world.token(6)
        self.signals = signals.Signals(self.read, database)
        self.on_sync: Callable[[float], None] | None = None  # Told how long each one took.
        self._loop = asyncio.get_running_loop()
        self._queue: list[Change] = []
        self._is_awaited = False  # Someone waits for a change in the queue.
        self._committer: asyncio.Task[None] | None = None
        self._enrolment: Callable[[Tx], object] | None = None
        self._is_enrolled = False
        self._linger: asyncio.TimerHandle | None = None
        self._closes_at = math.inf
        self._is_busy = False  # The latest batch was more than one caller's.
        self._change_numbers = itertools.count()

    def now(self) -> Moment:
        return Moment(self.world.now(), *self.database.clock())

    def deadline_of(self, operation: Operation) -> float:
        """Its deadline by this process's monotonic clock."""
        return self.world.monotonic() + operation.time_left(self.now())

    async def read(self, query: Callable[[Tx, *Args], T], *arguments: *Args) -> T:
        return await self.database.read(
            lambda connection: query(Tx(connection, self.node, self.now()), *arguments)
        )

    def commit(
        self, change: Callable[[Tx, *Args], T], *arguments: *Args, durable: bool = False
    ) -> asyncio.Future[T]:
        """Done once the change would survive a crash of this process, or if `durable`, of the
        machine."""
        loop = self._loop
        done: asyncio.Future[T] = loop.create_future()
        give_up_at = loop.time() + WRITE_LOCK_TIMEOUT
        self._queue.append(Change(change, arguments, give_up_at, done, durable))
        self._is_awaited = True
        if self._committer is None:
            self._start()
        return done

    def defer(self, change: Callable[[Tx, *Args], object], *arguments: *Args) -> None:
        """For a change that nobody waits for, and whose loss breaks no promise."""
        self._queue.append(Change(change, arguments, self._loop.time() + 12 * WRITE_LOCK_TIMEOUT))
        if self._linger is None and self._committer is None:
            self._linger = self._loop.call_later(LINGER, self._start)

    def defer_once(self, change: Callable[[Tx, *Args], object], *arguments: *Args) -> None:
        """The same, for a change that must recognise an earlier try of its own."""
        self.defer(change, *arguments)
        self._queue[-1].number = next(self._change_numbers)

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
        number, failures, delay = next(self._change_numbers), 0, 0.05
        while True:
            done: asyncio.Future[T] = self._loop.create_future()
            until = self._loop.time() + WRITE_LOCK_TIMEOUT
            self._queue.append(Change(change, arguments, until, done, durable, number, failures))
            self._is_awaited = True
            if self._committer is None:
                self._start()
            try:
                return await done
            except LedgerError as fault:
                if not failures:
                    log.warning("%s. Trying again until it works.", fault)
                failures += 1
                await asyncio.sleep(delay)
                delay = min(2 * delay, 1.0)

    async def aclose(self) -> None:
        await self.signals.close()
        self._closes_at = self._loop.time() + 1
        self._start()
        while self._committer:  # It stops when only deferred changes are left.
            await self._committer
            self._start()
        await self.database.close()

    def _start(self) -> None:
        if self._linger:
            self._linger.cancel()
            self._linger = None
        if self._committer is None and self._queue:
            self._committer = self._loop.create_task(self._commit_all())

    async def _commit_all(self) -> None:
        """Commits until nobody waits. Deferred changes then linger for the next commit.

        A caller's next write usually follows its last answer at once. If the delivery of that
        answer had a commit of its own, the write would have to wait for it.
        """
        try:
            while True:
                if self._is_busy or len(self._queue) > LONE:
                    await self._gather()
                changes, self._queue, self._is_awaited = self._queue, [], False
                if again := await self._commit(changes):
                    self._queue[:0] = again
                elif not self._is_awaited:
                    break
        finally:
            self._committer = None
        if self._queue:
            self._linger = self._loop.call_later(LINGER, self._start)

    async def _gather(self) -> None:
        """Lets the loop hand in what it is at work on, since one large commit costs less than two.

        That takes two quiet turns: one in which a socket is read, and one for the task it starts.
        """
        give_up_at, quiet = self._loop.time() + GATHER_FOR, 0
        while quiet < 2 and self._loop.time() < give_up_at:
            size = len(self._queue)
            await asyncio.sleep(0)
            quiet = quiet + 1 if len(self._queue) == size else 0
        self._is_busy = len(self._queue) > LONE

    async def _commit(self, changes: list[Change]) -> list[Change]:
        """One transaction. Gives the changes that are to be tried again."""
        topics: dict[str, None] = {}

        def work(connection: Connection) -> None:
            def begin() -> Tx:
                was_evicted = connection.was_evicted()
                tx = Tx(connection, self.node, self.now())
                tx.topics = topics
                if enrolment and (was_evicted or not self._is_enrolled):
                    enrolment(tx)
                return tx

            signals.publish(batch.run(changes, connection, begin))

        enrolment, again = self._enrolment, []
        sync = any(map(_is_durable, changes))
        on_sync = self.on_sync if sync else None
        began = time.perf_counter() if on_sync else 0
        try:
            await self.database.write(work, sync=sync)
        except BadChange as bad:
            again = _without_culprit(changes, bad)
        except Busy as fault:
            again = await self._wait_for_lock(changes, fault)
        except Exception as fault:
            if isinstance(fault, MemoryError):  # No one change is to blame, so none can be refused.
                report("A commit failed", fault)
            for change in changes:
                _fail(change, fault)
                change.failures += 1
            again = [c for c in changes if c.done is None and c.failures < DEFERRED_TRIES]
        else:
            if on_sync:
                on_sync(time.perf_counter() - began)
            if enrolment is self._enrolment:
                self._is_enrolled = True
            for change in changes:
                if change.done is not None and not change.done.done():
                    change.done.set_result(change.result)
        self.signals.wake(topics)  # Even a commit that reports an error may have been stored.
        return again

    async def _wait_for_lock(self, changes: list[Change], fault: Busy) -> list[Change]:
        now = self._loop.time()
        for change in changes:
            change.give_up_at = min(change.give_up_at, self._closes_at)
            if change.give_up_at <= now:
                _fail(change, fault)
        await asyncio.sleep(0.001 + len(changes) / 100_000)
        return [change for change in changes if change.give_up_at > now]


def _without_culprit(changes: list[Change], bad: BadChange) -> list[Change]:
    """One bad change does not fail its batch. If it is not known which, each runs alone next."""
    if bad.culprit is None:
        for change in changes:
            change.runs_alone = True
        return changes
    _fail(bad.culprit, bad.fault)
    return [change for change in changes if change is not bad.culprit]


def _fail(change: Change, fault: Exception) -> None:
    if change.done is not None and not change.done.done():
        change.done.set_exception(fault)
    elif not isinstance(fault, LedgerError):
        report("A change to the ledger failed", fault)
