"""The link between a write and its undo, and what the ledger keeps so that there can be one."""

from collections.abc import Container, Sequence

from onceward.core.operation import Operation
from onceward.core.undo import Write
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.protocol.rawjson import plain

# Kinds of payload: what was read before a write, and what must hold before an undo is sent.
BEFORE, REQUIREMENT = "before", "requirement"

# A write whose effect may stand, and that is not itself an undo.
MAY_STAND = """effect != 'read' AND undoes IS NULL AND state != 'aborted'
               AND (state != 'failed' OR lost_at IS NOT NULL)"""
_COUNTS = "state NOT IN ('aborted', 'failed')"
# When a write was answered or, if that was lost, sent. Its position would not do, since an approval
# lets later writes pass it. The last term takes out any step of the wall clock since then.
_TIME = """CASE WHEN answered AND lost_at IS NULL THEN updated_at ELSE coalesce(
        (SELECT max(at) FROM history WHERE operation = id AND began IS NOT NULL),
        sent_at, created_at
    ) END + CASE WHEN clock = ?1 THEN ?2 - clock_offset ELSE 0 END"""

Turn = tuple[float, int]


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
) -> dict[str, tuple[Turn, str]]:
    """For each lock, the last write that took it and still stands, if it came after these began."""
    turns = [turn(tx, each.id) for each in writes if each.locks]
    if not turns:
        return {}
    rows = tx.rows(
        f"""SELECT {_TIME}, position, {records.COLUMNS} FROM operations
            WHERE locks != '[]' AND {MAY_STAND} AND attempts > 0 AND {_TIME} >= ?3
            AND id NOT IN (SELECT undoes FROM operations WHERE undoes IS NOT NULL AND {_COUNTS})""",
        *(*_clock(tx), min(turns)[0]),
    )
    holders: dict[str, tuple[Turn, str]] = {}
    for time, position, *row in sorted(rows, key=lambda row: row[:2]):
        if (later := records.from_row(tuple(row))).id not in but_for:
            holders |= {lock.name: ((time, position), later.id) for lock in later.locks}
    return holders
