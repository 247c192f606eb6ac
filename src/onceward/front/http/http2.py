"""HTTP/2, where a request has a stream, and not a connection, to itself."""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import zttp
from uvicorn.protocols.http.zttp_h2_impl import ZttpH2Protocol

from onceward.concurrency import Wakeup
from onceward.front.http.exchange import CHUNK, Asgi, Receive, Send
from onceward.front.http.sockets import Socket


class Stream:
    """What the application finds in the place of a Socket."""

    def __init__(self, socket: Socket, stream_id: int, connection: "Http2") -> None:
        self.is_closed, self.request_within = False, socket.request_within
        self.on_close: list[Callable[[], None]] = []
        self.begin_request, self.end_request = socket.begin_request, socket.end_request
        self.hold, self.release, self._socket = socket.hold, socket.release, socket
        self.id, self.has_room, self._connection = stream_id, Wakeup(), connection

    def took_data(self) -> None:
        self._socket.took_data()
        self.has_room.wake()

    def has_whole_body(self) -> bool:
        cycle = self._connection.cycles.get(self.id)
        return cycle is not None and not cycle.more_body

    def close(self) -> None:
        if cycle := self._connection.cycles.get(self.id):
            cycle.abort_stream()
            cycle.message_event.set()
        self.lost()

    def lost(self) -> None:
        self.is_closed = True
        self.has_room.wake()
        for callback in list(self.on_close):
            callback()

    async def send(self, send: Send, event: Asgi) -> None:
        """uvicorn would queue without limit what the client's window does not let through."""
        while self._unsent > CHUNK:
            if not await self.has_room.wait(self.request_within):
                self.close()
        await send(event)

    @property
    def _unsent(self) -> int:
        with contextlib.suppress(zttp.ProtocolError):
            return 0 if self.is_closed else self._connection.conn.stream(self.id).pending_bytes or 0
        return 0


class Http2(ZttpH2Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._streams: dict[int, Stream] = {}
        self.app = partial(self._serve, self.app)
        super().connection_made(transport)

    async def _serve(self, app: Any, scope: Asgi, receive: Receive, send: Send) -> None:
        stream = scope["state"]["socket"]
        try:
            await app(scope, receive, partial(stream.send, send))
        finally:
            del self._streams[stream.id]

    def handle_request(self, event: zttp.Request) -> None:
        stream = Stream(cast(Socket, self.transport), event.stream_id, self)
        self.app_state = {"socket": stream}
        super().handle_request(event)
        if event.stream_id in self.cycles:
            self._streams[event.stream_id] = stream

    def handle_rst_stream(self, event: zttp.RstStream) -> None:
        super().handle_rst_stream(event)
        if stream := self._streams.get(event.stream_id):
            stream.lost()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._streams:
            cast(Socket, self.transport).took_data()  # Window updates are no request's head.
        for stream in self._streams.values():
            stream.has_room.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for stream in list(self._streams.values()):
            stream.lost()
