"""What an error proves about the write that it answers. It is not always a no."""

from enum import Enum, auto

from msgspec import Struct

from onceward.core import error_wording
from onceward.core.attempts import Attempts, Doubt
from onceward.core.operation import Operation
from onceward.core.policy import Policy

_GATEWAY_STATUSES = (502, 503, 504)


class Meaning(Enum):
    FAILED = auto()  # The error is the write's outcome.
    DOUBTFUL = auto()  # The same, but the write may have taken effect, and its caller is told so.
    NOT_DONE = auto()  # It had no effect, so its key may run again.
    MAYBE_SENT = auto()  # As if no answer had come: resend if safe, reconcile, or `unknown`.
    INCONCLUSIVE = auto()  # The same without a resend, which would only bring this error again.


class ServerError(Struct, frozen=True, kw_only=True):
    """An error, and what the tool's rules say of it."""

    text: str
    code: int | None = None  # Of a JSON-RPC error. A tool's error has none.
    status: int | None = None  # Of the HTTP response that brought it.
    is_not_done: bool = False  # `not_done_when` holds.
    is_unknown: bool | None = None  # None if `unknown_when` is not set, or could not be evaluated.


def judge(
    error: ServerError, write: Operation, policy: Policy, before: Attempts, *, is_final: bool
) -> Meaning:
    """`before` are the earlier attempts. `is_final` says that there is no time for another."""
    meaning = _judge(error, write, policy, before, is_final)
    if meaning is Meaning.DOUBTFUL and write.parent:
        return Meaning.INCONCLUSIVE  # A plan cannot read a notice, so it pauses for a person.
    if meaning in (Meaning.MAYBE_SENT, Meaning.INCONCLUSIVE) and write.fails_if_lost:
        return Meaning.DOUBTFUL
    return meaning


def _judge(
    error: ServerError, write: Operation, policy: Policy, before: Attempts, is_final: bool
) -> Meaning:
    follows_doubt = before.doubt is Doubt.LOST
    if error.is_not_done:
        return Meaning.MAYBE_SENT if follows_doubt else Meaning.NOT_DONE
    if error.is_unknown or _is_from_forwarder(error):
        return Meaning.MAYBE_SENT
    deduplicates = policy.deduplicates(write)
    if follows_doubt and (_is_conflict(error) or not deduplicates):
        return Meaning.INCONCLUSIVE  # The first attempt may be why this one failed.
    if follows_doubt and write.undoes:
        return Meaning.INCONCLUSIVE  # If it counted as failed, it could be sent under a new key.
    errs_again = follows_doubt and before.has_erred
    if not (errs_again or _sounds_doubtful(error)):
        return Meaning.FAILED
    if policy.reconcile and policy.reconcile.settle:
        return Meaning.MAYBE_SENT
    # Words alone must not leave an `unknown`, so they count only if a resend can clear them up.
    may_resend = deduplicates and before.failures < policy.retries and not is_final
    return Meaning.MAYBE_SENT if may_resend and not errs_again else Meaning.DOUBTFUL


def _is_from_forwarder(error: ServerError) -> bool:
    """A tool's own text may only quote an SDK's message, so there `unknown_when` decides."""
    may_count = error.code is not None or error.is_unknown is None
    return may_count and error_wording.is_forwarding_failure(error.code, error.text)


def _is_conflict(error: ServerError) -> bool:
    """A server that deduplicates answers so while it still works on the first attempt."""
    return error.status == 409 or (error.is_unknown is None and error_wording.is_409(error.text))


def _sounds_doubtful(error: ServerError) -> bool:
    if error.is_unknown is not None:
        return False
    return error.status in _GATEWAY_STATUSES or error_wording.leaves_doubt(error.text)
