"""One HTTP request and its response, whichever version of HTTP carries them."""

import asyncio
import contextlib
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Mapping,
    MutableMapping,
    Sequence,
)
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

from onceward import concurrency
from onceward.core.callers import Caller
from onceward.core.text import seconds
from onceward.front.http.watchdog import Watchdog
from onceward.front.mcp.outbox import Outbox, report
from onceward.protocol import framing, jsonrpc
from onceward.protocol.framing import Collector, Oversized
from onceward.protocol.jsonrpc import RequestId, Response

if TYPE_CHECKING:
    from onceward.front.http.tracing import Tap

T = TypeVar("T")
Asgi = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Asgi]]
Send = Callable[[Asgi], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]
Head = tuple[int, Headers]
# What a handler returns: the work that is left, or None if its answer needs no task.
Rest = Coroutine[Any, Any, None] | None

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


async def then(waiting: Awaitable[T], step: Callable[[T], Rest]) -> None:
    """Waits for something that was not at hand, and rejoins the plain functions with it."""
    if rest := step(await waiting):
        await rest


class HttpExchange:
    """A WebSocket's handshake is one too. Its handler goes on with `receive` and `send`."""

    caller: Caller  # Set only once it is known, so that a public route cannot pass for anyone.
    is_websocket = False
    whole_body: bytes | None = None  # Set if all of the body came before anyone asked for it.
    is_complete = False  # Nothing more of the request is to come.
    keeps_alive = True
    has_begun = False  # The head of its response has been sent.
    is_closed = False  # The client has gone.
    on_close: Callable[[], None] | None = None  # Called if the client goes before the end.
    tap: "Tap | None" = None

    def __init__(
        self, watchdog: Watchdog, verb: str, path: str, query: bytes, fields: Mapping[bytes, bytes]
    ) -> None:
        self.watchdog, self.verb, self.path, self.query = watchdog, verb, path, query
        # No name or value can hold a line feed, so all are decoded in one go.
        names, values = b"\n".join(fields), b"\n".join(fields.values())
        self.head_size = len(path) + len(query) + len(names) + len(values)
        texts = map(str.strip, values.decode("utf-8", "replace").split("\n"), repeat(" \t"))
        self.headers = dict(zip(names.lower().decode("latin-1").split("\n"), texts, strict=True))
        self.response_headers: Headers = []

    # What each version of HTTP provides

    async def _take(self) -> bytes | None:
        """The next piece of the body, or None after the last. Raises Gone."""
        raise NotImplementedError

    async def put(self, head: Head | None, data: bytes, is_last: bool) -> None:
        """Sends a part of the response, once the client has room for it."""
        raise NotImplementedError

    def cut(self) -> None:
        """Ends a response so that the client knows it is not whole."""
        raise NotImplementedError

    async def receive(self) -> Asgi:
        raise NotImplementedError

    async def send(self, event: Asgi) -> None:
        raise NotImplementedError

    # Its life

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        tasks = self.watchdog.tasks
        tasks.add(task := asyncio.get_running_loop().create_task(self.run(work)))
        task.add_done_callback(tasks.discard)

    async def run(self, work: Coroutine[Any, Any, None]) -> None:
        """However the work fails, the client is not left waiting."""
        try:
            await work
        except Gone:
            self.cut()
        except Exception as fault:
            concurrency.report("Internal error in an HTTP request", fault)
            if self.has_begun or self.is_websocket:
                return self.cut()
            self.keeps_alive = False
            await self.reply(500, jsonrpc.serialize(Response(None, jsonrpc.INTERNAL)))
        except asyncio.CancelledError:
            self.cut()
            raise

    def lose(self) -> None:
        """The client has gone."""
        self.is_closed, callback, self.on_close = True, self.on_close, None
        if callback:
            callback()

    def watch(self, on_close: Callable[[], None]) -> None:
        self.on_close = on_close
        if self.is_closed:
            self.lose()

    # The request

    def json_at_hand(self, limit: int) -> bytes | None:
        """The body of a JSON request, or None if `body` must be awaited."""
        # No form on a web page can send this type, so no page can make a call unasked.
        if not self.headers.get("content-type", "").lower().startswith("application/json"):
            raise HttpError(415, "The Content-Type must be application/json")
        return None if self.whole_body is None or len(self.whole_body) > limit else self.whole_body

    async def body(self, limit: int) -> bytes | Oversized:
        body = Collector(limit)
        if self.whole_body is not None:
            body.add(self.whole_body)
            return body.take()
        try:
            async with asyncio.timeout(within := self.watchdog.request_within):
                while not body.overflowed and (piece := await self._piece()) is not None:
                    body.add(piece)
        except TimeoutError:
            self.is_complete, self.keeps_alive = True, False
            cause = f"The body did not arrive within {seconds(within)} (request_within)"
            raise HttpError(408, cause) from None
        return body.take()

    async def pieces(self) -> AsyncIterator[bytes]:
        """A body of any length, which may pause for `request_within` at most."""
        if self.whole_body is not None:
            yield self.whole_body
        while self.whole_body is None:
            try:
                async with asyncio.timeout(self.watchdog.request_within):
                    piece = await self._piece()
            except TimeoutError:
                raise Gone from None
            if piece is None:
                return
            yield piece

    async def _piece(self) -> bytes | None:
        piece = await self._take()
        self.watchdog.took_data()
        if self.tap:
            self.tap.received(piece)
        return piece

    def excuse_sender(self) -> None:
        """A client is not stuck for as long as we keep the rest of its body waiting."""
        if not self.is_complete:
            self.watchdog.took_data()

    # The response

    def respond(
        self, status: int, body: bytes = b"", on_written: Callable[[bool], None] | None = None
    ) -> None:
        """`reply`, for a caller with no task. `on_written` hears if the client was still there."""

        async def reply() -> None:
            is_written = False
            try:
                await self.reply(status, body)
                is_written = not self.is_closed
            finally:
                if on_written:
                    on_written(is_written)

        self.start(reply())

    async def reply(self, status: int, body: bytes = b"", media_type: bytes = JSON) -> None:
        headers = [(b"content-length", b"%d" % len(body)), *self.response_headers]
        head = status, [*headers, (b"content-type", media_type)] if body else headers
        if self.is_complete and len(body) <= CHUNK:
            return await self.put(head, body, True)
        await self.put(head, b"", False)
        await self.write(body)
        try:  # Many clients look at no answer until they have sent the whole request.
            async with asyncio.timeout(self.watchdog.request_within):
                with contextlib.suppress(Gone):
                    while not self.is_complete:
                        await self._piece()
        except TimeoutError:
            return self.cut()
        return await self.end_stream()

    async def open_body(self, media_type: bytes) -> None:
        headers = [(b"content-type", media_type), *_UNBUFFERED, *self.response_headers]
        await self.put((200, headers), b"", False)

    async def open_stream(self) -> None:
        await self.open_body(b"text/event-stream")
        await self.keep_alive()  # Some proxies hold the headers back until a body begins.

    async def keep_alive(self) -> None:
        await self.write(b":\n\n")

    async def write(self, data: bytes) -> None:
        """In pieces, so that a slow reader holds us back instead of filling a buffer."""
        for start in range(0, len(data), CHUNK):
            await self.put(None, data[start : start + CHUNK], False)

    async def end_stream(self) -> None:
        await self.put(None, b"", True)

    async def stream(self, outbox: Outbox) -> None:
        """Sends an outbox's messages as events, until it closes."""
        while (messages := await outbox.take(KEEP_ALIVE)) or not outbox.is_closed:
            events = (framing.event(message.body, message.event_id) for message in messages)
            await self.write(b"".join(events) or b":\n\n")
            report(messages, written=not self.is_closed)
        await self.end_stream()
