"""Two things that ASGI makes dear on every request: noticing a disconnect, and one write."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class Socket:
    """Stands between uvicorn and its transport. The application finds it in the scope's state."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.is_closed = False
        self.on_close: list[Callable[[], None]] = []
        self.is_closing, self.resume_reading = transport.is_closing, transport.resume_reading
        self._transport = transport
        self._held: list[bytes] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def hold(self) -> None:
        """Keeps what is written until `release`, so that a head and its body share a packet."""
        self._held = []

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self._transport.write(b"".join(held))

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._transport.write(data)
        else:
            self._held.append(data)

    def close(self) -> None:
        self.release()
        self._transport.close()


class Protocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._socket = Socket(transport)
        self.app_state = {"socket": self._socket}
        super().connection_made(cast(asyncio.Transport, self._socket))

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._socket.is_closed = True
        for callback in list(self._socket.on_close):
            callback()
