"""Every change of an operation's state. Each reads the row, checks it, and only then writes."""

from collections.abc import Callable

from msgspec import Raw, structs

from onceward import system
from onceward.core import approvers, needs
from onceward.core.approvers import Approvers
from onceward.core.operation import (
    ACTIVE,
    ANSWERED,
    AttemptResult,
    Code,
    Delivery,
    Operation,
    Pause,
    State,
    Transition,
    apply,
    as_it_ends,
    give_up,
)
from onceward.ledger import alerts
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets, locks, losses, public, records
from onceward.protocol import rawjson
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import encode


def step(tx: Tx, before: Operation, transition: Transition, actor: str | None = None) -> Operation:
    """Stores one transition. The row, its history entry, its locks and its fences change together.

    `before` must have been read in this transaction, or another node's change could be overwritten.
    """
    transition = as_it_ends(before, transition)
    after = apply(before, transition, tx.moment)
    if transition.result:
        records.replace_payload(
            tx, after.id, records.RECOVERED_RESULT, encode(transition.result.body)
        )
    records.update(tx, after)
    records.add_history(tx, after, transition, actor)
    if after.locks:
        _settle_locks(tx, before, after)
    if after.spent and after.state is State.ABORTED:
        budgets.give_back(tx, after)
    if need := needs.of_operation(after):
        alerts.add(tx, need, after.id, public.of_operation(after))
    return after


def _settle_locks(tx: Tx, before: Operation, after: Operation) -> None:
    if after.state not in ACTIVE or after.pause is Pause.APPROVAL:
        locks.leave(tx, after.id)
    if after.state is State.UNKNOWN:
        locks.fence(tx, after)
    elif before.lost_at is not None and (after.lost_at is None or after.failed_in_doubt):
        locks.unfence(tx, after)


def advance(
    tx: Tx,
    operation_id: str,
    fencing_token: str,
    transition: Transition,
    known: Operation | None = None,
) -> Operation | None:
    """Stores a transition of the operation's owner, and gives the operation as it now stands.

    The owner may have been cancelled or taken over a moment ago without knowing it. Its fencing
    token then no longer matches, nothing is stored, and what it gets back is someone else's. It
    gets None if the record is missing, or is older than `known`, which the owner saw committed.
    """
    operation = records.get(tx, operation_id)
    if known and losses.is_lost(known, operation):
        return None
    if operation and transition.error:
        operation = _keep_error(tx, operation, transition.error)
        # An error that shows there was no effect counts late too, unless another attempt followed.
        is_latest = known and known.attempts == operation.attempts
        if transition.answer is transition.error and is_latest and operation.state is State.UNKNOWN:
            return step(tx, operation, transition)
    if (
        operation is None
        or not operation.is_owned_by(fencing_token)
        or operation.state is transition.state
    ):
        return operation
    if not operation.is_in_flight:
        transition = structs.replace(transition, attempt=None)
    if (
        transition.state is State.ABORTED
        and operation.lost_at is not None
        and not transition.cleared
    ):
        transition = give_up(True, Code.OUTCOME_UNKNOWN, transition.reason, transition.attempt)
    return step(tx, operation, transition)


def _keep_error(tx: Tx, operation: Operation, error: Answer) -> Operation:
    """The server may have passed the write on, so from now on its own end proves nothing."""
    records.replace_payload(tx, operation.id, records.KEPT_ERROR, encode(error.body))
    if system.REMOTE not in operation.processes.split():
        operation = structs.replace(operation, processes=f"{operation.processes} {system.REMOTE}")
        records.update(tx, operation)
    return operation


def join_queues(tx: Tx, operation_id: str, fencing_token: str) -> Operation | None:
    operation = records.get(tx, operation_id)
    if operation and operation.is_owned_by(fencing_token):
        locks.join(tx, operation)
        locks.note_late_joiner(tx, operation)
    return operation


def record_answer(
    tx: Tx,
    operation_id: str,
    fencing_token: str,
    transition: Transition,
    kind: str,
    body: bytes,
    known: Operation | None,
) -> Operation | None:
    """Stores the server's answer, and gives the operation as `advance` does.

    An answer is the truth about an attempt, so it is stored even if its node was taken over while
    it waited. It is stored only once, although a commit that reported an error is tried again.
    """
    operation = records.get(tx, operation_id)
    if known and losses.is_lost(known, operation):
        return None
    if operation is None or (operation.answered and operation.fencing_token == fencing_token):
        return operation
    if not operation.is_owned_by(fencing_token):
        was_resent = known and known.attempts < operation.attempts and not operation.answered
        if was_resent and transition.state is State.FAILED:  # It says nothing of the later attempt.
            error = Answer(rawjson.members(Raw(body)), kind == "error")
            return _keep_error(tx, operation, error)
        return _record_late_answer(tx, operation, fencing_token, transition, kind, body)
    if operation.state is State.WAITING:
        operation = step(
            tx, operation, Transition(State.RUNNING, "The server withdrew its question")
        )
    elif operation.state is State.QUEUED:  # A read does not wait for this step to be stored.
        operation = step(tx, operation, Transition(State.RUNNING, "Sent", process=""))
    records.add_payload(tx, operation_id, kind, body)
    return step(tx, structs.replace(operation, answered=True), transition)


def _record_late_answer(
    tx: Tx, before: Operation, fencing_token: str, transition: Transition, kind: str, body: bytes
) -> Operation:
    """Stores the answer to an attempt that others had given up on.

    What the server says outranks what a person or a reconcile read concluded. So this is the only
    change that can move an operation out of a final state, and it marks that as a conflict.
    """
    if before.answered:
        after = structs.replace(before, version=before.version + 1)
        kind, reason = f"late {kind}", f"Another attempt's answer came late: {transition.state}"
    else:
        in_doubt = structs.replace(
            before, state=State.UNKNOWN, answered=True, fencing_token=fencing_token
        )
        after, reason = apply(in_doubt, transition, tx.moment), "The server's answer came late"
        if before.state not in ANSWERED or before.state is not after.state:
            after = structs.replace(after, delivery=Delivery.MISSED)
    was_decided = before.lost_at is None and (
        before.state not in ACTIVE or before.fencing_token != fencing_token
    )
    conflict = was_decided and before.state is not transition.state
    if conflict:
        reason += f", and contradicts what was recorded: {before.state}"
    records.add_payload(tx, before.id, kind, body)
    records.update(tx, after)
    records.add_history(
        tx, after, structs.replace(transition, reason=reason), None, conflict=conflict
    )
    _settle_locks(tx, before, after)
    if before.state is State.ABORTED:
        budgets.spend_again(tx, after)
    tx.signal(records.run_topic(before.id))
    return after


def settle(
    tx: Tx, judged: Operation, transition: Transition, actor: str | None
) -> Operation | None:
    """Settles an unknown operation. None if it has changed since it was judged, as a late answer
    or another attempt would change it."""
    operation = records.get(tx, judged.id)
    if operation is None or operation.version != judged.version:
        return None
    return step(tx, operation, transition, actor) if operation.state is State.UNKNOWN else None


def take(tx: Tx, seen: Operation, fencing_token: str, time_left: float) -> Operation | None:
    """Makes this node the owner of an operation that has none. None if another was quicker."""
    operation = records.get(tx, seen.id)
    if operation and operation.is_owned_by(fencing_token):
        return operation
    if operation is None or operation.owner is not None or operation.version != seen.version:
        return None
    operation = structs.replace(
        operation, owner=tx.node, fencing_token=fencing_token, stopped_by=None
    )
    if operation.state in ACTIVE:
        records.update(tx, operation)
        return operation
    deadline_at = operation.time_at(tx.moment) + time_left
    operation = structs.replace(operation, deadline_at=deadline_at, resume=None)
    return step(tx, operation, Transition(State.QUEUED, "It is safe to repeat, and a caller waits"))


def request_stop(tx: Tx, operation_id: str, actor: str) -> Operation | None:
    """Cancels a call. If an attempt is in flight, only its owner can do that, and is told to."""
    operation = records.get(tx, operation_id)
    if operation is None or operation.state not in ACTIVE:
        return operation
    operation = structs.replace(operation, stopped_by=actor)
    tx.signal(records.run_topic(operation_id))
    if operation.owner and operation.is_in_flight:
        records.update(tx, operation)
        return operation
    return abandon(tx, operation, Code.CANCELLED, f"Cancelled by {actor}", actor)


def abandon(tx: Tx, operation: Operation, code: Code, reason: str, actor: str | None) -> Operation:
    """Ends an operation from outside, knowing only what its record says."""
    attempt = AttemptResult.MAYBE_SENT if operation.is_in_flight else None
    return step(tx, operation, give_up(operation.may_have_landed, code, reason, attempt), actor)


def decide_approval(
    tx: Tx, operation_id: str, approved: bool, actor: str, note: str
) -> Operation | None:
    """None unless the operation was waiting for approval."""
    operation = records.get(tx, operation_id)
    if operation is None or operation.pause is not Pause.APPROVAL:
        return None
    tx.signal(records.run_topic(operation_id))
    reason = f"{'Approved' if approved else 'Denied'} by {actor}" + (f": {note}" if note else "")
    if not approved:
        return abandon(tx, operation, Code.DENIED, reason, actor)
    operation, refusal = budgets.spend_anew(tx, operation)
    if refusal:
        return abandon(tx, operation, Code.BUDGET_EXCEEDED, f"{reason}, too late. {refusal}", actor)
    return step(
        tx, structs.replace(operation, approved=True), Transition(State.QUEUED, reason), actor
    )


def checkpoint(
    tx: Tx, operation_id: str, fencing_token: str, resume: str | None, progress: str | None
) -> None:
    sql = "UPDATE operations SET resume = ?3, progress = ?4 WHERE id = ?1 AND run = ?2"
    tx.run(sql, operation_id, fencing_token, resume, progress)


def set_approvers(tx: Tx, operation_id: str, fencing_token: str, listed: str | None) -> None:
    sql = "UPDATE operations SET approvers = ?3 WHERE id = ?1 AND run = ?2"
    tx.run(sql, operation_id, fencing_token, listed)


def follow_approvers(tx: Tx, fingerprint: str, of_tool: Callable[[str], Approvers | None]) -> None:
    """Gives a server's undecided calls the approvers that are now configured, whoever owns them."""
    undecided = "state != 'succeeded' AND state IN ('waiting', 'unknown') AND setup = ?1"
    for operation in records.select(tx, undecided, fingerprint):
        if (listed := approvers.renewed(operation, of_tool(operation.tool))) != operation.approvers:
            tx.run("UPDATE operations SET approvers = ?2 WHERE id = ?1", operation.id, listed)


def make_task(tx: Tx, operation_id: str) -> None:
    tx.run("UPDATE operations SET is_task = TRUE WHERE id = ?1", operation_id)
