"""Reads the gateway's answer to a call as a result or an exception."""

from onceward.core.operation import ANSWERED, Code, State
from onceward.engine.results import OPERATION
from onceward.library.errors import (
    NotRun,
    OncewardError,
    OutcomeUnknown,
    ResultLost,
    ToolError,
    UsageError,
)
from onceward.library.results import Result
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer
from onceward.protocol.rawjson import Fields, encode, members, plain


def tag_of(answer: Answer) -> Fields:
    tag: Fields = plain(members(members(answer.body.get("_meta")).get(OPERATION)))
    return tag


def result_of(answer: Answer, operation: str | None) -> Result:
    """`operation` is None if the call was never admitted."""
    if answer.is_error:
        raise _rpc_error(answer, operation)
    tag = tag_of(answer)
    operation = tag.get("id", operation)
    result = Result(
        json=encode(answer.body), operation=operation, replayed=tag.get("replayed", False)
    )
    if code := tag.get("code"):
        # What follows the operation's id is advice for a model.
        said = result.text.partition(f" Operation {operation}.")[0]
        kind = _kind_of(code, tag.get("state"))
        raise kind(f"{said} Operation {operation}.", code=code, operation=operation)
    # The state decides, as a write that is known to have happened may lack its promised content.
    if tag.get("state") == State.SUCCEEDED or plain(answer.body.get("isError")) is not True:
        return result
    error = ToolError(result.text, operation=operation)
    error.result = result
    raise error


def _kind_of(code: str, state: str | None) -> type[OncewardError]:
    if code in (Code.INVALID_ARGUMENTS, Code.KEY_REUSED):
        return UsageError
    if code in (Code.OUTCOME_UNKNOWN, Code.STILL_RUNNING):  # The latter when the gateway closes.
        return OutcomeUnknown
    if state == State.UNKNOWN:  # Its key could not be looked up.
        return OutcomeUnknown
    return ResultLost if state in ANSWERED else NotRun


def _rpc_error(answer: Answer, operation: str | None) -> OncewardError:
    if operation is None:
        kind = UsageError if answer.error_code == INVALID_PARAMS else NotRun
        return kind(answer.error_message)
    error = ToolError(f"Error {answer.error_code}: {answer.error_message}", operation=operation)
    error.error = plain(answer.body)
    return error
