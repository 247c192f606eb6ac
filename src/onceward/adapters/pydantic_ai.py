"""For Pydantic AI: `Agent(model, capabilities=[Protect(gateway)])`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic_core
from pydantic_ai import RunContext
from pydantic_ai.capabilities import AbstractCapability, WrapToolExecuteHandler
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    RetryPromptPart,
    ToolCallPart,
    ToolReturn,
    ToolReturnPart,
)
from pydantic_ai.tools import ToolDefinition

from onceward.adapters import _calls
from onceward.adapters._calls import ModelCall, Protector, Request, Told
from onceward.library.blocking import BlockingGateway
from onceward.library.errors import NotDone
from onceward.library.functions.server import Output, Reported
from onceward.library.gateway import Gateway

__all__ = ["Protect"]


class Protect(AbstractCapability[Any]):
    """Makes each call of the agent's function and MCP tools an operation in the ledger.

    `tools` has settings by tool name or glob. The conversation is the run's `conversation_id`.
    """

    def __init__(
        self,
        gateway: Gateway | BlockingGateway,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self._protector = Protector(gateway, tools)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        async def run(filled_in: Mapping[str, Any]) -> Output:
            try:
                value = await handler({**args, **filled_in})
            except ApprovalRequired as asked:  # The tool runs from its start once it is approved.
                raise Reported(asked, "It asked for approval") from NotDone("")
            shown = value.return_value if isinstance(value, ToolReturn) else value
            return _calls.output(
                value, pydantic_core.to_jsonable_python(shown, fallback=str, bytes_mode="base64")
            )

        hints = tool_def.annotations
        request = Request(
            call=_model_call(call),
            turns=_calls.in_turns(_history(ctx.messages)),
            conversation=ctx.conversation_id,
            is_read=bool(hints and hints.read_only),
            is_idempotent=bool(hints and hints.idempotent),
        )
        try:
            result = await self._protector.call_async(request, run)
        except Reported as reported:
            raise reported.output from None
        except NotDone as refusal:
            raise ToolFailed(str(refusal)) from refusal
        if isinstance(result, Told) and result.is_error:
            raise ToolFailed(result.text)  # Unlike ModelRetry, it does not urge another try.
        return result.value if isinstance(result, Told) else result


def _model_call(part: ToolCallPart) -> ModelCall:
    return ModelCall(part.tool_call_id, part.tool_name, part.args_as_dict())


def _history(messages: Sequence[ModelMessage]) -> Iterator[ModelCall | None]:
    calls: list[ModelCall | None] = []
    for message in messages:
        if isinstance(message, ModelResponse):
            calls += [None, *map(_model_call, message.tool_calls)]
        for part in message.parts:
            if isinstance(part, ToolReturnPart):
                is_error = part.outcome != "success"
                _calls.add_result(calls, part.tool_call_id, str(part.content), is_error)
            elif isinstance(part, RetryPromptPart):
                _calls.add_result(calls, part.tool_call_id, str(part.content), True)
    return iter(calls)
