"""Makes a run's calls. Each is an ordinary engine call, with a key derived from the run's id."""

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
    def __init__(self, engine: Engine, run: PlanRun) -> None:
        self._engine, self._ledger, self._run = engine, engine.ledger, run
        self._origin = Origin(run.caller, CLIENT)
        self._held = frozenset(lock.name for lock in run.locks)
        self._began_on = {tool: backend_of(engine, run, tool) for tool in run.tools}
        self.halted = asyncio.Event()  # Once set, no further call starts.
        self.is_stopping = False  # If so, calls that are not yet sent are also withdrawn.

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
