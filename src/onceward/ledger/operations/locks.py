"""Lock queues, fences and predecessors: everything that decides whose turn it is.

Each lock has a queue, and a call holds the lock when nothing ahead of it conflicts. A fence marks a
declared lock whose last write has an unknown outcome, and refuses writes until that is settled.
"""

from typing import Protocol

from msgspec import Struct

from onceward.core.operation import Code, Lock, Operation, State
from onceward.ledger.database import Tx
from onceward.ledger.operations import records

LOOK_AHEAD = 100_000  # The most operations that `was_overtaken` reads, which bounds its time.
_END = 2**62


class Obstacle(Struct, frozen=True):
    """What keeps a call from being sent. With a code, waiting will not help."""

    reason: str
    code: Code | None = None


class Holder(Protocol):
    """Whatever stands in a lock's queue: an operation, or the run of a plan."""

    @property
    def id(self) -> str: ...

    @property
    def locks(self) -> tuple[Lock, ...]: ...

    @property
    def is_write(self) -> bool: ...


def join(tx: Tx, operation: Holder) -> None:
    """Joins all its queues in one commit. So two calls stand in the same order in every queue that
    they share, and neither can wait for the other in a cycle."""
    for lock in operation.locks:
        tx.run(
            """INSERT INTO locks (name, operation, exclusive) VALUES (?1, ?2, ?3)
               ON CONFLICT DO NOTHING""",
            lock.name,
            operation.id,
            operation.is_write,
        )


def obstacle(tx: Tx, operation: Holder) -> Obstacle | None:
    """None if the operation, which has joined its queues, now holds all its locks."""
    for lock in operation.locks:
        sql = "SELECT operation FROM fences WHERE name = ?1 AND operation != ?2"
        if lock.declared and operation.is_write and (fence := tx.row(sql, lock.name, operation.id)):
            reason = (
                f"The outcome of operation {fence[0]}, an earlier write to {lock.label}, is "
                "unknown, and must be settled first"
            )
            return Obstacle(reason, Code.RESOURCE_IN_DOUBT)
    conflicts = "" if operation.is_write else "AND exclusive"
    for lock in operation.locks:
        first = tx.row(
            f"""SELECT operation FROM locks WHERE name = ?1 {conflicts}
                AND position < (SELECT position FROM locks WHERE name = ?1 AND operation = ?2)
                ORDER BY position LIMIT 1""",
            lock.name,
            operation.id,
        )
        if first:
            is_run = tx.row("SELECT 1 FROM plan_runs WHERE id = ?1", first[0])
            holder = f"{'plan run' if is_run else 'operation'} {first[0]}"
            return Obstacle(f"Waiting for {lock.label}, behind {holder}")
    return None


def note_late_joiner(tx: Tx, operation: Operation) -> None:
    """For a write that joins its queues after its admission, as one does once it is approved."""
    if operation.locks and operation.is_write:
        tx.run("UPDATE operations SET joined_late = TRUE WHERE id = ?1", operation.id)


def was_overtaken(tx: Tx, operation: Operation) -> bool:
    """Whether another write has taken one of its locks since it ended.

    A stale answer must then not be replayed. This is rarely asked, so it searches, and ordinary
    calls record nothing for it. The other write was either admitted later, or was admitted earlier
    and joined the queue late. One that is aborted or queued has overwritten nothing.
    """
    nearest = f"""SELECT effect, attempts, state, lost_at, updated_at, clock, clock_offset, locks
        FROM operations
        WHERE {{}} (SELECT position FROM operations WHERE id = ?1) ORDER BY position {{}}
        LIMIT {LOOK_AHEAD}"""
    ended = operation.updated_at, operation.clock, operation.updated_at - operation.clock_offset
    return any(
        tx.row(
            f"""SELECT 1 FROM ({others}) AS others
                WHERE effect != 'read' AND attempts > 0 AND locks LIKE ?2
                AND (state NOT IN ('queued', 'aborted') OR lost_at IS NOT NULL) AND CASE
                    WHEN clock = ?4 THEN updated_at - clock_offset >= ?5 ELSE updated_at >= ?3 END
                LIMIT 1""",
            *(operation.id, f"%{lock.name}%", *ended),
        )
        for lock in operation.locks
        for others in (
            nearest.format("position >", "ASC"),
            nearest.format("joined_late AND position <", "DESC"),
        )
    )


def leave(tx: Tx, holder_id: str) -> None:
    """Leaves its queues, and wakes only those whose turn may have come."""
    contended = tx.rows(
        """SELECT name, position, exclusive FROM locks AS mine WHERE operation = ?1
           AND EXISTS (SELECT 1 FROM locks WHERE name = mine.name AND position > mine.position)""",
        holder_id,
    )
    tx.run("DELETE FROM locks WHERE operation = ?1", holder_id)
    for name, position, exclusive in contended:
        for successor in _successors(tx, name, position, exclusive):
            tx.signal(records.run_topic(successor))


def _successors(tx: Tx, name: str, position: int, exclusive: bool) -> list[str]:
    first = "SELECT position, operation FROM locks WHERE name = ?1 {} ORDER BY position LIMIT 1"
    head = tx.row(first.format(""), name)
    if head is None:
        return []
    writer = tx.row(first.format("AND exclusive"), name)
    if head == writer:
        return [head[1]] if head[0] > position else []
    sql = "SELECT operation FROM locks WHERE name = ?1 AND position > ?2 AND position < ?3"
    return tx.column(sql, name, position, writer[0] if writer else _END) if exclusive else []


def fence(tx: Tx, operation: Operation) -> None:
    for name in (lock.name for lock in operation.locks if lock.declared):
        tx.run("INSERT INTO fences VALUES (?1, ?2) ON CONFLICT DO NOTHING", name, operation.id)
        for writer in tx.column("SELECT operation FROM locks WHERE name = ?1 AND exclusive", name):
            tx.signal(records.run_topic(writer))


def unfence(tx: Tx, operation: Operation) -> None:
    tx.run("DELETE FROM fences WHERE operation = ?1", operation.id)


def predecessor_obstacle(tx: Tx, operation: Operation) -> Obstacle | None:
    """None once every key in `onceward/after` has succeeded."""
    waiting = None
    for key in operation.after:
        sql = "SELECT state FROM operations WHERE principal = ?1 AND key = ?2"
        state = next(iter(tx.column(sql, operation.principal, key)), "not here yet")
        if state in (State.FAILED, State.ABORTED):
            reason = f"It was to follow the call with key {key!r}, which is {state}"
            return Obstacle(reason, Code.PREDECESSOR_FAILED)
        if state != State.SUCCEEDED:
            waiting = waiting or Obstacle(
                f"Waiting for the call with key {key!r}, which is {state}"
            )
    return waiting


def closes_cycle(tx: Tx, operation: Operation) -> bool:
    seen, keys = set(operation.after), list(operation.after)
    while keys and operation.key is not None:
        if (key := keys.pop()) == operation.key:
            return True
        earlier = records.by_key(tx, operation.principal, key)
        if earlier and earlier.state in (State.QUEUED, State.WAITING):
            keys += [key for key in earlier.after if key not in seen]
            seen.update(earlier.after)
    return False
