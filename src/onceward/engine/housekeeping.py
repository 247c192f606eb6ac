"""What a serving node does unasked: takeover, reconciling and retention."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable, Mapping

from onceward.config import Settings
from onceward.core.operation import Code, State, Transition
from onceward.engine.recovery import Recovery
from onceward.engine.runs import Runs
from onceward.engine.target import Backend
from onceward.ledger import Ledger, LedgerError, nodes, retention
from onceward.ledger.database import Tx
from onceward.ledger.operations import transitions
from onceward.ledger.streams import streams
from onceward.upstream.server import HOUSEKEEPER

log = logging.getLogger(__name__)

TICK = 1.0
WATCHFUL_TICK = 0.05  # While somebody waits, perhaps behind a node that has died.
MAX_RECONCILE_PAUSE = 600.0

_UNRECORDED = Transition(State.ABORTED, "Its outcome could not be stored", Code.LEDGER_UNAVAILABLE)


class Housekeeping:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        backends: Mapping[str, Backend],
        runs: Runs,
        recovery: Recovery,
    ) -> None:
        self.settings, self._ledger = settings, ledger
        self._backends, self._runs, self._recovery = backends, runs, recovery
        self._reconcile_at: dict[
            str, tuple[float, float]
        ] = {}  # The next try, and the pause after.
        self._size_when_stuck = 0
        ledger.database.lease_time = settings.lease

    async def watch_nodes(self) -> None:
        ledger, signals = self._ledger, self._ledger.signals
        while True:
            await asyncio.sleep(WATCHFUL_TICK if signals.awaited else 4 * WATCHFUL_TICK)
            with contextlib.suppress(LedgerError):
                ledger.database.hold(ledger.node)  # On SQLite, this also checks the files.
                if not ledger.database.has_held(ledger.world.monotonic()):
                    await ledger.commit(lambda _: None)  # Any commit takes the lease anew.
                await nodes.reap(ledger)

    async def recover(self) -> None:
        await asyncio.gather(_every(self._recover), _every(self._end_rolled_back))

    async def _end_rolled_back(self) -> None:
        """A failover can reopen an operation that this node has ended. It would stay open."""
        ledger, runs = self._ledger, self._runs.by_id
        suspects = [each for each in await ledger.read(nodes.own_work) if each[0] not in runs]
        if not suspects:
            return
        # Most have just ended or are about to start. Others wait for a change that `insist` is
        # retrying, and it tries each second. So this waits until the ledger has taken a few.
        for _ in range(3):
            await ledger.commit(lambda _: None)
            await asyncio.sleep(TICK)
        for operation_id, version in suspects:
            if operation_id in runs:
                continue
            ended = await ledger.commit(nodes.end_rolled_back, operation_id, version)
            if ended and ended.is_write:
                log.error(
                    "The ledger has lost the record of how operation %s (%s on %s) ended, as a "
                    "failover or a restore can. It is now unknown, whatever its caller was told. "
                    "Other records of that time may be lost for good, and a retry of such a "
                    "write would run it again",
                    *(ended.id, ended.tool, ended.server),
                )

    async def tidy(self) -> None:
        def period() -> float:
            shortest = min(self.settings.retention, self.settings.stream_retention)
            return min(60, max(TICK, shortest / 4))

        await asyncio.gather(_every(self._expire, period), _every(self._shrink))

    async def _recover(self) -> None:
        ledger, now = self._ledger, self._ledger.world.monotonic()
        for operation in await ledger.read(nodes.orphans):
            if operation.time_left(ledger.now()) <= 0:
                await ledger.commit(nodes.expire_orphan, operation.id)
            elif operation.state is not State.WAITING:
                await self._recovery.adopt(operation)
        for operation in await ledger.read(nodes.casual_reads):
            is_old = operation.time_at(ledger.now()) - operation.updated_at > TICK
            if is_old and operation.id not in self._runs.by_id:  # Its ending could not be stored.
                ledger.defer(
                    transitions.advance, operation.id, operation.fencing_token or "", _UNRECORDED
                )
        schedule, self._reconcile_at = self._reconcile_at, {}
        for backend in list(self._backends.values()):
            backend.server.drop_idle()
            for operation in (
                await ledger.read(nodes.unknown, backend.fingerprint) if backend.reconciles else ()
            ):
                due, pause = schedule.get(operation.id, (-math.inf, TICK))
                if due <= now:
                    due, pause = now + pause, min(2 * pause, MAX_RECONCILE_PAUSE)
                    if call := await self._recovery.recall(operation, HOUSEKEEPER, None):
                        self._recovery.reconcile(operation, call)
                self._reconcile_at[operation.id] = due, pause

    async def _expire(self) -> None:
        settings = self.settings
        await self._in_steps(retention.forget_old, settings.retention)
        await self._in_steps(retention.forget_plan_runs, settings.retention)
        await self._in_steps(streams.expire, settings.stream_retention)

    async def _shrink(self) -> None:
        limit, size = self.settings.max_ledger_size, self._ledger.database.size

        async def fits() -> bool:
            return await size() <= 0.9 * limit

        # If only keys are left, looking again is pointless until the ledger has grown.
        if await size() > max(limit, 1.05 * self._size_when_stuck):
            for step in (retention.drop_payloads, retention.forget_keyless):
                await self._in_steps(step, self.settings.repeat_window, fits)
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


async def _every(
    chore: Callable[[], Awaitable[None]], period: Callable[[], float] = lambda: TICK
) -> None:
    await asyncio.sleep(TICK)
    while True:
        with contextlib.suppress(LedgerError):
            await chore()
        await asyncio.sleep(period())
