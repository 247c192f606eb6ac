"""SIGHUP asks for a reload. It is also what a terminal sends as it closes, and that is a stop."""

import asyncio
import math
import signal
import sys
import time
from collections.abc import Callable

from onceward import system
from onceward.concurrency import Background

LOOK_EVERY = 0.5


class Hangups:
    """Make it early: from then on the signal does not kill, and one that comes early is kept."""

    def __init__(self) -> None:
        self._came_at = -math.inf
        self._follows_terminal, self._tasks = False, Background()
        if sys.platform != "win32":
            is_nohup = signal.signal(signal.SIGHUP, self._note) is signal.SIG_IGN
            self._follows_terminal = not is_nohup and system.has_terminal()

    def _note(self, *_: object) -> None:
        self._came_at = time.monotonic()

    def handle(self, reload: Callable[[], None], stop: asyncio.Event) -> None:
        """For as long as the running loop lasts."""

        def signalled() -> None:
            self._note()
            if not stop.is_set():
                reload()

        loop = asyncio.get_running_loop()
        if sys.platform != "win32":
            loop.add_signal_handler(signal.SIGHUP, signalled)
        if self._came_at > -math.inf:
            loop.call_soon(signalled)
        if self._follows_terminal:
            self._tasks.start(self._stop_with_terminal(stop))

    async def _stop_with_terminal(self, stop: asyncio.Event) -> None:
        """The signal and the terminal's end come in either order. One alone is no stop."""
        seen_at = -math.inf
        while system.has_terminal():
            seen_at = time.monotonic()
            await asyncio.sleep(LOOK_EVERY)
        await asyncio.sleep(LOOK_EVERY)
        if self._came_at > seen_at - 2 * LOOK_EVERY:
            stop.set()
