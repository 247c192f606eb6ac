"""Gives a serving node its plans. Their code is loaded only once there is something to run."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from onceward.concurrency import Background
from onceward.engine import Engine
from onceward.engine.housekeeping import TICK
from onceward.front.merged import Merged
from onceward.ledger import LedgerError, nodes

if TYPE_CHECKING:
    from onceward.plans import Plans


@contextlib.asynccontextmanager
async def planning(engine: Engine) -> AsyncIterator[None]:
    """Adds the configured plans to the engine's servers, and picks up the runs of dead nodes.

    Raises ConfigError if one of those plans is faulty.
    """
    servers, chores = list(engine.targets.values()), Background()  # No step calls a plan.

    @functools.cache
    def plans() -> "Plans":
        from onceward.plans import Plans

        runner = Plans(engine, Merged(servers, chores))
        closing.push_async_callback(runner.aclose)
        return runner

    async def pick_up() -> None:
        while not engine.is_draining:
            await asyncio.sleep(TICK)
            with contextlib.suppress(LedgerError):
                for run_id in await engine.ledger.read(nodes.orphaned_runs):
                    await plans().pick_up(run_id)

    async with contextlib.AsyncExitStack() as closing:
        if engine.settings.plans:
            from onceward.plans import served

            served.add_to(engine, plans(), engine.settings.plans)
        chores.start(pick_up())
        try:
            yield
        finally:
            await chores.cancel()
