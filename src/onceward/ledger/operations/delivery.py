"""Records whether a write's answer reached a caller.

Without a key, that is what tells a retry from a new call with the same arguments.
"""

from msgspec import structs

from onceward.core.operation import Delivery, Operation
from onceward.ledger.database import Tx
from onceward.ledger.operations import notices

# The old value is a parameter, or PostgreSQL could choose to scan the index `undelivered`.
_END_WAIT = "UPDATE operations SET delivery = ?2 WHERE id = ?1 AND delivery = ?3"
_CLAIM = """UPDATE operations SET delivery = 'awaited', courier = ?2, claimed_at = ?3
       WHERE id = ?1 AND delivery != 'done' AND state != 'unknown'"""


def as_it_is(tx: Tx, writes: list[Operation]) -> list[Operation]:
    """A dead node delivers nothing, although its rows say "awaited" until it is taken over."""
    awaited = [each for each in writes if each.delivery is Delivery.AWAITED]
    others = dict.fromkeys(each.delivery_node for each in awaited)
    dead = [node for node in others if node and node != tx.node and not tx.is_present(node)]
    lost = {each.id for each in awaited if each.delivery_node in dead}
    return [
        structs.replace(each, delivery=Delivery.MISSED) if each.id in lost else each
        for each in writes
    ]


def claim(tx: Tx, operation: Operation) -> None:
    """A caller has come for an answer that an earlier one missed."""
    tx.run(_CLAIM, operation.id, tx.node, operation.time_at(tx.moment))


def delivered(tx: Tx, operation_id: str) -> None:
    """The answer was written out to a caller who still waited for it."""
    tx.run(_END_WAIT, operation_id, "done", "awaited")


def replayed(tx: Tx, operation_id: str) -> None:
    """The caller resumed its stream, and read the answer there."""
    tx.run("UPDATE operations SET delivery = 'done' WHERE id = ?1", operation_id)


def missed(tx: Tx, operation_id: str) -> None:
    """The caller left before the answer was written out."""
    tx.run(_END_WAIT, operation_id, "missed", "awaited")


def crossed(tx: Tx, operation_id: str, was_hold: bool = False) -> None:
    """The answer was written out, but its caller had already timed out."""
    sql = "UPDATE operations SET delivery = 'missed' WHERE id = ?1 AND state != 'aborted'"
    tx.run(sql, operation_id)
    notices.forget(tx, operation_id, was_hold)
