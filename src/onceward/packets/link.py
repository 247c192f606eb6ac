"""How a client reaches the other side. Faults are named by whether the packet may have left."""

import contextlib
import ssl
from collections.abc import AsyncGenerator, Iterator, Mapping
from typing import Protocol

import aiohttp
from msgspec import Struct
from yarl import URL

from onceward.packets.errors import ConnectError, ConnectTimeout, OutcomeUnknown, ReadTimeout
from onceward.upstream.http_client import UnusableProxy, session_for


class Reply(Struct, frozen=True):
    status: int
    body: bytes
    headers: Mapping[str, str] = {}


class Link(Protocol):
    async def request(
        self, verb: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Reply: ...

    def converse(self, headers: Mapping[str, str], opening: bytes) -> AsyncGenerator[bytes, None]:
        """Sends one message on a new WebSocket, and gives those that come until it closes."""

    async def close(self) -> None: ...


class Declined(Exception):
    """The WebSocket was refused, as if with this HTTP status."""

    def __init__(self, status: int) -> None:
        self.status = status


class Http:
    def __init__(
        self, url: str, connect_timeout: float, read_timeout: float, tls: ssl.SSLContext | None
    ) -> None:
        self._url = URL(url)
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise ValueError("The URL must be like http://127.0.0.1:8000 or https://HOST")
        self._connect_timeout, self._read_timeout, self._tls = connect_timeout, read_timeout, tls
        self._session: aiohttp.ClientSession | None = None

    @property
    def _http(self) -> aiohttp.ClientSession:
        """Made at the first call, since it belongs to the loop that makes it."""
        if self._session is None:
            timeout = aiohttp.ClientTimeout(
                connect=self._connect_timeout, sock_read=self._read_timeout
            )
            self._session = session_for(str(self._url), timeout, self._tls)
        return self._session

    async def request(
        self, verb: str, path: str, headers: Mapping[str, str], body: bytes | None = None
    ) -> Reply:
        with _faults_by_phase():
            # A redirect would send a write a second time.
            async with self._http.request(
                verb, self._at(path), headers=headers, data=body, allow_redirects=False
            ) as response:
                return Reply(response.status, await response.read(), response.headers)

    async def converse(
        self, headers: Mapping[str, str], opening: bytes
    ) -> AsyncGenerator[bytes, None]:
        with _faults_by_phase():
            async with self._http.ws_connect(
                self._at("/v1/ws"), headers=headers, heartbeat=self._read_timeout, max_msg_size=0
            ) as socket:
                await socket.send_str(opening.decode())
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.TEXT:
                        yield message.data.encode()
                if socket.close_code == aiohttp.WSCloseCode.MESSAGE_TOO_BIG:
                    raise Declined(413)

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _at(self, path: str) -> URL:
        return self._url.with_path(self._url.raw_path.rstrip("/") + path, encoded=True)


@contextlib.contextmanager
def _faults_by_phase() -> Iterator[None]:
    try:
        yield
    except aiohttp.WSServerHandshakeError as fault:
        raise Declined(fault.status) from None
    except aiohttp.ConnectionTimeoutError as fault:
        raise ConnectTimeout("No connection could be made in time") from fault
    except aiohttp.ClientHttpProxyError as fault:  # Its text would quote the proxy's URL.
        raise ConnectError(f"The proxy refused a tunnel with HTTP {fault.status}") from None
    except (aiohttp.ClientConnectorError, UnusableProxy) as fault:
        raise ConnectError(str(fault)) from fault
    except TimeoutError as fault:
        raise ReadTimeout("The answer did not come in time") from fault
    except (aiohttp.ClientError, OSError) as fault:
        raise OutcomeUnknown(f"The connection broke ({type(fault).__name__})") from fault
