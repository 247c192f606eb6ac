"""P8, heard first: which earlier writes a caller must hear of before its next one is sent.

A model words each call anew, so comparing arguments cannot tell its retry from a second action.
Instead the next write is held once, and the answer says what became of the earlier one.
"""

import functools
import re
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from onceward.core.operation import ACTIVE, Delivery, Moment, Operation, State
from onceward.core.repeats import DELIVERY_TIMEOUT

HEARD_AFTER = 2.0  # A call that comes sooner after a hold was written before the model read it.
CLOCKS_DIFFER_BY = 0.05  # Two replicas each keep the database's time by their own machine's clock.

_NAMED, _UNNAMED = "conversation ", "session "
_NONCE = re.compile(
    r"idempoten|dedup\w*(key|id|token)$|^(x|client|unique)?req(uest)?(uu)?(id|key|token)$"
    r"|nonce$|^clienttoken$"
)


class Notice(Struct, frozen=True):
    """That one listener was told, or is being told, what became of one write."""

    operation: str
    listener: str
    carrier: str  # The operation whose answer tells it: a held call, or the write itself.
    was_unknown: bool  # When it was told. To become `unknown`, or to be settled, is news again.
    held: str | None  # The dedup key of the call that was held, if one was.
    node: str
    clock: str
    uptime: float  # When the answer was ready to go out, by that steady clock.
    delivery: Delivery = Delivery.AWAITED
    is_used: bool = False  # The held call has come again, and was let through.

    def age(self, now: Moment) -> float:
        """After a reboot, only the time since then is sure."""
        return now.uptime - self.uptime if self.clock == now.clock else now.uptime


class History(Struct, frozen=True):
    """What a model can read in the messages that its framework holds. These are operations' ids.

    A restored checkpoint may lack an answer that was delivered, so this outranks `Delivery`.
    """

    results: frozenset[str]  # The writes whose answers it has.
    notices: frozenset[str]  # The carriers of the notices that it has.
    lacks: tuple[str, ...]  # The conversation's writes that have ended, of which it has no answer.

    def tells_of(self, earlier: Operation, notices: Sequence[Notice]) -> bool:
        is_unknown = earlier.state is State.UNKNOWN
        if earlier.id in self.results and not earlier.failed_in_doubt:
            return True
        return any(it.carrier in self.notices and it.was_unknown == is_unknown for it in notices)


class Standing(Enum):
    """What a caller knows of one earlier write."""

    HEARD = auto()
    BEING_TOLD = auto()  # This very call was held, and the ledger has yet to learn if that arrived.
    UNHEARD = auto()


def listener_of(conversation: str | None, session: str | None) -> str:
    """A principal's callers that have neither a conversation nor a session count as one."""
    return _NAMED + conversation if conversation else _UNNAMED + (session or "")


@functools.lru_cache(1024)
def is_nonce(argument: str) -> bool:
    """Whether it is named like something that a caller makes up anew for each try."""
    return _NONCE.search(re.sub(r"[^a-z]", "", argument.lower())) is not None


def bare_key(write: Operation) -> str:
    """Two writes share it if they differ at most in their keys and request ids."""
    return write.bare_key or write.dedup_key


def are_apart(call: Operation, earlier: Operation) -> bool:
    """Whether the two are of different named conversations. Only the careful guard asks."""
    names = call.conversation, earlier.conversation
    return call.listener is not None and None not in names and names[0] != names[1]


def may_answer(earlier: Operation, call: Operation) -> bool:
    """Whether an identical write's answer is also this call's."""
    return earlier.fits(call.credentials) and not are_apart(call, earlier)


def is_lost(earlier: Operation, call: Operation, now: Moment, repeat_window: float) -> bool:
    """Whether a write's own answer has failed to tell its caller what became of it."""
    time = earlier.time_at(now)
    age = time - earlier.updated_at
    if earlier.state is State.UNKNOWN:
        return True
    if earlier.state is State.ABORTED or earlier.parent:  # A plan's run collects its own answers.
        return False
    if earlier.state in ACTIVE:
        is_polled = earlier.is_task and earlier.listener == call.listener
        return earlier.delivery is Delivery.MISSED and not is_polled
    if age > repeat_window:
        return False
    if earlier.failed_in_doubt:
        return True
    if earlier.delivery is Delivery.AWAITED:
        return min(age, time - earlier.claimed_at) >= DELIVERY_TIMEOUT
    is_polled = earlier.is_task and earlier.listener == call.listener and age < DELIVERY_TIMEOUT
    return earlier.delivery is Delivery.MISSED and not is_polled


def standing(
    earlier: Operation,
    notices: Sequence[Notice],
    call: Operation,
    listener: str,
    now: Moment,
    waited: float,
) -> Standing:
    """What the notices about a lost write mean for a call that arrived `waited` seconds ago."""
    is_unknown, found = earlier.state is State.UNKNOWN, Standing.UNHEARD
    for notice in notices:
        if notice.was_unknown != is_unknown or notice.delivery is Delivery.MISSED:
            continue
        before_arrival = notice.age(now) - waited
        skew = 0 if notice.node == call.delivery_node else CLOCKS_DIFFER_BY
        comes_again = is_pass(notice, call, listener) and before_arrival + skew >= 0
        if notice.delivery is Delivery.AWAITED:
            has_time = call.created_at < call.deadline_at
            if comes_again and has_time and notice.age(now) < DELIVERY_TIMEOUT:
                found = Standing.BEING_TOLD
            continue
        # Another's notice does not do for an unknown, nor for the caller that made the write.
        counts = notice.listener == listener or not (is_unknown or earlier.listener == listener)
        if comes_again or (counts and (notice.held is None or before_arrival >= HEARD_AFTER)):
            return Standing.HEARD
    return found


def is_pass(notice: Notice, call: Operation, listener: str) -> bool:
    """Whether the notice held this same call.

    Some clients open a session for each call, and must get through too. So a hold that named no
    conversation lets the call pass once from any session.
    """
    is_open = notice.listener.startswith(_UNNAMED) and not notice.is_used
    return notice.held == call.dedup_key and (notice.listener == listener or is_open)
