"""Two small tools that asyncio lacks."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger(__name__)


class Bell:
    """Tells one waiter to look again. A ring that comes early is kept for the next wait."""

    __slots__ = ("_rung", "_waiter")

    def __init__(self) -> None:
        self._rung = False
        self._waiter: asyncio.Future[None] | None = None

    def ring(self, _cause: object = None) -> None:
        self._rung = True
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> bool:
        """False if the time passed without a ring."""
        if not self._rung:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            # Timers count whole milliseconds, and a shorter one would spin.
            timer = None if timeout is None else loop.call_later(max(timeout, 0.001), self._wake)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        rung, self._rung = self._rung, False
        return rung


class Background:
    """Tasks that outlive whoever started them. One that fails is logged and harms no other."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], None] = {}  # In order, so that runs can be replayed.

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (fault := task.exception()):
            log.error("Internal error", exc_info=fault)

    async def finish(self, within: float | None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=within)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish(None)
