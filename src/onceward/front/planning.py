"""Gives a serving node its plans. Their code is loaded only once there is something to run."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from onceward.concurrency import Background
from onceward.config import Settings
from onceward.engine import Engine
from onceward.engine.recovery import TICK
from onceward.front.mcp.merged import Merged
from onceward.ledger import LedgerError, nodes

if TYPE_CHECKING:
    from onceward.plans import Plans


class Planning:
    """Make it before the gateway, and close it before the engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._chores = engine, Background()
        self._servers = Merged(list(engine.backends.values()), self._chores)  # Without the plans.
        self._plans: Plans | None = None

    @property
    def plans(self) -> "Plans":
        from onceward.plans import Plans

        self._plans = self._plans or Plans(self._engine, self._servers)
        return self._plans

    def serve(self) -> None:
        self.prepare(self._engine.settings)()

    def prepare(self, settings: Settings) -> Callable[[], None]:
        """Reads the configured plans, and gives what adds them to the engine's servers.

        Raises ConfigError for a fault.
        """
        if settings.plans:
            from onceward.plans import served

            files = served.read(settings.plans)

        def serve() -> None:
            self._servers.retarget([self._engine.backends[each.name] for each in settings.servers])
            if settings.plans:
                served.add_to(self._engine, self.plans, settings.plans, files)

        return serve

    def keep_house(self) -> None:
        """Picks up the runs of dead nodes, and paused ones whose doubt is settled."""
        self._chores.start(self._pick_up())

    async def _pick_up(self) -> None:
        while not self._engine.is_draining:
            await asyncio.sleep(TICK)
            with contextlib.suppress(LedgerError):
                for run_id in await self._engine.ledger.read(nodes.orphaned_runs):
                    await self.plans.pick_up(run_id)

    async def aclose(self) -> None:
        await self._chores.cancel()
        if self._plans:
            await self._plans.aclose()
