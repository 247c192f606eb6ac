"""HTTP/2 and WebSockets, which uvicorn speaks for us. Each loads when it is first spoken."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from onceward.front.http.exchange import Asgi, Head, HttpExchange, Receive, Rest, Send
from onceward.front.http.watchdog import Watchdog


def take_over(version: str, watchdog: Watchdog, options: dict[str, Any], data: bytes) -> None:
    """Gives a connection to one of uvicorn's protocols, with the bytes that were read from it."""
    protocol_class: Any
    if version == "2":
        from onceward.front.http import http2

        protocol_class = http2.Http2
    else:
        from uvicorn.protocols.websockets import websockets_sansio_impl

        protocol_class = websockets_sansio_impl.WebSocketsSansIOProtocol
    socket = Socket(watchdog)
    # The application finds in its scope how to make the exchange.
    state = {"exchange": partial(WebSocketExchange, socket)}
    protocol = protocol_class(options["config"], options["server_state"], state)
    watchdog.transport.set_protocol(protocol)
    protocol.connection_made(socket)
    protocol.data_received(data)


class Socket:
    """Stands between uvicorn and its transport, to count for the watchdog and to join writes."""

    def __init__(self, watchdog: Watchdog) -> None:
        self.watchdog, self._transport = watchdog, watchdog.transport
        self._held: list[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold(self) -> None:
        """Keeps what is written until `release`, so that a head and its body share a packet."""
        self._held = self._held or []

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.write(b"".join(held))

    def write(self, data: bytes) -> None:
        if self._held is None:
            self.watchdog.written += len(data)
            self._transport.write(data)
        else:
            self._held.append(data)

    def close(self) -> None:
        self.release()
        self._transport.close()


class AsgiExchange(HttpExchange):
    def __init__(self, socket: Socket, scope: Asgi, receive: Receive, send: Send) -> None:
        verb, fields = scope.get("method", "GET"), dict(scope["headers"])
        super().__init__(socket.watchdog, verb, scope["path"], scope["query_string"], fields)
        self._socket, self._receive, self._send = socket, receive, send
        self.has_ended = asyncio.Event()

    async def serve(self, serve: Callable[[HttpExchange], Rest]) -> None:
        """uvicorn ends a request when this returns, so it waits for an answer that has no task."""
        self.watchdog.begun += 1
        self.watchdog.unread = 0
        try:
            if rest := serve(self):
                await self.run(rest)
            if not self.is_websocket:
                await self.has_ended.wait()
        finally:
            self.watchdog.ended += 1
            self.on_close = None


class WebSocketExchange(AsgiExchange):
    is_websocket = is_complete = True

    async def receive(self) -> Asgi:
        event = await self._receive()
        if self.tap:
            self.tap.frame(event, is_sent=False)
        return event

    async def send(self, event: Asgi) -> None:
        if self.tap:
            self.tap.frame(event, is_sent=True)
        await self._send(event)

    async def put(self, head: Head | None, data: bytes, is_last: bool) -> None:
        """For a refusal of the handshake."""
        if self.tap:
            self.tap.sent(head, data, is_last)
        if head:
            start = {"status": head[0], "headers": head[1]}
            await self._send({"type": "websocket.http.response.start", **start})
        body = {"body": data, "more_body": not is_last}
        await self._send({"type": "websocket.http.response.body", **body})

    def cut(self) -> None:
        self._socket.close()
