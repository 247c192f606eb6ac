"""The answer to a POST, once it has turned into a stream of events."""

import asyncio

from onceward.front.http.durable import Recorder, priming_event
from onceward.front.http.exchange import HttpExchange
from onceward.front.mcp.outbox import OutboundMessage, Outbox
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import RequestContext, Session
from onceward.ledger.streams import streams
from onceward.protocol import mcp
from onceward.protocol.rawjson import encode

STORE_ANSWER_WITHIN = 10.0  # After this an answer is sent, though it is not stored as an event.


class LiveStream:
    """Of the new era: its events are sent as they come, and stored nowhere."""

    def __init__(self, mcp_server: McpServer, exchange: HttpExchange) -> None:
        self._exchange, self.outbox = exchange, Outbox(mcp_server.engine.settings.max_stream_size)
        exchange.start(self._run())

    async def _run(self) -> None:
        await self._exchange.open_stream()
        await self._exchange.stream(self.outbox)

    def end(self, answer: OutboundMessage | None) -> None:
        if answer:
            self.outbox.put(answer)
        self.outbox.close()


class StoredStream(LiveStream):
    """Of a session: each event is stored before it is sent, so that any node can resume it."""

    def __init__(
        self,
        mcp_server: McpServer,
        exchange: HttpExchange,
        session: Session,
        requests: list[RequestContext],
    ) -> None:
        super().__init__(mcp_server, exchange)
        self._session, self._requests = session, requests
        self._operation_id: str | None = None
        self._ledger, self._stored = mcp_server.engine.ledger, Outbox(self.outbox.limit)
        self._recorder = Recorder(mcp_server, self._ledger.world.token(), self.outbox, self._stored)
        self._timer: asyncio.TimerHandle | None = None
        self._is_created = self._has_cursor = self._is_polled = self._is_cancelled = False

    async def _run(self) -> None:
        exchange, recorder, self._is_created = self._exchange, self._recorder, True
        requests = encode([[r.id, r.method, r.meta.get("progressToken")] for r in self._requests])
        creating = recorder.create(self._session.id or "", requests, self._operation_id)
        is_stored, _ = await asyncio.gather(creating, exchange.open_stream())
        if is_stored and self._session.origin.client.revision >= mcp.OLD:
            await exchange.write(priming_event(recorder.id, 0))
            self._has_cursor = True
            if self._is_polled:
                self.close_for_polling()
        await asyncio.gather(recorder.record(), exchange.stream(self._stored))
        self._requests = []  # They refer to us, and a cycle would keep their payloads in memory.
        if self._timer:
            self._timer.cancel()
        if self._is_cancelled:
            self._ledger.defer(streams.delete, recorder.id)

    def follows(self, operation_id: str | None) -> None:
        self._operation_id = operation_id
        if self._is_created:
            self._recorder.follows(operation_id)

    def close_for_polling(self) -> None:
        """Only a client that holds a cursor will come back, so the stream stays open till then."""
        self._is_polled = True
        if self._has_cursor:
            self._stored.close()
            go_away(self._requests)

    def end(self, answer: OutboundMessage | None) -> None:
        waiters = [context.waiter for context in self._requests if context.waiter]
        if self._operation_id and not any(waiter.owes for waiter in waiters):
            self.follows(None)  # Replaying a receipt must not count as delivering the answer.
        within = max((waiter.patience() for waiter in waiters), default=STORE_ANSWER_WITHIN)
        self._timer = asyncio.get_running_loop().call_later(
            min(within, STORE_ANSWER_WITHIN), self._recorder.stop_waiting
        )
        self._is_cancelled = answer is None
        super().end(answer)


def go_away(requests: list[RequestContext]) -> None:
    """Their client's connection is gone. The calls go on, since it may resume the stream."""
    for context in requests:
        if context.waiter:
            context.waiter.go_away()
