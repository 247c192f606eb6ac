"""HTTP/1.1 on httptools: from a socket's bytes to the application, and back.

A request that arrives whole is served within `data_received`, and its answer goes out in one write,
with no task or timer. A connection that turns out to be HTTP/2 or a WebSocket goes to uvicorn.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import unquote

import httptools

from onceward.concurrency import Wakeup
from onceward.front.http.exchange import CHUNK, JSON, Gone, Head, HttpError, HttpExchange, Rest
from onceward.front.http.watchdog import MAX_UNREAD, Watchdog

log = logging.getLogger(__name__)

_HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}
_STATUS_LINES = {n: b"HTTP/1.1 %d %b" % (n, _PHRASES.get(n, b"")) for n in range(200, 600)}
_CLOSE, _CHUNKED = (b"connection", b"close"), (b"transfer-encoding", b"chunked")
_IS_JSON = b"content-type", JSON


class HttpConnection(asyncio.Protocol):
    """Serves its requests one at a time, in the order they came. `options` are uvicorn's.

    The parser's callbacks only collect, and requests are served after it returns. Reading pauses
    while a request waits its turn or a body is not taken, so memory stays bounded. The end of the
    input means that the client has gone: TCP cannot tell that from a half-close, and an answer
    must not count as delivered to a client that gave up.
    """

    def __init__(
        self, serve: Callable[[HttpExchange], Rest], request_within: float, **options: Any
    ) -> None:
        self._serve, self._request_within, self._options = serve, request_within, options
        self._state = options["server_state"]
        self._opening: bytes | None = b""  # Its first bytes, until they show its version.
        self._target = bytearray()
        self._fields: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._incoming: Http1Exchange | None = None  # The request whose body is being parsed.
        self._queue: deque[Http1Exchange] = deque()
        self._current: Http1Exchange | None = None  # The request that is being answered.
        # Set when parsing has stopped: what to do once the earlier requests are answered.
        self._afterwards: Callable[[], None] | None = None
        self._is_paused = False
        self.draining: asyncio.Event | None = None  # To wait on, while the client is behind.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.watchdog = Watchdog(self.transport, self._request_within, self._state.tasks)
        self._state.connections.add(self)
        self._begin_parsing()

    def _begin_parsing(self) -> None:
        callbacks = SimpleNamespace(  # The first three run no Python code.
            on_url=self._target.extend,
            on_header=self._fields.__setitem__,
            on_body=self._pieces.append,
            on_headers_complete=self._head_ended,
            on_message_complete=self._request_ended,
        )
        self._parser = httptools.HttpRequestParser(callbacks)
        # Bytes after `Connection: close` are ignored, so that the request before them is answered.
        self._parser.set_dangerous_leniencies(lenient_data_after_close=True)

    # Requests

    def data_received(self, data: bytes) -> None:
        if self._opening is not None:
            data = self._opening = self._opening + data
            if data.startswith(_HTTP2_PREFACE):
                return self._hand_over("2", data)
            if _HTTP2_PREFACE.startswith(data):
                return None
            self._opening = None
        self.watchdog.unread += len(data)
        while data and not self._afterwards:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._upgrade(data[upgrade.args[0] :])
            except httptools.HttpParserError as fault:
                if isinstance(fault.__context__, MemoryError):
                    raise fault.__context__ from None
                self._afterwards = self._refuse
        if self._pieces and self._incoming:
            self.watchdog.unread = 0
            self._incoming.add(self._pieces)
            self._pieces.clear()
        return self.transport.abort() if self.watchdog.unread > MAX_UNREAD else self.proceed()

    def _head_ended(self) -> None:
        parser = self._parser
        url = httptools.parse_url(bytes(self._target))
        if parser.should_upgrade():
            return
        path, verb = (url.path or b"/").decode("ascii"), parser.get_method().decode()
        path = unquote(path) if "%" in path else path
        exchange = Http1Exchange(self.watchdog, verb, path, url.query or b"", self._fields)
        exchange.connection, exchange.is_http11 = self, parser.get_http_version() == "1.1"
        exchange.keeps_alive = exchange.is_http11 and parser.should_keep_alive()
        self._incoming, self.watchdog.unread = exchange, 0
        self._queue.append(exchange)

    def _request_ended(self) -> None:
        if (exchange := self._incoming) is None:  # The head of an upgrade.
            return
        exchange.is_complete, self._incoming, self.watchdog.unread = True, None, 0
        if exchange.arrival is None:
            exchange.whole_body = b"".join(self._pieces)
        else:
            exchange.add(self._pieces)
        self._target.clear()
        self._pieces.clear()
        self._fields.clear()  # Only now, so that no trailer becomes the next request's header.

    def proceed(self) -> None:
        """Starts the next request if it has its turn, and reads on if there is room."""
        transport = self.transport
        if self._current is None and self._queue and not transport.is_closing():
            exchange = self._current = self._queue.popleft()
            self.watchdog.begun += 1
            if not exchange.is_complete:
                exchange.add([])
            if rest := self._serve(exchange):
                exchange.start(rest)
        if transport.is_closing():
            return
        incoming = self._incoming
        is_full = bool(self._queue or self._afterwards or (incoming and incoming.untaken > CHUNK))
        if self._afterwards and not self._queue and self._current in (None, incoming):
            self._afterwards()
        elif is_full != self._is_paused:
            self._is_paused = is_full
            (transport.pause_reading if is_full else transport.resume_reading)()

    def end(self, exchange: "Http1Exchange") -> None:
        """Its response is whole. The next request starts in a later turn, so nothing recurses."""
        self._current = exchange.on_close = None
        self.watchdog.ended += 1
        if not exchange.keeps_alive or exchange is self._incoming:
            self.transport.close()
        elif self._queue or self._afterwards or self._is_paused:
            asyncio.get_running_loop().call_soon(self.proceed)

    # What is not HTTP/1.1

    def _upgrade(self, rest: bytes) -> bytes:
        """Gives the bytes that are to be parsed next.

        Java and `curl --http2` offer an upgrade that we decline. The parser would drop such a
        request's body, so a new one is given the head again, without the offer.
        """
        fields, parser = dict(self._fields), self._parser
        offers = [name for name in fields if name.lower() == b"upgrade"]
        is_websocket = any(fields[name].strip().lower() == b"websocket" for name in offers)
        version = parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (parser.get_method(), bytes(self._target), version)]
        lines += [
            b"%b: %b" % each for each in fields.items() if is_websocket or each[0] not in offers
        ]
        data = b"\r\n".join([*lines, b"", rest])
        if is_websocket:
            self._afterwards = partial(self._hand_over, "websocket", data)
        elif not offers:  # CONNECT.
            self._afterwards = self._refuse
        self._target.clear()
        self._fields.clear()
        self._begin_parsing()
        return data

    def _hand_over(self, version: str, data: bytes) -> None:
        from onceward.front.http import asgi

        self._forget()
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()
        asgi.take_over(version, self.watchdog, self._options, data)

    def _refuse(self) -> None:
        log.warning("A client sent something that is not an HTTP request")
        exchange = self._current or Http1Exchange(self.watchdog, "", "", b"", {})
        if not exchange.has_begun:
            exchange.connection, exchange.keeps_alive, exchange.is_complete = self, False, True
            body = HttpError(400, "This is not a valid HTTP request").body
            exchange.put_now((400, [(b"content-length", b"%d" % len(body)), _IS_JSON]), body, True)
        exchange.lose()
        self.transport.close()

    # The transport

    def pause_writing(self) -> None:
        self.draining = asyncio.Event()

    def resume_writing(self) -> None:
        if self.draining:
            self.draining.set()
        self.draining = None

    def eof_received(self) -> None:
        if self._current:
            self._current.lose()

    def connection_lost(self, exc: Exception | None) -> None:
        self.watchdog.stop()
        self.eof_received()
        self.resume_writing()
        self._forget()

    def _forget(self) -> None:
        """Also breaks the cycles that would keep its requests in memory."""
        self._state.connections.discard(self)
        self._current = self._incoming = self._afterwards = None
        self._queue.clear()
        vars(self).pop("_parser", None)

    def shutdown(self) -> None:
        """The node is stopping. The request that is being answered is the last."""
        if self._current:
            self._current.keeps_alive = False
        else:
            self.transport.close()


class Http1Exchange(HttpExchange):
    connection: HttpConnection
    is_http11 = True
    # For a body that comes in several reads.
    arrival: Wakeup | None = None
    untaken = 0
    _pieces: list[bytes]
    _has_continued = _is_chunked = _has_ended = False

    def add(self, pieces: list[bytes]) -> None:
        if self.arrival is None:
            self.arrival, self._pieces = Wakeup(), []
        self._pieces += pieces
        self.untaken += sum(map(len, pieces))
        self.arrival.wake()

    @property
    def _awaits_continue(self) -> bool:
        is_asked = self.is_http11 and self.headers.get("expect", "").lower() == "100-continue"
        return is_asked and not self._has_continued

    async def _take(self) -> bytes | None:
        assert self.arrival is not None
        if self._awaits_continue and not (self.has_begun or self.is_complete or self.is_closed):
            self._has_continued = True
            self.connection.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not (self._pieces or self.is_complete or self.is_closed):
            await self.arrival.wait()
        if self.is_closed:
            raise Gone
        piece, self._pieces, self.untaken = b"".join(self._pieces), [], 0
        self.connection.proceed()
        return piece or None

    def respond(
        self, status: int, body: bytes = b"", on_written: Callable[[bool], None] | None = None
    ) -> None:
        if not self.is_complete or len(body) > CHUNK or self.connection.draining:
            return super().respond(status, body, on_written)
        headers = [(b"content-length", b"%d" % len(body)), *self.response_headers]
        self.put_now((status, [*headers, _IS_JSON] if body else headers), body, True)
        return on_written(not self.is_closed) if on_written else None

    async def put(self, head: Head | None, data: bytes, is_last: bool) -> None:
        if self.connection.draining and not self.is_closed:
            await self.connection.draining.wait()
        self.put_now(head, data, is_last)

    def put_now(self, head: Head | None, data: bytes, is_last: bool) -> None:
        connection, start = self.connection, b""
        if self.is_closed or self._has_ended:
            return
        if self.tap:
            self.tap.sent(head, data, is_last)
        if head:
            self.has_begun, (status, headers) = True, head
            if not self.is_complete and self._awaits_continue:
                self.keeps_alive = False  # Its body may or may not follow.
            if b"content-length" not in dict(headers) and self.is_http11 and self.verb != "HEAD":
                self._is_chunked, headers = True, [*headers, _CHUNKED]
            if not self.keeps_alive:
                headers = [*headers, _CLOSE]
            start = b"\r\n".join([_STATUS_LINES[status], *map(b": ".join, headers), b"\r\n"])
            if not start.count(b"\n") == start.count(b"\r") == len(headers) + 2:
                raise ValueError("A header of the response holds a line end")
        if self._is_chunked:
            data = (data and b"%x\r\n%b\r\n" % (len(data), data)) + b"0\r\n\r\n" * is_last
        data = start if self.verb == "HEAD" else start + data
        connection.watchdog.written += len(data)
        connection.transport.write(data)
        if connection.transport.is_closing():
            self.lose()
        elif is_last:
            self._has_ended = True
            connection.end(self)

    def cut(self) -> None:
        if not self._has_ended:
            self.lose()
            self.connection.transport.close()

    def lose(self) -> None:
        super().lose()
        if self.arrival:
            self.arrival.wake()
