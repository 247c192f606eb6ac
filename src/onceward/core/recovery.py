"""What may follow an attempt that brought no answer."""

from enum import Enum, auto

from onceward.core.operation import State


class Failure(Enum):
    REFUSED = auto()  # Not sent.
    STALE = auto()  # Not sent, and only our own connection was at fault.
    LOST = auto()  # Maybe sent.
    UNREADABLE = auto()  # An answer came, and asking again would bring the same one.


def may_resend(failure: Failure, failures: int, retries: int, is_safe_to_repeat: bool) -> bool:
    if failure is Failure.STALE:
        return may_renew(failures, retries)
    return failure is not Failure.UNREADABLE and is_safe_to_repeat and failures <= retries


def may_renew(failures: int, retries: int) -> bool:
    """An attempt that is known to have had no effect earns another, even with no retries."""
    return failures <= max(retries, 1)


def backoff(failures: int) -> float:
    return min(0.05 * 2.0 ** min(failures, 10), 10)


def judge_reconcile(found: bool | None, *, can_still_land: bool) -> State:
    """What a reconcile read proves about a lost write. `found` is None if the read failed."""
    if found is None or (can_still_land and not found):  # A write may land after the read.
        return State.UNKNOWN
    return State.SUCCEEDED if found else State.ABORTED
