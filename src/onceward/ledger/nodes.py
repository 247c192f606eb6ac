"""The nodes that share a ledger, and the takeover of a dead one's operations."""

import os

from msgspec import structs

from onceward import system
from onceward.core.needs import Need
from onceward.core.operation import (
    ACTIVE,
    AttemptResult,
    Code,
    Operation,
    Pause,
    State,
    Transition,
    give_up,
)
from onceward.ledger import alerts
from onceward.ledger.database import Tx
from onceward.ledger.ledger import Ledger
from onceward.ledger.operations import locks, records, transitions

FORMAT = 2  # The latest that this release knows.

IS_ACTIVE = "state != 'succeeded' AND state IN ('queued', 'waiting', 'running')"
IS_OPEN_RUN = "state IN ('running', 'undoing', 'paused')"
IS_AGENT_AT_WORK = "state != 'finished' AND state IN ('running', 'waiting')"


def register(tx: Tx, role: str, servers: str) -> None:
    tx.run("INSERT INTO node_formats VALUES (?1, ?2) ON CONFLICT DO NOTHING", tx.node, FORMAT)
    tx.run(
        "INSERT INTO nodes VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING",
        *(tx.node, os.getpid(), role, tx.now, servers),
    )


def report(tx: Tx, servers: str) -> None:
    tx.run("UPDATE nodes SET servers = ?2 WHERE id = ?1", tx.node, servers)


def everyone(tx: Tx) -> list[str]:
    return tx.column("SELECT id FROM nodes")


def _gone(tx: Tx) -> list[str]:
    return [node for node in everyone(tx) if node != tx.node and not tx.is_alive(node)]


async def reap(ledger: Ledger) -> None:
    """Takes over from every node that has died, or whose lease has lapsed."""
    for node in await ledger.read(_gone):
        await ledger.commit(_take_over_if_gone, node, ledger.database.death_is_certain)


def _take_over_if_gone(tx: Tx, node: str, is_dead: bool) -> None:
    """Looks again under the write lock: it may have come back, or another node was quicker."""
    if not (tx.row("SELECT 1 FROM nodes WHERE id = ?1", node) and tx.evict(node)):
        return None
    if is_dead:
        return take_over(tx, node, "Onceward was stopped")
    return take_over_in_doubt(tx, node, "Onceward was stopped, or cut off from its ledger")


def take_over_in_doubt(tx: Tx, node: str, reason: str) -> None:
    """For a node that may only be frozen, and could still send what it was about to.

    Its attempts are marked as remote, so that "not found" is believed of them only after `settle`.
    """
    for operation in records.select(tx, f"{IS_ACTIVE} AND owner = ?1", node):
        if operation.may_have_landed:
            processes = f"{operation.processes} {system.REMOTE}"
            records.update(tx, structs.replace(operation, processes=processes))
    take_over(tx, node, reason)


def take_over(tx: Tx, node: str, reason: str) -> None:
    """Frees all that a node owned, and forgets the node. Nothing is sent again here.

    What was running becomes "maybe sent", and what was queued ends, unless another node can pick it
    up. Each operation loses its fencing token, so a node that comes back cannot go on with it.
    """
    for operation in records.select(tx, f"{IS_ACTIVE} AND owner = ?1 ORDER BY position DESC", node):
        tx.signal(records.run_topic(operation.id))
        operation = structs.replace(operation, fencing_token=None)
        if not _can_be_picked_up(operation):
            transitions.abandon(tx, operation, Code.SERVER_UNAVAILABLE, reason, None)
        elif operation.pause is Pause.INPUT:
            orphan = structs.replace(operation, owner=None)
            transitions.step(tx, orphan, Transition(State.RUNNING, reason))
        else:
            records.update(tx, structs.replace(operation, owner=None))
            if operation.state is not State.RUNNING:
                locks.leave(tx, operation.id)
    tx.run(
        """UPDATE operations SET delivery = 'missed'
           WHERE delivery != 'done' AND delivery = 'awaited' AND courier = ?1""",
        node,
    )
    sql = "UPDATE streams SET owner = NULL WHERE owner = ?1 AND NOT finished RETURNING id"
    for stream in tx.column(sql, node):
        tx.signal(stream)
    sql = f"UPDATE plan_runs SET owner = NULL WHERE {IS_OPEN_RUN} AND owner = ?1"
    for run_id, has_locks in tx.rows(f"{sql} RETURNING id, has_locks", node):
        tx.signal(records.run_topic(run_id))
        if not has_locks:  # A run keeps the locks that it holds, but not its place in a queue.
            locks.leave(tx, run_id)
        alerts.add_for_plan(tx, Need.PLAN_ORPHANED, run_id)
    for run_id in tx.column(
        f"SELECT id FROM agent_runs WHERE {IS_AGENT_AT_WORK} AND owner = ?1", node
    ):
        alerts.add_for_agent(tx, Need.AGENT_ORPHANED, run_id)
    tx.run("DELETE FROM nodes WHERE id = ?1", node)


def _can_be_picked_up(operation: Operation) -> bool:
    if operation.stopped_by:
        return False
    if operation.is_in_flight:
        return operation.resume is not None
    return operation.state is State.WAITING or operation.approved


def orphans(tx: Tx) -> list[Operation]:
    return records.select(tx, f"{IS_ACTIVE} AND owner IS NULL ORDER BY position")


def open_runs_called_by(tx: Tx, call: Operation) -> list[str]:
    """A served plan's run has the id of its call for its key."""
    sql = f"SELECT id FROM plan_runs WHERE principal = ?1 AND key = ?2 AND {IS_OPEN_RUN}"
    return tx.column(sql, call.principal, call.id)


def orphaned_runs(tx: Tx) -> list[str]:
    """The runs of plans that could go on, and that no node is at work on."""
    return tx.column(
        f"""SELECT id FROM plan_runs WHERE {IS_OPEN_RUN} AND owner IS NULL AND (state != 'paused'
            OR (SELECT state FROM operations WHERE id = blocker) != 'unknown')"""
    )


def write_behind_reads(tx: Tx) -> list[Operation]:
    """This node's open reads whose record nobody waits for."""
    condition = "owner = ?1 AND effect = 'read' AND key IS NULL"
    return records.select(tx, f"{IS_ACTIVE} AND state = 'running' AND {condition}", tx.node)


def own_work(tx: Tx) -> list[tuple[str, int]]:
    """The id and version of this node's open operations, except its write-behind reads."""
    sql = f"""SELECT id, version FROM operations WHERE {IS_ACTIVE} AND owner = ?1
              AND (effect != 'read' OR key IS NOT NULL OR state != 'running')"""
    return [(operation_id, version) for operation_id, version in tx.rows(sql, tx.node)]


def end_rolled_back(tx: Tx, operation_id: str, version: int) -> Operation | None:
    """For an operation whose ending was lost. Even if it shows as queued, it may have been sent."""
    operation = records.get(tx, operation_id)
    if operation is None or operation.version != version or operation.owner != tx.node:
        return None
    reason = "The ledger lost the record of how it ended"
    attempt = AttemptResult.MAYBE_SENT if operation.is_in_flight else None
    transition = give_up(operation.is_write, Code.LEDGER_UNAVAILABLE, reason, attempt)
    return transitions.step(tx, operation, transition)


def expire_orphan(tx: Tx, operation_id: str) -> None:
    operation = records.get(tx, operation_id)
    if operation and operation.owner is None and operation.state in ACTIVE:
        reason = "Its deadline passed while Onceward was stopped"
        transitions.abandon(tx, operation, Code.DEADLINE_EXCEEDED, reason, None)


def unknown(tx: Tx, server_fingerprint: str) -> list[Operation]:
    condition = "state != 'succeeded' AND state = 'unknown' AND setup = ?1 ORDER BY position"
    return records.select(tx, condition, server_fingerprint)
