"""MCP over this process's own stdin and stdout.

Other processes may share them, so their blocking mode stays as it is. A pipe or a socket is used
from the loop, but only when that cannot block. A thread does the rest: files, terminals, Windows,
and output for which there is no room yet.
"""

import asyncio
import contextlib
import os
import queue
import select
import stat
import threading
from collections.abc import Callable

from onceward.concurrency import Wakeup
from onceward.front.mcp.duplex import Duplex
from onceward.front.mcp.outbox import OutboundMessage, report
from onceward.front.mcp.server import McpServer
from onceward.protocol.framing import LineReader, Oversized
from onceward.upstream import trace

STDIN, STDOUT = 0, 1
PIPE_SIZE = 1 << 16  # What a pipe usually holds.


async def serve_stdio(
    mcp_server: McpServer, stop: asyncio.Event, has_client_gone: Callable[[], bool]
) -> None:
    """Until the input ends or `stop` is set, which may be because the client has gone."""
    stdio = _Stdio(mcp_server, stop)
    stdio.resume_input()
    await stop.wait()
    if has_client_gone():
        stdio.client_left()
    stdio.duplex.begin_closing()
    mcp_server.stopping.set()
    await mcp_server.engine.drain()
    await stdio.duplex.close(within=1)
    stdio.close_input()
    stdio.flush()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(1):
            while stdio.is_thread_writing:
                await stdio.thread_wrote.wait()


class _Stdio:
    def __init__(self, mcp_server: McpServer, stop: asyncio.Event) -> None:
        self.duplex, self._stop, self._loop = Duplex(mcp_server), stop, asyncio.get_running_loop()
        self.duplex.outbox.on_put = self._flush_soon
        self._max_message = mcp_server.engine.settings.max_message
        self._lines = LineReader(self._max_message)
        self._reads_on_loop, self._writes_on_loop = _can_poll(STDIN), _can_poll(STDOUT)
        self._is_reading = self._is_input_closed = self._has_client_left = self._is_due = False
        self._may_read = threading.Event()
        self._for_thread: queue.SimpleQueue[tuple[list[OutboundMessage], int]] = queue.SimpleQueue()
        self.is_thread_writing, self.thread_wrote = False, Wakeup()
        # Started now, since a large answer may leave no memory for a thread's stack.
        threading.Thread(target=self._write_for_ever, name="stdout", daemon=True).start()
        if not self._reads_on_loop:
            threading.Thread(target=self._read_for_ever, name="stdin", daemon=True).start()

    # Input

    def resume_input(self) -> None:
        if self._is_reading or self._is_input_closed:
            return
        self._is_reading = True
        if self._reads_on_loop:
            was_blocking = os.get_blocking(STDIN)
            self._loop.add_reader(STDIN, self._read)
            os.set_blocking(STDIN, was_blocking)  # uvloop has just changed it.
        else:
            self._may_read.set()

    def _pause_input(self) -> None:
        if self._is_reading and self._reads_on_loop:
            self._loop.remove_reader(STDIN)
        self._is_reading = False

    def close_input(self) -> None:
        self._is_input_closed = True
        self._pause_input()

    def _read(self) -> None:
        try:
            chunk = os.read(STDIN, PIPE_SIZE)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        self._receive(chunk)

    def _read_for_ever(self) -> None:
        """Reads one chunk each time that the loop is ready for one."""
        while self._may_read.wait():
            try:
                chunk = os.read(STDIN, PIPE_SIZE)
            except BlockingIOError:  # Our parent left it in non-blocking mode.
                select.select([STDIN], [], [])
                continue
            except OSError:
                chunk = b""
            self._may_read.clear()
            self._on_loop(self._receive, chunk)

    def _receive(self, chunk: bytes) -> None:
        """An empty chunk is the end of the input."""
        for line in self._lines.feed(chunk) if chunk else self._lines.finish():
            if trace.is_on:
                trace.message(trace.CLIENT, trace.RECEIVED, line)
            if isinstance(line, Oversized) or (line and not line.isspace()):
                self.duplex.receive(line)
        if not chunk:
            self.close_input()
            self.client_left()
        elif self.duplex.outbox.size > self._max_message:
            self._pause_input()  # A client that sends without reading must not fill our memory.
        elif not self._reads_on_loop:
            self._may_read.set()

    def client_left(self) -> None:
        """The ledger hears of it now, so that the next client's retry finds what still runs."""
        self._has_client_left = True
        for context in self.duplex.session.open_requests():
            if context.waiter:
                context.waiter.go_away()
        self.duplex.session.refuse_questions()
        self._stop.set()

    # Output

    def _flush_soon(self) -> None:
        """Answers that come in one turn of the loop share a write. The last one need not wait."""
        if not self.duplex.session.requests:
            self.flush()
        elif not self._is_due:
            self._is_due = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        """Writes what fits at once, and leaves the rest to the thread.

        Only one of the two writes at a time, so lines never mix. A message is reported as written
        only once the system has its last byte.
        """
        self._is_due = False
        if self.is_thread_writing:
            return
        size = self.duplex.outbox.size
        if not (messages := self.duplex.outbox.take_now()):
            return
        self.resume_input()
        if trace.is_on:
            for message in messages:
                trace.message(trace.CLIENT, trace.SENT, message.body)
        done = 0
        if self._writes_on_loop and size <= PIPE_SIZE:
            data = b"\n".join([message.body for message in messages]) + b"\n"
            if (done := _write_without_waiting(data)) == len(data):
                report(messages, written=not self._has_client_left)
                return
        self.is_thread_writing = True
        self._for_thread.put((messages, done))

    def _write_for_ever(self) -> None:
        while True:
            messages, done = self._for_thread.get()
            # A client that has closed our input is shutting down, and may read no further.
            is_heard = not self._has_client_left
            is_written = _write_lines([message.body for message in messages], done)
            self._on_loop(self._report, messages, is_written, is_heard)
            del messages

    def _report(self, messages: list[OutboundMessage], is_written: bool, is_heard: bool) -> None:
        report(messages, written=is_written and is_heard)
        if not is_written:
            self.client_left()
        self.is_thread_writing = False
        self.thread_wrote.wake()
        self.flush()

    def _on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _can_poll(descriptor: int) -> bool:
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return False
    return os.name == "posix" and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode))


def _write_without_waiting(data: bytes) -> int:
    """How much was written. A pipe or socket that is ready takes PIPE_BUF bytes at once."""
    done = 0
    try:
        while done < len(data) and select.select((), (STDOUT,), (), 0)[1]:
            done += os.write(STDOUT, data[done : done + select.PIPE_BUF])
    except OSError:
        pass  # The thread will meet the same error, and report it.
    return done


def _write_lines(lines: list[bytes], done: int) -> bool:
    """Writes all but the first `done` bytes."""
    try:
        pieces = [b"\n".join([*lines, b""])]
    except MemoryError:
        pieces = [piece for line in lines for piece in (line, b"\n")]
    try:
        for piece in pieces:
            rest, done = memoryview(piece)[done:], max(done - len(piece), 0)
            while rest:
                try:
                    rest = rest[os.write(STDOUT, rest) :]
                except BlockingIOError:  # Our parent left it in non-blocking mode.
                    select.select([], [STDOUT], [])
    except OSError:
        return False
    return True
