"""The library for code without an event loop. The gateway runs in a thread of its own."""

import contextlib
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Self, TypeVar

from onceward import system
from onceward.concurrency import LoopThread
from onceward.core.agent_run import Turn
from onceward.library.client import LocalClient
from onceward.library.context import Context
from onceward.library.errors import UsageError
from onceward.library.functions.decorator import OwnTools
from onceward.library.gateway import Gateway, PathLike, PlanResult, Source, UndoResult
from onceward.library.prompt import BUDGET, Prompt
from onceward.library.results import Result, Tool

T = TypeVar("T")


class _LoopThread(LoopThread):
    def run(self, work: Coroutine[Any, Any, T]) -> T:
        if self.is_closed:
            work.close()
            raise UsageError("The gateway is closed")
        return super().run(work)

    @contextlib.contextmanager
    def entered(self, manager: contextlib.AbstractAsyncContextManager[T]) -> Iterator[T]:
        stack = contextlib.AsyncExitStack()
        try:
            yield self.run(stack.enter_async_context(manager))
        finally:
            self.run(stack.aclose())


class BlockingContext:
    """`Context`, with methods that block."""

    def __init__(self, context: Context, thread: _LoopThread) -> None:
        self.id = context.id
        self._context, self._thread = context, thread

    def turns(self) -> list[Turn]:
        return self._thread.run(self._context.turns())

    def prompt(self) -> Prompt | None:
        return self._thread.run(self._context.prompt())

    def record(self, turn: Turn) -> None:
        self._thread.run(self._context.record(turn))


class BlockingGateway(OwnTools):
    """`Gateway`, with methods that block. Use it with `with`. Threads may share it."""

    def __init__(self, config: PathLike | None = None, *, ledger: PathLike | None = None) -> None:
        self._gateway = Gateway(config, ledger=ledger)
        super().__init__(self._gateway._functions)
        self._closing = contextlib.ExitStack()
        self._open: _LoopThread | None = None

    def __enter__(self) -> Self:
        if self._open:
            raise UsageError("The gateway is already open")
        with contextlib.ExitStack() as stack:
            thread = stack.enter_context(contextlib.closing(_LoopThread(run=system.run_loop)))
            stack.enter_context(thread.entered(self._gateway))
            self._open, self._closing = thread, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open = None
        self._closing.close()

    @property
    def _opened(self) -> LocalClient | None:
        return self._gateway._opened

    @property
    def _thread(self) -> _LoopThread:
        if self._open is None:
            raise UsageError("The gateway is not open: use it in a `with` block")
        return self._open

    def tools(self) -> list[Tool]:
        return self._thread.run(self._gateway.tools())

    def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        deadline: float | None = None,
        locks: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> Result:
        return self._thread.run(
            self._gateway.call(
                tool, arguments, key=key, deadline=deadline, locks=locks, after=after
            )
        )

    def run_plan(
        self, plan: Source, inputs: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> PlanResult:
        return self._thread.run(self._gateway.run_plan(plan, inputs, key=key))

    def undo(
        self,
        *ids: str,
        conversation: str | None = None,
        since: datetime | None = None,
        dry_run: bool = False,
    ) -> UndoResult:
        undoing = self._gateway.undo(*ids, conversation=conversation, since=since, dry_run=dry_run)
        return self._thread.run(undoing)

    @contextlib.contextmanager
    def context(
        self, goal: str, *, key: str | None = None, budget: int = BUDGET
    ) -> Iterator[BlockingContext]:
        thread = self._thread
        with thread.entered(self._gateway.context(goal, key=key, budget=budget)) as context:
            yield BlockingContext(context, thread)
