"""One HTTP request and its response, over ASGI."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping, Sequence
from typing import Any

from onceward.core.callers import Caller
from onceward.core.text import seconds
from onceward.front.http.sockets import Socket
from onceward.front.mcp.outbox import Outbox, report
from onceward.protocol import framing, jsonrpc
from onceward.protocol.framing import Collector, Oversized
from onceward.protocol.jsonrpc import RequestId, Response

Asgi = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Asgi]]
Send = Callable[[Asgi], Awaitable[None]]

KEEP_ALIVE = 15.0  # Proxies cut a stream that is silent for long.
CHUNK = 1 << 18

JSON = b"application/json"
_UNBUFFERED = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: int = jsonrpc.INVALID_REQUEST,
        request_id: RequestId | None = None,
        *,
        headers: Sequence[tuple[bytes, bytes]] = (),
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        self.body = jsonrpc.serialize(Response(request_id, jsonrpc.error(code, message)))


class Gone(Exception):
    """The client closed the connection before its request was complete."""


class HttpExchange:
    """A WebSocket's handshake is one too. Its handler goes on with `receive` and `send`."""

    caller: Caller  # Set only once it is known, so that a public route cannot pass for anyone.

    def __init__(self, scope: Asgi, receive: Receive, send: Send) -> None:
        self.scope, self.is_websocket = scope, scope["type"] == "websocket"
        self.verb: str = scope.get("method", "GET")
        self.path: str = scope["path"]
        self.query: bytes = scope["query_string"]
        self.headers: Mapping[str, str] = {
            name.decode("latin-1"): value.decode("utf-8", "replace").strip(" \t")
            for name, value in scope["headers"]
        }
        self.response_headers: list[tuple[bytes, bytes]] = []
        self._socket: Socket = scope["state"]["socket"]
        self._socket.begin_request()
        self._is_read = False
        self._on_close: Callable[[], None] | None = None
        self.receive, self.send = receive, send

    @property
    def takes_stream(self) -> bool:
        return "text/event-stream" in self.headers.get("accept", "")

    @property
    def _has_body(self) -> bool:
        return self.verb not in ("GET", "HEAD") and self.headers.get("content-length") != "0"

    async def json(self, limit: int) -> bytes | Oversized:
        # No form on a web page can send this type, so no page can make a call unasked.
        if not self.headers.get("content-type", "").lower().startswith("application/json"):
            raise HttpError(415, "The Content-Type must be application/json")
        return await self.body(limit)

    async def body(self, limit: int) -> bytes | Oversized:
        piece = b""
        if self._socket.has_whole_body() and not self._is_read:  # Most do, and need no timer.
            piece = await self._piece()
            if self._is_read and len(piece) <= limit:
                return piece
        body = Collector(limit)
        body.add(piece)
        try:
            async with asyncio.timeout(within := self._socket.request_within):
                while not (self._is_read or body.overflowed):
                    body.add(await self._piece())
        except TimeoutError:
            self._is_read = True  # No more of it is waited for.
            closing = [(b"connection", b"close")] if self.scope["http_version"] < "2" else []
            cause = f"The body did not arrive within {seconds(within)} (request_within)"
            raise HttpError(408, cause, headers=closing) from None
        return body.take()

    async def _piece(self) -> bytes:
        if (event := await self.receive())["type"] != "http.request":
            raise Gone
        self._socket.took_data()
        self._is_read = not event["more_body"]
        piece: bytes = event["body"]
        return piece

    async def pieces(self) -> AsyncIterator[bytes]:
        """A body of any length, which may pause for `request_within` at most."""
        while not self._is_read:
            try:
                async with asyncio.timeout(self._socket.request_within):
                    piece = await self._piece()
            except TimeoutError:
                raise Gone from None
            yield piece

    def excuse_sender(self) -> None:
        """A client is not stuck for as long as we keep the rest of its body waiting."""
        if not self._is_read:
            self._socket.took_data()

    async def _skip_body(self) -> None:
        """Many clients look at no answer until they have sent it all."""
        try:
            async with asyncio.timeout(self._socket.request_within):
                while not self._is_read:
                    await self._piece()
        except TimeoutError:
            self._socket.close()

    @property
    def is_closed(self) -> bool:
        return self._socket.is_closed

    def on_close(self, callback: Callable[[], None]) -> None:
        """Until `finish`, calls back if the client goes."""
        self._on_close = callback
        self._socket.on_close.append(callback)
        if self.is_closed:
            callback()

    def finish(self) -> None:
        self._socket.end_request()
        if self._on_close:
            self._socket.on_close.remove(self._on_close)
            self._on_close = None

    async def reply(self, status: int, body: bytes = b"", media_type: bytes = JSON) -> None:
        start = self._start(status, body, media_type)
        if not self._is_read and self._has_body:
            await self.send(start)
            await self.write(body)
            with contextlib.suppress(Gone):
                await self._skip_body()
            return await self.end_stream()
        if len(body) > CHUNK:
            await self.send(start)
            await self.write(body)
            return await self.end_stream()
        self._socket.hold()
        await self.send(start)
        await self.send({"type": "http.response.body", "body": body})
        return self._socket.release()

    async def refuse(self, status: int, body: bytes) -> None:
        if not self.is_websocket:
            return await self.reply(status, body)
        await self.send(self._start(status, body, JSON) | {"type": "websocket.http.response.start"})
        return await self.send({"type": "websocket.http.response.body", "body": body})

    def _start(self, status: int, body: bytes, media_type: bytes) -> dict[str, Any]:
        headers = [(b"content-length", b"%d" % len(body)), *self.response_headers]
        headers += [(b"content-type", media_type)] if body else []
        return {"type": "http.response.start", "status": status, "headers": headers}

    async def open_body(self, media_type: bytes) -> None:
        headers = [(b"content-type", media_type), *_UNBUFFERED, *self.response_headers]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})

    async def open_stream(self) -> None:
        await self.open_body(b"text/event-stream")
        await self.keep_alive()  # Some proxies hold the headers back until a body begins.

    async def keep_alive(self) -> None:
        await self.write(b":\n\n")

    async def write(self, data: bytes) -> None:
        """In pieces, so that a slow reader holds us back instead of filling a buffer."""
        for start in range(0, len(data), CHUNK):
            piece = data[start : start + CHUNK]
            await self.send({"type": "http.response.body", "body": piece, "more_body": True})

    async def end_stream(self) -> None:
        await self.send({"type": "http.response.body"})

    async def cut(self) -> None:
        """Ends a response so that the client knows it is not whole."""
        self._socket.close()
        while (await self.receive())["type"] != "http.disconnect":
            pass

    async def stream(self, outbox: Outbox) -> None:
        """Sends an outbox's messages as events, until it closes."""
        while (messages := await outbox.take(KEEP_ALIVE)) or not outbox.is_closed:
            events = (framing.event(message.body, message.event_id) for message in messages)
            await self.write(b"".join(events) or b":\n\n")
            report(messages, written=not self.is_closed)
        await self.end_stream()
