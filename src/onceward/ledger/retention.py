"""Forgets what is old, a little at a time, so that calls never wait long behind it.

Each step takes a time and a position, and gives the position to go on from, or None at the end.
"""

from onceward.ledger.database import Row, Tx
from onceward.ledger.nodes import IS_OPEN_RUN
from onceward.ledger.operations import records

STEP = 100  # Rows to a change.
# A plan's run goes on from its steps' operations and answers, so they stay while it is open.
_SETTLED = f"""state IN ('succeeded', 'failed', 'aborted') AND (parent IS NULL OR parent NOT IN (
    SELECT id FROM plan_runs WHERE {IS_OPEN_RUN}))"""
# `Operation.time_at` as SQL, for a query whose parameters are those of `window`.
_NOW = "CASE WHEN clock = ?4 THEN ?5 + clock_offset ELSE ?1 END"
HAS_EXPIRED = f"updated_at + keep_for < {_NOW}"
# Its caller has the answer, or the time for a retry without a key has passed.
_NOT_OWED = f"{_SETTLED} AND (delivery = 'done' OR updated_at + ?1 - ?2 < {_NOW})"
INLINE_BYTES = "coalesce(length(inline_arguments), 0) + coalesce(length(inline_result), 0)"
# Setting the position makes SQLite delete the row and insert it again. Only then does it merge
# pages that have become half empty, and so free some.
_DROP_INLINE = """UPDATE operations SET inline_arguments = NULL, inline_result = NULL,
                  position = position WHERE id = ?1"""


def window(tx: Tx, before: float | None, position: int | str) -> Row:
    """The parameters of a step's query: past `position`, and older than `before`."""
    return tx.now, before, position, tx.moment.clock, tx.moment.uptime


def forget_old(tx: Tx, before: float, position: int) -> int | None:
    """Deletes the expired among operations admitted before `before`."""
    rows = tx.rows(
        f"""SELECT position, id, created_at < ?2, {_SETTLED} AND {HAS_EXPIRED}
            FROM operations WHERE position > ?3 ORDER BY position LIMIT {STEP}""",
        *window(tx, before, position),
    )
    for _, operation_id, _, is_old in rows:
        if is_old:
            records.delete(tx, operation_id)
    return rows[-1][0] if len(rows) == STEP and rows[-1][2] else None


def drop_payloads(tx: Tx, before: float, position: int) -> int | None:
    """Drops the oldest payloads that nobody is owed, until about a mebibyte is free."""
    rows = tx.rows(
        f"""SELECT position, id, {_NOT_OWED},
                   {INLINE_BYTES},
                   (SELECT sum(length(body)) FROM payloads WHERE operation = id)
            FROM operations WHERE position > ?3 ORDER BY position LIMIT {STEP}""",
        *window(tx, before, position),
    )
    freed = 0
    for reached, operation_id, can_go, inline, apart in rows:
        if can_go and inline:
            tx.run(_DROP_INLINE, operation_id)
        if can_go and apart:
            tx.run("DELETE FROM payloads WHERE operation = ?1", operation_id)
            if (freed := freed + apart) >= 2**20:
                return int(reached)
    return rows[-1][0] if rows else None


def forget_keyless(tx: Tx, before: float, position: int) -> int | None:
    """The last resort for space: deletes settled operations that no retry or task can name."""
    rows = tx.rows(
        f"""SELECT position, id, {_NOT_OWED} AND key IS NULL AND NOT is_task
            FROM operations WHERE position > ?3 ORDER BY position LIMIT {STEP}""",
        *window(tx, before, position),
    )
    for _, operation_id, can_go in rows:
        if can_go:
            records.delete(tx, operation_id)
    return rows[-1][0] if rows else None


def forget_plan_runs(tx: Tx, before: float, position: int) -> int | None:
    """A served plan's key is the id of its call, which may be sent again until it is settled.

    A run also stays for as long as its steps do, whose age no step of the wall clock can change.
    """
    rows = tx.rows(
        f"""SELECT position, id, created_at,
                   NOT {IS_OPEN_RUN} AND updated_at + keep_for < ?1
                   AND NOT EXISTS (SELECT 1 FROM operations WHERE id = plan_runs.key)
                   AND NOT {has_calls("plan")}
            FROM plan_runs WHERE position > ?2 ORDER BY position LIMIT {STEP}""",
        tx.now,
        position,
    )
    for _, run_id, _, is_old in rows:
        if is_old:
            delete_plan_run(tx, run_id)
    return rows[-1][0] if len(rows) == STEP and rows[-1][2] < before else None


def has_calls(kind: str) -> str:
    """SQL for whether a row of `plan_runs` or `agent_runs` has an operation, found by its key."""
    prefix = f"'{kind}/' || {kind}_runs.id"
    return f"""EXISTS (SELECT 1 FROM operations WHERE principal = {kind}_runs.principal
                       AND key > {prefix} || '/' AND key < {prefix} || '0')"""


def delete_plan_run(tx: Tx, run_id: str) -> None:
    tx.run("DELETE FROM plan_steps WHERE run = ?1", run_id)
    tx.run("DELETE FROM plan_runs WHERE id = ?1", run_id)
