"""One HTTP request and its response, over ASGI."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any

from onceward.front.outbox import Outbox, report
from onceward.protocol import framing, jsonrpc
from onceward.protocol.framing import Collector, Oversized
from onceward.protocol.jsonrpc import RequestId, Response

Asgi = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Asgi]]
Send = Callable[[Asgi], Awaitable[None]]

KEEP_ALIVE = 15.0  # Proxies cut a stream that is silent for long.
CHUNK = 1 << 18

_JSON = (b"content-type", b"application/json")
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class HttpError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: int = jsonrpc.INVALID_REQUEST,
        request_id: RequestId | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body = jsonrpc.serialize(Response(request_id, jsonrpc.error(code, message)))


class Gone(Exception):
    """The client closed the connection before its request was complete."""


class Wire:
    def __init__(self, scope: Asgi, receive: Receive, send: Send) -> None:
        self.verb: str = scope["method"]
        self.path: str = scope["path"]
        self.query: bytes = scope["query_string"]
        self.headers: Mapping[str, str] = {
            name.decode("latin-1"): value.decode(errors="replace").strip(" \t")
            for name, value in scope["headers"]
        }
        self.response_headers: list[tuple[bytes, bytes]] = []
        self.is_closed = False
        self._receive, self._send = receive, send

    @property
    def takes_stream(self) -> bool:
        return "text/event-stream" in self.headers.get("accept", "")

    async def json(self, limit: int) -> bytes | Oversized:
        # No form on a web page can send this type, so no page can make a call unasked.
        if not self.headers.get("content-type", "").lower().startswith("application/json"):
            raise HttpError(415, "The Content-Type must be application/json")
        body = Collector(limit)
        while (event := await self._receive())["type"] == "http.request":
            body.add(event["body"])
            if not event["more_body"] or body.overflowed:
                return body.take()
        raise Gone

    async def until_closed(self) -> None:
        """Returns when the client has gone, or the response is complete."""
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.is_closed = True

    async def reply(self, status: int, body: bytes = b"") -> None:
        headers = [(b"content-length", b"%d" % len(body)), *self.response_headers]
        headers += [_JSON] if body else []
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        if len(body) > CHUNK:
            await self.write(body)
            body = b""
        await self._send({"type": "http.response.body", "body": body})

    async def open_stream(self) -> None:
        headers = _STREAM + self.response_headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.keep_alive()  # Some proxies hold the headers back until a body begins.

    async def keep_alive(self) -> None:
        await self.write(b":\n\n")

    async def write(self, data: bytes) -> None:
        """In pieces, so that a slow reader holds us back instead of filling a buffer."""
        for start in range(0, len(data), CHUNK):
            piece = data[start : start + CHUNK]
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})

    async def end_stream(self) -> None:
        await self._send({"type": "http.response.body"})

    async def stream(self, outbox: Outbox) -> None:
        """Sends an outbox's letters as events, until it closes."""
        while (letters := await outbox.take(KEEP_ALIVE)) or not outbox.is_closed:
            events = (framing.event(letter.body, letter.event_id) for letter in letters)
            await self.write(b"".join(events) or b":\n\n")
            report(letters, written=not self.is_closed)
        await self.end_stream()
