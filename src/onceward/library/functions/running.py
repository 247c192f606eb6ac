"""Runs one call's function where it would have run without Onceward, and with its context."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import queue
import threading
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from msgspec import Struct

from onceward.engine.call import Parent
from onceward.library.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class CurrentOperation:
    """The operation that a function runs as. Its `id` is the same in every attempt."""

    id: str
    key: str | None
    created_at: str


@dataclass
class Scope:
    """Where a call is made: in a conversation, in another function, or in both."""

    conversation: str | None = None
    name: str | None = None  # What its calls' keys are made from.
    taken: set[str] = field(default_factory=set)
    operation: CurrentOperation | None = None
    enclosing: Parent | None = None
    run: "Run | None" = None


scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("onceward", default=None)


def current_operation() -> CurrentOperation:
    """Inside a tool's function: its operation, whose `id` makes a good idempotency key."""
    if (found := scope.get()) and found.operation:
        return found.operation
    raise UsageError("current_operation() is for the inside of a tool's function")


class Ending(Struct, frozen=True):
    value: Any = None
    error: BaseException | None = None


class CallersThread:
    """A thread that waits for a call, and runs the call's function meanwhile.

    A function may need what belongs to its thread, such as a database's connection.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock, self._has_left = threading.Lock(), False

    def wait(self, work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> T:
        future = asyncio.run_coroutine_threadsafe(work, loop)
        future.add_done_callback(lambda _: self._jobs.put(None))
        try:
            while job := self._jobs.get():
                job()
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C. Otherwise it is done already.
            with self._lock:
                self._has_left = True
            while not self._jobs.empty():
                if job := self._jobs.get():
                    _in_new_thread(job)

    def run(self, job: Callable[[], None]) -> None:
        with self._lock:
            (_in_new_thread if self._has_left else self._jobs.put)(job)


def _in_new_thread(job: Callable[[], None]) -> None:
    threading.Thread(target=job, name="onceward function").start()


class Run:
    """One call's function, made by its caller. `function` takes the arguments that Onceward fills
    in, and is a coroutine function if `is_async`."""

    def __init__(
        self,
        function: Callable[[Mapping[str, Any]], Any],
        *,
        is_async: bool,
        thread: CallersThread | None = None,
    ) -> None:
        self._function, self._thread, self.is_async = function, thread, is_async
        self._loop = asyncio.get_running_loop() if is_async else None
        self._context = contextvars.copy_context()
        self.may_cancel = is_async
        self.ending: Ending | None = None  # Of its latest attempt.
        # Set by an adapter: the tool that this call is to. A decorated function may be behind it.
        self.stands_for: str | None = None
        self.arguments: Mapping[str, Any] = {}  # Of that call.
        self.inner: concurrent.futures.Future[Ending] | None = None  # That function's own end.

    def start(
        self, within: Scope, filled_in: Mapping[str, Any]
    ) -> tuple[asyncio.Future[Ending], Callable[[], object]]:
        """Gives its end, and what asks it to stop. Raises RuntimeError if its loop has closed."""
        context = self._context.copy()
        context.run(scope.set, within)
        if self._loop is asyncio.get_running_loop():
            ended: asyncio.Future[Ending] = self._loop.create_future()
            return ended, self._start_task(context, filled_in, ended).cancel
        done: concurrent.futures.Future[Ending] = concurrent.futures.Future()
        done.set_running_or_notify_cancel()
        if (loop := self._loop) is None:
            start = self._thread.run if self._thread else _in_new_thread
            start(partial(context.run, self._call, filled_in, done, asyncio.get_running_loop()))
            return asyncio.wrap_future(done), lambda: None
        tasks = []
        loop.call_soon_threadsafe(lambda: tasks.append(self._start_task(context, filled_in, done)))
        return asyncio.wrap_future(done), lambda: loop.call_soon_threadsafe(
            lambda: tasks[0].cancel()
        )

    def _start_task(
        self,
        context: contextvars.Context,
        filled_in: Mapping[str, Any],
        ended: asyncio.Future[Ending] | concurrent.futures.Future[Ending],
    ) -> asyncio.Task[Any]:
        async def call() -> Any:
            return await self._function(filled_in)

        def end(task: asyncio.Task[Any]) -> None:
            try:
                ending = Ending(task.result())
            except BaseException as error:
                ending = Ending(error=error)
            if not ended.done():
                ended.set_result(ending)

        task = asyncio.get_running_loop().create_task(call(), context=context)
        task.add_done_callback(end)
        return task

    def _call(
        self,
        filled_in: Mapping[str, Any],
        done: concurrent.futures.Future[Ending],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        try:
            value = self._function(filled_in)
            if inspect.iscoroutine(value):  # As from a lambda around an async function.
                value = asyncio.run_coroutine_threadsafe(value, loop).result()
            done.set_result(Ending(value))
        except Exception as error:
            done.set_result(Ending(error=error))
        except BaseException as interrupt:
            done.set_result(Ending(error=interrupt))
            raise
