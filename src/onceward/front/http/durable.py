"""Streams whose events are stored before they are sent, so that any node can resume them."""

import asyncio
import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import structs

from onceward.concurrency import Bell
from onceward.engine.watch import TOO_LATE
from onceward.front.gateway import Gateway
from onceward.front.http.wire import KEEP_ALIVE, HttpError, Wire
from onceward.front.outbox import Channel, Letter, Outbox, letter, report
from onceward.ledger import LedgerError, delivery, nodes, streams
from onceward.ledger.database import T
from onceward.ledger.streams import Bounds, Stream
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
        self, gateway: Gateway, stream_id: str, pending: Outbox, reader: Outbox | None = None
    ) -> None:
        settings = gateway.engine.settings
        self.id, self.pending = stream_id, pending
        self._ledger, self._reader = gateway.engine.ledger, reader
        self._bounds = Bounds(settings.max_stream_events, settings.max_stream_size)
        self._is_intact = True
        self._is_late = False
        self._storing: asyncio.Future[Any] | None = None

    def send(self, message: Notification | Request) -> None:
        self.pending.put(letter(message))

    def follows(self, operation_id: str | None) -> None:
        self._ledger.later(streams.link, self.id, operation_id)

    async def create(self, session: str, request: bytes | None, operation_id: str | None) -> bool:
        try:
            await self._wait_for(
                self._ledger.write(streams.create, self.id, session, request, operation_id)
            )
        except LedgerError as fault:
            self._break(fault)
        return self._is_intact

    async def record(self) -> None:
        """Until `pending` closes."""
        while letters := await self.pending.take():
            last = await self._store(letters)
            for number, each in enumerate(letters, last - len(letters) + 1):
                if self._reader:
                    event_id = cursor(self.id, number) if last else None
                    self._reader.put(structs.replace(each, event_id=event_id))
                else:
                    report([each], written=False)
        if self._reader:
            self._reader.close()

    async def _store(self, letters: list[Letter]) -> int:
        """Gives the number of the last, or 0 if they are to be sent without one."""
        events = [(each.kind, each.body) for each in letters]
        append = partial(self._ledger.write, streams.append, self.id, events, self._bounds)
        if self._reader is None:
            return await self._ledger.insist(append)
        try:
            return await self._wait_for(append()) if self._is_intact else 0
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
        """The client still gets its answer, but its cursors would now skip events."""
        log.warning("A stream cannot be resumed: %s", fault)
        self._is_intact = False
        self._ledger.later(streams.delete, self.id)


async def find(gateway: Gateway, session: str, last_event_id: str) -> tuple[Stream, int]:
    """Another session's cursor gets the same answer as one that never existed."""
    ledger, parts = gateway.engine.ledger, _CURSOR.fullmatch(last_event_id)
    await nodes.reap(ledger)
    stream = await ledger.read(streams.get, parts[1]) if parts else None
    if parts is None or stream is None or stream.session != session or int(parts[2]) > stream.last:
        raise HttpError(400, "This Last-Event-ID is not of this session, or it has expired")
    if int(parts[2]) < stream.lost:
        raise HttpError(400, "This Last-Event-ID has expired: later events were dropped")
    return stream, int(parts[2])


class Reader:
    """Sends a stream from the ledger, whichever node is writing it."""

    def __init__(self, gateway: Gateway, wire: Wire, stream_id: str, after: int) -> None:
        self.stream_id, self.sent = stream_id, after
        self._gateway, self._wire = gateway, wire
        self._bell, self._is_stopped = Bell(), False

    def stop(self) -> None:
        self._is_stopped = True
        self._bell.ring()

    async def run(self, on_orphan: Callable[[Stream], None], *, is_urgent: bool) -> None:
        """`is_urgent` is for a stream that carries an answer, which may come from another node."""
        ledger, wire = self._gateway.engine.ledger, self._wire
        wire.on_close(self.stop)
        listening = ledger.signals.awaiting if is_urgent else ledger.signals.listening
        try:
            with listening([self.stream_id], self._bell.ring):
                while not self._is_stopped and await self._catch_up(on_orphan):
                    if not await self._bell.wait(KEEP_ALIVE):
                        await wire.keep_alive()
        except LedgerError as fault:
            log.warning("A stream was closed: %s", fault)
        await wire.end_stream()

    async def _catch_up(self, on_orphan: Callable[[Stream], None]) -> bool:
        """False once the stream has no more to give."""
        ledger, wire = self._gateway.engine.ledger, self._wire
        stream, events = await ledger.read(streams.read, self.stream_id, self.sent)
        if stream is None:
            return False
        if events:
            framed = (framing.event(body, cursor(stream.id, number)) for number, body in events)
            await wire.write(b"".join(framed))
            self.sent = events[-1][0]
            self._bell.ring()
            has_answered = stream.finished and self.sent == stream.last and not wire.is_closed
            if has_answered and stream.operation:
                ledger.later(delivery.replayed, stream.operation)
        if stream.owner is None and not stream.finished:
            on_orphan(stream)
        return bool(events) or not stream.finished
