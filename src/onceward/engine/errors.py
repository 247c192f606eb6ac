"""Puts a write's error to its tool's rules, and words what core/error_meaning.py decides."""

import logging

from msgspec import structs

from onceward.core import error_meaning, hold_wording
from onceward.core.attempts import Attempts
from onceward.core.error_meaning import Meaning, ServerError
from onceward.core.expressions import Condition, ExpressionError, Variables
from onceward.core.operation import AttemptResult, Code, Operation, State, Transition, give_up
from onceward.engine import care, rules
from onceward.engine.call import Call
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import plain
from onceward.upstream.exchange import Exchange, Insight

log = logging.getLogger(__name__)

LEFT_OPEN = "only an error that leaves the outcome open"
_FAILED = Transition(
    State.FAILED, "The server answered with an error", None, AttemptResult.ANSWERED
)


def judge(
    call: Call,
    operation: Operation,
    before: Attempts,
    answer: Answer,
    exchange: Exchange | None,
    *,
    is_final: bool,
) -> Meaning:
    if not operation.is_write:
        return Meaning.FAILED
    policy, text, code = call.policy, hold_wording.words_of(answer), answer.error_code
    variables: Variables = {}
    if any(rule and rule.names for rule in (policy.not_done_when, policy.unknown_when)):
        body = plain(answer.body)
        result, error = (None, body) if answer.is_error else (body, None)
        variables = {**rules.variables(call, operation), "result": result, "error": error}
        variables = {**variables, "text": text}
    insight = (exchange and exchange.insight) or Insight()
    found = ServerError(
        text=text,
        code=code if type(code) is int else None,
        status=exchange.status if exchange else None,
        is_not_done=insight.had_no_effect or _holds(policy.not_done_when, variables, call) is True,
        is_unknown=insight.leaves_doubt or _holds(policy.unknown_when, variables, call),
    )
    return error_meaning.judge(found, operation, policy, before, is_final=is_final)


def _holds(rule: Condition | None, variables: Variables, call: Call) -> bool | None:
    """A rule that cannot be evaluated counts as not set, since it has said nothing."""
    try:
        return rule.holds(variables) if rule else None
    except ExpressionError as fault:
        log.warning("Cannot judge an error of %s of %s: %s", call.tool, call.backend.name, fault)
        return None


def ending(meaning: Meaning, answer: Answer, call: Call) -> tuple[Transition, Answer | None]:
    """How a write ends if nothing follows this error, and the answer to store as its own."""
    if meaning is Meaning.FAILED:
        return _FAILED, answer
    if meaning is Meaning.DOUBTFUL:
        reason = f"{_FAILED.reason}, but the write may have taken effect"
        return structs.replace(_FAILED, reason=reason, leaves_doubt=True), answer
    if meaning is Meaning.NOT_DONE:
        reason, attempt = "Its error shows that it had no effect", AttemptResult.ANSWERED
    else:
        reason = f"Server {call.backend.name} gave no answer: {LEFT_OPEN}"
        attempt = AttemptResult.MAYBE_SENT
    transition = give_up(meaning is not Meaning.NOT_DONE, Code.SERVER_UNAVAILABLE, reason, attempt)
    return keeping(transition, answer, call), None


def keeping(transition: Transition, error: Answer | None, call: Call) -> Transition:
    """The transition, with an error that is not the write's outcome but is shown beside it."""
    if error is None:
        return transition
    reason = transition.reason
    if words := care.without_secrets(hold_wording.words_of(error), call):
        reason += f". The server's error, quoted: {hold_wording.quote(words)}"
    return structs.replace(transition, reason=reason, error=error)
