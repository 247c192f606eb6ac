"""A server that is a child process."""

import asyncio
import collections
import contextlib
import logging
import os
import signal
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from onceward import system
from onceward.config import ServerSettings
from onceward.config.secrets import masked_but_for_sign_in
from onceward.core.text import masked, one_line
from onceward.protocol import jsonrpc
from onceward.protocol.framing import LineReader, Oversized
from onceward.upstream import trace
from onceward.upstream.exchange import Exchange, NotSent, Unavailable
from onceward.upstream.pipe import InputPipe, OverlappedInputPipe
from onceward.upstream.transport import Receiver, Transport

log = logging.getLogger(__name__)

GRACE = 0.75  # After its input closes, and again after SIGTERM.
MAX_NOTIFICATIONS = 1 << 20  # In bytes, of those that wait for a server to read.
LINE_COST = 256  # What keeping a line takes, beyond its own bytes.


class _Lines(asyncio.Protocol):
    def __init__(self, limit: int, on_line: Callable[[bytes | Oversized], None]) -> None:
        self._reader, self._on_line = LineReader(limit), on_line
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        for line in self._reader.feed(data):
            self._on_line(line)

    def connection_lost(self, exc: Exception | None) -> None:
        for line in self._reader.finish():
            self._on_line(line)
        self.closed.set_result(None)


class _Allowance:
    """Bounds the lines of one kind that wait in a pipe and, unlike requests, have no deadline."""

    def __init__(self, pipe: InputPipe, limit: int) -> None:
        self._pipe, self._limit, self._size = pipe, limit, 0
        self._waiting: collections.deque[tuple[object, int]] = collections.deque()
        self.dropped = 0  # In a row.

    def put(self, line: bytes) -> None:
        while self._waiting and not self._pipe.holds(self._waiting[0][0]):
            self._size -= self._waiting.popleft()[1]
        if self._size > self._limit:
            self.dropped += 1
            return
        key, size, self.dropped = object(), len(line) + LINE_COST, 0
        self._waiting.append((key, size))
        self._size += size
        self._pipe.put(key, line)


class Stdio(Transport):
    def __init__(
        self, settings: ServerSettings, max_message: int, inherited: Mapping[str, str] = os.environ
    ) -> None:
        super().__init__(settings, max_message)
        self._inherited = inherited
        self._stderr_tail: collections.deque[str] = collections.deque(maxlen=5)
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[None] = self._loop.create_future()
        self._pipes: list[asyncio.BaseTransport] = []
        self._supervisor: asyncio.Task[None] | None = None

    async def open(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._tree = self._spawn()
        self.mark, process = self._tree.mark, self._tree.process
        assert process.stdin is not None
        kind = OverlappedInputPipe if system.IS_WINDOWS else InputPipe
        self._stdin = kind(process.stdin, receiver.release, self._refuse_calls)
        self._notifications = _Allowance(self._stdin, MAX_NOTIFICATIONS)
        self._responses = _Allowance(self._stdin, max(self.max_message, MAX_NOTIFICATIONS))
        self._stdout = _Lines(self.max_message, self._receive)
        self._stderr = _Lines(1 << 16, self._log)
        threading.Thread(target=self._await_exit, name="server", daemon=True).start()
        self._supervisor = self._loop.create_task(self._supervise())
        self._pipes.append(
            (await self._loop.connect_read_pipe(lambda: self._stdout, process.stdout))[0]
        )
        self._pipes.append(
            (await self._loop.connect_read_pipe(lambda: self._stderr, process.stderr))[0]
        )
        if self._exited.done() or self._stdout.closed.done():
            # It ended before a request could wait for the cause, which is known only afterwards.
            await asyncio.shield(self._supervisor)

    def _spawn(self) -> system.ProcessTree:
        settings = self._settings
        command, env = settings.command or "", system.environment(self._inherited, settings.env)
        path = env.get("PATH", os.defpath)
        if settings.cwd and not Path(settings.cwd).is_dir():
            raise Unavailable(f"its working folder {settings.cwd} does not exist")
        program = system.find_program(command, path, settings.cwd)
        if program is None:
            raise Unavailable(f"the command {command!r} is not on the PATH searched: {path}")
        try:
            return system.ProcessTree([program, *settings.args], env, settings.cwd)
        except (OSError, ValueError) as fault:
            cause = getattr(fault, "strerror", None) or fault
            raise Unavailable(f"the command {command!r} cannot be run: {cause}") from None

    def send(self, message: jsonrpc.Message, exchange: Exchange | None) -> None:
        line = jsonrpc.serialize(message, method_last=exchange is not None) + b"\n"
        if trace.is_on:
            trace.message(self._settings.name, trace.SENT, line)
        if exchange:
            exchange.is_held = True
            self._stdin.put(exchange, line)
            if self._stdin.is_closed or self._tree.process.returncode is not None:
                self._refuse_calls()
            return
        allowance = self._responses if type(message) is jsonrpc.Response else self._notifications
        allowance.put(line)
        if allowance.dropped == 1:
            log.warning("%s does not read its input, so messages are dropped", self._settings.name)

    def withdraw(self, exchange: Exchange) -> None:
        self._stdin.withdraw(exchange)

    def _refuse_calls(self) -> None:
        """Any other request waits for the exit, whose status and stderr explain more."""
        for exchange in self._stdin.requests:
            if exchange.method == "tools/call":
                self._receiver.retire("it no longer reads its input")
                self._receiver.end(exchange, NotSent("it no longer reads its input", stale=True))

    def _receive(self, line: bytes | Oversized) -> None:
        if trace.is_on:
            trace.message(self._settings.name, trace.RECEIVED, line)
        self._receiver.receive(line, None)

    async def close(self, *, at_once: bool) -> None:
        if self._supervisor is None:
            return
        if not at_once:
            self._stdin.flush()
            self._stdin.close()
            await asyncio.wait([self._exited], timeout=GRACE)
            self._tree.terminate()
            await asyncio.wait([self._exited], timeout=GRACE)
        await asyncio.to_thread(self._tree.kill)
        await asyncio.shield(self._supervisor)

    def last_words(self) -> str:
        return f". Its last words: {' | '.join(self._stderr_tail)}" if self._stderr_tail else ""

    def _await_exit(self) -> None:
        self._tree.process.wait()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._exited.set_result, None)

    async def _supervise(self) -> None:
        """Open calls are given up only once the whole tree is gone and its output is read."""
        await asyncio.wait([self._exited, self._stdout.closed], return_when=asyncio.FIRST_COMPLETED)
        self._receiver.retire("it is ending")
        await asyncio.wait([self._exited], timeout=GRACE)
        await asyncio.to_thread(self._tree.kill)
        await asyncio.wait([self._stdout.closed, self._stderr.closed], timeout=GRACE)
        self._stdin.close()
        for pipe in self._pipes:
            pipe.close()
        self._receiver.lose(_describe_exit(self._tree) + self.last_words())

    def _log(self, line: bytes | Oversized) -> None:
        text = (line.head if isinstance(line, Oversized) else line).decode(errors="replace")
        if text := text.rstrip():
            secrets = self._settings.secrets
            self._stderr_tail.append(one_line(masked(text, secrets), 200))  # It may be stored.
            log.info("%s: %s", self._settings.name, masked_but_for_sign_in(text, secrets))


def _describe_exit(tree: system.ProcessTree) -> str:
    if tree.wanted_terminal:
        return (
            "it asked at the terminal, which belongs to the client, and was ended. Let it run "
            "without a question: give it its password or key through `env` or an agent"
        )
    if (status := tree.process.returncode) >= 0:
        return f"it exited with status {status}"
    return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
