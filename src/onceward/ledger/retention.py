"""Forgets what is old, a little at a time, so that calls never wait long behind it.

Each step takes a time and a position, and gives the position to go on from, or None at the end.
"""

from onceward.ledger.database import Tx
from onceward.ledger.nodes import IS_OPEN_RUN

STEP = 100  # Rows to a change.
# A plan's run goes on from its steps' operations and answers, so they stay while it is open.
_SETTLED = f"""state IN ('succeeded', 'failed', 'aborted') AND (parent IS NULL OR parent NOT IN (
    SELECT id FROM plan_runs WHERE {IS_OPEN_RUN}))"""
_NOT_OWED = f"{_SETTLED} AND (delivery = 'done' OR updated_at < ?2)"


def forget_old(tx: Tx, before: float, position: int) -> int | None:
    """Deletes the expired among operations admitted before `before`."""
    rows = tx.rows(
        f"""SELECT position, id, created_at, {_SETTLED} AND updated_at + keep_for < ?1
            FROM operations WHERE position > ?2 ORDER BY position LIMIT {STEP}""",
        tx.now,
        position,
    )
    for _, operation_id, _, is_old in rows:
        if is_old:
            delete(tx, operation_id)
    return rows[-1][0] if len(rows) == STEP and rows[-1][2] < before else None


def drop_payloads(tx: Tx, before: float, position: int) -> int | None:
    """Drops the oldest payloads that nobody is owed, until about a mebibyte is free."""
    rows = tx.rows(
        f"""SELECT payloads.position, operation, kind, length(body), {_NOT_OWED}
            FROM payloads JOIN operations ON id = operation
            WHERE payloads.position > ?1 ORDER BY payloads.position LIMIT {STEP}""",
        position,
        before,
    )
    freed = 0
    for reached, operation_id, kind, size, can_go in rows:
        if can_go:
            tx.run("DELETE FROM payloads WHERE operation = ?1 AND kind = ?2", operation_id, kind)
            if (freed := freed + size) >= 2**20:
                return int(reached)
    return rows[-1][0] if rows else None


def forget_keyless(tx: Tx, before: float, position: int) -> int | None:
    """The last resort for space. Nothing can ask for these operations again."""
    rows = tx.rows(
        f"""SELECT position, id, {_NOT_OWED} AND key IS NULL AND NOT is_task
            FROM operations WHERE position > ?1 ORDER BY position LIMIT {STEP}""",
        position,
        before,
    )
    for _, operation_id, can_go in rows:
        if can_go:
            delete(tx, operation_id)
    return rows[-1][0] if rows else None


def forget_plan_runs(tx: Tx, before: float, position: int) -> int | None:
    """A served plan's key is the id of its call, which may be sent again until it is settled."""
    rows = tx.rows(
        f"""SELECT position, id, created_at,
                   NOT {IS_OPEN_RUN} AND updated_at + keep_for < ?1
                   AND NOT EXISTS (SELECT 1 FROM operations WHERE id = plan_runs.key)
            FROM plan_runs WHERE position > ?2 ORDER BY position LIMIT {STEP}""",
        tx.now,
        position,
    )
    for _, run_id, _, is_old in rows:
        if is_old:
            delete_plan_run(tx, run_id)
    return rows[-1][0] if len(rows) == STEP and rows[-1][2] < before else None


def delete_plan_run(tx: Tx, run_id: str) -> None:
    tx.run("DELETE FROM plan_steps WHERE run = ?1", run_id)
    tx.run("DELETE FROM plan_runs WHERE id = ?1", run_id)


def delete(tx: Tx, operation_id: str) -> None:
    for table in ("history", "payloads", "questions"):
        tx.run(f"DELETE FROM {table} WHERE operation = ?1", operation_id)
    tx.run("DELETE FROM operations WHERE id = ?1", operation_id)
