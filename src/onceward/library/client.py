"""The client that the library and the commands use to call tools on a node in their own process."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from msgspec import Raw, structs

from onceward import __version__
from onceward.concurrency import Background
from onceward.config import Settings
from onceward.core.callers import LOCAL_USER
from onceward.core.operation import ANSWERED, Code, Operation, State
from onceward.engine import Call, Outcome, Waiter
from onceward.engine.results import summary
from onceward.front.mcp.outbox import Channel
from onceward.front.mcp.session import RequestContext, Session
from onceward.library.errors import (
    NotRun,
    OncewardError,
    OutcomeUnknown,
    ResultLost,
    ToolError,
    UsageError,
)
from onceward.library.functions import calling
from onceward.library.functions.running import Scope
from onceward.library.functions.server import Functions
from onceward.library.results import Result, Tool
from onceward.node import Node, open_node
from onceward.protocol import jsonrpc, mcp, rawjson
from onceward.protocol.jsonrpc import (
    INVALID_PARAMS,
    Answer,
    Notification,
    Request,
    Response,
    RpcError,
)
from onceward.protocol.rawjson import Fields, items, members, plain, string

OnProgress = Callable[[Fields], None]


class Reply(Channel):
    """Collects what comes back for one request beside its answer."""

    def __init__(self, client: "LocalClient", on_progress: OnProgress | None = None) -> None:
        self.operation_id: str | None = None
        self.outcome: Outcome | None = None
        self._client, self._on_progress = client, on_progress

    def follows(self, operation_id: str) -> None:
        self.operation_id = operation_id

    def send(self, message: Notification | Request) -> None:
        if isinstance(message, Request):
            refusal = jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "This client cannot be asked")
            self._client.session.take(Response(message.id, refusal))
        elif message.method == mcp.PROGRESS and self._on_progress:
            self._on_progress(message.params)

    def result(self, answer: Answer) -> Result:
        """The call's result, or the exception that says whether anything may have happened."""
        outcome = self.outcome
        operation = outcome.operation.id if outcome and not answer.is_error else self.operation_id
        if answer.is_error or outcome is None:
            raise _rpc_error(answer, operation)
        if code := outcome.code:
            kind = error_kind(code, outcome.operation.state)
            raise kind(summary(outcome), code=code.value, operation=operation)
        json = rawjson.encode(answer.body)
        result = Result(json=json, operation=operation, replayed=outcome.replayed)
        # The state decides, since a write that is known to have happened may have lost its answer.
        has_succeeded = outcome.operation.state is State.SUCCEEDED
        if has_succeeded or plain(answer.body.get("isError")) is not True:
            return result
        error = ToolError(result.text, operation=operation)
        error.result = result
        raise error


class LocalClient:
    """Calls tools through the node's MCP server, so it gets the same checks as any other client.

    It also observes the engine, to get each call's typed outcome beside the MCP answer.
    """

    begin = None  # As an observer, it changes no call.

    def __init__(self, node: Node, functions: Functions | None = None) -> None:
        self._functions = functions
        self.node, self.engine, self.ledger = node, node.engine, node.ledger
        self.front, self._answering = node.mcp_server, Background()
        self.engine.observers.append(self)
        self.session = Session(self.ledger.world.token(), LOCAL_USER, self.ledger, Reply(self))
        # No handshake, which would start every server for a call that needs one.
        self.session.begin(mcp.Client(mcp.OLD, {}, {"name": "onceward", "version": __version__}))
        self.session.initialized()
        self.held: set[str] = set()  # The agent runs that this node is at work on.
        self._ids = itertools.count(1)

    def take_functions(self) -> None:
        """Makes sure that the node has every function that was added so far."""
        if self._functions:
            self._functions.install(self.node)

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        request = waiter.caller  # The steps of a plan come here too.
        if isinstance(request, RequestContext) and isinstance(request.channel, Reply):
            request.channel.outcome = outcome

    def request(self, tool: str, arguments: Raw, meta: Fields, reply: Reply) -> RequestContext:
        """A call that is not yet made. Its caller must report whether the answer arrived."""
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        limit = self.engine.settings.max_message
        if len(rawjson.encode(params)) > limit:
            raise UsageError(f"The call is larger than {limit} bytes (max_message)")
        return self._context("tools/call", params, reply)

    async def call(
        self, tool: str, arguments: Raw, meta: Fields, on_progress: OnProgress | None = None
    ) -> Result:
        reply = Reply(self, on_progress)
        context = self.request(tool, arguments, meta, reply)
        return await self._result(context, reply, self.front.answer(context))

    async def call_counted(self, tool: str, arguments: Raw, meta: Fields, scope: Scope) -> Result:
        """For a call in a conversation. If it is a write, it takes the next key of that."""
        router, origin = self.front.router, self.session.origin
        meta = {**meta, "onceward/conversation": scope.conversation}
        if meta.get("onceward/key") is not None or scope.name is None:
            return await self.call(tool, arguments, meta)
        try:
            backend, name = router.known_tool(tool, origin) or await router.find_tool(tool, origin)
        except RpcError as fault:
            raise _rpc_error(fault.answer, None) from None
        catalog = backend.server.connection(origin).catalog
        if not calling.takes_key(
            backend.effect(name, catalog.tools.get(name) if catalog else None)
        ):
            return await self.call(tool, arguments, meta)
        reply = Reply(self)
        digest = calling.digest_of(backend, scope.name, name, members(arguments), {})
        with calling.CountedKey(scope, digest) as counted:
            context = self.request(tool, arguments, {**meta, "onceward/key": counted.key}, reply)
            answer = await self._answer(context, reply, self.front.answer(context))
            counted.outcome = reply.outcome
        return reply.result(answer)

    async def attend(self, operation: Operation, on_progress: OnProgress | None = None) -> Result:
        """The result of an earlier call, which needs neither its arguments nor its tool."""
        reply = Reply(self, on_progress)
        context = self._context("tools/call", {"_meta": {"progressToken": 0}}, reply)
        waiter = context.watching(self.ledger)

        async def answer() -> Answer | None:
            try:
                outcome = reply.outcome = await self.engine.attend(operation, waiter)
            finally:
                context.finish()
            return self.front.results.render(outcome, None) if outcome else None

        return await self._result(context, reply, answer())

    async def _result(
        self, context: RequestContext, reply: Reply, answering: Coroutine[Any, Any, Answer | None]
    ) -> Result:
        return reply.result(await self._answer(context, reply, answering))

    async def _answer(
        self, context: RequestContext, reply: Reply, answering: Coroutine[Any, Any, Answer | None]
    ) -> Answer:
        try:
            answer = await asyncio.shield(self._answering.start(answering))
        except asyncio.CancelledError:
            # Whoever stops waiting may try again, so a write that was sent is left to finish.
            context.cancel(timed_out=True)
            raise
        if answer is None:
            kind = OutcomeUnknown if reply.operation_id else NotRun
            raise kind(
                "The gateway was closed before the answer came", operation=reply.operation_id
            )
        context.written(True)
        return answer

    async def tools(self) -> tuple[list[Tool], bool]:
        """The tools, and whether every server listed its own."""
        # A client's list goes without a slow server. A program would rather wait for it.
        connections = self.front.router.connections(self.session.origin)
        listing = asyncio.gather(*(connection.list_tools({}) for connection in connections))
        catalogs = await asyncio.shield(listing)  # Calls may be waiting for the same lists.
        answer = await self.front.answer(self._context("tools/list", {}, Reply(self)))
        assert answer is not None
        if answer.is_error:
            raise NotRun(answer.error_message)
        faults = {catalog.fault.error_code for catalog in catalogs if catalog.fault}
        tools = [self._described(members(tool)) for tool in items(answer.body.get("tools"))]
        return tools, faults <= {jsonrpc.METHOD_NOT_FOUND}

    def _described(self, definition: Fields) -> Tool:
        name, origin = string(definition["name"]) or "", self.session.origin
        place: Fields = {}
        if found := self.front.router.known_tool(name, origin):
            backend, own_name = found
            catalog = backend.server.connection(origin).catalog
            effect = backend.effect(own_name, catalog.tools.get(own_name) if catalog else None)
            place = {"server": backend.name, "effect": effect.value}
        return Tool(
            name=name,
            description=string(definition.get("description")) or "",
            input_schema=plain(members(definition.get("inputSchema"))),
            json=rawjson.encode(definition),
            **place,
        )

    def _context(self, method: str, params: Fields, reply: Reply) -> RequestContext:
        return RequestContext(Request(next(self._ids), method, params), self.session, reply)

    async def aclose(self) -> None:
        if self._functions:
            await self._functions.finish()
        await self.engine.drain()
        await self._answering.finish(1)  # After the drain, each has its answer at hand.
        self.front.end(self.session)


@contextlib.asynccontextmanager
async def open_client(
    settings: Settings, location: str, role: str, functions: Functions | None = None
) -> AsyncIterator[LocalClient]:
    # This client does not time out in silence, so it needs no receipts, nor the tool for them.
    settings = structs.replace(settings, answer_within=None, operation_tool=False)
    async with (
        open_node(settings, location, role) as node,
        contextlib.aclosing(LocalClient(node, functions)) as client,
    ):
        yield client


def error_kind(code: Code, state: State) -> type[OncewardError]:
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
