"""Puts back the record of a write that the ledger has lost, as a failover or a restore can."""

from msgspec import structs

from onceward.core.operation import Delivery, Operation, Transition
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets, locks, records

_PUT_BACK = "The ledger lost its record, and its node put it back"


def is_lost(known: Operation, stored: Operation | None) -> bool:
    """Whether the ledger has less of a write than `known`, which its owner saw committed."""
    if stored is None or not known.is_write:
        return stored is None
    if stored.fencing_token == known.fencing_token:
        return stored.version < known.version
    # Another node has since acted on the older record. What it sent or stored must be kept.
    return stored.attempts < known.attempts and not (stored.may_have_landed or stored.answered)


def put_back(tx: Tx, known: Operation) -> Operation | None:
    """Records a write again as its owner knows it, so that a retry finds it and does not run.

    Gives the operation as it now stands. It has no key if a retry took that while it was missing.
    """
    stored = records.get(tx, known.id)
    if not is_lost(known, stored):
        return stored
    kept = stored.version if stored else 0
    # Whether its caller still waits was lost too. If in doubt, a retry gets the stored answer.
    version = max(kept, known.version) + 1
    operation = structs.replace(known, version=version, delivery=Delivery.MISSED)
    if stored:
        operation = structs.replace(operation, key=stored.key)
        records.redescribe(tx, operation)
        records.update(tx, operation)
    else:
        if known.key is not None and records.by_key(tx, known.principal, known.key):
            operation = structs.replace(operation, key=None)
        records.insert(tx, operation)
        budgets.spend_again(tx, operation)
    for number in range(kept + 1, version):  # Fill the gap, since every version must have an entry.
        entry = structs.replace(operation, version=number)
        records.add_history(tx, entry, Transition(known.state, "This entry was lost"), None)
    records.add_history(tx, operation, Transition(known.state, _PUT_BACK), None, conflict=True)
    locks.unfence(tx, operation)
    if operation.is_in_flight:
        locks.join(tx, operation)
    return operation
