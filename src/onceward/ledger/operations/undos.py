"""The link between a write and its undo, and what the ledger keeps so that there can be one."""

from collections.abc import Container, Sequence

import msgspec

from onceward.core.operation import Lock, Operation
from onceward.core.undo import Write
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.protocol.rawjson import plain

# Kinds of payload: what was read before a write, and what must hold before an undo is sent. That is
# its rule's `require`, or else a mark since which no other write may have taken its write's locks.
BEFORE, REQUIREMENT = "before", "requirement"

# A write whose effect may stand, and that is not itself an undo.
MAY_STAND = """effect != 'read' AND undoes IS NULL AND state != 'aborted'
               AND (state != 'failed' OR lost_at IS NOT NULL)"""
_COUNTS = "state NOT IN ('aborted', 'failed')"
_IS_UNDONE = f"id IN (SELECT undoes FROM operations WHERE undoes IS NOT NULL AND {_COUNTS})"
_HOLDS = f"""(locks != '[]' OR parent IS NOT NULL) AND {MAY_STAND} AND attempts > 0
             AND NOT {_IS_UNDONE}"""
# When a write was answered or, if that was lost, sent. Its position would not do, since an approval
# lets later writes pass it. The last term takes out any step of the wall clock since then.
_TIME = """CASE WHEN answered AND lost_at IS NULL THEN updated_at ELSE coalesce(
        (SELECT max(at) FROM history WHERE operation = id AND began IS NOT NULL),
        sent_at, created_at
    ) END + CASE WHEN clock = ?1 THEN ?2 - clock_offset ELSE 0 END"""

Turn = tuple[float, int]
Mark = tuple[int, str, float]  # The latest write's position, a steady clock and its reading.


def of(tx: Tx, write_id: str) -> Operation | None:
    """The undo of a write, unless each has failed. There is one at most."""
    return next(iter(records.select(tx, f"undoes = ?1 AND {_COUNTS}", write_id)), None)


def write(tx: Tx, operation: Operation) -> Write:
    answer = records.with_answer(tx, operation).answer
    result = {"isError": False, **plain(answer.body)} if answer else None
    args, before = (plain(records.payload(tx, operation.id, it)) for it in ("arguments", BEFORE))
    return Write(operation, args, result, before)


def keep_before(tx: Tx, operation_id: str, fencing_token: str, body: bytes) -> Operation | None:
    """It replaces what was read for an attempt that had no effect."""
    operation = records.get(tx, operation_id)
    if operation and operation.is_owned_by(fencing_token):
        records.replace_payload(tx, operation_id, BEFORE, body)
    return operation


def turn(tx: Tx, operation_id: str) -> Turn:
    """Sorts writes in the order in which they took effect."""
    sql = f"SELECT {_TIME}, position FROM operations WHERE id = ?3"
    time, position = tx.row(sql, *_clock(tx), operation_id) or (0, 0)
    return time, position


def _clock(tx: Tx) -> tuple[str, float]:
    return tx.moment.clock, tx.now - tx.moment.uptime


def last_holders(
    tx: Tx, writes: Sequence[Operation], but_for: Container[str]
) -> dict[str, tuple[Turn, Operation]]:
    """For each lock, the last write that took it and still stands, if it came after these began."""
    turns = [turn(tx, each.id) for each in writes if locks_of(tx, each)]
    if not turns:
        return {}
    rows = tx.rows(
        f"""SELECT {_TIME}, position, {records.COLUMNS} FROM operations
            WHERE {_HOLDS} AND {_TIME} >= ?3""",
        *(*_clock(tx), min(turns)[0]),
    )
    holders: dict[str, tuple[Turn, Operation]] = {}
    for time, position, *row in sorted(rows, key=lambda row: row[:2]):
        if (later := records.from_row(tuple(row))).id not in but_for:
            holders |= {lock.name: ((time, position), later) for lock in locks_of(tx, later)}
    return holders


def mark(tx: Tx) -> Mark:
    sql = "SELECT position FROM operations WHERE effect != 'read' ORDER BY position DESC LIMIT 1"
    return (tx.row(sql) or (0,))[0], tx.moment.clock, tx.moment.uptime


def change_since(tx: Tx, write_id: str, mark: Mark) -> str | None:
    """Names a write that took a lock of this one's since the mark, and stands.

    It was admitted since, or else joined the queue late, as one does once it is approved.
    """
    write = records.get(tx, write_id)
    if not (own := {lock.name for lock in locks_of(tx, write)} if write else None):
        return None
    position, clock, uptime = mark
    is_since = "CASE WHEN clock = ?1 THEN updated_at - clock_offset > ?2 ELSE clock = ?3 END"
    late = f"joined_late AND {is_since} AND {_HOLDS}"
    for later in (
        *records.select(tx, f"position > ?1 AND {_HOLDS}", position),
        *records.select(tx, late, clock, uptime, tx.moment.clock),
    ):
        for lock in locks_of(tx, later):
            if lock.name in own and later.id != write_id:
                return has_written(later, lock)
    return None


def change_to_come(tx: Tx, lock: Lock) -> str | None:
    """Names a write or a plan's run in the lock's queue, which would go before an undo."""
    sql = """SELECT operation FROM locks WHERE name = ?1 AND exclusive
             AND (SELECT undoes FROM operations WHERE id = locks.operation) IS NULL
             AND (SELECT is_undo FROM plan_runs WHERE id = locks.operation) IS NOT TRUE
             ORDER BY position LIMIT 1"""
    if not (holder := tx.row(sql, lock.name)):
        return None
    kind = "Operation" if records.get(tx, holder[0]) else "Plan run"
    return f"{kind} {holder[0]} is about to write to {lock.label}"


def has_written(later: Operation, lock: Lock) -> str:
    return f"Operation {later.id} has written to {lock.label} since"


def locks_of(tx: Tx, write: Operation) -> tuple[Lock, ...]:
    """A plan's step also has the locks of its run."""
    of_run = write.parent and tx.row("SELECT locks FROM plan_runs WHERE id = ?1", write.parent)
    return write.locks + (msgspec.json.decode(of_run[0], type=tuple[Lock, ...]) if of_run else ())
