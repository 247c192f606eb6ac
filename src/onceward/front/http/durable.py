"""Streams whose events are stored before they are sent, so that any node can resume them."""

import asyncio
import logging
import re
from collections.abc import Callable
from typing import Any

from msgspec import structs

from onceward.concurrency import Wakeup
from onceward.engine.waiter import TOO_LATE
from onceward.front.http.exchange import KEEP_ALIVE, HttpError, HttpExchange
from onceward.front.mcp.outbox import Channel, OutboundMessage, Outbox, outbound, report
from onceward.front.mcp.server import McpServer
from onceward.ledger import LedgerError, nodes
from onceward.ledger.database import T
from onceward.ledger.operations import delivery
from onceward.ledger.streams import streams
from onceward.ledger.streams.streams import Bounds, Stream
from onceward.protocol import framing
from onceward.protocol.jsonrpc import Notification, Request

log = logging.getLogger(__name__)

_CURSOR = re.compile(r"([0-9a-f]{32})-(\d{1,15})")


def cursor(stream_id: str, number: int) -> str:
    return f"{stream_id}-{number}"


def priming_event(stream_id: str, number: int) -> bytes:
    """A cursor before there is any message. Clients older than 2025-11-25 choke on it."""
    return b"id: %b\nretry: 500\ndata: \n\n" % cursor(stream_id, number).encode()


class Recorder(Channel):
    """The writing end of a stream. What it has stored, it passes to `reader`, if there is one."""

    def __init__(
        self, mcp_server: McpServer, stream_id: str, pending: Outbox, reader: Outbox | None = None
    ) -> None:
        settings = mcp_server.engine.settings
        self.id, self.pending = stream_id, pending
        self._ledger, self._reader = mcp_server.engine.ledger, reader
        self._bounds = Bounds(settings.max_stream_events, settings.max_stream_size)
        self._is_intact = True
        self._is_late = False
        self._storing: asyncio.Future[Any] | None = None

    def send(self, message: Notification | Request) -> None:
        self.pending.put(outbound(message))

    def follows(self, operation_id: str | None) -> None:
        self._ledger.defer(streams.link, self.id, operation_id)

    async def create(self, session: str, request: bytes | None, operation_id: str | None) -> bool:
        try:
            await self._wait_for(
                self._ledger.commit(streams.create, self.id, session, request, operation_id)
            )
        except LedgerError as fault:
            self._break(fault)
        return self._is_intact

    async def record(self) -> None:
        """Until `pending` closes."""
        while messages := await self.pending.take():
            last = await self._store(messages)
            for number, each in enumerate(messages, last - len(messages) + 1):
                if self._reader:
                    event_id = cursor(self.id, number) if last else None
                    self._reader.put(structs.replace(each, event_id=event_id))
                else:
                    report([each], written=False)
        if self._reader:
            self._reader.close()

    async def _store(self, messages: list[OutboundMessage]) -> int:
        """Gives the number of the last, or 0 if they are to be sent without one."""
        events = [(each.kind, each.body) for each in messages]
        ledger, bounds = self._ledger, self._bounds
        if self._reader is None:
            return await ledger.commit_with_retry(streams.append, self.id, events, bounds)
        if not self._is_intact:
            return 0
        try:
            return await self._wait_for(ledger.commit(streams.append, self.id, events, bounds))
        except LedgerError as fault:
            self._break(fault)
            return 0

    def _wait_for(self, storing: asyncio.Future[T]) -> asyncio.Future[T]:
        self._storing = storing
        if self._is_late:
            self.stop_waiting()
        return storing

    def stop_waiting(self) -> None:
        """The answer is due, so what the ledger has yet to store goes out without a cursor."""
        self._is_late = True
        if self._storing and not self._storing.done():
            self._storing.set_exception(LedgerError(TOO_LATE))

    def _break(self, fault: LedgerError) -> None:
        """Deletes a stream that has lost events. Its client still gets the answer."""
        log.warning("A stream cannot be resumed: %s", fault)
        self._is_intact = False
        self._ledger.defer(streams.delete, self.id)


async def find(mcp_server: McpServer, session: str, last_event_id: str) -> tuple[Stream, int]:
    """Another session's cursor gets the same answer as one that never existed."""
    ledger, parts = mcp_server.engine.ledger, _CURSOR.fullmatch(last_event_id)
    await nodes.reap(ledger)
    stream = await ledger.read(streams.get, parts[1]) if parts else None
    if parts is None or stream is None or stream.session != session or int(parts[2]) > stream.last:
        raise HttpError(400, "This Last-Event-ID is not of this session, or it has expired")
    if int(parts[2]) < stream.lost:
        raise HttpError(400, "This Last-Event-ID has expired: later events were dropped")
    return stream, int(parts[2])


class Reader:
    """Sends a stream from the ledger, whichever node is writing it."""

    def __init__(
        self, mcp_server: McpServer, exchange: HttpExchange, stream_id: str, after: int
    ) -> None:
        self.stream_id, self.sent = stream_id, after
        self._mcp_server, self._exchange = mcp_server, exchange
        self._wakeup, self._is_stopped = Wakeup(), False

    def stop(self) -> None:
        self._is_stopped = True
        self._wakeup.wake()

    async def run(self, on_orphan: Callable[[Stream], None], *, is_urgent: bool) -> None:
        """`is_urgent` is for a stream that carries an answer, which may come from another node."""
        ledger, exchange = self._mcp_server.engine.ledger, self._exchange
        exchange.watch(self.stop)
        listening = ledger.signals.awaiting if is_urgent else ledger.signals.listening
        try:
            with listening([self.stream_id], self._wakeup.wake):
                while not self._is_stopped and await self._catch_up(on_orphan):
                    if not await self._wakeup.wait(KEEP_ALIVE):
                        await exchange.keep_alive()
        except LedgerError as fault:
            log.warning("A stream was closed: %s", fault)
        await exchange.end_stream()

    async def _catch_up(self, on_orphan: Callable[[Stream], None]) -> bool:
        """False once the stream has no more to give."""
        ledger, exchange = self._mcp_server.engine.ledger, self._exchange
        stream, events = await ledger.read(streams.read, self.stream_id, self.sent)
        if stream is None:
            return False
        if events:
            framed = (framing.event(body, cursor(stream.id, number)) for number, body in events)
            await exchange.write(b"".join(framed))
            self.sent = events[-1][0]
            self._wakeup.wake()
            has_answered = stream.finished and self.sent == stream.last and not exchange.is_closed
            if has_answered and stream.operation:
                ledger.defer(delivery.replayed, stream.operation)
        if stream.owner is None and not stream.finished:
            on_orphan(stream)
        return bool(events) or not stream.finished
