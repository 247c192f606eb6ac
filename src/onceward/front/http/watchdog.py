"""Ends a connection whose client is slow or idle, whichever version of HTTP it speaks."""

import asyncio
from typing import Any

KEEP_IDLE = 75  # Seconds. Longer than clients and balancers keep an idle connection.
MAX_UNREAD = 1 << 20  # More than is ever read ahead, so only an endless head comes to this.
LOOKS = 10  # How often a connection is looked at, in the time that a request may take.


class Watchdog:
    """One timer for a connection, so that no request pays for one. Its protocol keeps the counts.

    `request_within` bounds the wait for a request's head, and for a client that reads nothing.
    """

    def __init__(
        self, transport: asyncio.Transport, request_within: float, tasks: set[asyncio.Task[Any]]
    ) -> None:
        self.transport, self.request_within = transport, request_within
        self.tasks = tasks  # Of all connections. A node that stops waits for them.
        self.begun = self.ended = 0  # Requests.
        self.unread = 0  # Bytes that have come without completing a head or adding to a body.
        self.written = 0
        self._begun_before = self._flushed = 0
        self._late = self._stuck = self._idle = 0.0  # How long each has lasted.
        self._period = min(request_within, KEEP_IDLE) / LOOKS
        self._timer = asyncio.get_running_loop().call_later(self._period, self._look)

    def took_data(self) -> None:
        """A client that is still sending is not stuck, though it reads nothing yet."""
        self.unread, self._stuck = 0, 0

    def stop(self) -> None:
        self._timer.cancel()

    def _look(self) -> None:
        transport, period = self.transport, self._period
        try:
            unsent = transport.get_write_buffer_size()
        except (AttributeError, RuntimeError):  # It has ended, under a WebSocket's protocol.
            return
        if transport.is_closing() and not unsent:
            return
        flushed, self._flushed = self._flushed, self.written - unsent
        begun, self._begun_before = self._begun_before, self.begun
        is_quiet = begun == self.begun == self.ended and not unsent
        self._stuck = self._stuck + period if unsent and flushed == self._flushed else 0
        self._late = self._late + period if is_quiet and (self.unread or not begun) else 0
        self._idle = self._idle + period if is_quiet and not self._late else 0
        if max(self._late, self._stuck) > self.request_within + period / 2:
            transport.abort()
            return
        if self._idle >= KEEP_IDLE:
            transport.close()
        self._timer = asyncio.get_running_loop().call_later(period, self._look)
