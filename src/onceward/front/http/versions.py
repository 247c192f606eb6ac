"""Serves HTTP/1.1, HTTP/2 and WebSockets on one port. Each loads when it is first spoken."""

import asyncio
import functools
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from onceward.front.http.sockets import watched

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"


class Opening(asyncio.Protocol):
    """Holds a new connection until its first bytes show its version. `options` are uvicorn's."""

    def __init__(self, request_within: float, **options: Any) -> None:
        self._request_within, self._options = request_within, options
        self._connections = options["server_state"].connections
        self._start = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)
        self._timer = asyncio.get_running_loop().call_later(self._request_within, self.shutdown)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        self._timer.cancel()

    def shutdown(self) -> None:
        self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._start += data
        if len(self._start) < len(_PREFACE) and _PREFACE.startswith(self._start):
            return
        self.connection_lost(None)
        protocol = _protocol(_version_of(self._start), self._request_within)(**self._options)
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        protocol.data_received(self._start)


def websocket(**options: Any) -> asyncio.Protocol:
    from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

    return WebSocketsSansIOProtocol(**options)


def _version_of(start: bytes) -> str:
    if start.startswith(_PREFACE):
        return "2"
    head = start.partition(b"\r\n\r\n")[0].lower()
    return "1.1, offering 2" if b"\nupgrade: h2c" in head else "1.1"


@functools.cache
def _protocol(version: str, request_within: float) -> type[asyncio.Protocol]:
    if version == "1.1":
        return watched(HttpToolsProtocol, request_within)
    if version == "2":
        from onceward.front.http.http2 import Http2

        return watched(Http2, request_within)
    from uvicorn.protocols.http.h11_impl import H11Protocol

    class Declining(H11Protocol):
        """Java and `curl --http2` offer an obsolete upgrade, at which httptools drops the body."""

        def _unsupported_upgrade_warning(self) -> None:
            pass

    return watched(Declining, request_within)
