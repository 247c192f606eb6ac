"""A node with one client in the same process, which reaches tools as any other client does."""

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
from onceward.core.operation import Operation
from onceward.engine import Engine
from onceward.front.mcp.merged import Merged
from onceward.front.mcp.outbox import Channel
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import RequestContext, Session
from onceward.ledger import open_ledger
from onceward.library import answers
from onceward.library.errors import NotRun, OutcomeUnknown, UsageError
from onceward.library.results import Result, Tool
from onceward.plans import Plans, served
from onceward.protocol import jsonrpc, mcp, rawjson
from onceward.protocol.jsonrpc import Answer, Notification, Request, Response
from onceward.protocol.rawjson import Fields, items, members, plain, string

OnProgress = Callable[[Fields], None]


class Line(Channel):
    """What comes back beside an answer."""

    def __init__(self, node: "Node", on_progress: OnProgress | None = None) -> None:
        self.operation_id: str | None = None
        self._node, self._on_progress = node, on_progress

    def follows(self, operation_id: str) -> None:
        self.operation_id = operation_id

    def send(self, message: Notification | Request) -> None:
        if isinstance(message, Request):
            refusal = jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "This client cannot be asked")
            self._node.session.take(Response(message.id, refusal))
        elif message.method == mcp.PROGRESS and self._on_progress:
            self._on_progress(message.params)


class Node:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.ledger = engine, engine.ledger
        self._answering = Background()
        servers = Merged(list(engine.backends.values()), self._answering)  # No step calls a plan.
        self.plans = Plans(engine, servers)
        if to_serve := engine.settings.plans:
            served.add_to(engine, self.plans, to_serve, served.read(to_serve))
        self.front = McpServer(engine, list(engine.backends.values()), merges=True)
        self.session = Session(self.ledger.world.token(), LOCAL_USER, self.ledger, Line(self))
        # No handshake, which would start every server for a call that needs one.
        self.session.begin(mcp.Client(mcp.OLD, {}, {"name": "onceward", "version": __version__}))
        self.session.initialized()
        self.held: set[str] = set()  # The agent runs that this node is at work on.
        self._ids = itertools.count(1)

    def request(self, tool: str, arguments: Raw, meta: Fields, line: Line) -> RequestContext:
        """A call that is not yet made. Its caller must report whether the answer arrived."""
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        limit = self.engine.settings.max_message
        if len(rawjson.encode(params)) > limit:
            raise UsageError(f"The call is larger than {limit} bytes (max_message)")
        return self._context("tools/call", params, line)

    async def call(
        self, tool: str, arguments: Raw, meta: Fields, on_progress: OnProgress | None = None
    ) -> Result:
        line = Line(self, on_progress)
        context = self.request(tool, arguments, meta, line)
        return await self._result(context, line, self.front.answer(context))

    async def attend(self, operation: Operation, on_progress: OnProgress | None = None) -> Result:
        """The result of an earlier call, which needs neither its arguments nor its tool."""
        line = Line(self, on_progress)
        context = self._context("tools/call", {"_meta": {"progressToken": 0}}, line)
        waiter = context.watching(self.ledger)

        async def answer() -> Answer | None:
            try:
                outcome = await self.engine.attend(operation, waiter)
            finally:
                context.finish()
            return self.front.results.render(outcome, None) if outcome else None

        return await self._result(context, line, answer())

    async def _result(
        self, context: RequestContext, line: Line, answering: Coroutine[Any, Any, Answer | None]
    ) -> Result:
        try:
            answer = await asyncio.shield(self._answering.start(answering))
        except asyncio.CancelledError:
            # Whoever stops waiting may try again, so a write that was sent is left to finish.
            context.cancel(timed_out=True)
            raise
        if answer is None:
            kind = OutcomeUnknown if line.operation_id else NotRun
            raise kind("The gateway was closed before the answer came", operation=line.operation_id)
        context.written(True)
        return answers.result_of(answer, line.operation_id)

    async def tools(self) -> tuple[list[Tool], bool]:
        """The tools, and whether every server listed its own."""
        # A client's list goes without a slow server. A program would rather wait for it.
        connections = self.front.router.connections(self.session.origin)
        listing = asyncio.gather(*(connection.list_tools({}) for connection in connections))
        catalogs = await asyncio.shield(listing)  # Calls may be waiting for the same lists.
        answer = await self.front.answer(self._context("tools/list", {}, Line(self)))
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

    def _context(self, method: str, params: Fields, line: Line) -> RequestContext:
        return RequestContext(Request(next(self._ids), method, params), self.session, line)

    async def close(self) -> None:
        await self.engine.drain()
        await self.plans.aclose()
        await self._answering.finish(1)  # After the drain, each has its answer at hand.
        self.front.end(self.session)


@contextlib.asynccontextmanager
async def open_node(settings: Settings, location: str, role: str) -> AsyncIterator[Node]:
    # This client does not time out in silence, so it needs no receipts, nor the tool for them.
    settings = structs.replace(settings, answer_within=None, operation_tool=False)
    async with (
        contextlib.aclosing(await open_ledger(location)) as ledger,
        Engine(settings, ledger, role).running() as engine,
    ):
        node = Node(engine)
        try:
            yield node
        finally:
            await node.close()
