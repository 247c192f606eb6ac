"""Writes to a server's standard input, and keeps what the pipe has no room for.

It is kept here, not in asyncio's buffer, so that a request can still be taken back.
"""

import asyncio
import contextlib
import os
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, cast

from onceward.protocol.rawjson import encode
from onceward.upstream.exchange import Exchange

BATCH = 1 << 16  # What a pipe usually holds.
_PING = b'"ping"}\n'


class InputPipe:
    """The line of a request must end with its method.

    A request that is withdrawn when only part of it is written is then finished as a ping. Half a
    line would make many servers exit, and the real ending could make one act much later.
    """

    def __init__(
        self, file: IO[bytes], release: Callable[[Exchange], bool], on_broken: Callable[[], None]
    ) -> None:
        self._file, self._release, self._on_broken = file, release, on_broken
        self._descriptor, self._loop = file.fileno(), asyncio.get_running_loop()
        self.is_closed = False
        self._lines: OrderedDict[object, bytes] = OrderedDict()  # A request's key is its exchange.
        self._rest = memoryview(b"")  # Of a line that is partly written.
        self._partial: Exchange | None = None  # Whose line that is, until its method is reached.
        self._is_due = self._is_full = False
        self._open()

    @property
    def requests(self) -> list[Exchange]:
        return [key for key in (self._partial, *self._lines) if isinstance(key, Exchange)]

    def holds(self, key: object) -> bool:
        return key in self._lines

    def put(self, key: object, line: bytes) -> None:
        """The lines that are put in one turn of the loop share one write."""
        self._lines[key] = line
        if not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.flush)

    def withdraw(self, exchange: Exchange) -> None:
        self._lines.pop(exchange, None)
        if exchange is self._partial:
            self._partial, self._rest = None, self._rest[: -len(_ending(exchange))]
            self._lines[_PING] = _PING
            self._lines.move_to_end(_PING, last=False)

    def flush(self) -> None:
        has_room = True
        while has_room and not self.is_closed and (self._rest or self._lines):
            has_room = self._write_rest() if self._rest else self._write_batch()
        self._is_due = not has_room
        if self.is_closed:
            self._on_broken()
        elif has_room and self._is_full:
            self._stop_watching()
        elif not has_room and not self._is_full:
            self._watch_for_room()
        self._is_full = not (has_room or self.is_closed)

    def close(self) -> None:
        if self._is_full:
            self._stop_watching()
        self.is_closed, self._is_full = True, False
        self._close()

    def _write_batch(self) -> bool:
        """Writes whole lines, as far as they fit. False if the pipe is full."""
        batch: list[tuple[object, bytes]] = []
        size = 0
        for key, line in self._lines.items():
            size += len(line)
            if batch and size > BATCH:
                break
            batch.append((key, line))
        batch = [each for each in batch if type(each[0]) is not Exchange or self._release(each[0])]
        written = self._write(b"".join([line for _, line in batch]))
        for key, line in batch:
            if written > 0:
                del self._lines[key]
                if written < len(line):
                    self._keep_rest(key, memoryview(line)[written:])
            elif type(key) is Exchange:
                key.is_held = True
            written -= len(line)
        return written == 0

    def _write_rest(self) -> bool:
        if self._partial and not self._release(self._partial):
            return True
        self._keep_rest(self._partial, self._rest[self._write(self._rest) :])
        return not self._rest

    def _keep_rest(self, key: object, rest: memoryview) -> None:
        self._rest, self._partial = rest or memoryview(b""), None  # An empty view keeps its line.
        if type(key) is Exchange and len(rest) >= len(_ending(key)):
            self._partial, key.is_held = key, True

    # The pipe itself

    def _open(self) -> None:
        os.set_blocking(self._descriptor, False)

    def _close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()

    def _watch_for_room(self) -> None:
        self._loop.add_writer(self._descriptor, self.flush)

    def _stop_watching(self) -> None:
        self._loop.remove_writer(self._descriptor)

    def _write(self, data: bytes | memoryview) -> int:
        try:
            return os.write(self._descriptor, data)
        except BlockingIOError:
            return 0
        except OSError:
            self.close()
            return 0


class OverlappedInputPipe(InputPipe, asyncio.BaseProtocol):
    """For Windows, where a write never takes just what fits: it goes on in the background.

    So asyncio is handed one piece at a time. That piece counts as written, as it would in a pipe,
    and all that follows can still be taken back.
    """

    def _open(self) -> None:
        self._transport: asyncio.WriteTransport | None = None
        self._is_busy = False
        connecting = self._loop.connect_write_pipe(lambda: self, self._file)
        self._connecting = self._loop.create_task(connecting)

    def _close(self) -> None:
        if self._transport:
            self._transport.close()

    def _watch_for_room(self) -> None:
        """asyncio calls the methods below without being asked."""

    def _stop_watching(self) -> None:
        pass

    def _write(self, data: bytes | memoryview) -> int:
        if self._transport is None or self._is_busy:
            return 0
        piece = bytes(data[:BATCH])
        if not self._transport.is_closing():
            self._transport.write(piece)
        if self._transport.is_closing():  # The pipe was broken before this write began.
            self.close()
            return 0
        return len(piece)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._transport.set_write_buffer_limits(0)
        if self.is_closed:
            self._close()
        self.flush()

    def pause_writing(self) -> None:
        self._is_busy = True

    def resume_writing(self) -> None:
        self._is_busy = False
        self._loop.call_soon(self.flush)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()
        self.flush()


def _ending(exchange: Exchange) -> bytes:
    return encode(exchange.method) + b"}\n"
