"""HTTP/2, where a request has a stream, and not a connection, to itself."""

import contextlib
from functools import partial
from typing import cast

import zttp
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.zttp_h2_impl import ZttpH2Protocol

from onceward.concurrency import Wakeup
from onceward.front.http.asgi import AsgiExchange, Socket
from onceward.front.http.exchange import CHUNK, Asgi, Gone, Head, Receive, Send
from onceward.front.http.watchdog import MAX_UNREAD


class Http2Exchange(AsgiExchange):
    def __init__(
        self, connection: "Http2", stream_id: int, scope: Asgi, receive: Receive, send: Send
    ) -> None:
        super().__init__(cast(Socket, connection.transport), scope, receive, send)
        self._connection, self._id, self.has_room = connection, stream_id, Wakeup()
        self._is_taken = False
        if (cycle := connection.cycles.get(stream_id)) is None or cycle.disconnected:
            self.lose()
            return
        connection.exchanges[stream_id] = self
        self.is_complete = not cycle.more_body or self.verb in ("GET", "HEAD")
        # A larger body has paused the connection's reading, which only `receive` resumes.
        if not cycle.more_body and len(cycle.body) <= HIGH_WATER_LIMIT:
            self.whole_body = bytes(cycle.body)

    async def _take(self) -> bytes | None:
        if self._is_taken:
            return None
        if (event := await self._receive())["type"] != "http.request":
            raise Gone
        self.is_complete = self._is_taken = not event["more_body"]
        self.has_room.wake()
        return cast(bytes, event["body"])

    async def put(self, head: Head | None, data: bytes, is_last: bool) -> None:
        # uvicorn would queue without limit what the client's window does not let through.
        while self._unsent > CHUNK:
            if not await self.has_room.wait(self.watchdog.request_within):
                self.cut()
        if self.is_closed:
            return
        if self.tap:
            self.tap.sent(head, data, is_last)
        if head and is_last:
            self._socket.hold()
        try:
            if head:
                self.has_begun = True
                start = {"status": head[0], "headers": head[1]}
                await self._send({"type": "http.response.start", **start})
            if data or is_last:
                await self._send(
                    {"type": "http.response.body", "body": data, "more_body": not is_last}
                )
        finally:
            self._socket.release()
        if is_last:
            self._end()

    @property
    def _unsent(self) -> int:
        with contextlib.suppress(zttp.ProtocolError):
            return (
                0 if self.is_closed else self._connection.conn.stream(self._id).pending_bytes or 0
            )
        return 0

    def excuse_sender(self) -> None:
        super().excuse_sender()
        if not self.is_complete:
            self.has_room.wake()

    def cut(self) -> None:
        if cycle := self._connection.cycles.get(self._id):
            cycle.abort_stream()
            cycle.disconnected = True
            cycle.message_event.set()
        self.lose()

    def lose(self) -> None:
        super().lose()
        self.has_room.wake()
        self._end()

    def _end(self) -> None:
        self._connection.exchanges.pop(self._id, None)
        self.has_ended.set()


class Http2(ZttpH2Protocol):
    def connection_made(self, transport: Socket) -> None:  # type: ignore[override]
        self.exchanges: dict[int, Http2Exchange] = {}
        self._watchdog = transport.watchdog
        super().connection_made(transport)  # type: ignore[arg-type]

    def handle_request(self, event: zttp.Request) -> None:
        self.app_state = {"exchange": partial(Http2Exchange, self, event.stream_id)}
        super().handle_request(event)

    def handle_rst_stream(self, event: zttp.RstStream) -> None:
        super().handle_rst_stream(event)
        if exchange := self.exchanges.get(event.stream_id):
            exchange.lose()

    def data_received(self, data: bytes) -> None:
        self._watchdog.unread += len(data)
        if self._watchdog.unread > MAX_UNREAD:
            return self.transport.abort()
        super().data_received(data)
        if self.exchanges:
            self._watchdog.took_data()  # Window updates are no request's head.
        for exchange in self.exchanges.values():
            exchange.has_room.wake()
        return None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watchdog.stop()
        for exchange in list(self.exchanges.values()):
            exchange.lose()
