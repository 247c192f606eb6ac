"""An event loop on a virtual clock, in which a node can be frozen or killed between any steps."""

import asyncio
import collections
import contextlib
import contextvars
import heapq
import itertools

from onceward.world import World

# Whose code a callback is. Tasks and timers inherit it from whatever made them.
HOST = contextvars.ContextVar("host", default=None)


class _Abandoned(BaseException):
    """Unwinds a task at the end. Unlike `close`, it also finishes nested cleanup that awaits."""


class Host:
    def __init__(self):
        self.is_dead = False
        self.frozen_until = 0.0
        self.steps_to_live = None
        self.on_death = None
        self.context = contextvars.Context()
        self.context.run(HOST.set, self)

    def kill(self):
        if not self.is_dead:
            self.is_dead = True
            self.on_death()


class Loop(asyncio.BaseEventLoop):
    def __init__(self):
        super().__init__()
        self.now = 0.0
        self.errors = []
        self.outside = contextvars.Context()
        self._ready_now, self._timers = collections.deque(), []
        self._order = itertools.count()
        self._all_tasks = []  # Kept, or the collector would run a dead node's `finally` blocks.

    def time(self):
        return self.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self._ready_now.append(handle)
        return handle

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def after(self, delay, callback, *args, host=None):
        """Runs `callback` on `host`, or outside every node."""
        context = host.context if host else self.outside
        self.call_at(self.now + delay, callback, *args, context=context.copy())

    def create_task(self, coro, **options):
        self._all_tasks.append(task := asyncio.Task(coro, loop=self, **options))
        return task

    def call_exception_handler(self, context):
        self.errors.append(context)

    def run(self, main):
        asyncio.events._set_running_loop(self)
        try:
            task = self.create_task(main, context=self.outside.copy())
            for _ in range(500_000):
                if task.done():
                    return task.result()
                self._step()
            raise AssertionError("the history never ends")
        finally:
            self._abandon_tasks()
            asyncio.events._set_running_loop(None)

    def _step(self):
        if self._ready_now:
            handle = self._ready_now.popleft()
        else:
            when, _, handle = heapq.heappop(self._timers)
            self.now = max(self.now, when)
        if handle.cancelled():
            return
        host = handle._context.get(HOST)
        if host is None:
            handle._run()
        elif host.frozen_until > self.now:
            heapq.heappush(self._timers, (host.frozen_until, next(self._order), handle))
        elif not host.is_dead:
            handle._run()
            if host.steps_to_live is not None:
                host.steps_to_live -= 1
                if host.steps_to_live <= 0:
                    host.kill()

    def _abandon_tasks(self):
        errors, self.errors = self.errors, []
        for task in self._all_tasks:
            task._log_destroy_pending = False
            while task.get_coro().cr_frame:  # Its `finally` blocks may await.
                with contextlib.suppress(Exception, _Abandoned):
                    task.get_coro().throw(_Abandoned())
        self.call_exception_handler, self.errors = lambda _: None, errors
        self._closed = True


class SimulatedWorld(World):
    def __init__(self, loop, dice, processes):
        self._loop, self._dice, self._processes = loop, dice, processes
        self.wall_offset = 1_800_000_000

    def now(self):
        return self.wall_offset + self._loop.now

    def monotonic(self):
        return self._loop.now

    def random_bytes(self, size):
        return self._dice.randbytes(size)

    def has_ended(self, mark):
        return mark in self._processes and self._processes[mark].has_ended
