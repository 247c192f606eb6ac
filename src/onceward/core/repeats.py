"""Tells a retry from a new call."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Final

from onceward.core.operation import ACTIVE, HOLDS, Delivery, Moment, Operation, State

PARALLEL_BATCH = 2.0  # Identical calls this close together were sent together, on purpose.
DELIVERY_TIMEOUT = 5.0  # An answer that takes longer to write out counts as missed.
DEATH_SHOWS_WITHIN = 0.05  # Between a node's sockets closing, and others seeing it gone.
COUNTED = "onceward:call:"


class Verdict(IntEnum):
    """What becomes of a new call. Among several earlier ones, the highest verdict decides."""

    RUN = 0
    JOIN = 1
    AWAIT_DELIVERY = 2
    REPLAY = 3
    IN_DOUBT = 4
    KEY_REUSED = 5
    LIKE_UNKNOWN = 6  # It hears of an unknown write that it may repeat, but cannot stand in for.


RUN: Final = Verdict.RUN  # Quicker to reach than through its class.


def has_counted_key(call: Operation) -> bool:
    """Whether core/conversations.py made its key, from the call and not from its caller's word."""
    return call.key is not None and call.key.startswith(COUNTED)


def judge_by_key(call: Operation, earlier: Operation) -> Verdict:
    # A counted key stands for all calls that `identity`, or a function's defaults, make the same.
    is_alike = has_counted_key(call) and (call.server, call.tool) == (earlier.server, earlier.tool)
    if earlier.digest != call.digest and not is_alike:
        return Verdict.KEY_REUSED
    return judge_certain_repeat(earlier)


def judge_by_tool_use(earlier: Operation) -> Verdict:
    """The client sent one call of the model's twice, so its hold has not been read in between."""
    return Verdict.REPLAY if earlier.code in HOLDS else judge_certain_repeat(earlier)


def judge_certain_repeat(earlier: Operation) -> Verdict:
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
    waited: float,
    is_another_callers: Callable[[Operation], bool] = lambda _: False,
) -> tuple[Verdict, Operation]:
    """The guard: did the caller receive the outcome of an earlier, identical write?

    `overtaken` says whether a later write took one of a duplicate's locks. `waited` is how long
    ago the call arrived: one that has to wait is judged again afterwards.
    `is_another_callers` says that whoever waits for a duplicate is certainly not this caller.
    """
    # A call with no time left waits for nothing: it is recorded, and ends without being sent.
    wait = Verdict.AWAIT_DELIVERY if call.created_at < call.deadline_at else Verdict.RUN

    def judge(earlier: Operation) -> Verdict:
        time = earlier.time_at(now)
        age, is_awaited = time - earlier.updated_at, earlier.delivery is Delivery.AWAITED
        if earlier.state is State.UNKNOWN:
            return Verdict.IN_DOUBT
        if earlier.state in ACTIVE:
            is_fresh = earlier.state is State.RUNNING and earlier.attempts == 1
            is_parallel = is_fresh and age < PARALLEL_BATCH
            if not (is_awaited and (is_parallel or is_another_callers(earlier))):
                return Verdict.JOIN
            # This may be the retry of a caller whose node has died too lately for that to show.
            is_elsewhere = earlier.delivery_node != call.delivery_node
            return wait if is_elsewhere and waited < DEATH_SHOWS_WITHIN else Verdict.RUN
        if earlier.state is State.ABORTED or earlier.delivery is Delivery.DONE:
            return Verdict.RUN
        if earlier.is_session:  # Its answer tells of a session that may have moved on, or ended.
            return Verdict.RUN
        if is_awaited and min(age, time - earlier.claimed_at) < DELIVERY_TIMEOUT:
            # A call waits only for those that came before it, or a busy caller would wait for ever.
            came_first = max(time - earlier.created_at, age) >= waited
            return wait if came_first else Verdict.RUN
        return Verdict.REPLAY if age <= repeat_window and not overtaken(earlier) else Verdict.RUN

    decisive = Verdict.RUN, call
    for duplicate in duplicates:
        if (verdict := judge(duplicate)) > decisive[0]:
            decisive = verdict, duplicate
    return decisive
