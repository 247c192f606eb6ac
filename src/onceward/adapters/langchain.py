"""For LangChain and LangGraph: `create_agent(model, tools, middleware=[Protect(gateway)])`.

In a graph of your own, `Protect(gateway).tool_node(tools)` takes the place of `ToolNode(tools)`.
"""

import base64
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, cast

from langchain.agents.middleware import AgentMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.tools import ToolException
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt.tool_node import ToolCallRequest, ToolNode
from langgraph.types import Command

from onceward.adapters import _calls
from onceward.adapters._calls import ModelCall, Protector, Request, Told
from onceward.core import error_wording
from onceward.library.blocking import BlockingGateway
from onceward.library.errors import NotDone
from onceward.library.functions import faults
from onceward.library.functions.server import Output, Reported
from onceward.library.gateway import Gateway
from onceward.protocol.rawjson import members, plain

__all__ = ["Protect"]

Response = ToolMessage | Command[Any]

_WHOLE = "onceward/langgraph"  # In a result's `_meta`: a Command, or a message with an artifact.


class Protect(AgentMiddleware[Any, Any]):
    """Makes each call of the agent's function and MCP tools an operation in the ledger.

    `tools` has settings by tool name or glob. The conversation is the run's `thread_id`.
    """

    def __init__(
        self,
        gateway: Gateway | BlockingGateway,
        tools: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self._protector = Protector(gateway, tools)

    def tool_node(self, tools: Sequence[Any], **options: Any) -> ToolNode:
        wrappers: Any = {
            "wrap_tool_call": self.wrap_tool_call,
            "awrap_tool_call": self.awrap_tool_call,
        }
        return ToolNode(tools, **wrappers, **options)

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Response]
    ) -> Response:
        def run(filled_in: Mapping[str, Any]) -> Output:
            with _Watch(request, filled_in) as watch:
                return watch.output(handler(watch.request))

        if request.tool is None:
            return handler(request)
        try:
            return _response(request, self._protector.call(_request(request), run))
        except (Reported, NotDone) as error:
            return _after(request, error)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Response]]
    ) -> Response:
        async def run(filled_in: Mapping[str, Any]) -> Output:
            with _Watch(request, filled_in) as watch:
                return watch.output(await handler(watch.request))

        if request.tool is None:
            return await handler(request)
        try:
            return _response(request, await self._protector.call_async(_request(request), run))
        except (Reported, NotDone) as error:
            return _after(request, error)


class _Watch(contextlib.AbstractContextManager["_Watch"]):
    """LangChain turns some exceptions into messages, but only an exception says what it proves.

    Other middleware may also stand between this and the tool, and run it again after an exception.
    """

    def __init__(self, request: ToolCallRequest, filled_in: Mapping[str, Any]) -> None:
        assert request.tool is not None
        self._handling, self._seen = request.tool.handle_tool_error, list[BaseException]()
        tool, call = request.tool, request.tool_call
        if self._handling:
            tool = tool.model_copy(update={"handle_tool_error": self._handle})

        def invoke(*args: Any, **kwargs: Any) -> Any:
            with self._attempt():
                return tool.invoke(*args, **kwargs)

        async def ainvoke(*args: Any, **kwargs: Any) -> Any:
            with self._attempt():
                return await tool.ainvoke(*args, **kwargs)

        watched = tool.model_copy(update={"invoke": invoke, "ainvoke": ainvoke})
        self.request = request.override(
            tool=watched, tool_call={**call, "args": {**call["args"], **filled_in}}
        )

    @property
    def _doubt(self) -> BaseException | None:
        return next(filter(faults.leaves_doubt, self._seen), None)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        if doubt := self._doubt:
            raise doubt
        try:
            yield
        except Exception as error:
            self._seen.append(error)
            raise

    def _handle(self, error: ToolException) -> Any:
        self._seen.append(error)
        if callable(self._handling):
            return self._handling(error)
        return self._handling if isinstance(self._handling, str) else str(error)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GraphBubbleUp):  # After an interrupt, the tool runs from its start.
            raise Reported(error, "It was interrupted") from NotDone("")

    def output(self, response: Response) -> Output:
        if doubt := self._doubt:
            raise Reported(response, str(doubt) or type(doubt).__name__) from doubt
        if not isinstance(response, ToolMessage):
            return _calls.output(response, "Done", _whole(response))
        if response.status != "error":
            meta = _whole(response) if response.artifact is not None else None
            return _calls.output(response, response.content, meta)
        # A tool may report an error without raising one. Then its words are all that there is.
        guess = TimeoutError() if error_wording.leaves_doubt(response.text) else None
        raise Reported(response, response.text) from next(iter(self._seen), guess)


def _whole(response: Any) -> dict[str, Any]:
    with contextlib.suppress(TypeError):  # Nor could a checkpoint hold it.
        kind, data = JsonPlusSerializer().dumps_typed(response)
        return {_WHOLE: [kind, base64.b64encode(data).decode()]}
    return {}


def _request(request: ToolCallRequest) -> Request:
    call, state, runtime = request.tool_call, request.state, request.runtime
    about = (request.tool.metadata if request.tool else None) or {}
    hints = about.get("mcp", {}).get("tool", {}).get("annotations") or about
    thread = runtime.config.get("configurable", {}).get("thread_id")
    messages = (
        state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
    )
    return Request(
        call=ModelCall(call["id"] or "", call["name"], call["args"]),
        turns=_calls.in_turns(_history(messages if isinstance(messages, list) else [])),
        conversation=None if thread is None else str(thread),
        is_read=True in (hints.get("read_only_hint"), hints.get("readOnlyHint")),
        is_idempotent=True in (hints.get("idempotent_hint"), hints.get("idempotentHint")),
    )


def _history(messages: Sequence[Any]) -> Iterator[ModelCall | None]:
    calls: list[ModelCall | None] = []
    for each in messages:
        if isinstance(each, AIMessage):
            calls += [
                None,
                *(ModelCall(it["id"] or "", it["name"], it["args"]) for it in each.tool_calls),
            ]
        elif isinstance(each, ToolMessage):
            _calls.add_result(calls, each.tool_call_id, each.text, each.status == "error")
    return iter(calls)


def _response(request: ToolCallRequest, result: Response | Told) -> Response:
    if not isinstance(result, Told):
        return result
    if whole := plain(members(members(result.stored).get("_meta")).get(_WHOLE)):
        stored = JsonPlusSerializer().loads_typed((whole[0], base64.b64decode(whole[1])))
        return cast(Response, _answering(request, stored))
    content = result.value
    is_blocks = isinstance(content, list) and all("type" in members(it) for it in content)
    return _message(request, content if is_blocks and content else result.text, result.is_error)


def _answering(request: ToolCallRequest, stored: Any) -> Any:
    """The call that is answered now may have another id than the one that ran."""
    if isinstance(stored, ToolMessage):
        return stored.model_copy(update={"tool_call_id": request.tool_call["id"]})
    if isinstance(stored, list):
        return [_answering(request, each) for each in stored]
    if isinstance(stored, Command) and isinstance(stored.update, dict):
        update = {key: _answering(request, value) for key, value in stored.update.items()}
        return dataclasses.replace(stored, update=update)
    return stored


def _after(request: ToolCallRequest, error: Reported | NotDone) -> Response:
    if isinstance(error, NotDone):
        return _message(request, str(error), True)
    if isinstance(error.output, BaseException):
        raise error.output from None
    return cast(Response, error.output)


def _message(request: ToolCallRequest, content: Any, is_error: bool) -> ToolMessage:
    call, status = request.tool_call, "error" if is_error else "success"
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"], status=status)
