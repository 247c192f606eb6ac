"""A server behind Streamable HTTP, in either era."""

import asyncio
import contextlib

import aiohttp

from onceward.config import ServerSettings
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.framing import EventReader, Oversized
from onceward.protocol.jsonrpc import Message, Response
from onceward.protocol.rawjson import Fields, string
from onceward.upstream.exchange import POLLING, Exchange, MaybeSent, NotSent
from onceward.upstream.web import FAULTS, HANDSHAKE, REFUSALS, WebTransport, is_stream

# A process that takes over a session makes no handshake, and begins by asking about a task.
REDIRECTED = (*HANDSHAKE, "tasks/get", "tasks/result")
RESUME_TRIES = 5  # Failures in a row, before a broken stream is given up.

_CLOSED = MaybeSent("its stream closed without an answer")


class _StreamPosition:
    """How far one stream has been read, over all the connections that carried it."""

    def __init__(self, cursor: str | None = None) -> None:
        self.cursor = cursor
        self.retry: float | None = None
        self.count = 0
        self._seen = dict.fromkeys([cursor])

    def is_repeat(self, event_id: str) -> bool:
        if event_id in self._seen:
            return True
        self._seen[event_id] = None
        if len(self._seen) > 1000:
            del self._seen[next(iter(self._seen))]
        self.cursor = event_id
        return False


class Streamable(WebTransport):
    def __init__(self, settings: ServerSettings, max_message: int, bookmark: Fields) -> None:
        super().__init__(settings, max_message)
        self._session = string(bookmark.get("session"))
        self._owns_session = not bookmark
        self.has_heard_get = asyncio.Event()  # A GET has been answered, in whatever way.

    def send(self, message: Message, exchange: Exchange | None) -> None:
        body = jsonrpc.serialize(message)
        if exchange is None:
            self._tasks.start(self._tell(body, getattr(message, "method", None)))
        else:
            exchange.is_held = True
            self._start(exchange, self._call(body, exchange))

    def resume(self, exchange: Exchange, cursor: str) -> None:
        self._start(exchange, self._resume(exchange, _StreamPosition(cursor)))

    async def confirm(self, message: Message) -> None:
        await self._tell(jsonrpc.serialize(message), None)
        self._tasks.start(self._listen())
        # Wait briefly for the GET stream, since what the server sends before it opens is lost.
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.has_heard_get.wait(), 0.25)

    def hang_up(self, exchange: Exchange) -> bool:
        if task := self._under_way.get(exchange):
            task.cancel()
        return True

    def bookmark(self) -> Fields:
        return {"session": self._session, "revision": self._receiver.revision}

    async def close(self, *, at_once: bool) -> None:
        # A call that is still open may yet be resumed, by another process.
        is_in_use = any(e.outcome is None and e.cancelled_at is None for e in self._under_way)
        if self._session and self._owns_session and not (at_once or is_in_use):
            with contextlib.suppress(*FAULTS):
                async with asyncio.timeout(1):
                    (await self._request("DELETE", self._url, self._headers())).release()
        await super().close(at_once=at_once)

    def _headers(self, method: str | None = None) -> dict[str, str]:
        if method == "initialize":
            return {}
        headers = {"MCP-Protocol-Version": self._receiver.revision}
        return headers | ({"Mcp-Session-Id": self._session} if self._session else {})

    async def _tell(self, body: bytes, method: str | None) -> None:
        headers = self._headers()
        if method and self._receiver.revision >= mcp.NEW:
            headers["Mcp-Method"] = method
        with contextlib.suppress(*FAULTS):
            (await self._request("POST", self._url, headers, body)).release()

    async def _call(self, body: bytes, exchange: Exchange) -> None:
        """Posts a request, and ends its exchange unless a response has already done so.

        The POST is never repeated here, since the server may have acted on it. A broken stream is
        resumed with a GET from its last event id.
        """
        position = _StreamPosition()
        try:
            failure = await self._post(body, exchange, position)
        except FAULTS as fault:
            failure = self._judge_fault(fault)
        if exchange.outcome is not None:
            return
        if position.cursor and self._receiver.revision < mcp.NEW:
            if failure is _CLOSED and position.retry is not None and exchange.listener:
                exchange.listener.notify(POLLING, {})
            await asyncio.sleep(position.retry or 0)
            await self._resume(exchange, position)
            return
        if failure.status and failure.status not in REFUSALS and exchange.method != "ping":
            await self._test_session(failure.status)
        self._receiver.end(exchange, failure)

    async def _post(
        self, body: bytes, exchange: Exchange, position: _StreamPosition
    ) -> NotSent | MaybeSent:
        """Reads the response, and gives the outcome that holds if no answer was in it."""
        headers = {**self._headers(exchange.method), **exchange.headers}
        if exchange.method in REDIRECTED:
            self._url, response = await self._follow("POST", self._url, headers, body, exchange)
        else:
            response = await self._request("POST", self._url, headers, body, exchange)
        async with response:
            status = exchange.status = response.status
            if exchange.method == "initialize" and status == 200:
                self._session = response.headers.get("Mcp-Session-Id")
            session_is_dead = status == 404 and "Mcp-Session-Id" in headers
            if status in REFUSALS or session_is_dead:
                return self._judge_status(response, session_is_dead=session_is_dead)
            self.answers_in_streams = is_stream(response)
            if self.answers_in_streams:
                await self._read(response, exchange, position)
                return _CLOSED
            data = await self._body(response)
            if status == 200 or self._is_answer(data, exchange):
                self._receiver.receive(data, exchange)
            return self._judge_status(response)

    def _is_answer(self, data: bytes | Oversized, exchange: Exchange) -> bool:
        """Whether the body of an HTTP error answers this request, and is not about the session."""
        message = jsonrpc.parse(data) if isinstance(data, bytes) else None
        if not isinstance(message, Response):
            return False
        if message.id is None and message.answer.error_code in mcp.NEW_ERA_ERRORS:
            self._receiver.end(exchange, message.answer)
        return message.id == exchange.id

    async def _read(
        self, response: aiohttp.ClientResponse, exchange: Exchange | None, position: _StreamPosition
    ) -> None:
        reader = EventReader(self.max_message)
        is_resumable = self._receiver.revision < mcp.NEW
        async for event in self._events(response, reader):
            position.retry = reader.retry or position.retry
            # An id marks a repeat only after a break: some servers give many events the same one.
            if event.id and position.is_repeat(event.id) and response.method == "GET":
                continue
            position.count += 1
            if event.data and event.name == "message":
                self._receiver.receive(event.data, exchange)
            if exchange and exchange.outcome is not None:
                return
            if event.id and is_resumable and exchange and exchange.on_bookmark:
                exchange.on_bookmark(
                    {**self.bookmark(), "request": exchange.id, "cursor": event.id}
                )
        position.retry = reader.retry or position.retry

    async def _get(self, exchange: Exchange | None, position: _StreamPosition) -> int:
        """Reads a GET stream until it ends. Gives its status, or 0 if there was no response."""
        headers = self._headers() | ({"Last-Event-ID": position.cursor} if position.cursor else {})
        status = 0
        with contextlib.suppress(*FAULTS):
            _, response = await self._follow("GET", self._url, headers)
            async with response:
                status = 405 if response.ok and not is_stream(response) else response.status
                self.has_heard_get.set()
                if is_stream(response):
                    await self._read(response, exchange, position)
        return status

    async def _resume(self, exchange: Exchange, position: _StreamPosition) -> None:
        failures = status = 0
        while failures < RESUME_TRIES and not 400 <= status < 500:
            count = position.count
            status = await self._get(exchange, position)
            if exchange.outcome is not None:
                return
            # A server that polls closes its streams at will, and says when to come back.
            is_working = position.count > count or (status == 200 and position.retry is not None)
            failures = 0 if is_working else failures + 1
            await asyncio.sleep(max(position.retry or 0, 0.025 * 2**failures))
        await self._test_session(status)
        self._receiver.end(exchange, MaybeSent("its stream broke and could not be resumed"))

    async def _listen(self) -> None:
        """Keeps the stream for the server's unprompted messages open, whatever cuts it."""
        position, failures, has_worked = _StreamPosition(), 0, False
        while True:
            began = asyncio.get_running_loop().time()
            status = await self._get(None, position)
            if status != 200 and 400 <= status < 500 and status not in (409, 429):
                if not has_worked:
                    return  # The server offers no such stream.
                position = _StreamPosition()
                await self._test_session(status)
            has_worked = has_worked or status == 200
            lasted = asyncio.get_running_loop().time() - began
            failures = 0 if lasted > 1 else min(failures + 1, 7)
            await asyncio.sleep(max(position.retry or 0, 0.05 * 2**failures))

    async def _test_session(self, status: int) -> None:
        if self._session and not (status != 404 and await self._receiver.answers_ping()):
            self._receiver.retire("its session has ended")
