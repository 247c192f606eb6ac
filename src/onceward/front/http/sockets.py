"""Watches each connection, whichever version of HTTP it speaks.

It cuts off a client that is slow or sends too much, and does two things that ASGI makes dear on
every request: noticing a disconnect, and one write.
"""

import asyncio
from collections.abc import Callable
from typing import Any, cast

KEEP_IDLE = 75  # Seconds. Longer than clients and balancers keep an idle connection.
MAX_UNREAD = 1 << 20  # Above all that uvicorn reads ahead, so only an endless head comes to this.
LOOKS = 10  # How often a connection is looked at, in the time that a request may take.


class Socket:
    """Stands between uvicorn and its transport. The application finds it in the scope's state."""

    def __init__(self, transport: asyncio.Transport, protocol: Any, request_within: float) -> None:
        self.is_closed, self.request_within = False, request_within
        self.on_close: list[Callable[[], None]] = []
        self.is_closing, self.resume_reading = transport.is_closing, transport.resume_reading
        self._requests = 0  # Those that the application is at work on.
        self.unread = 0  # Bytes that have come since it last took any.
        self._transport, self._protocol = transport, protocol
        self._held: list[bytes] | None = None
        self._written = self._flushed = 0
        self._is_new = True
        self._late_looks = self._stuck_looks = 0
        self._timer = self._look_later()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def begin_request(self) -> None:
        self._requests += 1
        self._is_new, self.unread, self._late_looks = False, 0, 0

    def end_request(self) -> None:
        self._requests -= 1

    def has_whole_body(self) -> bool:
        """Of the latest request, and so of any that came before it."""
        return self.is_closed or not self._protocol.cycle.more_body

    def took_data(self) -> None:
        """A client that is still sending is not stuck, though it reads nothing yet."""
        self.unread = self._stuck_looks = 0

    def hold(self) -> None:
        """Keeps what is written until `release`, so that a head and its body share a packet."""
        self._held = []

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.write(b"".join(held))

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._written += len(data)
            self._transport.write(data)
        else:
            self._held.append(data)

    def close(self) -> None:
        self.release()
        self._transport.close()

    def lost(self) -> None:
        self.is_closed, self._protocol = True, None
        self._timer.cancel()
        for callback in list(self.on_close):
            callback()

    def _look_later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self.request_within / LOOKS, self._look)

    def _look(self) -> None:
        """One timer for the connection, so that no request pays for one."""
        transport = self._transport
        try:
            unsent = transport.get_write_buffer_size()
        except (AttributeError, RuntimeError):  # It has ended, under a WebSocket's protocol.
            return
        if transport.is_closing() and not unsent:
            return
        flushed, self._flushed = self._flushed, self._written - unsent
        self._stuck_looks = self._stuck_looks + 1 if unsent and flushed == self._flushed else 0
        is_awaited = not (self._requests or unsent) and (self._is_new or self.unread)
        self._late_looks = self._late_looks + 1 if is_awaited else 0
        if max(self._late_looks, self._stuck_looks) > LOOKS:
            transport.abort()
        else:
            self._timer = self._look_later()


def watched(protocol: type[asyncio.Protocol], request_within: float) -> type[asyncio.Protocol]:
    """One of uvicorn's HTTP protocols, with a Socket on each connection."""

    class Watched(protocol):  # type: ignore[valid-type, misc]
        def connection_made(self, transport: asyncio.Transport) -> None:
            self._socket = Socket(transport, self, request_within)
            self.app_state = {"socket": self._socket}
            super().connection_made(cast(asyncio.Transport, self._socket))

        def data_received(self, data: bytes) -> None:
            self._socket.unread += len(data)
            if self._socket.unread > MAX_UNREAD:
                self._socket.abort()
            else:
                super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._socket.lost()

    return Watched
