"""Answers one POST: as plain JSON if nothing else happens first, and otherwise as a stream."""

import asyncio

from onceward.front.http.durable import Recorder, priming_event
from onceward.front.http.exchange import HttpExchange
from onceward.front.mcp.intake import Intake
from onceward.front.mcp.outbox import Channel, OutboundMessage, Outbox, outbound, report
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import RequestContext, Session
from onceward.ledger.streams import streams
from onceward.protocol import headers, mcp
from onceward.protocol.jsonrpc import Incoming, Notification, Request
from onceward.protocol.rawjson import encode

# When a silent call turns into a stream. In the old era that lets it be resumed. In the new era
# it only keeps proxies from cutting it, and it costs the error's own HTTP status.
OLD_ERA_STREAM_AFTER = 0.5
NEW_ERA_STREAM_AFTER = 10.0
LONGEST_WAIT = 10.0  # Of an answer, for the ledger to store it as an event of its stream.


class Post(Channel):
    """A request of the new era: its stream is stored nowhere, and closing it gives the call up."""

    patience = NEW_ERA_STREAM_AFTER

    def __init__(self, mcp_server: McpServer, exchange: HttpExchange) -> None:
        self._mcp_server, self._exchange = mcp_server, exchange
        self._outbox: Outbox | None = None  # Made when the stream opens.
        self._streaming: asyncio.Task[None] | None = None
        self._requests: list[RequestContext] = []
        self._is_answered = self._is_batch = False

    def send(self, message: Notification | Request) -> None:
        if not self._is_answered and (outbox := self._open()):
            outbox.put(outbound(message))

    async def answer(self, session: Session, parsed: Incoming | list[Incoming]) -> None:
        exchange = self._exchange
        intake = Intake(self._mcp_server, session, self, parsed, exchange.headers)
        if not intake.expects_reply:
            return await exchange.reply(202)
        self._requests, self._is_batch = intake.requests, intake.is_batch
        exchange.on_close(self._disconnected)
        timer = asyncio.get_running_loop().call_later(self.patience, self._open)
        reply = await intake.reply()
        timer.cancel()
        if reply is None:
            self._open()
        self._is_answered = True
        if self._streaming:
            await self._end_stream(reply)
        elif reply:
            await exchange.reply(self._status(intake), reply.body)
            report([reply], written=not exchange.is_closed)
        else:
            await exchange.reply(202)
        self._requests = []  # They refer to us, and a cycle would keep their payloads alive.
        return None

    def _status(self, intake: Intake) -> int:
        return headers.status_of(intake.responses[0].answer)

    def _open(self) -> Outbox | None:
        if self._outbox is None and self._exchange.takes_stream and not self._exchange.is_closed:
            self._outbox = Outbox(self._mcp_server.engine.settings.max_stream_size)
            self._streaming = asyncio.create_task(self._stream(self._outbox))
        return self._outbox

    async def _stream(self, outbox: Outbox) -> None:
        await self._exchange.open_stream()
        await self._exchange.stream(outbox)

    async def _end_stream(self, reply: OutboundMessage | None) -> None:
        assert self._outbox and self._streaming
        if reply:
            self._outbox.put(reply)
        self._outbox.close()
        await self._streaming

    def _disconnected(self) -> None:
        for context in () if self._is_answered else self._requests:
            context.cancel(timed_out=True)


class SessionPost(Post):
    """A request of the old era: its stream is stored, and the call goes on if that closes."""

    patience = OLD_ERA_STREAM_AFTER

    def __init__(self, mcp_server: McpServer, exchange: HttpExchange, session: Session) -> None:
        super().__init__(mcp_server, exchange)
        self._session = session
        self._operation_id: str | None = None
        self._recorder: Recorder | None = None
        self._is_polled = False
        self._reader: Outbox | None = None  # Set once the client holds a cursor.

    def send(self, message: Notification | Request) -> None:
        if not self._is_answered and self._open():
            super().send(message)
        elif message.method != mcp.PROGRESS:
            self._session.channel.send(message)

    def follows(self, operation_id: str) -> None:
        if not self._is_batch:
            self._operation_id = operation_id
            if self._recorder:
                self._recorder.follows(operation_id)

    def server_streams(self) -> None:
        self._open()

    def server_polls(self) -> None:
        self._is_polled = self._open() is not None
        self._hand_back()

    def _hand_back(self) -> None:
        """Only a client that holds a cursor, and knows about polling, will come back."""
        if self._is_polled and self._reader:
            self._reader.close()
            self._disconnected()

    def _status(self, intake: Intake) -> int:
        return 200 if intake.requests or intake.is_batch else 400

    async def _stream(self, outbox: Outbox) -> None:
        mcp_server, exchange, session = self._mcp_server, self._exchange, self._session
        reader = Outbox(mcp_server.engine.settings.max_stream_size)
        stream_id = mcp_server.engine.ledger.world.token()
        recorder = self._recorder = Recorder(mcp_server, stream_id, outbox, reader)
        requests = [[r.id, r.method, r.meta.get("progressToken")] for r in self._requests]
        creating = recorder.create(session.id or "", encode(requests), self._operation_id)
        is_stored, _ = await asyncio.gather(creating, exchange.open_stream())
        if is_stored and session.origin.client.revision >= mcp.OLD:
            await exchange.write(priming_event(stream_id, 0))
            self._reader = reader
            self._hand_back()
        await asyncio.gather(recorder.record(), exchange.stream(reader))

    async def _end_stream(self, reply: OutboundMessage | None) -> None:
        is_owed = any(context.waiter and context.waiter.owes for context in self._requests)
        if self._operation_id and not is_owed:  # A receipt's replay must not count as the answer's.
            self._operation_id = None
            if self._recorder:
                self._recorder.follows(None)
        patience = max(
            (r.waiter.patience() for r in self._requests if r.waiter), default=LONGEST_WAIT
        )
        timer = asyncio.get_running_loop().call_later(
            min(patience, LONGEST_WAIT), self._stop_waiting
        )
        try:
            await super()._end_stream(reply)
        finally:
            timer.cancel()
        if reply is None and self._recorder:
            self._mcp_server.engine.ledger.defer(streams.delete, self._recorder.id)

    def _stop_waiting(self) -> None:
        if self._recorder:
            self._recorder.stop_waiting()

    def _disconnected(self) -> None:
        for context in self._requests:
            if context.waiter:
                context.waiter.go_away()
