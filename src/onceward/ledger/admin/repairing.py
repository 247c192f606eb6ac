"""Frees what `checking` finds stuck. Unlike the other jobs here, it is an ordinary change.

It settles no write: what may have been sent becomes or stays `unknown`.
"""

from msgspec import Struct

from onceward.ledger import nodes
from onceward.ledger.admin import checking
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks, records

RULES = frozenset({"doubt", "owners", "locks", "stale_fences", "missing_fences"})
UNSAFE_WITH = frozenset({"schema", "database", "secret", "operations"})


class Repair(Struct):
    rule: str
    subject: str  # The id of an operation, or of a plan's run.
    action: str
    is_mended: bool = True


def repair(tx: Tx) -> list[Repair]:
    # Doubt comes first, or the fences of a write that has lost its doubt would look stale.
    return [*_restore_doubt(tx), *_take_over(tx), *_release_locks(tx), *_mend_fences(tx)]


def _restore_doubt(tx: Tx) -> list[Repair]:
    sql = """UPDATE operations SET lost_at = ?1
             WHERE state = 'unknown' AND effect != 'read' AND lost_at IS NULL RETURNING id"""
    return [Repair("doubt", found, "Put it back in doubt") for found in tx.column(sql, tx.now)]


def _take_over(tx: Tx) -> list[Repair]:
    work = tx.rows(f"SELECT id, owner FROM {checking.UNOWNED_WORK}")
    repairs = []
    for node in sorted({owner for _, owner in work}):
        if is_gone := tx.evict(node):
            nodes.take_over_in_doubt(tx, node, "Onceward was stopped")
            action = f"Took it from node {node}, which is gone"
        else:
            action = f"Left it to node {node}, which may be alive"
        repairs += [Repair("owners", id_, action, is_gone) for id_, owner in work if owner == node]
    return repairs


def _release_locks(tx: Tx) -> list[Repair]:
    holders = tx.column(f"SELECT DISTINCT operation FROM {checking.STALE_LOCKS}")
    for holder in holders:
        locks.leave(tx, holder)
    return [Repair("locks", holder, "Released its locks") for holder in holders]


def _mend_fences(tx: Tx) -> list[Repair]:
    stale = tx.column(f"SELECT DISTINCT operation FROM {checking.STALE_FENCES}")
    for operation_id in stale:
        tx.run("DELETE FROM fences WHERE operation = ?1", operation_id)
    missing = list(checking.unfenced(tx.rows))
    for operation_id in missing:
        if operation := records.get(tx, operation_id):
            locks.fence(tx, operation)
    return [
        *(Repair("stale_fences", found, "Freed its resources") for found in stale),
        *(Repair("missing_fences", found, "Put its resources back in doubt") for found in missing),
    ]
