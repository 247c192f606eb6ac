"""What is unsettled in the whole ledger. Each query walks a bounded stretch of one small index."""

from msgspec import Struct

from onceward.core.operation import State
from onceward.ledger.database import Tx

MOST = 10_000  # Where a count stops.


class Unsettled(Struct, frozen=True):
    counts: dict[State, int]
    oldest_unknown_age: float  # 0 if there is none.


def measure(tx: Tx) -> Unsettled:
    states = State.QUEUED, State.WAITING, State.RUNNING, State.UNKNOWN
    counts = {
        state: tx.column(f"SELECT count(*) FROM (SELECT 1 {_first(MOST, state)}) AS found")[0]
        for state in states
    }
    oldest = tx.row(f"SELECT created_at {_first(1, State.UNKNOWN)}")
    return Unsettled(counts, max(tx.now - oldest[0], 0) if oldest else 0)


def _first(count: int, state: State) -> str:
    condition = f"state != 'succeeded' AND state = '{state}'"  # As the partial index has it.
    return f"FROM operations WHERE {condition} ORDER BY position LIMIT {count}"
