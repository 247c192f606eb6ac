"""What is known of an operation's attempts, and what may follow one that brought no answer."""

from enum import Enum, auto

from msgspec import Struct, structs

from onceward.core.operation import AttemptResult, Operation, Pause, State


class Failure(Enum):
    REFUSED = auto()  # Not sent.
    STALE = auto()  # Not sent, and only our own connection was at fault.
    BUSY = auto()  # Not sent, and the server asked for it to be sent again later.
    LOST = auto()  # Maybe sent.
    UNREADABLE = auto()  # An answer came, and asking again would bring the same one.


class Doubt(Enum):
    """What the attempts so far may have done at the server."""

    NONE = auto()  # Nothing has left.
    BEGUN = auto()  # The server has the call, or has asked for input to go on with it.
    LOST = auto()  # An attempt may have taken effect.
    DISPROVED = auto()  # One was lost, and a reconcile rule has shown that it had no effect.


# The doubt that follows, by the doubt so far and by how an attempt ended. An answer here is a
# request for input, since any other ends the operation. Only `Attempts.disproved` lessens doubt.
_NOT_SENT, _ASKED, _MAYBE_SENT = AttemptResult
_NEXT_DOUBT = {
    Doubt.NONE: {_NOT_SENT: Doubt.NONE, _ASKED: Doubt.BEGUN, _MAYBE_SENT: Doubt.LOST},
    Doubt.BEGUN: {_NOT_SENT: Doubt.BEGUN, _ASKED: Doubt.BEGUN, _MAYBE_SENT: Doubt.LOST},
    Doubt.LOST: {_NOT_SENT: Doubt.LOST, _ASKED: Doubt.LOST, _MAYBE_SENT: Doubt.LOST},
    Doubt.DISPROVED: {_NOT_SENT: Doubt.DISPROVED, _ASKED: Doubt.LOST, _MAYBE_SENT: Doubt.LOST},
}


class Attempts(Struct, frozen=True):
    doubt: Doubt = Doubt.NONE
    last: AttemptResult = _NOT_SENT  # How the attempt that the ledger shows as open has ended.
    failures: int = 0
    has_erred: bool = False  # One was answered with an error that counted as maybe sent.

    @classmethod
    def on_record(cls, operation: Operation) -> "Attempts":
        """For a node that picks an operation up, and knows only what the ledger says."""
        is_running = operation.state is State.RUNNING
        doubt = Doubt.BEGUN if is_running or operation.pause is Pause.ROUND else Doubt.NONE
        doubt = doubt if operation.lost_at is None else Doubt.LOST
        return cls(doubt, _MAYBE_SENT if is_running else _NOT_SENT)

    @property
    def may_have_landed(self) -> bool:
        return self.doubt in (Doubt.BEGUN, Doubt.LOST)

    @property
    def is_resend(self) -> bool:
        """Whether the next attempt takes the place of one that was lost."""
        return self.doubt in (Doubt.LOST, Doubt.DISPROVED)

    def ended(self, result: AttemptResult) -> "Attempts":
        return structs.replace(self, doubt=_NEXT_DOUBT[self.doubt][result], last=result)

    def failed(self, failure: Failure) -> "Attempts":
        after = self.ended(_MAYBE_SENT) if failure in (Failure.LOST, Failure.UNREADABLE) else self
        return structs.replace(after, failures=self.failures + 1)

    def disproved(self) -> "Attempts":
        return Attempts(Doubt.DISPROVED, self.last, self.failures)

    def recorded(self) -> "Attempts":
        """The ledger now has the end of the last attempt, and the next has yet to leave."""
        return structs.replace(self, last=_NOT_SENT)

    def may_resend(self, failure: Failure, retries: int, is_safe_to_repeat: bool) -> bool:
        if failure is Failure.STALE:
            return self.may_renew(retries)
        is_safe = is_safe_to_repeat or failure is Failure.BUSY
        return failure is not Failure.UNREADABLE and is_safe and self.failures <= retries

    def may_renew(self, retries: int) -> bool:
        """An attempt that is known to have had no effect earns another, even with no retries."""
        return self.failures <= max(retries, 1)

    @property
    def backoff(self) -> float:
        return min(0.05 * 2.0 ** min(self.failures, 10), 10)


def judge_reconcile(found: bool | None, *, can_still_land: bool) -> State:
    """What a reconcile read proves about a lost write. `found` is None if the read failed."""
    if found is None or (can_still_land and not found):  # A write may land after the read.
        return State.UNKNOWN
    return State.SUCCEEDED if found else State.ABORTED
