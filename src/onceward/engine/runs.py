"""The runs that this node has under way."""

from collections.abc import Callable

from onceward.concurrency import Background
from onceward.core.limits import Permit
from onceward.engine.call import Call, Closing, Overloaded
from onceward.engine.run import Run
from onceward.engine.stint import Stint
from onceward.engine.target import Backend
from onceward.upstream.catalog import Tool
from onceward.upstream.link import Link

READS_FINISH_WITHIN = 1.0


class Runs:
    def __init__(self, helpers: Background) -> None:
        self.by_id: dict[str, Run] = {}
        self.is_draining = self._has_drained = False
        self._tasks, self._helpers = Background(), helpers

    def start(
        self, call: Call, stint: Stint, permit: Permit, link: Link | None, tool: Tool | None
    ) -> Run:
        def forget() -> None:
            run.connection.runs -= 1
            if self.by_id.get(stint.id) is run:
                del self.by_id[stint.id]

        run = self.by_id[stint.id] = Run(call, stint, permit, self._helpers)
        run.connection.runs += 1
        if self.is_draining:
            run.interrupt(Closing())
        elif permit.refused_by:
            run.interrupt(Overloaded(permit))
        self._tasks.start(run.main(link, tool, forget))
        return run

    def reconsider(self, successor: Callable[[Backend], Backend]) -> None:
        """Brings every run under settings that have changed."""
        runs = [run for run in self.by_id.values() if not run.is_over]
        for run in sorted(runs, key=lambda run: not run.turn.permit.is_running):
            permit = run.turn.permit  # Those that hold a slot are counted before any other asks.
            if (limiter := run.call.backend.limiters(run.call.tool)[0]) not in permit.limiters:
                permit.add_first(limiter)
        for run in runs:
            run.reconsider(successor(run.call.backend))

    async def drain(self, within: float) -> None:
        """Aborts what is queued, and gives what was sent a bounded time to finish."""
        if self._has_drained:  # What is left cannot store its ending, and has had its time.
            within = 0
        self.is_draining = True
        self._interrupt(lambda run: not run.was_sent or run.waits.question is not None)
        await self._tasks.finish(min(within, READS_FINISH_WITHIN))
        self._interrupt(lambda run: not run.stint.operation.is_write)
        await self._tasks.finish(max(within - READS_FINISH_WITHIN, 0))
        self._interrupt(lambda _: True)
        await self._tasks.finish(1)
        self._has_drained = True

    def _interrupt(self, is_chosen: Callable[[Run], bool]) -> None:
        for run in filter(is_chosen, list(self.by_id.values())):
            run.interrupt(Closing())

    async def close(self) -> None:
        await self._tasks.cancel()
