"""For OpenAI's Agents SDK: `agent = protect(Agent(...), gateway)`."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from agents import Agent, AgentHooks, FunctionTool, RunContextWrapper, Tool, get_current_trace
from agents.items import ModelResponse
from agents.tool import (
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from onceward.adapters import _calls
from onceward.adapters._calls import ModelCall, Protector, Request, Told
from onceward.library.blocking import BlockingGateway
from onceward.library.errors import NotDone
from onceward.library.functions.server import Output
from onceward.library.gateway import Gateway

__all__ = ["protect"]

A = TypeVar("A", bound=Agent[Any])

# What each run has shown its model, and the model's latest answer. A tool is given neither.
_items: WeakKeyDictionary[RunContextWrapper[Any], list[Any]] = WeakKeyDictionary()


def protect(
    agent: A,
    gateway: Gateway | BlockingGateway,
    tools: Mapping[str, Mapping[str, Any]] | None = None,
) -> A:
    """Makes each call of the agent's function and MCP tools an operation in the ledger.

    It changes and returns `agent`, and does the same for the agents in its `handoffs`. `tools` has
    settings by tool name or glob. The conversation is the run's `group_id`.
    """
    _protect(agent, Protector(gateway, tools), set())
    return agent


def _protect(agent: Agent[Any], protector: Protector, seen: set[int]) -> None:
    seen.add(id(agent))
    plain: Any = getattr(agent, "_unprotected", type(agent))

    async def get_all_tools(self: Agent[Any], run: RunContextWrapper[Any]) -> list[Tool]:
        if not isinstance(self.hooks, _Hooks):
            self.hooks = _Hooks(self.hooks or AgentHooks())
        found = await plain.get_all_tools(self, run)
        return [_guarded(it, protector, run) if _is_own(it) else it for it in found]

    # MCP tools are listed anew in each turn, so only this method sees them all. Clones inherit it.
    members = {"get_all_tools": get_all_tools, "_unprotected": plain}
    agent.__class__ = type(plain.__name__, (plain,), members)
    for other in agent.handoffs:
        if isinstance(other, Agent) and id(other) not in seen:
            _protect(other, protector, seen)


def _is_own(tool: Tool) -> bool:
    """An agent that serves as a tool is a run, whose own tools are to be protected instead."""
    return isinstance(tool, FunctionTool) and not tool._is_agent_tool


class _Hooks(AgentHooks[Any]):
    """Notes what the model is shown and says. All else goes to the agent's own hooks."""

    def __init__(self, own: Any) -> None:
        self._own = own
        for name in ("on_start", "on_end", "on_handoff", "on_tool_start", "on_tool_end"):
            setattr(self, name, getattr(own, name))

    async def on_llm_start(
        self, context: RunContextWrapper[Any], agent: Any, system_prompt: Any, input_items: Any
    ) -> None:
        # A conversation that the provider keeps shows only its newest items.
        is_whole = any(item.get("type") == "function_call" for item in input_items)
        _items[context] = [*([] if is_whole else _items.get(context, [])), *input_items]
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(
        self, context: RunContextWrapper[Any], agent: Any, response: ModelResponse
    ) -> None:
        _items.setdefault(context, []).extend([{"role": "user"}, *response.to_input_items()])
        await self._own.on_llm_end(context, agent, response)


def _guarded(tool: Any, protector: Protector, run: RunContextWrapper[Any]) -> FunctionTool:
    # The SDK would turn a timeout into "An error occurred", and would count a wait for approval.
    raising = set_function_tool_failure_error_function(copy.copy(tool), None)
    guarded: FunctionTool = copy.copy(tool)
    guarded.timeout_seconds = None

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        if (arguments := _arguments(text)) is None:
            return await tool.on_invoke_tool(context, text)

        async def call(filled_in: Mapping[str, Any]) -> Output:
            given = json.dumps({**arguments, **filled_in}) if filled_in else text
            value = await raising.on_invoke_tool(context, given)
            is_text = isinstance(value, dict) and value.keys() == {"type", "text"}
            return _calls.output(value, value["text"] if is_text else value)

        hints = tool.mcp_annotations.model_dump(by_alias=True) if tool.mcp_annotations else {}
        request = Request(
            call=ModelCall(context.tool_call_id, tool.qualified_name, arguments),
            turns=_calls.in_turns(_history(_items.get(run) or context.turn_input)),
            conversation=_conversation(context),
            is_read=hints.get("readOnlyHint") is True,
            is_idempotent=hints.get("idempotentHint") is True,
            timeout=tool.timeout_seconds,
        )
        try:
            result = await protector.call_async(request, call)
        except NotDone as refusal:
            return str(refusal)
        except Exception as error:
            said = await maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
            if said is None:
                raise
            return said
        return result.text if isinstance(result, Told) else result

    guarded.on_invoke_tool = invoke
    return guarded


def _conversation(context: ToolContext[Any]) -> str | None:
    named = context.run_config.group_id if context.run_config else None
    return named or getattr(get_current_trace(), "group_id", None)


def _arguments(text: str) -> dict[str, Any] | None:
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _history(items: Sequence[Any]) -> Iterator[ModelCall | None]:
    calls: list[ModelCall | None] = []
    for item in items:
        if item.get("type") == "function_call":
            name = ".".join(filter(None, [item.get("namespace"), item["name"]]))
            calls.append(ModelCall(item["call_id"], name, _arguments(item["arguments"]) or {}))
        elif item.get("type") == "function_call_output":
            _calls.add_result(calls, item["call_id"], str(item["output"]), False)
            calls.append(None)
        elif item.get("role") == "user":
            calls.append(None)
    return iter(calls)
