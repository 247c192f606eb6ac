"""Keeps the ledger small: forgets what has expired, and drops payloads past `max_ledger_size`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from onceward.engine.recovery import TICK, every
from onceward.ledger import alerts, retention
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets
from onceward.ledger.streams import streams

if TYPE_CHECKING:
    from onceward.engine.engine import Engine


class Expiry:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._size_when_stuck = 0

    async def run(self) -> None:
        def period() -> float:
            settings = self._engine.settings
            return min(60, max(TICK, min(settings.retention, settings.stream_retention) / 4))

        await asyncio.gather(every(self._expire, period), every(self._shrink))

    async def _expire(self) -> None:
        settings = self._engine.settings
        await self._in_steps(retention.forget_old, settings.retention)
        await self._in_steps(retention.forget_plan_runs, settings.retention)
        await self._in_steps(streams.expire, settings.stream_retention)
        await self._in_steps(alerts.expire, min(settings.retention, alerts.DAY))
        await self._in_steps(budgets.expire, 0)

    async def _shrink(self) -> None:
        settings, size = self._engine.settings, self._ledger.database.size

        async def fits() -> bool:
            return await size() <= 0.9 * settings.max_ledger_size

        # If only keys are left, looking again is pointless until the ledger has grown.
        if await size() > max(settings.max_ledger_size, 1.05 * self._size_when_stuck):
            for step in (retention.drop_payloads, retention.forget_keyless):
                await self._in_steps(step, settings.repeat_window, fits)
            self._size_when_stuck = await size()

    async def _in_steps(
        self,
        step: Callable[[Tx, float, int], int | None],
        age: float,
        is_enough: Callable[[], Awaitable[bool]] | None = None,
    ) -> None:
        before, position = self._ledger.world.now() - age, 0
        while not (is_enough and await is_enough()):
            if (reached := await self._ledger.commit(step, before, position)) is None:
                return
            position = reached
            await asyncio.sleep(0.002)  # Other nodes need the write lock too.
