"""Runs one command under a keeper, and moves its input and output."""

import marshal
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from io import FileIO
from pathlib import Path

import anyio
import psutil

from onceward.servers.shell import keeper
from onceward.servers.shell.launch import Launch
from onceward.servers.shell.shapes import Refusal, Status, Stream

_PIPE_SIZE = 1 << 20  # The most that a pipe holds.
_LINGER = 0.2  # How long to wait for the output of what the command left in the background.
_PSUTIL_FOLDER = str(Path(psutil.__file__).parents[1])


class Process:
    """Its fields say how the command ended, even if `run` was cancelled."""

    def __init__(self, launch: Launch, on_output: Callable[[Stream, bytes], None]) -> None:
        self._launch, self._on_output = launch, on_output
        self._report = bytearray()
        self.has_started = False
        self.status: Status = "cut_off"
        self.exit_code: int | None = None
        self.duration = 0.0

    async def run(self, stdin: bytes, timeout: float, locks: Sequence[int]) -> None:
        began = time.monotonic()
        with ExitStack() as pipes:
            try:
                child, (orders, reports, feed, stdout, stderr) = _start_keeper(pipes, locks)
            except OSError as fault:
                raise Refusal(f"the command could not be started: {fault}") from None
            self.has_started = True
            pumps = [
                _Pump(stdout, partial(self._on_output, "stdout")),
                _Pump(stderr, partial(self._on_output, "stderr")),
            ]
            async with anyio.create_task_group() as tasks:
                for pump in pumps:
                    tasks.start_soon(pump.run)
                tasks.start_soon(_feed, feed, stdin)
                try:
                    with anyio.move_on_after(timeout) as clock:
                        await _write(orders, self._job())
                        await _read(reports, self._report.extend)
                    if clock.cancelled_caught:
                        self.status = "timed_out"
                finally:
                    with anyio.CancelScope(shield=True):
                        orders.close()
                        await _read(reports, self._report.extend)
                        self._conclude(await anyio.to_thread.run_sync(child.wait))
                        self.duration = round(time.monotonic() - began, 3)
                        for pump in pumps:
                            await pump.finish()
                    tasks.cancel_scope.cancel()

    def _job(self) -> bytes:
        launch = self._launch
        job = launch.program, launch.argv, launch.env, launch.cwd, launch.options
        return marshal.dumps((job, _PSUTIL_FOLDER))

    def _conclude(self, keepers_code: int) -> None:
        match [int(word) for word in self._report.split()]:
            case [_, exit_code]:
                self.status, self.exit_code = "exited", exit_code
            case [leader] if keepers_code != 0:  # The keeper itself was killed.
                with suppress(OSError):
                    os.killpg(leader, signal.SIGKILL)


class _Pump:
    """Reads a pipe until `finish`, even after a cancel: a dying process may have last words."""

    def __init__(self, pipe: FileIO, sink: Callable[[bytes], None]) -> None:
        self._pipe, self._sink = pipe, sink
        self._scope, self._ended = anyio.CancelScope(shield=True), anyio.Event()

    async def run(self) -> None:
        with self._scope:
            await _read(self._pipe, self._sink)
        self._ended.set()

    async def finish(self) -> None:
        with anyio.move_on_after(_LINGER):
            await self._ended.wait()
        self._scope.cancel()
        await self._ended.wait()
        if rest := self._pipe.read(_PIPE_SIZE):
            self._sink(rest)


def _start_keeper(
    pipes: ExitStack, locks: Sequence[int]
) -> tuple[subprocess.Popen[bytes], Sequence[FileIO]]:
    """The keeper, and our ends of its orders, reports, stdin, stdout and stderr."""
    with ExitStack() as given:

        def pipe(mode: str) -> tuple[FileIO, int]:
            reading, writing = os.pipe()
            ours, theirs = (reading, writing) if mode == "r" else (writing, reading)
            given.callback(os.close, theirs)
            os.set_blocking(ours, False)
            return pipes.enter_context(FileIO(ours, mode)), theirs

        ours, (orders, reports, stdin, stdout, stderr) = zip(*map(pipe, "wrwrr"), strict=True)
        descriptors = [orders, reports, *locks]
        child = subprocess.Popen(
            [sys.executable, "-I", "-S", "-Xutf8", keeper.__file__, *map(str, descriptors)],
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=descriptors,
            # It has no terminal to ask for a password on, and survives the end of our group.
            start_new_session=True,
        )
    return child, ours


async def _read(pipe: FileIO, sink: Callable[[bytes], None]) -> None:
    while True:
        await anyio.wait_readable(pipe)
        data = pipe.read(65_536)
        if data == b"":
            return
        if data:
            sink(data)


async def _write(pipe: FileIO, data: bytes) -> None:
    rest = memoryview(data)
    with suppress(BrokenPipeError):  # A command need not read its input.
        while rest:
            await anyio.wait_writable(pipe)
            rest = rest[pipe.write(rest) or 0 :]


async def _feed(pipe: FileIO, data: bytes) -> None:
    await _write(pipe, data)
    pipe.close()
