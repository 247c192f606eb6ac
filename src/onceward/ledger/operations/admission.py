"""Admits a call: finds the operation that it repeats, or records a new one."""

from functools import partial

from msgspec import Struct, structs

from onceward.core import holds, repeats
from onceward.core.budgets import Claim
from onceward.core.operation import ACTIVE, HOLDS, Code, Operation, State, Transition, apply
from onceward.core.repeats import Verdict
from onceward.ledger.database import Tx
from onceward.ledger.operations import (
    budgets,
    delivery,
    holding,
    locks,
    notices,
    records,
    transitions,
    undos,
)
from onceward.ledger.operations.holding import Care, Hearing
from onceward.ledger.operations.records import Stored

STEP_KEY = "plan/"  # The run's id follows.

_NOT_ITS_KEY = Transition(State.ABORTED, "Its key is that of a plan's step", Code.INVALID_ARGUMENTS)
_STALE_STEP = Transition(State.ABORTED, "Its plan's run was taken over", Code.CANCELLED)
# A node in one of these roles has a single caller, on its own stdin, and servers of its own.
_ON_STDIO = "SELECT count(*) FROM nodes WHERE id IN (?1, ?2) AND role IN ('serve', 'wrap')"


class AdmitRequest(Struct, frozen=True, gc=False):
    operation: Operation  # Queued, and not yet in the ledger.
    arguments: bytes
    repeat_window: float
    joins_queues: bool
    # Its first step, if known: a refusal, or its first attempt should no lock be in the way.
    first: Transition | None
    waited: float = 0.0  # Since the call arrived.
    care: Care | None = None
    claims: tuple[Claim, ...] = ()  # On its budgets.
    requirement: bytes | None = None  # An undo's, as JSON.
    replaces: str | None = None  # A poll's: the key of the one before it.


def admit(tx: Tx, request: AdmitRequest) -> tuple[Verdict, Stored]:
    """Gives the verdict on a call, with the operation that it now is or that it repeats.

    It looks for an earlier operation and records the new one under one hold of the write lock. So
    of two equal calls that race, on any nodes, only the first is told to run.
    """
    call = request.operation
    duplicates = _duplicates(tx, call)
    verdict, earlier = _judge(tx, call, duplicates, request.repeat_window, request.waited)
    if verdict is Verdict.RUN and call.parent and not _has_plan_run(tx, call.parent):
        return verdict, Stored(apply(call, _STALE_STEP, tx.moment))  # The key stays the owner's.
    if verdict is Verdict.RUN and not call.parent and _is_key_of_a_step(tx, call):
        return verdict, Stored(apply(call, _NOT_ITS_KEY, tx.moment))
    if verdict is Verdict.RUN and (duplicates or request.care):
        return _hold_or_record(tx, request, duplicates, earlier)
    if verdict is Verdict.RUN:
        return verdict, Stored(record(tx, request, earlier))
    if call.tool_use and verdict is not Verdict.AWAIT_DELIVERY:
        holding.share_tool_use(tx, call, earlier)
    if verdict is Verdict.REPLAY:
        delivery.claim(tx, earlier)
        return verdict, records.with_answer(tx, earlier)
    return verdict, Stored(earlier)


def _hold_or_record(
    tx: Tx, request: AdmitRequest, duplicates: list[Operation], reopened: Operation
) -> tuple[Verdict, Stored]:
    """For a write that is no retry, as far as its key or its digests can tell."""
    call, first, window = request.operation, request.first, request.repeat_window
    if first and first.state is State.ABORTED and first.code not in HOLDS:  # It is refused anyway.
        return Verdict.RUN, Stored(record(tx, request, reopened))
    hearing = Hearing(tx, call, request.care, window, request.waited)
    for foreign in (each for each in duplicates if not holds.may_answer(each, call)):
        verdict, _ = _judge_without_key(tx, call, [foreign], window, request.waited)
        if verdict is Verdict.AWAIT_DELIVERY:
            return verdict, Stored(foreign)
        if verdict is not Verdict.RUN:
            hearing.consider_identical(foreign)
    hearing.look_further()
    if hearing.like_unknown:
        return Verdict.LIKE_UNKNOWN, Stored(hearing.like_unknown)
    if hearing.must_wait:
        return Verdict.AWAIT_DELIVERY, Stored(call)
    request = structs.replace(request, first=hearing.hold(request.arguments, first))
    hearing.store(operation := record(tx, request, reopened))
    return Verdict.RUN, Stored(operation)


def note(tx: Tx, request: AdmitRequest) -> None:
    """Records a read that did not wait to be admitted, unless an earlier try already has."""
    if records.get(tx, request.operation.id) is None:
        admit(tx, request)


def as_repeat(tx: Tx, call: Operation, repeat_window: float) -> tuple[Verdict, Stored] | None:
    """Judges a call that could not be admitted, by reading alone. None unless it is a repeat."""
    verdict, earlier = _judge(tx, call, _duplicates(tx, call), repeat_window)
    # Its own admission may have been stored after all. That is about to be withdrawn.
    is_its_own = earlier.fencing_token == call.fencing_token
    if verdict in (Verdict.RUN, Verdict.AWAIT_DELIVERY) or is_its_own:
        return None
    return verdict, records.with_answer(tx, earlier)


def foresee(tx: Tx, call: Operation, repeat_window: float) -> Verdict:
    """What `admit` would say now."""
    return _judge(tx, call, _duplicates(tx, call), repeat_window)[0]


def _has_plan_run(tx: Tx, run_id: str) -> bool:
    """A node that was frozen may go on with a plan that another has taken over and undone."""
    sql = "SELECT 1 FROM plan_runs WHERE id = ?1 AND owner = ?2"
    return tx.row(sql, run_id, tx.node) is not None


def _is_key_of_a_step(tx: Tx, call: Operation) -> bool:
    """Only under a run that exists, so a program's own keys may still start with `plan/`."""
    if call.key is None or not call.key.startswith(STEP_KEY):
        return False
    sql = "SELECT 1 FROM plan_runs WHERE id = ?1 AND principal = ?2"
    return tx.row(sql, call.key.split("/")[1], call.principal) is not None


def _judge(
    tx: Tx, call: Operation, duplicates: list[Operation], repeat_window: float, waited: float = 0.0
) -> tuple[Verdict, Operation]:
    if call.undoes and (earlier := undos.of(tx, call.undoes)):
        return repeats.judge_certain_repeat(earlier), earlier
    if call.key is not None:
        earlier = records.by_key(tx, call.principal, call.key)
        return (repeats.judge_by_key(call, earlier), earlier) if earlier else (Verdict.RUN, call)
    for twin in holding.by_tool_use(tx, call):
        if (verdict := repeats.judge_by_tool_use(twin)) is not Verdict.RUN:
            return verdict, twin
    own = [each for each in duplicates if holds.may_answer(each, call)]
    return _judge_without_key(tx, call, own, repeat_window, waited)


def _judge_without_key(
    tx: Tx, call: Operation, duplicates: list[Operation], repeat_window: float, waited: float
) -> tuple[Verdict, Operation]:
    return repeats.judge_without_key(
        call,
        duplicates,
        now=tx.moment,
        repeat_window=repeat_window,
        overtaken=partial(locks.was_overtaken, tx),
        waited=waited,
        is_another_callers=partial(_is_another_callers, tx, call),
    )


def _is_another_callers(tx: Tx, call: Operation, earlier: Operation) -> bool:
    if holds.are_apart(call, earlier):
        return True
    may_differ = call.listener is not None or not earlier.fits(call.credentials)
    return may_differ and tx.column(_ON_STDIO, tx.node, earlier.delivery_node) == [2]


def _duplicates(tx: Tx, call: Operation) -> list[Operation]:
    if call.key is not None or not call.is_write:
        return []
    return delivery.as_it_is(tx, records.undelivered(tx, call.dedup_key))


def record(tx: Tx, request: AdmitRequest, earlier: Operation) -> Operation:
    """Stores a call that is to run. `earlier` is the aborted operation of its key, or itself."""
    operation = request.operation
    is_new = earlier is operation
    if not is_new:
        operation = _reopen(tx, operation, earlier)
    if is_new or records.payload(tx, operation.id, "arguments") is None:
        records.add_payload(tx, operation.id, "arguments", request.arguments)
    if request.requirement:
        records.replace_payload(tx, operation.id, undos.REQUIREMENT, request.requirement)
    if is_new and (undone := operation.undoes and records.get(tx, operation.undoes)):
        # If the undo were forgotten first, its write could be undone again.
        operation = structs.replace(operation, keep_for=max(operation.keep_for, undone.keep_for))
    if is_new and request.replaces:
        operation = _in_place_of(tx, operation, request.replaces)
    first = _first_step(tx, operation, request)
    if request.claims and not (first and first.state is State.ABORTED):
        paid = budgets.spend(tx, operation, request.claims)
        operation, first = (operation, paid) if isinstance(paid, Transition) else (paid, first)
        if not is_new:
            records.update(tx, operation)
    if not is_new:
        return transitions.step(tx, operation, first) if first else operation
    operation = (
        apply(operation, first, tx.moment) if first else structs.replace(operation, version=1)
    )
    records.insert(tx, operation)
    records.add_history(tx, operation, first or Transition(State.QUEUED, "Admitted"), None)
    if operation.state is State.ABORTED and operation.locks:
        locks.leave(tx, operation.id)
    return operation


def _in_place_of(tx: Tx, poll: Operation, key: str) -> Operation:
    """Forgets the poll before, in the commit that admits this one, so that no stop leaves both."""
    earlier = records.by_key(tx, poll.principal, key)
    if earlier is None or earlier.state in ACTIVE:
        return poll
    records.delete(tx, earlier.id)
    return structs.replace(poll, created_at=earlier.created_at)  # Its deadline counts from then.


def _reopen(tx: Tx, call: Operation, earlier: Operation) -> Operation:
    kept = {name: getattr(earlier, name) for name in ("id", "created_at", "version", "attempts")}
    aborted = structs.replace(call, state=earlier.state, **kept)
    records.redescribe(tx, aborted)
    if call.digest != earlier.digest:
        records.forget_arguments(tx, aborted)
    locks.note_late_joiner(tx, aborted)
    return transitions.step(tx, aborted, Transition(State.QUEUED, "The same key came again"))


def _first_step(tx: Tx, operation: Operation, request: AdmitRequest) -> Transition | None:
    first = request.first
    if first and first.state is State.ABORTED:
        return first
    if operation.after and locks.closes_cycle(tx, operation):
        reason = "Its onceward/after keys form a cycle, so it could never run"
        return Transition(State.ABORTED, reason, Code.PREDECESSOR_FAILED)
    if request.joins_queues and operation.locks:
        locks.join(tx, operation)
        if obstacle := locks.obstacle(tx, operation):
            return (
                Transition(State.ABORTED, obstacle.reason, obstacle.code) if obstacle.code else None
            )
    return first


def withdraw(tx: Tx, call: Operation, reason: str) -> None:
    """Undoes an admission that its caller gave up on, in case it was stored all the same."""
    stored = records.by_key(tx, call.principal, call.key) if call.key else records.get(tx, call.id)
    if stored and call.fencing_token and stored.is_owned_by(call.fencing_token):
        transition = Transition(State.ABORTED, reason, Code.LEDGER_UNAVAILABLE)
        transitions.advance(tx, stored.id, call.fencing_token, transition)
    elif stored and stored.code in HOLDS:
        notices.missed(tx, stored.id, "")
