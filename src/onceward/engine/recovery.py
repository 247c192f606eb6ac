"""Goes on with operations that no run holds: a dead node's, and those left unknown."""

import asyncio
from collections.abc import Mapping

from onceward.concurrency import Background
from onceward.core.limits import Permit
from onceward.core.operation import Operation, State
from onceward.engine import describe, rules
from onceward.engine.admission import caller_of
from onceward.engine.call import NO_ARGUMENTS, Call
from onceward.engine.runs import Runs
from onceward.engine.stint import Stint
from onceward.engine.target import Backend
from onceward.ledger import Ledger, LedgerError
from onceward.ledger.operations import locks, records, transitions
from onceward.upstream.exchange import Origin
from onceward.upstream.server import HOUSEKEEPER


class Recovery:
    def __init__(
        self, ledger: Ledger, backends: Mapping[str, Backend], runs: Runs, helpers: Background
    ) -> None:
        self._ledger, self._runs, self._helpers = ledger, runs, helpers
        self._backends = backends
        self._reconciling: dict[str, asyncio.Task[None]] = {}

    async def recall(self, operation: Operation, origin: Origin, again: Call | None) -> Call | None:
        """The call behind an operation: as a caller has just repeated it, or else as stored."""
        if again and describe.digests(again)[0] == operation.digest:
            return again
        backend = self._backends.get(operation.server)
        if backend is None or backend.fingerprint != operation.server_fingerprint:
            return None
        arguments = await self._ledger.read(records.payload, operation.id, "arguments")
        params = {"name": operation.tool, "arguments": arguments or NO_ARGUMENTS}
        is_whole = arguments is not None and not operation.redacted
        return Call(backend, operation.tool, params, origin, is_whole=is_whole)

    async def adopt(
        self, operation: Operation, origin: Origin = HOUSEKEEPER, again: Call | None = None
    ) -> None:
        """Picks up an operation that is still open, if this node has what that takes."""
        call = await self.recall(operation, origin, again)
        if call and (call.is_whole or operation.state is State.RUNNING):
            await self._take(operation, call, self._ledger.deadline_of(operation))

    async def pursue(
        self, operation: Operation, origin: Origin, again: Call | None, deadline_at: float
    ) -> asyncio.Task[None] | None:
        """For a caller who waits on an unknown write: resends it if that is safe, else reconciles.

        Nothing is resent unless someone waits, for a stale write could undo a newer one.
        """
        call = await self.recall(operation, origin, again)
        if call is None:
            return None
        if call is not again:
            # Merely asking after a write revives only what a node's death cut short.
            is_spent = (
                operation.fencing_token
                or operation.stopped_by
                or operation.attempts > call.policy.retries
            )
            is_stale = await self._ledger.read(locks.was_overtaken, operation)
            deadline_at = 0 if is_spent or is_stale else self._ledger.deadline_of(operation)
        if (
            rules.is_safe_to_repeat(call, operation)
            and deadline_at > self._ledger.world.monotonic()
        ):
            await self._take(operation, call, deadline_at)
            return None
        return self.reconcile(operation, call)

    def reconcile(self, operation: Operation, call: Call) -> asyncio.Task[None] | None:
        if call.policy.reconcile is None or not call.is_whole:
            return None
        if operation.id not in self._reconciling:
            self._reconciling[operation.id] = self._helpers.start(self._reconcile(operation, call))
        return self._reconciling[operation.id]

    async def _reconcile(self, operation: Operation, call: Call) -> None:
        ledger, lost_for = self._ledger, operation.in_doubt_for(self._ledger.now())
        try:
            if change := await rules.reconcile(call, lost_for, operation.processes, ledger.world):
                await ledger.commit(transitions.settle, operation, change, None, durable=True)
        except LedgerError:
            pass  # It stays unknown, and is tried again.
        finally:
            del self._reconciling[operation.id]

    async def _take(self, seen: Operation, call: Call, deadline_at: float) -> None:
        if self._runs.is_draining:
            return
        ledger, run = self._ledger, self._ledger.world.token(6)

        async def take() -> None:
            time_left = deadline_at - ledger.world.monotonic()
            if operation := await ledger.commit_with_retry(transitions.take, seen, run, time_left):
                permit = Permit(call.backend.limiters(call.tool), caller_of(call.origin))
                stint = Stint(ledger, operation, deadline_at, write_behind=False)
                self._runs.start(call, stint, permit, None, None)

        # Once asked for, the operation must get its run, whatever becomes of the caller.
        await asyncio.wait([self._helpers.start(take())], timeout=1)
