"""Wakes those who wait for a change, whichever node made it.

Each commit lists the topics that it touched in one row of `signals`, which the other nodes poll. A
signal carries no data: whoever is woken reads the ledger again.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from onceward.concurrency import Wakeup
from onceward.ledger.database import Database, LedgerError, Tx

Callback = Callable[[], None]

EAGER_POLL = 0.008  # While somebody waits for another node.
IDLE_POLL = 0.1
PAUSE = 0.002  # The least time between polls, however often the database notifies.
KEPT = 2000  # Rows that a trigger keeps. A node that falls further behind wakes all its listeners.


def publish(tx: Tx) -> None:
    if tx.topics:
        tx.run("INSERT INTO signals (node, topics) VALUES (?1, ?2)", tx.node, " ".join(tx.topics))


def _latest(tx: Tx) -> int:
    return int(tx.column("SELECT coalesce(max(position), 0) FROM signals")[0])


def _since(tx: Tx, position: int) -> tuple[int, list[str] | None]:
    """The latest position, and other nodes' topics up to it, or None if some may be gone."""
    latest = _latest(tx)
    if not 0 <= latest - position < KEPT:
        return latest, None
    sql = "SELECT topics FROM signals WHERE position > ?1 AND node != ?2"
    return latest, " ".join(tx.column(sql, position, tx.node) if latest > position else ()).split()


class Signals:
    def __init__(self, read: Callable[..., Awaitable[Any]], database: Database) -> None:
        self._read, self._database = read, database
        database.on_notification = self._on_notification
        self._hurry = Wakeup()
        self._listeners: dict[str, list[Callback]] = {}
        self.owners: dict[str, Callback] = {}  # One more listener for a topic: its execution.
        self._waiters = 0
        self._poller: asyncio.Task[None] | None = None

    @property
    def awaited(self) -> bool:
        return self._waiters > 0

    async def start(self) -> None:
        self._poller = asyncio.create_task(self._poll(await self._read(_latest)))

    async def close(self) -> None:
        if self._poller:
            self._poller.cancel()
            await asyncio.wait([self._poller])

    def listen(self, topic: str, callback: Callback) -> None:
        """Listen first and look second, or a change between the two goes unheard."""
        self._listeners.setdefault(topic, []).append(callback)

    def unlisten(self, topic: str, callback: Callback) -> None:
        callbacks = self._listeners[topic]
        callbacks.remove(callback)
        if not callbacks:
            del self._listeners[topic]

    @contextlib.contextmanager
    def listening(self, topics: Sequence[str], callback: Callback) -> Iterator[None]:
        for topic in topics:
            self.listen(topic, callback)
        try:
            yield
        finally:
            for topic in topics:
                self.unlisten(topic, callback)

    @contextlib.contextmanager
    def awaiting(self, topics: Sequence[str], callback: Callback) -> Iterator[None]:
        """Listens, and meanwhile looks for other nodes' changes often."""
        self._waiters += 1
        self._hurry.wake()
        try:
            with self.listening(topics, callback):
                yield
        finally:
            self._waiters -= 1

    def wake(self, topics: Iterable[str]) -> None:
        for topic in topics:
            if topic in self.owners:
                self.owners[topic]()
            if topic in self._listeners:
                for callback in list(self._listeners[topic]):
                    callback()

    def _on_notification(self) -> None:
        if self._waiters:
            self._hurry.wake()

    async def _poll(self, position: int) -> None:
        has_failed = False
        while True:
            if self._database.notifies:
                await asyncio.sleep(PAUSE)
                await self._hurry.wait(IDLE_POLL)
            elif self._waiters:
                await asyncio.sleep(EAGER_POLL)
            else:
                await self._hurry.wait(IDLE_POLL)
            try:
                position, topics = await self._read(_since, position)
            except LedgerError:
                has_failed = True
            else:  # An outage may have been a failover, which can undo changes without a signal.
                self.wake(
                    [*(self._listeners | self.owners)] if topics is None or has_failed else topics
                )
                has_failed = False
