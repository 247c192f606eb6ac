"""Small tools that asyncio lacks."""

import asyncio
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

# The default of a field that is set before anyone reads it. Objects that are made for each call are
# Structs, because their fields are much quicker to fill and to read than a plain class's.
LATER: Any = None

log = logging.getLogger(__name__)


def report(message: str, fault: BaseException) -> None:
    """For a fault that nobody handles. The loop's owner hears of a lack of memory, and may exit."""
    if isinstance(fault, MemoryError):
        asyncio.get_running_loop().call_exception_handler({"message": message, "exception": fault})
    else:
        log.error(message, exc_info=fault)


class Wakeup:
    """Tells one waiter to look again. A ring that comes early is kept for the next wait."""

    __slots__ = ("_is_set", "_waiter")

    def __init__(self) -> None:
        self._is_set = False
        self._waiter: asyncio.Future[None] | None = None

    def wake(self, _cause: object = None) -> None:
        self._is_set = True
        self._resume()

    def _resume(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self, timeout: float | None = None) -> bool:
        """False if the time passed without a wake-up."""
        if not self._is_set:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            # Timers count whole milliseconds, and a shorter one would spin.
            timer = None if timeout is None else loop.call_later(max(timeout, 0.001), self._resume)
            try:
                await self._waiter
            finally:
                if timer:
                    timer.cancel()
        was_woken, self._is_set = self._is_set, False
        return was_woken


class Sweep:
    """One timer for any number of callbacks, most of which are dropped before they are due."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.due: dict[Callable[[], None], float] = {}  # To drop a callback, pop it from here.
        self._now, self._next_at = now, math.inf
        self._timer: asyncio.TimerHandle | None = None

    def add(self, callback: Callable[[], None], when: float) -> None:
        self.due[callback] = when
        if when < self._next_at:
            self._arm(when)

    def _arm(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        # A look goes through all that wait, so looks are further apart when there are many.
        delay = max(when - self._now(), 0.001 + len(self.due) / 200_000)
        self._next_at, self._timer = when, asyncio.get_running_loop().call_later(delay, self._look)

    def _look(self) -> None:
        now, self._next_at = self._now(), math.inf
        try:
            for callback in [each for each, when in self.due.items() if when <= now]:
                if self.due.pop(callback, None) is not None:
                    callback()
        finally:
            if self.due:
                self._arm(min(self.due.values()))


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
            report("Internal error", fault)

    async def finish(self, within: float | None) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=within)

    async def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.finish(None)


class LoopThread:
    """A loop for code that blocks. It runs between calls too, since work may outlive its caller."""

    def __init__(
        self,
        on_close: Callable[[], Awaitable[None]] | None = None,
        run: Callable[[Coroutine[Any, Any, None]], None] = asyncio.run,
    ) -> None:
        started: Future[asyncio.AbstractEventLoop] = Future()
        self._stop = asyncio.Event()

        async def serve() -> None:
            started.set_result(asyncio.get_running_loop())
            await self._stop.wait()
            if on_close:
                await on_close()

        self._thread = threading.Thread(target=lambda: run(serve()), name="onceward", daemon=True)
        self._thread.start()
        self._loop = started.result()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C. Otherwise it is done already.

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        if self._thread is not threading.current_thread():  # A finalizer may run in any thread.
            self._thread.join()
