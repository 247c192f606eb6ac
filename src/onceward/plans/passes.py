"""One pass of a run: from what the ledger shows, forwards or backwards, as far as it can go.

A pass ends by recording an end or a pause, or because the run was stopped or amended. Nothing
is carried from one pass to the next, so resuming after a crash is no special case.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Coroutine, Mapping
from functools import partial
from typing import Any, TypeVar, TypeVarTuple

from msgspec import structs

from onceward.concurrency import Background, Wakeup
from onceward.core import undo
from onceward.core.callers import Caller
from onceward.core.expressions import ExpressionError
from onceward.core.operation import ACTIVE, Code, Operation, State
from onceward.core.text import one_line, seconds, timestamp
from onceward.engine import Backend, Call, Engine, Outcome, Waiter
from onceward.engine.call import Parent
from onceward.ledger import LedgerError
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks, transitions, undos
from onceward.ledger.operations.records import Stored
from onceward.ledger.runs import plan_locks, plan_runs
from onceward.ledger.runs.plan_runs import PlanRun, RunState, Trace
from onceward.plans import queries
from onceward.plans.model import Plan, Step, StepReport, StepState
from onceward.plans.schedule import (
    Action,
    Fail,
    Pause,
    Schedule,
    Skip,
    Sleep,
    Start,
    explain,
    pause_for,
)
from onceward.plans.undoing import SINCE
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, string
from onceward.upstream.exchange import Origin
from onceward.upstream.handshake import OWN_INFO

T = TypeVar("T")
Args = TypeVarTuple("Args")

TICK = 0.2  # How often a run that waits looks for a deadlock, or for its node's stop.
MAX_PARALLEL_STEPS = 256


class Pass:
    def __init__(
        self,
        engine: Engine,
        run: PlanRun,
        plan: Plan,
        inputs: Mapping[str, Any],
        traces: dict[str, Trace],
        tell: Callable[[StepReport], None],
    ) -> None:
        self._engine, self._ledger, self._run, self._plan = engine, engine.ledger, run, plan
        self._inputs, self._traces, self._tell = inputs, traces, tell
        self._schedule = Schedule(plan, inputs, traces)
        self._calls = Calls(engine, run)
        self._wakeup = Wakeup()
        offset = self._ledger.world.monotonic() - self._ledger.world.now()
        self._began_at = {step: it.began_at + offset for step, it in traces.items() if it.call}

    async def make(self) -> None:
        """Runs the steps that are left or, if the run has been stopped, undoes those that are done.

        What to do is decided only from the calls that the ledger shows. A cancel or an amendment
        that is committed meanwhile, on any node, halts this pass, and the next starts from the new
        state.
        """
        actions = self._schedule.begin()
        tasks = Background()
        tasks.start(self._monitor())
        try:
            await (self._backwards() if self._run.cause else self._forwards(actions, tasks))
        finally:
            await tasks.cancel()

    async def _monitor(self) -> None:
        """Halts the pass if the run or the node changes under it, and breaks deadlocks."""
        ledger, run, signalled = self._ledger, self._run, Wakeup()
        with ledger.signals.listening([run.topic], signalled.wake):
            is_stale = True
            while True:
                with contextlib.suppress(LedgerError):
                    if is_stale and (latest := await ledger.read(plan_runs.get, run.id)):
                        if latest.cause != run.cause or latest.revision != run.revision:
                            self._halt(is_stopping=latest.cause is not None)
                        self._wakeup.wake()
                    is_stale = False
                    cycle = await ledger.read(plan_locks.cycle_through, run.id) if run.locks else []
                    if cycle:
                        await ledger.commit(plan_locks.break_cycle, run.id)
                is_stale |= await signalled.wait(TICK)
                if self._engine.is_draining:
                    self._halt(is_stopping=False)

    def _halt(self, *, is_stopping: bool) -> None:
        self._calls.halted.set()
        self._calls.is_stopping |= is_stopping
        self._wakeup.wake()

    @property
    def _is_halted(self) -> bool:
        return self._calls.halted.is_set() or self._engine.is_draining

    async def _forwards(self, first: list[Action], tasks: Background) -> None:
        """Starts each step once its needs are met, until all are done or the pass is halted.

        It returns only when no step is under way, so the next pass never overlaps a call of this
        one.
        """
        for report in self._schedule.in_order():
            self._tell(report)
        if self._run.locks and not self._run.has_locks and not await self._take_locks():
            return
        actions, starts = deque(first), deque[Start | Sleep]()
        ended: deque[asyncio.Task[list[Action]]] = deque()
        under_way, pause = 0, None
        while True:
            while ended or actions:
                if ended:
                    under_way -= 1
                    actions += ended.popleft().result()
                elif isinstance(action := actions.popleft(), Start | Sleep):
                    starts.append(action)
                else:
                    pause = pause or (action if isinstance(action, Pause) else None)
                    await self._apply(action)
            while starts and under_way < MAX_PARALLEL_STEPS and not self._is_halted:
                under_way += 1
                task = tasks.start(self._perform(starts.popleft()))
                task.add_done_callback(ended.append)
                task.add_done_callback(self._wakeup.wake)
            if not under_way:
                break
            await self._wakeup.wait()
        if pause and not self._engine.is_draining:
            await self._pause(pause)
        elif not self._is_halted:
            await self._finish(RunState.SUCCEEDED)

    async def _apply(self, action: Skip | Fail | Pause) -> None:
        if isinstance(action, Skip):
            return self._tell(self._schedule.reports[action.step.id])
        self._halt(is_stopping=isinstance(action, Fail))
        if isinstance(action, Fail):
            self._tell(self._schedule.reports[action.step.id])
            await self._write(plan_runs.fail, self._run, action.cause, action.step.id)
        return None

    async def _take_locks(self) -> bool:
        run, first = self._run, self._plan.steps[0]
        with self._ledger.signals.awaiting([run.topic], self._wakeup.wake):
            while not self._is_halted:
                obstacle: locks.Obstacle | None = await self._write(plan_locks.acquire, run)
                if obstacle is None:
                    return True
                if obstacle.code:
                    await self._pause(Pause(obstacle.reason, fenced=run.locks))
                    break
                self._say(first, StepState.PENDING, obstacle.reason)
                # This wait has no deadline, so it also polls in case a signal is lost.
                await self._wakeup.wait(5 * TICK)
        return False

    async def _perform(self, action: Start | Sleep) -> list[Action]:
        step, run = action.step, self._run
        if run.is_amendable and not await self._write(plan_runs.note_start, run, step.id):
            self._halt(is_stopping=False)
            return []
        actions = await (self._call(action) if isinstance(action, Start) else self._sleep(step))
        for each in filter(None, (step.id, step.group)):
            self._tell(self._schedule.reports[each])
        return actions

    async def _sleep(self, step: Step) -> list[Action]:
        """Its end is in the ledger, so a restart neither shortens it nor begins it again."""
        run_id, now = self._run.id, self._ledger.world.now
        if wakes_at := await self._write(plan_runs.note_sleep, run_id, step.id, step.sleep):
            self._say(step, StepState.RUNNING, f"It sleeps until {timestamp(wakes_at)}")
            if not await self._calls.sleep(min(wakes_at - now(), step.sleep or 0)):
                return []
        await self._write(plan_runs.note_sleep, run_id, step.id, None)
        return self._schedule.after_sleep(step)

    async def _call(self, start: Start) -> list[Action]:
        step, run, now = start.step, self._run, self._ledger.world.monotonic
        key = plan_runs.step_key(run.id, step.id, start.polls)
        parent = self._calls.parent(wants_approval=start.wants_approval, approvers=step.approvers)
        if run.is_undo:
            requirement = self._inputs[step.id]["require"] or self._inputs[SINCE]
            parent = _undoing(parent, step.id, requirement)
        if start.polls:
            earlier = plan_runs.step_key(run.id, step.id, start.polls - 1)
            parent = structs.replace(parent, replaces=earlier)
        call = self._calls.prepare(step.tool, start.arguments, key, parent)
        assert call is not None  # Only a node that has its servers takes a run forwards.
        began_at = self._began_at.setdefault(step.id, now())
        limit = step.deadline or call.policy.deadline
        if start.polls:
            if not await self._calls.sleep(min(step.every, max(began_at + limit - now(), 0))):
                return []
        else:
            self._say(step, StepState.RUNNING, "")
        stored = await self._calls.make(call, limit, partial(self._say, step, StepState.RUNNING))
        if stored is None or self._engine.is_draining:  # A shutdown must not fail the step.
            return []
        actions = self._schedule.after(start, stored)
        is_polling = any(isinstance(one, Start) and one.step is step for one in actions)
        if is_polling and now() >= began_at + limit:
            cause = f"{self._schedule.reports[step.id].detail} after {seconds(limit)}"
            self._schedule.note(step, StepState.FAILED, cause)
            return [Fail(step, f"Step {step.id} failed: {cause}")]
        return actions

    async def _backwards(self) -> None:
        """Undoes the steps that succeeded, the latest first.

        No undo is sent while a step is still running or its outcome is unknown: that step could
        take effect after the undo of one that it depends on.
        """
        run, schedule = self._run, self._schedule
        if unsettled := [
            (step, trace.call.operation)
            for step_id, trace in self._traces.items()
            if trace.call and (step := schedule.step(step_id))
            if trace.call.operation.state in (*ACTIVE, State.UNKNOWN)
        ]:
            await self._write(plan_runs.withdraw_steps, run)
            for step, operation in unsettled:
                say = partial(self._say, step, StepState.RUNNING)
                stored = await self._calls.attend(operation, say)
                if stored.operation.state in (*ACTIVE, State.UNKNOWN):
                    return await self._pause_unless_draining(pause_for(f"Step {step.id}", stored))
            return None  # The next pass starts from how they ended.
        queries.note_stop(schedule, run, self._traces)
        left = deque(schedule.to_undo())
        while left:
            if pause := await self._undo(left[0]):
                names = one_line(", ".join(step.id for step in left))
                reason = f"{pause.reason.removesuffix('.')}. Left to undo: {names}"
                return await self._pause_unless_draining(
                    Pause(reason, pause.blocker, pause.fenced, pause.stuck)
                )
            left.popleft()
        return await self._finish(RunState.CANCELLED if run.is_cancelled else RunState.FAILED)

    async def _undo(self, step: Step) -> Pause | None:
        assert step.undo is not None
        subject, trace = f"The undo of step {step.id}", self._traces[step.id]
        key = plan_runs.undo_key(self._run.id, step.id, trace.undo_retries)
        call, obstacle = None, "needs a server that is not configured here"
        try:
            call = await self._undo_call(step, trace, key)
        except _NothingToUndo:
            self._say(step, StepState.UNDONE, "There was nothing to undo")
            return None
        except (ExpressionError, undo.CannotUndo) as fault:
            obstacle = f"failed: {fault}"
        say = partial(self._say, step, StepState.UNDOING)
        # An earlier undo whose outcome is unknown must be settled, and not retried.
        stored: Stored | None = trace.undo
        if call:
            say("")
            stored = await self._calls.make(call, None, say)
        if stored is None or (call is None and stored.operation.state is State.ABORTED):
            return Pause(f"{subject} {obstacle}", stuck=step.id)
        self._tell(self._schedule.note_undo(step, stored))
        if stored.operation.state is State.SUCCEEDED:
            return None
        failure = Pause(f"{subject} failed: {explain(stored)}", stuck=step.id)
        return pause_for(subject, stored) or failure

    async def _undo_call(self, step: Step, trace: Trace, key: str) -> Call | None:
        """None if its server is not configured here."""
        assert step.undo and trace.call
        write, tool = trace.call.operation, step.undo.tool or step.tool
        if (backend := self._calls.backend(tool)) is None:
            return None
        if step.undo.tool:
            found = self._schedule.compensation(step)
        else:
            facts = await self._write(undos.write, write)
            found = undo.compensation(backend.policy(write.tool).undo, facts)
        if found is None:
            raise _NothingToUndo
        parent = _undoing(self._calls.parent(), write.id, found.require)
        own_name = None if step.undo.tool else found.tool
        return self._calls.prepare(tool, found.arguments, key, parent, own_name)

    def _say(self, step: Step, state: StepState, words: str) -> None:
        self._tell(self._schedule.note(step, state, one_line(words)))

    async def _pause_unless_draining(self, pause: Pause | None) -> None:
        if pause and not self._engine.is_draining:
            await self._pause(pause)

    async def _pause(self, pause: Pause) -> None:
        def record(tx: Tx) -> None:
            blocker = pause.blocker or plan_locks.fenced_by(tx, pause.fenced)
            if blocker or pause.stuck:  # Otherwise it was settled just now.
                plan_runs.pause(tx, self._run, pause.reason, blocker, pause.stuck)

        await self._write(record)

    async def _finish(self, state: RunState) -> None:
        ledger, summary = self._ledger, queries.summary(self._schedule.in_order())
        await ledger.commit_with_retry(plan_runs.finish, self._run, state, summary, durable=True)

    def _write(self, change: Callable[[Tx, *Args], T], *arguments: *Args) -> Coroutine[Any, Any, T]:
        """Commits without a sync. The sync before the next write is sent covers this change."""
        return self._ledger.commit_with_retry(change, *arguments)


class _NothingToUndo(Exception):
    pass


def _undoing(parent: Parent, write_id: str, requirement: object) -> Parent:
    stored = encode(requirement) if requirement else None
    return structs.replace(parent, undoes=write_id, requirement=stored)


CLIENT = mcp.Client(mcp.OLD, {}, OWN_INFO)
_TRANSIENT = (Code.OVERLOADED, Code.LEDGER_UNAVAILABLE)

Say = Callable[[str], None]


class Listener:
    """Passes on progress and refuses questions: a run may outlive the client that started it."""

    def __init__(self, caller: Caller, say: Say | None = None) -> None:
        self.origin, self._say = Origin(caller, CLIENT), say

    def notify(self, method: str, params: Fields) -> None:
        if self._say and method == mcp.PROGRESS and (message := string(params.get("message"))):
            self._say(message)

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A plan cannot be asked for input")


def backend_of(engine: Engine, run: PlanRun, tool: str) -> Backend | None:
    """The tool's backend, if it has the fingerprint that the plan was checked against."""
    binding = run.tools[tool]
    backend = engine.backends.get(binding.server)
    return backend if backend and backend.fingerprint == binding.setup else None


class Calls:
    """Makes a run's calls. Each is an ordinary engine call, with a key made from the run's id."""

    def __init__(self, engine: Engine, run: PlanRun) -> None:
        self._engine, self._ledger, self._run = engine, engine.ledger, run
        self._origin = Origin(run.caller, CLIENT)
        self._held = frozenset(lock.name for lock in run.locks)
        self._began_on = {tool: backend_of(engine, run, tool) for tool in run.tools}
        self.halted = asyncio.Event()  # Once set, no further call starts.
        self.is_stopping = False  # If so, calls that are not yet sent are also withdrawn.

    def parent(self, **more: Any) -> Parent:
        return Parent(self._run.id, self._held, **more)

    def backend(self, tool: str) -> Backend | None:
        # If a reload has set a server up differently, the run finishes on the one it began on.
        backend = backend_of(self._engine, self._run, tool) or self._began_on.get(tool)
        return None if backend is None or backend.is_removed else backend

    def prepare(
        self, tool: str, arguments: Fields, key: str, parent: Parent, sibling: str | None = None
    ) -> Call | None:
        """`sibling` is another tool of the same server, to be called in its place."""
        if (backend := self.backend(tool)) is None:
            return None
        name = sibling or self._run.tools[tool].tool
        params = {"name": name, "arguments": arguments}
        return Call(backend, name, params, self._origin, key=key, parent=parent)

    async def make(self, call: Call, limit: float | None, say: Say) -> Stored | None:
        """Makes one call, and retries while the queue is full or the ledger is busy.

        Every try has the same key, so a call that an earlier pass or another node already sent is
        joined and never sent twice. Returns None if the run was halted between tries.
        """
        world = self._ledger.world
        give_up_at = world.monotonic() + min(limit or call.policy.deadline, call.policy.deadline)
        pause = 0.05
        while True:
            call = structs.replace(call, deadline=max(give_up_at - world.monotonic(), 0.001))
            waiter = self._waiter(say)
            outcome = await self._engine.call(call, waiter)
            if outcome and outcome.code is Code.KEY_REUSED:
                # A late answer to an earlier step changed this step's arguments. The call that was
                # already made under this key counts.
                return await self.attend(outcome.operation, say)
            stored = await self._received(outcome, waiter)
            if stored.operation.code not in _TRANSIENT or world.monotonic() + pause >= give_up_at:
                return stored
            say(stored.operation.detail)
            if not await self.sleep(world.jitter(pause)):
                return None
            pause = min(2 * pause, 2)

    async def attend(self, operation: Operation, say: Say) -> Stored:
        waiter = self._waiter(say)
        time_to_reconcile = waiter.arrived_at + 5
        waiter.deadline_at = max(self._ledger.deadline_of(operation), time_to_reconcile)
        return await self._received(await self._engine.attend(operation, waiter), waiter)

    async def sleep(self, seconds: float) -> bool:
        """False if the run was halted first."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.halted.wait()
        return not self.halted.is_set()

    def _waiter(self, say: Say) -> Waiter:
        def admitted(operation_id: str) -> None:
            if self.is_stopping:
                self._ledger.defer(plan_runs.withdraw, operation_id)

        waiter = Waiter(self._ledger, Listener(self._run.caller, say), "step")
        waiter.on_operation = admitted
        return waiter

    async def _received(self, outcome: Outcome | None, waiter: Waiter) -> Stored:
        assert outcome is not None  # None means that the waiter left, and a run never does.
        waiter.delivered()
        operation, ledger = outcome.operation, self._ledger
        if outcome.code:
            return Stored(structs.replace(operation, code=outcome.code, detail=outcome.detail))
        if operation.state in ACTIVE:
            actor = "its plan's run, which cannot give the input that it asked for"
            stopped = await ledger.commit_with_retry(transitions.request_stop, operation.id, actor)
            return Stored(stopped or operation)
        return Stored(operation, outcome.answer)
