"""MCP over this process's own stdin and stdout.

Both are used from threads. That works for pipes, files and terminals on every system, and leaves
them in blocking mode for any process that shares them.
"""

import asyncio
import contextlib
import os
import queue
import select
import threading
from collections.abc import Callable

from onceward.front.mcp.duplex import Duplex
from onceward.front.mcp.outbox import report
from onceward.front.mcp.server import McpServer
from onceward.protocol.framing import LineReader, Oversized
from onceward.upstream import trace


async def serve_stdio(mcp_server: McpServer, stop: asyncio.Event) -> None:
    """Until `stop` is set, or the input ends."""
    await _Stdio(mcp_server, stop).serve()


class _Stdio:
    def __init__(self, mcp_server: McpServer, stop: asyncio.Event) -> None:
        self._mcp_server, self._stop = mcp_server, stop
        self._duplex = Duplex(mcp_server)
        self._loop = asyncio.get_running_loop()
        self._max_message = mcp_server.engine.settings.max_message
        self._may_read = threading.Event()
        self._output: queue.SimpleQueue[tuple[list[bytes], asyncio.Future[bool]]] = (
            queue.SimpleQueue()
        )
        self._input_has_ended = False

    async def serve(self) -> None:
        threading.Thread(target=self._read_for_ever, name="stdin", daemon=True).start()
        threading.Thread(target=self._write_for_ever, name="stdout", daemon=True).start()
        sending = asyncio.create_task(self._send_all())
        await self._stop.wait()
        self._duplex.begin_closing()
        self._mcp_server.stopping.set()
        await self._mcp_server.engine.drain()
        await self._duplex.close(within=1)
        await asyncio.wait([sending], timeout=1)
        sending.cancel()

    def _receive(self, lines: list[bytes | Oversized]) -> None:
        for line in lines:
            if trace.is_on:
                trace.message(trace.CLIENT, trace.RECEIVED, line)
            if isinstance(line, Oversized) or (line and not line.isspace()):
                self._duplex.receive(line)
        # A client that sends without reading is made to wait, rather than fill our memory.
        if self._duplex.outbox.size <= self._max_message:
            self._may_read.set()

    def _end_of_input(self) -> None:
        self._input_has_ended = True
        self._duplex.session.refuse_questions()
        self._stop.set()

    async def _send_all(self) -> None:
        while messages := await self._duplex.outbox.take():
            self._may_read.set()
            if trace.is_on:
                for message in messages:
                    trace.message(trace.CLIENT, trace.SENT, message.body)
            # A client that has closed our input is shutting down, and may not read on.
            is_heard = not self._input_has_ended
            written: asyncio.Future[bool] = self._loop.create_future()
            self._output.put(([message.body for message in messages], written))
            report(messages, written=await asyncio.shield(written) and is_heard)
            if not written.result():
                self._end_of_input()

    def _read_for_ever(self) -> None:
        reader = LineReader(self._max_message)
        with contextlib.suppress(OSError):
            while chunk := _read():
                if lines := reader.feed(chunk):
                    self._may_read.clear()
                    self._on_loop(self._receive, lines)
                    self._may_read.wait()
        self._on_loop(self._receive, reader.finish())
        self._on_loop(self._end_of_input)

    def _write_for_ever(self) -> None:
        while True:
            bodies, written = self._output.get()
            self._on_loop(written.set_result, _write_lines(bodies))
            del bodies

    def _on_loop(self, callback: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(callback, *arguments)


def _read() -> bytes:
    while True:
        try:
            return os.read(0, 1 << 18)
        except BlockingIOError:
            select.select([0], [], [])


def _write_lines(lines: list[bytes]) -> bool:
    try:
        data = b"\n".join([*lines, b""])
    except MemoryError:
        return all(_write(line) and _write(b"\n") for line in lines)
    return _write(data)


def _write(data: bytes) -> bool:
    rest = memoryview(data)
    try:
        while rest:
            try:
                rest = rest[os.write(1, rest) :]
            except BlockingIOError:  # Our parent left it in non-blocking mode.
                select.select([], [1], [])
    except OSError:
        return False
    return True
