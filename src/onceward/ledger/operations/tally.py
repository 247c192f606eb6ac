"""Counts how often each write was asked for again, and not sent again."""

import asyncio

from onceward.ledger.database import Tx
from onceward.ledger.ledger import Ledger

KEEP_FOR = 1.0  # Counts gather in memory, so that a replay writes nothing and waits for no disk.

_ADD = "UPDATE operations SET repeats = repeats + ?2, repeated_at = ?3 WHERE id = ?1"


class Tally:
    """The figure is for people, and no promise rests on it: a crash loses the last second."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._unstored: dict[str, tuple[int, float]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, operation_id: str) -> None:
        count, _ = self._unstored.get(operation_id, (0, 0))
        self._unstored[operation_id] = count + 1, self._ledger.world.now()
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(KEEP_FOR, self.store)

    def store(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._ledger.defer(_add, self._unstored)
            self._unstored, self._timer = {}, None


def _add(tx: Tx, counts: dict[str, tuple[int, float]]) -> None:
    for operation_id, (count, at) in counts.items():
        tx.run(_ADD, operation_id, count, at)


def repeats(tx: Tx, operation_id: str) -> tuple[int, float | None]:
    """How many there were, and when the last came."""
    sql = "SELECT repeats, repeated_at FROM operations WHERE id = ?1"
    count, at = tx.row(sql, operation_id) or (0, None)
    return count, at
