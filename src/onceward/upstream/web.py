"""What the two HTTP transports share: a client, and what its faults and statuses prove."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Any

import aiohttp
from aiohttp.abc import AbstractStreamWriter
from aiohttp.http import StreamWriter
from yarl import URL

from onceward import system
from onceward.concurrency import Background
from onceward.config import ServerSettings
from onceward.core.text import MASK, masked, one_line
from onceward.protocol.framing import Collector, Event, EventReader, Oversized
from onceward.protocol.jsonrpc import NO_MEMORY
from onceward.upstream import trace
from onceward.upstream.exchange import Exchange, MaybeSent, NotSent, Unavailable
from onceward.upstream.http_client import UnusableProxy, session_for
from onceward.upstream.logins import (
    Bearer,
    IssuerFailed,
    Login,
    LoginError,
    has_own_credentials,
    login_command,
    missing_scope,
    step_up_command,
)
from onceward.upstream.transport import Receiver, Transport


class Withheld(Exception):
    """A request was not sent in full, so the server has not acted on it."""


FAULTS = (aiohttp.ClientError, TimeoutError, OSError, ValueError, MemoryError, Withheld)
REFUSALS = (401, 403, 407, 429)
HANDSHAKE = ("initialize", "server/discover")
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 5
SMALL_BODY = 1 << 13  # A body of this size fits into any socket's buffer.
PIECE = 1 << 17

_BEFORE_SENDING = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL)


class _Body(aiohttp.BytesPayload):
    """A request's body, which is completed only if the link releases it at that moment.

    aiohttp sends the headers with the first piece, once it has a connection. A long body is held
    until its last byte, so that a server that reads slowly never gets all of a withdrawn one.
    """

    def __init__(self, data: bytes, exchange: Exchange, receiver: Receiver) -> None:
        super().__init__(data)
        self._data, self._exchange, self._receiver = memoryview(data), exchange, receiver

    @property
    def size(self) -> int | None:
        """aiohttp would send a request with an empty body at once, without asking us."""
        return len(self._data) or None

    async def write_with_length(self, writer: AbstractStreamWriter, _length: int | None) -> None:
        assert isinstance(writer, StreamWriter)
        data, transport = self._data, writer.transport
        try:
            if len(data) > SMALL_BODY and self._exchange.is_held:
                head, data = data[:-1], data[-1:]
                for start in range(0, len(head), PIECE):
                    await writer.write(head[start : start + PIECE])
                pause = 0.0
                while (
                    transport and not transport.is_closing() and transport.get_write_buffer_size()
                ):
                    await asyncio.sleep(pause)  # asyncio does not tell when its buffer is empty.
                    pause = min(2 * pause + 0.001, 0.05)
            if not self._receiver.release(self._exchange):
                raise Withheld("it was withdrawn")
        except BaseException:
            if transport:
                transport.abort()  # Closing would wait for the server to read what is buffered.
            raise
        await writer.write(data)


async def _without_resend(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """After these two errors aiohttp repeats a PUT or a DELETE. That is the engine's to decide."""
    try:
        return await send(request)
    except _BEFORE_SENDING:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as fault:
        raise aiohttp.ClientConnectionError(str(fault)) from None


_ONCE: dict[str, dict[str, Any]] = {
    verb: {"middlewares": (_without_resend,)} for verb in ("PUT", "DELETE")
}


class WebTransport(Transport):
    mark = system.REMOTE

    def __init__(self, settings: ServerSettings, max_message: int, url: str | None = None) -> None:
        """Raises Unavailable."""
        super().__init__(settings, max_message)
        self._url = URL(url or settings.url or "")
        self._tasks = Background()
        self._under_way: dict[Exchange, asyncio.Task[None]] = {}
        self._bearer = None if has_own_credentials(settings) else Bearer(str(self._url))
        timeout = aiohttp.ClientTimeout(sock_connect=min(settings.start_within, 15))
        try:
            self._http = session_for(str(self._url), timeout)
        except UnusableProxy as fault:
            raise Unavailable(str(fault)) from None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver

    async def close(self, *, at_once: bool) -> None:
        await self._tasks.cancel()
        await self._http.close()

    def withdraw(self, exchange: Exchange) -> None:
        task = self._under_way.get(exchange)
        if task and task is not asyncio.current_task():
            task.cancel()

    def _start(self, exchange: Exchange, work: Coroutine[None, None, None]) -> None:
        task = self._under_way[exchange] = self._tasks.start(work)
        task.add_done_callback(lambda _: self._under_way.pop(exchange))

    async def _request(
        self,
        verb: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None = None,
        exchange: Exchange | None = None,
    ) -> aiohttp.ClientResponse:
        """Sends a request with the login's token, and after a 401 once more with a new token.

        A tool call is repeated only under `trust_refusals`, which says that a 401 had no effect.
        While the token is refreshed the request counts as held, so a cancel can still withdraw it.
        """
        if (bearer := self._bearer) is None:
            return await self._send(verb, url, headers, body, exchange)

        async def send_with(login: Login | None) -> aiohttp.ClientResponse:
            if login is None:
                return await self._send(verb, url, headers, body, exchange)
            token = {"Authorization": f"Bearer {login.grant.access_token}"}
            return await self._send(verb, url, {**headers, **token}, body, exchange)

        is_call = exchange is not None and exchange.method == "tools/call"
        try:
            login = await bearer.current()
            response = await send_with(login)
            if response.status != 401:
                return response
            if is_call and not self._settings.trust_refusals:  # It may have run all the same.
                with contextlib.suppress(LoginError):
                    await bearer.replace(login)  # For the next call.
                return response
            if exchange and exchange.cancelled_at is None:
                exchange.is_held = True  # It was refused, so it counts as unsent again.
            with contextlib.ExitStack() as unwanted:
                unwanted.callback(response.release)
                if (login := await bearer.replace(login)) is None:
                    unwanted.pop_all()
                    if exchange:
                        exchange.is_held = False  # The response says what became of it.
                    return response
        except LoginError as fault:
            raise self._withheld(fault) from None
        response = await send_with(login)
        if response.status == 401:
            bearer.give_up_on(login)
        return response

    def _withheld(self, fault: LoginError) -> Withheld:
        if isinstance(fault, IssuerFailed):
            return Withheld(str(fault))
        return Withheld(f"{fault}. Run `{login_command(self._settings)}`")

    async def _send(
        self,
        verb: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None,
        exchange: Exchange | None,
    ) -> aiohttp.ClientResponse:
        data: bytes | _Body | None = body
        if exchange and body is not None:
            if exchange.outcome is not None or exchange.cancelled_at is not None:
                raise Withheld("it was cancelled while its login was refreshed")
            data = _Body(body, exchange, self._receiver)
        accept = "text/event-stream" if verb == "GET" else "application/json, text/event-stream"
        headers = {"Accept": accept, **headers}
        if body:
            headers.setdefault("Content-Type", "application/json")
        elif isinstance(data, _Body):
            headers["Content-Length"] = "0"
        name = self._settings.name
        if trace.is_on:
            # Whatever is configured is masked, however short it is.
            configured = dict.fromkeys(self._settings.headers, MASK)
            trace.head(name, trace.SENT, f"{verb} {url}", (configured | headers).items())
            trace.message(name, trace.SENT, body or b"")
        if configured_headers := self._settings.headers:
            ours = set(map(str.lower, headers))
            headers |= {n: text for n, text in configured_headers.items() if n.lower() not in ours}
        # A redirect would send a write a second time.
        response = await self._http.request(
            verb, url, headers=headers, data=data, allow_redirects=False, **_ONCE.get(verb, {})
        )
        if trace.is_on:
            line = f"HTTP {response.status} to {verb}"
            trace.head(name, trace.RECEIVED, line, response.headers.items())
        return response

    async def _follow(
        self,
        verb: str,
        url: URL,
        headers: Mapping[str, str],
        body: bytes | None = None,
        exchange: Exchange | None = None,
    ) -> tuple[URL, aiohttp.ClientResponse]:
        """Like `_request`, for one that may arrive twice. Also gives where redirects led it."""
        response = await self._request(verb, url, headers, body, exchange)
        for _ in range(MAX_REDIRECTS):
            if (target := _moved_to(url, response)) is None:
                break
            response.release()
            url, response = target, await self._request(verb, target, headers, body, exchange)
        return url, response

    async def _events(
        self, response: aiohttp.ClientResponse, reader: EventReader
    ) -> AsyncIterator[Event]:
        async for chunk in response.content.iter_any():
            for event in reader.feed(chunk):
                if trace.is_on:
                    trace.event(self._settings.name, trace.RECEIVED, event)
                yield event

    async def _body(self, response: aiohttp.ClientResponse) -> bytes | Oversized:
        body = Collector(self.max_message)
        async for chunk in response.content.iter_any():
            body.add(chunk)
        data = body.take()
        if trace.is_on:
            trace.message(self._settings.name, trace.RECEIVED, data)
        return data

    def _judge_fault(self, fault: Exception) -> NotSent | MaybeSent:
        """Only a failure to connect, or a withheld request, proves that nothing was sent."""
        if isinstance(fault, Withheld):
            return NotSent(str(fault))
        if isinstance(fault, MemoryError):
            return MaybeSent(NO_MEMORY, unreadable=True)
        if isinstance(fault, aiohttp.ClientHttpProxyError):  # It refused to open a tunnel.
            return NotSent(f"no connection could be made: its proxy answered HTTP {fault.status}")
        # The text of a response error holds the whole URL.
        text = fault.message if isinstance(fault, aiohttp.ClientResponseError) else str(fault)
        cause = one_line(masked(text, self._settings.secrets)) or type(fault).__name__
        if isinstance(fault, _BEFORE_SENDING):
            return NotSent(f"no connection could be made: {cause}", is_unreachable=True)
        return MaybeSent(f"the connection broke: {cause}")

    def _judge_status(
        self, response: aiohttp.ClientResponse, *, session_is_dead: bool = False
    ) -> NotSent | MaybeSent:
        status = response.status
        reason = f"it answered HTTP {status}{self._advice(response)}"
        if self._settings.trust_refusals and (session_is_dead or status in REFUSALS):
            return NotSent(reason, stale=session_is_dead, status=status)
        return MaybeSent(reason, status=status)

    def _advice(self, response: aiohttp.ClientResponse) -> str:
        if response.status == 407:
            return ", so its proxy wants a user and a password in the proxy's URL"
        if self._bearer is None:
            return ", and so refused its configured credentials" if response.status == 401 else ""
        if response.status == 401:
            return f", so it needs a login. Run `{login_command(self._settings)}`"
        if scope := missing_scope(response.headers.get("WWW-Authenticate", "")):
            command = step_up_command(self._settings, scope)
            return f", so its login needs a wider scope. Run `{command}`"
        return ""


def _moved_to(url: URL, response: aiohttp.ClientResponse) -> URL | None:
    """A redirect's target, if it is on the same origin. Another would get our headers."""
    if response.status not in REDIRECTS or "Location" not in response.headers:
        return None
    try:
        target = url.join(URL(response.headers["Location"]))
        if (target.scheme, target.host, target.port) != (url.scheme, url.host, url.port):
            return None
    except ValueError:
        return None
    return target.with_user(url.user).with_password(url.password)


def is_stream(response: aiohttp.ClientResponse) -> bool:
    return response.status == 200 and response.content_type == "text/event-stream"
