"""Writes an outcome as a tool result. Onceward's own answers are for a model to act on."""

from typing import Any

from msgspec import Raw

from onceward.config import Settings
from onceward.core import schemas
from onceward.core.operation import Code, Operation, Pause, Question, State
from onceward.core.text import timestamp
from onceward.engine.call import Call, Outcome
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, as_object, items, members
from onceward.upstream.catalog import Tool

OPERATION = "onceward/operation"
OPERATION_TOOL = "onceward_operation"
HELD = (
    "This call was not sent, in case it is a repeat. If it is still needed, make exactly the same "
    "call again, and it will run."
)

_NEXT: dict[Code | None, str] = {
    Code.KEY_REUSED: "Nothing was sent. Use a new key for a new call.",
    Code.RESULT_EXPIRED: "It ran, and was not run again.",
    Code.INVALID_ARGUMENTS: "Nothing was sent. Correct the arguments and call again.",
    Code.PRECONDITION_FAILED: "Nothing was sent. Call again only once the condition holds.",
    Code.PREDECESSOR_FAILED: "Nothing was sent.",
    Code.DENIED: "Nothing was sent. Do not try to get around this: tell the user.",
    Code.RESOURCE_IN_DOUBT: "Nothing was sent. Call again once that operation is settled.",
    Code.LEDGER_UNAVAILABLE: "This request was not sent, and may be made again.",
    Code.CANCELLED: "It had no effect.",
    Code.BUDGET_EXCEEDED: "Nothing was sent. Do not split it or get around this: tell the user.",
    Code.POSSIBLE_REPEAT: HELD,
    Code.SERVER_RESTARTED: "This call was not sent. Restore what it needs, then make it again.",
}
_NO_FAILURE = "It has not failed, and there is nothing to correct."
_REPEAT = "Make exactly the same call again to go on waiting. It will not run twice."
_LATER = "Its result cannot be fetched, so a new call starts over."
MAY_HAVE_HAPPENED = "It may have taken effect all the same: check before you repeat it."


def operation_tool_name(settings: Settings) -> str | None:
    return OPERATION_TOOL if settings.operation_tool is True else settings.operation_tool or None


class Results:
    """The settings say what the model can be told to do."""

    def __init__(self, settings: Settings) -> None:
        self.configure(settings)

    def configure(self, settings: Settings) -> None:
        self.tool_name = operation_tool_name(settings)
        self._may_resolve = self.tool_name is not None and settings.model_may_resolve

    def render(self, outcome: Outcome, tool: Tool | None, *, with_notice: bool = False) -> Answer:
        operation, answer = outcome.operation, outcome.answer
        if answer and operation.listener is not None and operation.failed_in_doubt:
            answer = _with_doubt(answer)
        if answer and answer.is_error:
            return answer
        schema = tool.fields.get("outputSchema") if tool else None
        if outcome.question:
            body = _input_required(outcome.question, as_it_came=not outcome.replayed)
        elif outcome.code:
            body = _text(self.explain(outcome), is_error=True)
        elif answer:
            body = _with_notice(answer.body, operation, schema) if with_notice else answer.body
        elif operation.state is State.FAILED:
            detail = outcome.detail.removesuffix(".")
            text = f"It failed. {detail}. {MAY_HAVE_HAPPENED} Operation {operation.id}."
            body = _text(text, is_error=True)
        else:
            # A client rejects a success without the structured content that the tool promises,
            # and the model would then try again.
            text = f"It succeeded: do not repeat it. {outcome.detail}. Operation {operation.id}."
            body = _text(text, is_error=schema is not None)
        tag = {"id": operation.id, "state": operation.state, "replayed": outcome.replayed}
        if outcome.code:
            tag["code"] = outcome.code
        return Answer(mcp.with_meta(body, {OPERATION: tag}))

    def receipt(self, outcome: Outcome, call: Call, tool: Tool | None) -> Answer:
        """For a call that goes on. Repeating it needs no permission that the model lacks.

        Clients tell a model to correct a call that failed, so a model's receipt is no error. A
        program would take that for the result, and a client rejects it if there is a schema.
        """
        operation, is_model = outcome.operation, call.origin.habits is not None
        ways = []
        if operation.is_write or call.key is not None or call.has_careful_guard:
            ways.append(_REPEAT)
        # A framework may give each of the model's calls a new key, and the repeat would not join.
        if self.tool_name and not (ways and is_model and call.key is None):
            ways.append(f"{'Or wait' if ways else 'Wait'} for it by {self._waiting(operation)}")
        text = " ".join([summary(outcome), _NO_FAILURE + _approval(operation), *(ways or [_LATER])])
        is_error = not is_model or tool is None or "outputSchema" in tool.fields
        return Answer({**self.render(outcome, None).body, **_text(text, is_error=is_error)})

    def _waiting(self, operation: Operation) -> str:
        return f'calling {self.tool_name} with {{"action": "wait", "operation": "{operation.id}"}}.'

    def explain(self, outcome: Outcome) -> str:
        return f"{summary(outcome)} {self._advice(outcome)}"

    def _advice(self, outcome: Outcome) -> str:
        operation, code = outcome.operation, outcome.code
        if code is Code.STILL_RUNNING:
            way = f"Wait for it by {self._waiting(operation)}" if self.tool_name else _REPEAT
            return f"{_NO_FAILURE}{_approval(operation)} {way}"
        if code is Code.OUTCOME_UNKNOWN:
            check = "Do not repeat it. First check whether it took effect, with a read or by asking"
            if operation.approvers:
                return "Do not repeat it. One of its approvers must settle it: tell the user."
            if not self._may_resolve:
                command = f"`onceward resolve {operation.id}` with --done or --not-done"
                return f"{check} the user. Then ask the user to run {command}."
            return (
                f'{check} the user. Then call {self.tool_name} with action "resolve", this '
                'operation, outcome "done" or "not_done", and a note of what you checked.'
            )
        if code is Code.INVALID_RESULT and operation.state is State.SUCCEEDED:
            return "The call itself ran: do not repeat it." if operation.is_write else ""
        if code is Code.INVALID_RESULT:
            return "It had no effect. Ask for less."
        return _NEXT.get(code, "This call had no effect, and may be tried again.")


def summary(outcome: Outcome) -> str:
    """Why Onceward itself answered a call, without the advice that a model gets."""
    operation, detail = outcome.operation, outcome.detail.removesuffix(".")
    if outcome.code is Code.STILL_RUNNING:
        what = f"{operation.tool} has not finished" + (f". Latest: {detail}" if detail else "")
    elif outcome.code is Code.OUTCOME_UNKNOWN:
        what = f"{operation.tool} may or may not have happened. {detail}"
    else:
        what = detail
    return f"{outcome.code}: {what}. Operation {operation.id}."


def _approval(operation: Operation) -> str:
    if operation.pause is not Pause.APPROVAL:
        return ""
    if operation.approvers:
        return " One of its approvers must decide it, and you cannot."
    return f" Ask the user to run `onceward approve {operation.id}` or to deny it."


def _text(text: str, *, is_error: bool) -> Fields:
    return {"content": [mcp.text_block(text.strip())], "isError": is_error}


def _input_required(question: Question, *, as_it_came: bool) -> Fields:
    """A server's own round passes unchanged. Any other question is known by our token."""
    body = members(Raw(question.body))
    if as_it_came and question.pause is Pause.ROUND:
        return body
    return {**body, "requestState": question.token}


def _with_doubt(answer: Answer) -> Answer:
    """The server's own words stay first, since the notice is about them."""
    notice = f"Onceward: this call failed. {MAY_HAVE_HAPPENED}"
    if answer.is_error:
        return Answer({**answer.body, "message": f"{answer.error_message}\n{notice}"}, True)
    content = [*items(answer.body.get("content")), mcp.text_block(notice)]
    return Answer({**answer.body, "content": content})


def _with_notice(result: Fields, operation: Operation, schema: Any) -> Fields:
    notice = (
        f"This is the answer of an identical call that ran at {timestamp(operation.created_at)}. "
        "It was not run again. Calling again now runs it anew."
    )
    result = {**result, "content": [mcp.text_block(notice), *items(result.get("content"))]}
    if (structured := as_object(result.get("structuredContent"))) is not None:
        structured.setdefault("onceward_notice", notice)
        if schema is None or not schemas.faults(schema, structured):
            result["structuredContent"] = structured
    return result
