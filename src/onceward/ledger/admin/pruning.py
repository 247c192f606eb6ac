"""Forgets settled work when an operator asks, in short changes, while gateways go on."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from onceward.ledger import retention
from onceward.ledger.database import Row, Tx
from onceward.ledger.ledger import Ledger
from onceward.ledger.nodes import IS_OPEN_RUN
from onceward.ledger.operations import records
from onceward.ledger.runs import agent_runs

STEP = 200  # Rows to a change.

_IS_SETTLED = "state IN ('succeeded', 'failed', 'aborted')"
_IS_OLD = f"coalesce(updated_at < ?2, {retention.HAS_EXPIRED})"
_IS_OLD_RUN = "coalesce(updated_at < ?2, updated_at + keep_for < ?1)"
# An open run needs its calls in order to go on, and a retry needs an answer that was missed.
_IS_SPARE = f"""{_IS_SETTLED} AND (delivery = 'done' OR {retention.HAS_EXPIRED})
    AND NOT EXISTS (SELECT 1 FROM plan_runs WHERE {IS_OPEN_RUN}
                    AND (id = operations.parent OR key = operations.id))
    AND NOT EXISTS (SELECT 1 FROM agent_runs WHERE state != 'finished'
                    AND id = substr(operations.key, 7, 36))"""  # After "agent/".


class Order(NamedTuple):
    before: float | None  # None leaves it to each one's own retention.
    is_dry_run: bool


# A step is given the place to go on from. It gives the next, or None at the end, and its counts.
Progress = tuple[int | str | None, Counter[str]]


async def prune(ledger: Ledger, order: Order) -> Counter[str]:
    """Counts `operations`, `keys`, `plan_runs` and `agent_runs`, and the old ones `kept`."""
    total: Counter[str] = Counter()
    steps: list[tuple[Callable[..., Progress], int | str | None]]
    steps = [(_operations, 0), (_plan_runs, 0), (_agent_runs, "")]
    for step, place in steps:
        while place is not None:
            if order.is_dry_run:
                place, counts = await ledger.read(step, order, place)
            else:
                place, counts = await ledger.commit(step, order, place)
                await asyncio.sleep(0.003)  # Other nodes need the write lock too.
            total += counts
    return total


def _operations(tx: Tx, order: Order, position: int) -> Progress:
    def select(condition: str, place: int | str) -> Sequence[Row]:
        sql = f"""SELECT position, id, principal, key, undoes, {_IS_OLD}, {_IS_SPARE}
                  FROM operations WHERE {condition}"""
        return tx.rows(sql, *retention.window(tx, order.before, place))

    def can_go(row: Row) -> bool:
        """An undo stays for as long as its write does, which could otherwise be undone again."""
        _, _, principal, key, undoes, is_old, is_spare = row
        is_free = is_old and is_spare and (principal, key) not in awaited
        return bool(is_free) and (not undoes or all(map(can_go, select("id = ?3", undoes))))

    rows = select(f"position > ?3 ORDER BY position LIMIT {STEP}", position)
    awaited, counts = _predecessors(tx), Counter[str]()
    for row in rows:
        _, operation_id, _, key, _, is_old, _ = row
        if can_go(row):
            counts.update(operations=1, keys=int(key is not None))
            if not order.is_dry_run:
                records.delete(tx, operation_id)
        elif is_old:
            counts.update(kept=1)
    return rows[-1][0] if rows else None, counts


def _predecessors(tx: Tx) -> set[tuple[str, str]]:
    """The keys that unsettled calls are to follow."""
    sql = """SELECT principal, after FROM operations WHERE state != 'succeeded' AND after != '[]'
             AND state IN ('queued', 'waiting', 'running', 'unknown')"""
    return {(who, key) for who, after in tx.rows(sql) for key in msgspec.json.decode(after)}


def _plan_runs(tx: Tx, order: Order, position: int) -> Progress:
    """A served plan's key is the id of its call, so the run stays for as long as that does."""
    rows = tx.rows(
        f"""SELECT position, id, {_IS_OLD_RUN} AND state IN ('succeeded', 'failed', 'cancelled')
                AND NOT EXISTS (SELECT 1 FROM operations WHERE id = run.key
                                AND NOT ({_IS_OLD} AND {_IS_SPARE}))
            FROM plan_runs AS run WHERE position > ?3 ORDER BY position LIMIT {STEP}""",
        *retention.window(tx, order.before, position),
    )
    old = [run_id for _, run_id, can_go in rows if can_go]
    for run_id in () if order.is_dry_run else old:
        retention.delete_plan_run(tx, run_id)
    return rows[-1][0] if rows else None, Counter(plan_runs=len(old))


def _agent_runs(tx: Tx, order: Order, last_id: str) -> Progress:
    old = tx.column(
        f"""SELECT id FROM agent_runs WHERE {_IS_OLD_RUN} AND state = 'finished' AND id > ?3
            ORDER BY id LIMIT {STEP}""",
        *(tx.now, order.before, last_id),
    )
    for run_id in () if order.is_dry_run else old:
        agent_runs.delete(tx, run_id)
    return old[-1] if old else None, Counter(agent_runs=len(old))
