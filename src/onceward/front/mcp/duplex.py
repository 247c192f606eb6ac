"""A connection with one stream in each direction: stdio, or HTTP+SSE."""

import asyncio
import contextlib

from onceward.core.callers import LOCAL_USER, Caller
from onceward.engine.arrivals import ArrivalOrder
from onceward.front.mcp.outbox import Channel, OutboundMessage, Outbox, outbound
from onceward.front.mcp.server import Intake, McpServer
from onceward.front.mcp.session import Phase, Session
from onceward.protocol import jsonrpc
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Notification, Request


class Duplex(Channel):
    wants_operation = False

    def __init__(self, mcp_server: McpServer, caller: Caller = LOCAL_USER) -> None:
        engine = mcp_server.engine
        self._mcp_server, self._max_message = mcp_server, engine.settings.max_message
        self.outbox = Outbox(engine.settings.max_stream_size)
        self.id = engine.ledger.world.token()
        self.session = Session(self.id, caller, engine.ledger, self)
        self._arrivals = ArrivalOrder()
        self._is_answered: asyncio.Event | None = None  # Made by `close`, which waits for it.

    def send(self, message: Notification | Request) -> None:
        self.outbox.put(outbound(message))

    def receive(self, data: bytes | Oversized) -> None:
        parsed = jsonrpc.read(data, self._max_message)
        intake = Intake(self._mcp_server, self.session, self, parsed)
        if intake.expects_reply:
            intake.start(self._arrivals)

    def reply(self, message: OutboundMessage | None) -> None:
        if message:
            self.outbox.put(message)
        if self._is_answered and not self.session.requests:
            self._is_answered.set()

    def begin_closing(self) -> None:
        if self.session.phase in (Phase.NEW, Phase.READY):
            self.session.enter(Phase.CLOSING)

    async def close(self, *, within: float) -> None:
        """Open requests have this long to be answered."""
        self.begin_closing()
        if self.session.requests:
            self._is_answered = self._is_answered or asyncio.Event()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(within):
                    await self._is_answered.wait()
        self._mcp_server.end(self.session)
        self.outbox.close()
