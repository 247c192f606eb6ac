"""What a call says before its answer, numbered in the ledger so that any node can go on with it.

The answer itself is not in the stream. It comes from the operation, and takes the next number.
"""

import asyncio
import hashlib
from collections.abc import AsyncGenerator

from msgspec import Raw, structs

from onceward.concurrency import Wakeup
from onceward.core import envelope
from onceward.core.callers import Caller
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.front.mcp.server import McpServer
from onceward.front.packets.answers import Reply
from onceward.front.packets.calls import Calls, Sender
from onceward.ledger.streams import streams
from onceward.ledger.streams.streams import Bounds
from onceward.protocol import mcp
from onceward.protocol.rawjson import Fields, encode, members

_KINDS = {mcp.PROGRESS: "progress", mcp.LOG: "output"}


class Streams:
    def __init__(self, mcp_server: McpServer, calls: Calls) -> None:
        self.mcp_server, self.calls = mcp_server, calls
        # Only the node that runs a call hears its messages. There, its first listener stores them.
        self.listeners: dict[str, list[Following]] = {}


class Following(Sender):
    """One INIT: makes the call, or joins it, and gives its messages from a number on."""

    client = structs.replace(Sender.client, log_level="info")
    wants_progress = True

    def __init__(self, shared: Streams, caller: Caller, endpoint: str, fields: Fields) -> None:
        super().__init__(caller)
        self.asked: Envelope = envelope.read(fields)[0]
        self._shared, self._endpoint, self._fields = shared, endpoint, fields
        self._ledger = shared.mcp_server.engine.ledger
        name = encode([caller.principal, self.asked.context_id.lower(), endpoint])
        self._stream_id = hashlib.sha256(name).hexdigest()[:32]
        self._operation_id: str | None = None
        self._wakeup = Wakeup()

    def follows(self, operation_id: str) -> None:
        if self._operation_id is None:
            self._shared.listeners.setdefault(self._stream_id, []).append(self)
        self._operation_id = operation_id
        self._wakeup.wake()

    def notify(self, method: str, params: Fields) -> None:
        """Changes are stored in order, so whoever sees the outcome can also read all of these."""
        if method in _KINDS and self._shared.listeners[self._stream_id][0] is self:
            said = {name: value for name, value in params.items() if name != "progressToken"}
            body = encode({"kind": _KINDS[method], "packet": Raw(Reply(self.asked, said).body)})
            settings = self._shared.mcp_server.engine.settings
            bounds = Bounds(settings.max_stream_events, settings.max_stream_size)
            self._ledger.defer_once(streams.note, self._stream_id, self._operation_id, body, bounds)

    async def check(self, after: int) -> None:
        stream = await self._ledger.read(streams.get, self._stream_id)
        if after > (stream.last if stream else 0):
            raise Refusal("CURSOR_EXPIRED", f"Nothing is kept under the number {after}")

    async def start(self) -> Reply | None:
        """Waits until the call has an operation. Gives the refusal if it gets none."""
        self._answering = self._shared.mcp_server.helpers.start(self._call())
        self._answering.add_done_callback(self._wakeup.wake)
        while not (self._operation_id or self._answering.done()):
            await self._wakeup.wait()
        return None if self._operation_id else self._answering.result()

    async def _call(self) -> Reply:
        try:
            return await self._shared.calls.call(self._endpoint, self._fields, self, None)
        finally:
            if self._operation_id:
                listeners = self._shared.listeners
                listeners[self._stream_id].remove(self)
                if not listeners[self._stream_id]:
                    del listeners[self._stream_id]

    async def messages(self, after: int | None) -> AsyncGenerator[tuple[int, Fields | Reply], None]:
        """Without `after`, it begins with the oldest message that is kept."""
        with self._ledger.signals.awaiting([self._stream_id], self._wakeup.wake):
            while True:
                if is_over := self._answering.done():
                    await self._ledger.commit(lambda _: None)  # Lets a read's outcome be stored.
                stream, events = await self._ledger.read(streams.read, self._stream_id, after or 0)
                if stream and after is not None and after < stream.lost:
                    message = f"The messages up to number {stream.lost} were dropped for space"
                    raise Refusal("CURSOR_EXPIRED", message, {"after": stream.lost})
                for after, body in events:
                    yield after, members(Raw(body))
                if is_over and not events:
                    yield (after or 0) + 1, self._answering.result()
                    return
                if not events:
                    await self._wakeup.wait()

    def abandon(self) -> None:
        """The client has gone, so the answer counts as missed."""

        def missed(answering: asyncio.Task[Reply]) -> None:
            if not answering.cancelled():
                answering.result().report(written=False)

        if self._operation_id:
            self._answering.add_done_callback(missed)
