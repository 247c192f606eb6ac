"""Makes a run's calls. Each is an ordinary call of the engine, under a key of the run's."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from msgspec import structs

from onceward.core.callers import Caller
from onceward.core.operation import ACTIVE, Code, Operation
from onceward.engine import Backend, Call, Engine, Outcome, Waiter
from onceward.engine.call import Parent
from onceward.ledger.operations import transitions
from onceward.ledger.operations.records import Stored
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, string
from onceward.upstream.exchange import Origin
from onceward.upstream.handshake import OWN_INFO

CLIENT = mcp.Client(mcp.OLD, {}, OWN_INFO)
_PASSING = (Code.OVERLOADED, Code.LEDGER_UNAVAILABLE)

Say = Callable[[str], None]


class Listener:
    """A run may outlive whoever started it, so nobody is there to be asked."""

    def __init__(self, caller: Caller, say: Say | None = None) -> None:
        self.origin, self._say = Origin(caller, CLIENT), say

    def notify(self, method: str, params: Fields) -> None:
        if self._say and method == mcp.PROGRESS and (message := string(params.get("message"))):
            self._say(message)

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A plan cannot be asked for input")


def backend_of(engine: Engine, run: PlanRun, tool: str) -> Backend | None:
    """None unless this node has the very server that the plan was checked against."""
    binding = run.tools[tool]
    backend = engine.backends.get(binding.server)
    return backend if backend and backend.fingerprint == binding.setup else None


class Calls:
    def __init__(self, engine: Engine, run: PlanRun) -> None:
        self._engine, self._ledger, self._run = engine, engine.ledger, run
        self._origin = Origin(run.caller, CLIENT)
        self._held = frozenset(lock.name for lock in run.locks)
        self._began_on = {tool: backend_of(engine, run, tool) for tool in run.tools}
        self.halted = asyncio.Event()  # Nothing more is to be started.
        self.is_stopping = False  # And what has not been sent is to be withdrawn.

    def prepare(
        self, tool: str, arguments: dict[str, Any], key: str, *, wants_approval: bool = False
    ) -> Call | None:
        # If a reload has set a server up differently, the run finishes on the one it began on.
        backend = backend_of(self._engine, self._run, tool) or self._began_on.get(tool)
        if backend is None or backend.is_removed:
            return None
        name = self._run.tools[tool].tool
        parent = Parent(self._run.id, self._held, wants_approval)
        params = {"name": name, "arguments": arguments}
        return Call(backend, name, params, self._origin, key=key, parent=parent)

    async def make(self, call: Call, limit: float | None, say: Say) -> Stored | None:
        """Waits out a full queue or a busy ledger. None if the run was halted meanwhile."""
        world = self._ledger.world
        give_up_at = world.monotonic() + min(limit or call.policy.deadline, call.policy.deadline)
        pause = 0.05
        while True:
            call = structs.replace(call, deadline=max(give_up_at - world.monotonic(), 0.001))
            waiter = self._waiter(say)
            outcome = await self._engine.call(call, waiter)
            if outcome and outcome.code is Code.KEY_REUSED:
                # A late answer has changed what its arguments come out as. The first call stands.
                return await self.attend(outcome.operation, say)
            stored = await self._received(outcome, waiter)
            if stored.operation.code not in _PASSING or world.monotonic() + pause >= give_up_at:
                return stored
            say(stored.operation.detail)
            if not await self.rest(world.jitter(pause)):
                return None
            pause = min(2 * pause, 2)

    async def attend(self, operation: Operation, say: Say) -> Stored:
        waiter = self._waiter(say)
        time_to_reconcile = waiter.arrived_at + 5
        waiter.deadline_at = max(self._ledger.deadline_of(operation), time_to_reconcile)
        return await self._received(await self._engine.attend(operation, waiter), waiter)

    async def rest(self, seconds: float) -> bool:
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
        assert outcome is not None  # A run never leaves a call.
        waiter.delivered()
        operation, ledger = outcome.operation, self._ledger
        if outcome.code:
            return Stored(structs.replace(operation, code=outcome.code, detail=outcome.detail))
        if operation.state in ACTIVE:
            actor = "its plan's run, which cannot give the input that it asked for"
            stopped = await ledger.commit_with_retry(transitions.request_stop, operation.id, actor)
            return Stored(stopped or operation)
        return Stored(operation, outcome.answer)
