"""Traces what passes between HTTP clients and the application."""

import itertools
from collections.abc import Awaitable, Callable

from onceward.front.http.exchange import Asgi, Receive, Send
from onceward.protocol.framing import Collector, EventReader
from onceward.upstream import trace

Application = Callable[[Asgi, Receive, Send], Awaitable[None]]


def traced(app: Application, max_message: int) -> Application:
    """What to give uvicorn in place of `app`. Unless tracing is on, that is `app` itself."""
    if not trace.is_on:
        return app
    numbers = itertools.count(1)

    async def tracing(scope: Asgi, receive: Receive, send: Send) -> None:
        # The console is no hop of a call, and its pages would bury those that are.
        if scope["type"] == "lifespan" or scope["path"].startswith("/console"):
            return await app(scope, receive, send)
        tap = _Tap(f"{trace.CLIENT}#{next(numbers)}", receive, send, max_message)
        target = (scope["path"] + "?" + scope["query_string"].decode("latin-1")).removesuffix("?")
        line = f"{scope.get('method', 'GET')} {target}"
        trace.head(tap.peer, trace.RECEIVED, line, _headers(scope))
        return await app(scope, tap.receive, tap.send)

    return tracing


class _Tap:
    """One request. A body is shown once it is whole, since half of one cannot be masked."""

    def __init__(self, peer: str, receive: Receive, send: Send, max_message: int) -> None:
        self.peer, self._receive, self._send = peer, receive, send
        self._request, self._response = Collector(max_message), Collector(max_message)
        self._events = EventReader(max_message)
        self._is_stream = False

    async def receive(self) -> Asgi:
        part = await self._receive()
        self._gather(trace.RECEIVED, self._request, part)
        return part

    async def send(self, part: Asgi) -> None:
        if "status" in part:
            headers = _headers(part)
            self._is_stream = dict(headers).get("content-type", "").startswith("text/event-stream")
            trace.head(self.peer, trace.SENT, f"HTTP {part['status']}", headers)
        elif self._is_stream:
            for event in self._events.feed(bytes(part.get("body", b""))):
                trace.event(self.peer, trace.SENT, event)
        else:
            self._gather(trace.SENT, self._response, part)
        await self._send(part)

    def _gather(self, way: str, body: Collector, part: Asgi) -> None:
        text = part.get("text") or ""  # A WebSocket frame has `text` or `bytes`.
        body.add(bytes(part.get("body") or part.get("bytes") or text.encode(errors="replace")))
        if not part.get("more_body"):
            trace.message(self.peer, way, body.take())


def _headers(part: Asgi) -> list[tuple[str, str]]:
    return [(n.decode("latin-1"), v.decode(errors="replace")) for n, v in part.get("headers", ())]
