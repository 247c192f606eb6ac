"""Notices a server that stays down, and one that has come back while nobody called it."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING

from onceward.concurrency import Background
from onceward.core import needs
from onceward.ledger import LedgerError, alerts

if TYPE_CHECKING:
    from onceward.engine.engine import Engine


class Outages:
    def __init__(self, engine: Engine, health: dict[str, str], tasks: Background) -> None:
        self._engine, self._health, self._tasks = engine, health, tasks
        self._watched: set[str] = set()

    def look(self) -> None:
        for name in self._health.keys() - self._watched:
            if self._is_down(name) and not self._engine.is_draining:
                self._watched.add(name)
                self._tasks.start(self._watch(name))

    def _is_down(self, name: str) -> bool:
        return self._health.get(name, "").startswith("down")

    async def _watch(self, name: str) -> None:
        ledger = self._engine.ledger
        since, is_reported = ledger.world.now(), False
        try:
            while self._is_down(name):
                await asyncio.sleep(needs.DOWN_FOR)
                if self._is_down(name):
                    await self._engine.backends[name].server.probe()
                if self._is_down(name) and not is_reported:
                    with contextlib.suppress(LedgerError):
                        await ledger.commit(alerts.add_for_server, name, self._health[name], since)
                        is_reported = True
        finally:
            self._watched.remove(name)
