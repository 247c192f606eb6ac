"""Tells the caller of a running command what it prints, and that it is still going."""

import time
from collections.abc import Awaitable, Callable

import anyio

from onceward.servers.shell.output import from_a_character, whole_characters
from onceward.servers.shell.shapes import STREAMS, Stream

_PACE = 0.2
_PROGRESS_PACE = 1.0
_MESSAGE_SIZE = 8 * 1024


class Live:
    """A slow client misses output here. It never holds up the command, or fills our memory."""

    def __init__(
        self,
        log: Callable[[Stream, str], Awaitable[None]],
        progress: Callable[[float, str], Awaitable[None]],
    ) -> None:
        self._log, self._progress = log, progress
        self._unsent = dict.fromkeys(STREAMS, b"")
        self._skipped = dict.fromkeys(STREAMS, 0)
        self._printed = 0
        self._ended = anyio.Event()
        self.is_waiting = False

    def add(self, stream: Stream, data: bytes) -> None:
        self._printed += len(data)
        unsent = self._unsent[stream] + data
        latest = from_a_character(unsent[-_MESSAGE_SIZE:]) if unsent[_MESSAGE_SIZE:] else unsent
        self._skipped[stream] += len(unsent) - len(latest)
        self._unsent[stream] = latest

    def end(self) -> None:
        self._ended.set()

    async def report(self) -> None:
        began = told = time.monotonic()
        is_last = False
        while not is_last:
            with anyio.move_on_after(_PACE):
                await self._ended.wait()
            is_last = self._ended.is_set()
            for stream in STREAMS:
                await self._flush(stream, is_last)
            now = time.monotonic()
            if now - told >= _PROGRESS_PACE and not is_last:
                told = now
                await self._progress(round(now - began, 1), self._state())

    def _state(self) -> str:
        if self.is_waiting:
            return "Waiting for an earlier call with this request_id"
        return f"Running, with {self._printed:,} bytes of output"

    async def _flush(self, stream: Stream, is_last: bool) -> None:
        unsent, skipped = self._unsent[stream], self._skipped[stream]
        if data := unsent if is_last else whole_characters(unsent):
            self._unsent[stream], self._skipped[stream] = unsent[len(data) :], 0
            gap = f"[{skipped} bytes left out]\n" if skipped else ""
            await self._log(stream, gap + data.decode(errors="replace"))
