"""Translates between our prompts and turns, and the model library's messages."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import TypeAdapter
from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelResponse,
    ModelResponsePart,
    SystemPromptPart,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)
from pydantic_ai.models import ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

from onceward.core.agent_run import ToolCall, Turn
from onceward.library.prompt import Prompt
from onceward.protocol.rawjson import encode

_REASONING = TypeAdapter(list[ThinkingPart])
_CUT_OFF = (
    "INVALID_CALL: Your answer reached its length limit, so this call may be incomplete. "
    "Nothing was sent. Make fewer or shorter calls."
)


def of_prompt(prompt: Prompt) -> Iterator[ModelMessage]:
    yield ModelRequest([SystemPromptPart(prompt.instructions), UserPromptPart(prompt.opening)])
    for turn in prompt.turns:
        said: list[ModelResponsePart] = [*_reasoning(turn.memo)]
        said += [TextPart(turn.text)] if turn.text.strip() else []
        yield ModelResponse([*said, *(ToolCallPart(c.tool, c.arguments, c.id) for c in turn.calls)])
        yield ModelRequest(
            [
                ToolReturnPart(
                    c.tool, c.result, c.id, outcome="failed" if c.is_error else "success"
                )
                for c in turn.calls
            ]
        )


def _reasoning(memo: str) -> list[ThinkingPart]:
    try:
        return _REASONING.validate_json(memo)
    except ValueError:  # There was none, or another loop wrote it.
        return []


def parameters(prompt: Prompt) -> ModelRequestParameters:
    # Not strict, which would rewrite the servers' schemas and refuse many.
    tools = [
        ToolDefinition(
            name=tool.name,
            description=tool.description,
            parameters_json_schema=tool.input_schema,
            strict=False,
        )
        for tool in prompt.tools
    ]
    return ModelRequestParameters(function_tools=tools)


def as_turn(response: ModelResponse) -> Turn:
    calls = [ToolCall(p.tool_call_id, p.tool_name, _text_of(p)) for p in response.tool_calls]
    if calls and response.finish_reason == "length":  # Half its arguments may still be valid JSON.
        calls[-1] = replace(calls[-1], result=_CUT_OFF, is_error=True)
    reasoning = [part for part in response.parts if isinstance(part, ThinkingPart)]
    memo = _REASONING.dump_json(reasoning).decode() if reasoning else ""
    return Turn(response.text or "", tuple(calls), response.usage.total_tokens, memo)


def _text_of(call: ToolCallPart) -> str:
    if isinstance(call.args, str):
        return call.args
    return "{}" if call.args is None else encode(call.args).decode()
