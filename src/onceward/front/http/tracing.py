"""Traces what passes between HTTP clients and the application."""

import itertools

from onceward.front.http.exchange import Asgi, Head, HttpExchange
from onceward.protocol.framing import Collector, EventReader
from onceward.upstream import trace

_numbers = itertools.count(1)


class Tap:
    """One request. A body is shown once it is whole, since half of one cannot be masked."""

    def __init__(self, exchange: HttpExchange, max_message: int) -> None:
        self._peer = f"{trace.CLIENT}#{next(_numbers)}"
        self._request, self._response = Collector(max_message), Collector(max_message)
        self._events = EventReader(max_message)
        self._is_stream = False
        target = f"{exchange.path}?{exchange.query.decode('latin-1')}".removesuffix("?")
        trace.head(
            self._peer, trace.RECEIVED, f"{exchange.verb} {target}", exchange.headers.items()
        )
        if exchange.whole_body is not None:
            self.received(exchange.whole_body)
            self.received(None)

    def received(self, piece: bytes | None) -> None:
        if piece is None:
            trace.message(self._peer, trace.RECEIVED, self._request.take())
        else:
            self._request.add(piece)

    def sent(self, head: Head | None, data: bytes, is_last: bool) -> None:
        if head:
            headers = [(n.decode("latin-1"), v.decode(errors="replace")) for n, v in head[1]]
            self._is_stream = dict(headers).get("content-type", "").startswith("text/event-stream")
            trace.head(self._peer, trace.SENT, f"HTTP {head[0]}", headers)
        if self._is_stream:
            for event in self._events.feed(data):
                trace.event(self._peer, trace.SENT, event)
        else:
            self._response.add(data)
            if is_last:
                trace.message(self._peer, trace.SENT, self._response.take())

    def frame(self, event: Asgi, *, is_sent: bool) -> None:
        """Of a WebSocket."""
        body = self._response if is_sent else self._request
        body.add(event.get("bytes") or (event.get("text") or "").encode(errors="replace"))
        trace.message(self._peer, trace.SENT if is_sent else trace.RECEIVED, body.take())
