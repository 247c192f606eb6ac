"""An MCP server inside this process. The engine calls its tools as it would any server's."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping

from msgspec import Struct

from onceward import system
from onceward.concurrency import Background
from onceward.config import ServerSettings
from onceward.core.callers import LOCAL_USER
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer, Message, Notification, Request
from onceward.protocol.rawjson import Fields, members, plain, string
from onceward.upstream.exchange import OPERATION_ID, Exchange, MaybeSent, Outcome
from onceward.upstream.handshake import OWN_INFO, Dialer
from onceward.upstream.transport import Receiver, Transport

log = logging.getLogger(__name__)


class Invocation:
    """One attempt at one call."""

    def __init__(self, params: Fields, exchange: Exchange) -> None:
        self.params, self.exchange = params, exchange
        self._listener, self._count = exchange.listener, itertools.count(1)
        self.caller = self._listener.origin.caller if self._listener else LOCAL_USER
        self.operation = string(members(params.get("_meta")).get(OPERATION_ID)) or ""
        self.arguments: Fields = plain(members(params.get("arguments")))
        self.cancelled: asyncio.Future[str] = asyncio.Future()  # With the reason.

    def say(self, message: str) -> None:
        if self._listener and not self.cancelled.done():
            self._listener.notify(mcp.PROGRESS, {"progress": next(self._count), "message": message})


class InProcessTool(Struct, frozen=True):
    definition: Fields | None  # None keeps it out of the list.
    call: Callable[[Invocation], Awaitable[Outcome]]


class InProcessDialer(Dialer):
    def __init__(self, settings: ServerSettings, tools: Mapping[str, InProcessTool]) -> None:
        super().__init__(settings, 0)
        self._tools = tools

    def transport(self, way: str, bookmark: Fields | None = None) -> Transport:
        return _InProcess(self._settings, self._tools)


class _InProcess(Transport):
    mark = system.REMOTE  # What it began may go on, on another node.

    def __init__(self, settings: ServerSettings, tools: Mapping[str, InProcessTool]) -> None:
        super().__init__(settings, 0)
        self._tools, self._tasks = tools, Background()
        self._calls: dict[int, Invocation] = {}

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    async def close(self, *, at_once: bool) -> None:
        await self._tasks.cancel()

    def send(self, message: Message, exchange: Exchange | None) -> None:
        if isinstance(message, Request) and exchange:
            if message.method == "tools/call":
                self._calls[exchange.id] = Invocation(message.params, exchange)
            exchange.is_held = True
            self._tasks.start(self._answer(message, exchange))
        elif isinstance(message, Notification) and message.method == mcp.CANCELLED:
            call = self._calls.get(message.params["requestId"])
            if call and not call.cancelled.done():
                call.cancelled.set_result(message.params["reason"])

    def withdraw(self, exchange: Exchange) -> None:
        self._calls.pop(exchange.id, None)

    async def _answer(self, request: Request, exchange: Exchange) -> None:
        if not self._receiver.release(exchange):
            return
        try:
            outcome = await self._outcome(request, exchange)
        except Exception:
            log.exception("Internal error in server %s", self._settings.name)
            outcome = MaybeSent("an internal error, which its log shows", unreadable=True)
        self._calls.pop(exchange.id, None)
        self._receiver.end(exchange, outcome)

    async def _outcome(self, request: Request, exchange: Exchange) -> Outcome:
        match request.method:
            case "initialize":
                hello = {"protocolVersion": mcp.OLD, "serverInfo": OWN_INFO}
                return Answer({**hello, "capabilities": {"tools": {}}})
            case "ping":
                return Answer({})
            case "tools/list":
                return Answer(
                    {"tools": [it.definition for it in list(self._tools.values()) if it.definition]}
                )
            case "tools/call" if tool := self._tools.get(string(request.params["name"]) or ""):
                return await tool.call(self._calls[exchange.id])
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {request.method}")
