"""Goes on with operations that no execution holds: a dead node's, and those left unknown."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from onceward.core.operation import Code, Operation, State, Transition
from onceward.engine import describe, rules
from onceward.engine.call import NO_ARGUMENTS, Call
from onceward.ledger import LedgerError, nodes
from onceward.ledger.operations import locks, records, transitions
from onceward.upstream.exchange import Origin
from onceward.upstream.server import HOUSEKEEPER

if TYPE_CHECKING:
    from onceward.engine.engine import Engine

log = logging.getLogger(__name__)

TICK = 1.0
WATCHFUL_TICK = 0.05  # While somebody waits, perhaps behind a node that has died.
MAX_RECONCILE_PAUSE = 600.0

_UNRECORDED = Transition(State.ABORTED, "Its outcome could not be stored", Code.LEDGER_UNAVAILABLE)


async def every(
    chore: Callable[[], Awaitable[None]], period: Callable[[], float] = lambda: TICK
) -> None:
    await asyncio.sleep(TICK)
    while True:
        with contextlib.suppress(LedgerError):
            await chore()
        await asyncio.sleep(period())


class Recovery:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._ledger = engine, engine.ledger
        self._reconciling: dict[str, asyncio.Task[None]] = {}
        self._schedule: dict[str, tuple[float, float]] = {}  # The next try, and the pause after it.

    async def watch_nodes(self) -> None:
        """Shows that this node lives, and takes over from those that do not."""
        ledger, signals = self._ledger, self._ledger.signals
        while True:
            await asyncio.sleep(WATCHFUL_TICK if signals.awaited else 4 * WATCHFUL_TICK)
            with contextlib.suppress(LedgerError):
                ledger.database.hold(ledger.node)  # On SQLite, this also checks the files.
                if not ledger.database.has_held(ledger.world.monotonic()):
                    await ledger.commit(lambda _: None)  # Any commit takes the lease anew.
                await nodes.reap(ledger)

    async def run(self) -> None:
        """What a node that stays does unasked."""
        chores = self._pick_up_orphans, self._reconcile_unknown, self._end_rolled_back
        await asyncio.gather(*map(every, chores))

    async def _end_rolled_back(self) -> None:
        """A failover can reopen an operation that this node has ended. It would stay open."""
        ledger, owned = self._ledger, self._engine.by_id
        suspects = [each for each in await ledger.read(nodes.own_work) if each[0] not in owned]
        if not suspects:
            return
        # Most have just ended or are about to start. Others wait for a commit that is being
        # retried each second. So this waits until the ledger has taken a few.
        for _ in range(3):
            await ledger.commit(lambda _: None)
            await asyncio.sleep(TICK)
        for operation_id, version in suspects:
            if operation_id in owned:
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

    async def _pick_up_orphans(self) -> None:
        ledger = self._ledger
        for operation in await ledger.read(nodes.orphans):
            if operation.time_left(ledger.now()) <= 0:
                await ledger.commit(nodes.expire_orphan, operation.id)
            elif operation.state is not State.WAITING:
                await self.adopt(operation)
        for operation in await ledger.read(nodes.write_behind_reads):
            is_old = operation.time_at(ledger.now()) - operation.updated_at > TICK
            if is_old and operation.id not in self._engine.by_id:  # Its ending was never stored.
                token = operation.fencing_token or ""
                ledger.defer(transitions.advance, operation.id, token, _UNRECORDED)

    async def _reconcile_unknown(self) -> None:
        now, schedule, self._schedule = self._ledger.world.monotonic(), self._schedule, {}
        for backend in list(self._engine.backends.values()):
            backend.server.drop_idle()
            if not backend.reconciles:
                continue
            for operation in await self._ledger.read(nodes.unknown, backend.fingerprint):
                due, pause = schedule.get(operation.id, (-math.inf, TICK))
                if due <= now:
                    due, pause = now + pause, min(2 * pause, MAX_RECONCILE_PAUSE)
                    if call := await self._recall(operation, HOUSEKEEPER, None):
                        self._start_reconciling(operation, call)
                self._schedule[operation.id] = due, pause

    async def adopt(
        self, operation: Operation, origin: Origin = HOUSEKEEPER, again: Call | None = None
    ) -> None:
        """Picks up an operation that is still open, if this node has what that takes."""
        call = await self._recall(operation, origin, again)
        if call and (call.is_whole or operation.state is State.RUNNING):
            await self._take(operation, call, self._ledger.deadline_of(operation))

    async def pursue(
        self, operation: Operation, origin: Origin, again: Call | None, deadline_at: float
    ) -> asyncio.Task[None] | None:
        """For a caller who waits on an unknown write: resends it if that is safe, else reconciles.

        Nothing is resent unless someone waits, for a stale write could undo a newer one.
        """
        ledger, call = self._ledger, await self._recall(operation, origin, again)
        if call is None:
            return None
        if call is not again:
            # Merely asking after a write revives only what a node's death cut short.
            was_ended = operation.fencing_token or operation.stopped_by
            is_spent = was_ended or operation.attempts > call.policy.retries
            is_stale = await ledger.read(locks.was_overtaken, operation)
            deadline_at = 0 if is_spent or is_stale else ledger.deadline_of(operation)
        if rules.is_safe_to_repeat(call, operation) and deadline_at > ledger.world.monotonic():
            await self._take(operation, call, deadline_at)
            return None
        return self._start_reconciling(operation, call)

    async def _recall(
        self, operation: Operation, origin: Origin, again: Call | None
    ) -> Call | None:
        """The call behind an operation: as a caller has just repeated it, or else as stored.

        Whoever sets off a recovery, the work stays that of the operation's own caller.
        """
        if again and describe.describe(again, again.route).digest == operation.digest:
            return again
        backend = self._engine.backends.get(operation.server)
        if backend is None or backend.fingerprint != operation.server_fingerprint:
            return None
        if not backend.server.dialer.has_tool(operation.tool, operation.definition):
            return None
        arguments = await self._ledger.read(records.payload, operation.id, "arguments")
        params = {"name": operation.tool, "arguments": arguments or NO_ARGUMENTS}
        is_whole = arguments is not None and not operation.redacted
        # Another account's server would run it in the wrong place, or say that it never happened.
        if origin is HOUSEKEEPER and not operation.fits(backend.credentials):
            is_whole = False
        origin = origin.on_behalf_of(operation.caller)
        return Call(backend, operation.tool, params, origin, is_whole=is_whole)

    def _start_reconciling(self, operation: Operation, call: Call) -> asyncio.Task[None] | None:
        if call.policy.reconcile is None or not call.is_whole:
            return None
        if operation.id not in self._reconciling:
            reconciling = self._engine.helpers.start(self._reconcile(operation, call))
            self._reconciling[operation.id] = reconciling
        return self._reconciling[operation.id]

    async def _reconcile(self, operation: Operation, call: Call) -> None:
        ledger, lost_for = self._ledger, operation.in_doubt_for(self._ledger.now())
        try:
            if found := await rules.reconcile(call, operation, lost_for, ledger.world):
                await ledger.commit(transitions.settle, operation, found, None, durable=True)
        except LedgerError:
            pass  # It stays unknown, and is tried again.
        finally:
            del self._reconciling[operation.id]

    async def _take(self, seen: Operation, call: Call, deadline_at: float) -> None:
        """Of several nodes that try at once, the ledger gives the operation to one."""
        if self._engine.is_draining:
            return
        ledger, token = self._ledger, self._ledger.world.token(6)

        async def take() -> None:
            time_left = deadline_at - ledger.world.monotonic()
            if taken := await ledger.commit_with_retry(transitions.take, seen, token, time_left):
                self._engine.resume(call, taken, deadline_at)

        # Once asked for, the operation must get its execution, whatever becomes of the caller.
        await asyncio.wait([self._engine.helpers.start(take())], timeout=1)
