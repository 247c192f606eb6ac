"""The one way to a tool: starts an execution for each call, and finds retries their operation."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol

from onceward.concurrency import Background, Sweep
from onceward.config import ServerSettings, Settings
from onceward.core import hold_wording
from onceward.core.operation import Code, Delivery, Operation, State
from onceward.core.repeats import Verdict
from onceward.engine.arrivals import Ticket
from onceward.engine.call import Call, Closing, Outcome, outcome_of
from onceward.engine.execution import Execution, OnOutcome
from onceward.engine.expiry import Expiry
from onceward.engine.outages import Outages
from onceward.engine.recovery import Recovery
from onceward.engine.restarts import Restarts
from onceward.engine.servers import ServerRegistry
from onceward.engine.slow_reads import SlowReads
from onceward.engine.waiter import Waiter
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.ledger import LINGER
from onceward.ledger.operations import transitions
from onceward.ledger.operations.records import Stored
from onceward.ledger.operations.tally import Tally
from onceward.protocol.rawjson import encode
from onceward.upstream.handshake import Dialer

READS_FINISH_WITHIN = 1.0

# An operation that ended like this did so for its first caller's reasons, not a later one's.
_WORTH_ANOTHER_TRY = (
    Code.CANCELLED,
    Code.DEADLINE_EXCEEDED,
    Code.SERVER_UNAVAILABLE,
    Code.LEDGER_UNAVAILABLE,
    Code.OVERLOADED,
)


class Observer(Protocol):
    """Measures or logs calls. It runs on the path of every one, so it must not wait or raise."""

    @property
    def begin(self) -> Callable[[Call, Waiter], Call] | None:
        """If not None, it gives the call that is to be made, which may have more in its `_meta`."""

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        """Without an outcome, the caller left or the request was at fault."""


class Engine:
    def __init__(
        self,
        settings: Settings,
        ledger: Ledger,
        role: str,
        dialer: Callable[[ServerSettings, int], Dialer] = Dialer,
    ) -> None:
        self.settings, self.ledger, self._role, self._dialer = settings, ledger, role, dialer
        self.loop, self.sweep = asyncio.get_running_loop(), Sweep(ledger.world.monotonic)
        self.helpers, self._chores = Background(), Background()
        self.executions: dict[Execution, None] = {}
        self.by_id: dict[str, Execution] = {}  # Those that own an operation.
        self.waiters: dict[Waiter, None] = {}
        self.is_draining = self._has_drained = False
        self.observers: list[Observer] = []  # Added before the first call.
        self._servers = ServerRegistry(ledger.database.secret, self._report_health)
        self.backends, self.successor = self._servers.backends, self._servers.successor
        self._outages = Outages(self, self._servers.health, self._chores)
        self._put_servers()
        self._recovery, self._repeats = Recovery(self), Tally(ledger)
        self.restarts, self.slow_reads = Restarts(), SlowReads()

    # Calls

    def submit(
        self, call: Call, waiter: Waiter, on_outcome: OnOutcome, ticket: Ticket | None = None
    ) -> None:
        """Runs a tool, or finds the operation that already did. Calls `on_outcome` once, later."""
        for observer in self.observers:
            if observer.begin:
                call = observer.begin(call, waiter)
        Execution(self, call, waiter, on_outcome, ticket)

    async def call(
        self, call: Call, waiter: Waiter, ticket: Ticket | None = None
    ) -> Outcome | None:
        """`submit`, for a caller that has a task to wait in. None if the caller left."""
        done: asyncio.Future[Outcome | Exception | None] = self.loop.create_future()
        self.submit(call, waiter, lambda it: None if done.done() else done.set_result(it), ticket)
        try:
            result = await done
        except asyncio.CancelledError:
            waiter.abandon()
            raise
        if isinstance(result, Exception):
            raise result
        return result

    def resume(self, call: Call, operation: Operation, deadline_at: float) -> None:
        """Starts an execution for an operation that this node has just taken."""
        Execution(self, call).take_over(operation, deadline_at)

    async def repeat(
        self, waiter: Waiter, call: Call, verdict: Verdict, stored: Stored
    ) -> Outcome | None:
        """Answers a call that the ledger did not admit as new work.

        None if its caller left, or if it is to be put to the ledger again.
        """
        operation = stored.operation
        if verdict is Verdict.KEY_REUSED:
            detail = "That key belongs to a call with another tool or other arguments"
            return Outcome(operation, code=Code.KEY_REUSED, detail=detail, replayed=True)
        if verdict is Verdict.LIKE_UNKNOWN:
            self._count_repeat(operation, operation)
            detail = hold_wording.like_unknown(operation, call.backend.credentials)
            return Outcome(operation, code=Code.OUTCOME_UNKNOWN, detail=detail, replayed=True)
        if verdict is Verdict.AWAIT_DELIVERY:
            # The first answer is being written out. Wait for the commit that says if it arrived.
            await asyncio.sleep(2 * LINGER)
            return None
        if verdict is Verdict.REPLAY:
            self._count_repeat(operation, operation)
        if verdict in (Verdict.REPLAY, Verdict.RUN):  # The second is a new call that was refused.
            waiter.follows(operation.id)
            if operation.delivery is not Delivery.DONE:
                waiter.owe()
            return outcome_of(stored, replayed=verdict is Verdict.REPLAY)
        outcome = await self._join(waiter, operation, call)
        if outcome and _is_worth_another_try(outcome, call):
            return None
        self._count_repeat(operation, outcome.operation if outcome else operation)
        return outcome

    async def attend(self, operation: Operation, waiter: Waiter) -> Outcome | None:
        """Waits for an operation that this caller did not just ask for."""
        self.waiters[waiter] = None
        self.slow_reads.forget(operation.id)
        try:
            if outcome := await self._join(waiter, operation, None):
                waiter.will_tell(outcome)
            return outcome
        finally:
            del self.waiters[waiter]

    async def follow(
        self, waiter: Waiter, operation: Operation, call: Call | None, *, replayed: bool = False
    ) -> Outcome | None:
        async def adopt(orphan: Operation) -> None:
            await self._recovery.adopt(orphan, waiter.caller.origin, call)

        return await waiter.follow(
            operation, self.by_id, adopt, replayed=replayed, may_stop=call is not None
        )

    async def _join(
        self, waiter: Waiter, operation: Operation, call: Call | None
    ) -> Outcome | None:
        """Follows an earlier operation. If that is unknown, a waiting caller gets it recovered."""
        outcome = await self.follow(waiter, operation, call, replayed=True)
        if outcome is None or outcome.operation.state is not State.UNKNOWN:
            return outcome
        try:
            async with waiter.in_time():
                reconciling = await self._recovery.pursue(
                    outcome.operation, waiter.caller.origin, call, waiter.deadline_at
                )
        except LedgerError:
            return outcome
        if reconciling:
            await waiter.until(reconciling, waiter.answer_by)
        return await self.follow(waiter, outcome.operation, call, replayed=True)

    def _count_repeat(self, as_found: Operation, as_left: Operation) -> None:
        """Unless it led to a fresh attempt, and so was not prevented."""
        if as_found.is_write and as_left.attempts <= max(as_found.attempts, 1):
            self._repeats.add(as_found.id)

    async def make_task(self, operation: Operation) -> None:
        """From now on the operation goes on, whoever leaves. Raises LedgerError."""
        if execution := self.by_id.get(operation.id):
            execution.is_task = True
        await self.ledger.commit(transitions.make_task, operation.id)

    def under_way(self) -> list[Operation]:
        return [execution.operation for execution in self.by_id.values()]

    # Servers

    def put_server(self, settings: ServerSettings, dialer: Dialer) -> None:
        self._servers.put(settings, dialer)

    def _put_servers(self) -> None:
        self._servers.set_caller_rate(self.settings.caller_rate)
        for server in self.settings.servers:
            self.put_server(server, self._dialer(server, self.settings.max_message))

    @contextlib.contextmanager
    def reconfiguring(self, settings: Settings) -> Iterator[None]:
        """Goes on under other settings. The block puts the server of the plans, if there is one."""
        self.settings = settings
        kept = [*settings.servers, *([settings.plans.server] if settings.plans else [])]
        for name in self.backends.keys() - {server.name for server in kept}:
            self._servers.remove(name)
        self._put_servers()
        yield
        self._report_health()
        # A tool may have gained limits. Calls that hold a slot are counted before any other asks.
        counted = [each for each in self.executions if each.has_permit]
        for execution in sorted(counted, key=lambda each: not each.permit.is_running):
            limiter = execution.call.backend.limiters(execution.call.tool)[0]
            if limiter not in execution.permit.limiters:
                execution.permit.add_first(limiter)
        for execution in list(self.executions):
            execution.reconsider()
        self._follow_approvers()

    def _report_health(self) -> None:
        self.ledger.defer(nodes.report, encode(self._servers.health).decode())
        self._outages.look()

    # Its own life

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Engine"]:
        """Joins the ledger as a node, and leaves nothing behind afterwards."""
        ledger = self.ledger
        ledger.database.lease_time = self.settings.lease
        ledger.database.hold(ledger.node)
        await ledger.signals.start()
        ledger.enrol(nodes.register, self._role, encode(self._servers.health).decode())
        self._chores.start(self._recovery.watch_nodes())
        try:
            yield self
        finally:
            await self.drain()
            await self._servers.close()
            await self.helpers.finish(0.2)  # Late answers.
            if tasks := [execution.task for execution in self.executions]:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
            await self.helpers.cancel()
            self._repeats.store()
            ledger.defer(nodes.take_over, ledger.node, "Onceward was stopped")

    def keep_house(self) -> None:
        """For a node that stays: it also picks up others' work, and keeps the ledger small."""
        self._follow_approvers()
        self._chores.start(self._recovery.run())
        self._chores.start(Expiry(self).run())

    def _follow_approvers(self) -> None:
        for backend in self.backends.values():
            defaults, tools = backend.settings.defaults, backend.settings.tools
            if defaults.approvers is not None or any("approvers" in rules for _, rules in tools):
                change = transitions.follow_approvers
                self.ledger.defer(change, backend.fingerprint, backend.approvers)

    async def drain(self) -> None:
        """Takes no new work, aborts what is queued, and gives what was sent `stop_within` to end.

        Every caller that still waits is then answered.
        """
        await self._chores.cancel()
        # What is left from an earlier drain cannot store its ending, and has had its time.
        within, self.is_draining = 0 if self._has_drained else self.settings.stop_within, True
        await self._stop(
            lambda each: not each.was_sent or each.question is not None,
            min(within, READS_FINISH_WITHIN),
        )
        await self._stop(
            lambda each: each.is_admitted and not each.operation.is_write,
            within - READS_FINISH_WITHIN,
        )
        await self._stop(lambda _: True, 1, lambda each: each.is_active or each.awaits_admission)
        self._has_drained = True
        for waiter in list(self.waiters):
            waiter.hurry()
        await asyncio.sleep(0)  # For their answers.

    async def _stop(
        self,
        is_chosen: Callable[[Execution], bool],
        within: float,
        is_awaited: Callable[[Execution], bool] = lambda each: each.is_active,
    ) -> None:
        for execution in filter(is_chosen, list(self.executions)):
            execution.interrupt(Closing())
        give_up_at = self.loop.time() + within
        while self.loop.time() < give_up_at and any(map(is_awaited, self.executions)):
            await asyncio.sleep(0.005)


def _is_worth_another_try(joined: Outcome, call: Call) -> bool:
    operation, tool = joined.operation, call.connection.listed(call.tool)
    has_changed = operation.attempts and tool and tool.definition != operation.definition
    return joined.code in _WORTH_ANOTHER_TRY and not (operation.stopped_by or has_changed)
