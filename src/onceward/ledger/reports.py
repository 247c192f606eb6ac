"""What people ask of the ledger. Each query is bounded, so none holds a snapshot for long."""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct

from onceward.core.operation import AttemptResult, Operation, Pause, State
from onceward.ledger import locks, nodes, records
from onceward.ledger.database import Tx


class Entry(Struct, frozen=True):
    """One line of an operation's history."""

    at: float
    state: State
    actor: str
    reason: str
    conflict: bool  # A late answer that contradicts a decision.


class Attempt(Struct):
    number: int
    began_at: float
    ended_at: float | None = None
    result: AttemptResult | None = None


class Report(Struct, frozen=True):
    position: int
    operation: Operation
    payloads: dict[str, Raw]  # By kind: arguments, result, error, late result, late error.


class Node(Struct, frozen=True):
    id: str
    pid: int
    role: str
    started_at: float
    servers: dict[str, str]


def find(tx: Tx, part: str, principal: str | None = None) -> list[Operation]:
    """The operations, five at most, whose id starts or ends with `part`."""
    part = part.strip().lower()
    if not re.fullmatch(r"[0-9a-f-]{1,36}", part):
        return []
    if len(part) == 36:
        found = records.select(tx, "id = ?1", part)
    else:
        ids = "SELECT id FROM operations WHERE id LIKE ?1 OR id LIKE ?2"
        found = records.select(tx, f"id IN ({ids} LIMIT 100)", f"{part}%", f"%{part}")
    return [operation for operation in found if principal in (None, operation.principal)][:5]


def report(tx: Tx, operation_id: str) -> Report | None:
    operation = records.get(tx, operation_id)
    if operation is None:
        return None
    position = tx.column("SELECT position FROM operations WHERE id = ?1", operation_id)[0]
    payloads = tx.rows("SELECT kind, body FROM payloads WHERE operation = ?1", operation_id)
    return Report(position, operation, {kind: Raw(body) for kind, body in payloads})


def latest(
    tx: Tx, states: Sequence[State], limit: int, after: int | None = None
) -> list[tuple[int, str, int]]:
    """The position, id and version of the last operations, or the first ones after a position."""
    condition = (
        f"state IN ({', '.join(repr(State(s).value) for s in states)})" if states else "TRUE"
    )
    if states and State.SUCCEEDED not in states:
        condition += " AND state != 'succeeded'"
    rows = tx.rows(
        f"""SELECT position, id, version FROM operations WHERE {condition} AND position > ?1
            ORDER BY position {"DESC" if after is None else "ASC"} LIMIT ?2""",
        after or 0,
        limit,
    )
    return sorted((position, operation_id, version) for position, operation_id, version in rows)


def for_principal(tx: Tx, principal: str, setups: Sequence[str], limit: int) -> list[Operation]:
    """A caller's operations on some servers: the unsettled ones, then the latest."""
    mine = f"principal = ?1 AND setup IN ({', '.join(f'?{n + 2}' for n in range(len(setups)))})"
    newest = f"ORDER BY position DESC LIMIT {limit:d}"
    unsettled = "state != 'succeeded' AND state IN ('queued', 'waiting', 'running', 'unknown')"
    recent = "position > (SELECT max(position) FROM operations) - 1000"
    found = [
        *records.select(tx, f"{unsettled} AND {mine} {newest}", principal, *setups),
        *records.select(tx, f"{recent} AND {mine} {newest}", principal, *setups),
    ]
    return list({operation.id: operation for operation in found}.values())[:limit]


def tasks(tx: Tx, principal: str, before: str | None, limit: int) -> list[Operation]:
    start = "coalesce((SELECT position FROM operations WHERE id = ?2), 1e18)"
    condition = f"is_task AND principal = ?1 AND position < {start} ORDER BY position DESC LIMIT ?3"
    return records.select(tx, condition, principal, before, limit)


def history(tx: Tx, operation_id: str) -> tuple[list[Entry], list[Attempt]]:
    entries: list[Entry] = []
    attempts: list[Attempt] = []
    for at, state, actor, reason, conflict, began, ended in tx.rows(
        """SELECT at, state, actor, reason, conflict, began, ended FROM history
           WHERE operation = ?1 ORDER BY version""",
        operation_id,
    ):
        entries.append(Entry(at, State(state), actor, reason, bool(conflict)))
        if ended is not None and attempts:
            attempts[-1].ended_at, attempts[-1].result = at, AttemptResult(ended)
        if began is not None:
            attempts.append(Attempt(began, at))
    return entries, attempts


def all_nodes(tx: Tx) -> list[Node]:
    rows = tx.rows("SELECT id, pid, role, started_at, servers FROM nodes ORDER BY started_at")
    return [
        Node(node, pid, role, started_at, msgspec.json.decode(servers))
        for node, pid, role, started_at, servers in rows
    ]


def active(tx: Tx, limit: int) -> list[tuple[Operation, str | None]]:
    """What is queued, waiting or running, each with what it waits for."""
    operations = records.select(tx, f"{nodes.IS_ACTIVE} ORDER BY position LIMIT ?1", limit)
    return [(operation, waits_for(tx, operation)) for operation in operations]


def counts(tx: Tx) -> dict[State, int]:
    """How many operations are in each unsettled state."""
    rows = tx.rows(
        """SELECT state, count(*) FROM operations WHERE state != 'succeeded'
           AND state IN ('queued', 'waiting', 'running', 'unknown') GROUP BY state"""
    )
    return {State(state): count for state, count in rows}


def waits_for(tx: Tx, operation: Operation) -> str | None:
    if operation.pause is Pause.APPROVAL:
        return "Waiting for a person's approval"
    if operation.state is State.WAITING:
        return "Waiting for the caller's input"
    if operation.owner is None:
        return "Waiting for a node that has its server"
    if operation.state is State.RUNNING:
        return None
    obstacle = locks.predecessor_obstacle(tx, operation) or locks.obstacle(tx, operation)
    return obstacle.reason if obstacle else operation.progress or "Waiting for its server"
