"""Tells a retry from a new call."""

from collections.abc import Callable, Iterable
from enum import IntEnum

from onceward.core.operation import ACTIVE, Delivery, Moment, Operation, State

PARALLEL_BATCH = 2.0  # Identical calls this close together were sent together, on purpose.
DELIVERY_TIMEOUT = 5.0  # An answer that takes longer to write out counts as missed.


class Verdict(IntEnum):
    """What becomes of a new call. Among several earlier ones, the highest verdict decides."""

    RUN = 0
    JOIN = 1
    AWAIT_DELIVERY = 2
    REPLAY = 3
    IN_DOUBT = 4
    KEY_REUSED = 5


def judge_by_key(call: Operation, earlier: Operation) -> Verdict:
    if earlier.digest != call.digest:
        return Verdict.KEY_REUSED
    if earlier.state in ACTIVE:
        return Verdict.JOIN
    if earlier.state is State.ABORTED:
        return Verdict.RUN
    return Verdict.IN_DOUBT if earlier.state is State.UNKNOWN else Verdict.REPLAY


def judge_without_key(
    call: Operation,
    duplicates: Iterable[Operation],
    *,
    now: Moment,
    repeat_window: float,
    overtaken: Callable[[Operation], bool],
) -> tuple[Verdict, Operation]:
    """The guard: did the caller receive the outcome of an earlier, identical write?

    `overtaken` says whether a later write took one of a duplicate's locks.
    """

    def judge(duplicate: Operation) -> Verdict:
        duplicate_now = duplicate.time_at(now)
        age = duplicate_now - duplicate.updated_at
        if duplicate.state is State.UNKNOWN:
            return Verdict.IN_DOUBT
        if duplicate.state in ACTIVE:
            is_fresh = (
                duplicate.state is State.RUNNING
                and duplicate.attempts == 1
                and age < PARALLEL_BATCH
            )
            return (
                Verdict.RUN if is_fresh and duplicate.delivery is Delivery.AWAITED else Verdict.JOIN
            )
        if duplicate.state is State.ABORTED or duplicate.delivery is Delivery.DONE:
            return Verdict.RUN
        on_its_way_for = min(age, duplicate_now - duplicate.claimed_at)
        if duplicate.delivery is Delivery.AWAITED and on_its_way_for < DELIVERY_TIMEOUT:
            # A call waits only for earlier ones, or a busy caller would wait for ever. And one that
            # came with no time left does not wait: it is recorded, and ends without being sent.
            is_earlier = (
                max(duplicate_now - duplicate.created_at, age)
                >= call.time_at(now) - call.created_at
            )
            has_time = call.created_at < call.deadline_at
            return Verdict.AWAIT_DELIVERY if is_earlier and has_time else Verdict.RUN
        return Verdict.REPLAY if age <= repeat_window and not overtaken(duplicate) else Verdict.RUN

    decisive = Verdict.RUN, call
    for duplicate in duplicates:
        if (verdict := judge(duplicate)) > decisive[0]:
            decisive = verdict, duplicate
    return decisive
