"""A stored conversation with a model, in which every call stays paired with its result."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import replace

from msgspec import structs

from onceward.core.agent_run import AgentRun, AgentState, Due, Turn
from onceward.core.operation import Code
from onceward.core.text import one_line
from onceward.ledger import LedgerError
from onceward.ledger.runs import agent_runs
from onceward.library import dispatch, own_tools, prompt, vetting
from onceward.library.arguments import storable
from onceward.library.client import LocalClient, OnProgress
from onceward.library.errors import NotRun, OncewardError, UsageError
from onceward.library.prompt import Prompt
from onceward.library.results import Tool


class Context:
    """Ask for a `prompt`, put it to a model, `record` its turn, and again until there is none."""

    def __init__(
        self,
        client: LocalClient,
        run: AgentRun,
        budget: int,
        on_call: Callable[[Due], None] | None = None,
        on_progress: OnProgress | None = None,
    ) -> None:
        self.id = run.id
        self._client, self._ledger, self._run, self._budget = client, client.ledger, run, budget
        self._on_call, self._on_progress = on_call, on_progress
        self._tools: dict[str, Tool] = {}
        self._shown: list[Turn] | None = None  # The turns behind the prompt that is unanswered.
        self._unredacted: dict[tuple[int, int], str] = {}

    async def turns(self) -> list[Turn]:
        """Every turn so far, with its results in full."""
        with as_own_errors():
            return await self._ledger.read(agent_runs.turns, self.id)

    async def prompt(self) -> Prompt | None:
        """Makes the calls that are due, then gives the next request. None once it is finished.

        Raises OutcomeUnknown, and pauses the run, until a write that is in doubt is settled.
        """
        with as_own_errors():
            try:
                for call in await self._ledger.read(agent_runs.due, self.id):
                    await self._make(call)
                turns = await self.turns()
                if turns and not turns[-1].calls:
                    return None
                self._tools = self._tools or own_tools.offered((await self._client.tools())[0])
            except OncewardError as fault:
                await self._enter(AgentState.PAUSED, one_line(str(fault), 2000))
                raise
            await self._enter(AgentState.RUNNING)
        self._shown = turns
        return prompt.build(self._run.goal, turns, list(self._tools.values()), self._budget)

    async def record(self, turn: Turn) -> None:
        """Stores the model's answer to the last prompt.

        The turn is on disk before any of its calls is sent. After a crash the run therefore goes on
        with the same calls under the same keys, and the model is not asked to make them again.
        """
        earlier, self._shown = self._shown, None
        if earlier is None:
            raise UsageError("A turn answers a prompt: call prompt() before each record()")
        number, calls, hidden = len(earlier) + 1, [], {}
        for place, written in enumerate(vetting.with_own_ids(turn.calls, earlier), 1):
            call = vetting.vetted(written, self._tools)
            if call.result is None:
                call = own_tools.answered(call, earlier, prompt.page_size(self._budget))
            calls.append(vetting.redacted(self._client, call, written.arguments))
            if calls[-1] is not call:
                hidden[place] = call.arguments
        text, memo = storable(turn.text), storable(turn.memo)
        turn = replace(turn, text=text, calls=tuple(calls), memo=memo)
        with as_own_errors():
            await self._ledger.commit(
                agent_runs.add_turn, self.id, number, turn, hidden.keys(), durable=True
            )
        self._unredacted = {(number, place): whole for place, whole in hidden.items()}

    async def _make(self, call: Due) -> None:
        if whole := self._unredacted.get((call.turn, call.number)):
            call = structs.replace(call, arguments=whole, redacted=False)
        await self._enter(AgentState.WAITING)
        if self._on_call:
            self._on_call(call)
        text, is_error = await dispatch.outcome_of(self._client, self._run, call, self._on_progress)
        # Not synced: the operation already holds the result, and the next turn's sync covers this.
        await self._ledger.commit(agent_runs.add_result, self.id, call, storable(text), is_error)

    def _enter(self, state: AgentState, detail: str = "") -> asyncio.Future[None]:
        return self._ledger.commit(agent_runs.enter, self.id, state, detail)


async def begin(
    client: LocalClient, goal: str, key: str | None, options: str | None = None
) -> AgentRun:
    """A new run, or the one that already has this key."""
    if not goal.strip():
        raise UsageError("The goal is empty")
    if key is not None and not (0 < len(key) <= 255 and key.isprintable()):
        raise UsageError("A run's key must be 1 to 255 printable characters")
    world, principal = client.ledger.world, client.session.origin.principal
    run = AgentRun(
        id=world.uuid(),
        principal=principal,
        key=key,
        goal=storable(goal),
        created_at=world.now(),
        keep_for=client.engine.settings.retention,
        state=AgentState.IDLE,
        updated_at=world.now(),
        options=options,
    )
    with as_own_errors():
        return await client.ledger.commit(agent_runs.begin, run)


@contextlib.asynccontextmanager
async def holding(
    client: LocalClient, run_id: str, options: str | None = None
) -> AsyncIterator[AgentRun]:
    """Keeps other nodes and tasks from the run, until the block ends or this node dies."""
    if run_id in client.held:
        raise NotRun(f"Run {run_id} is already open in this gateway")
    client.held.add(run_id)
    try:
        with as_own_errors(NotRun):
            run = await client.ledger.commit(agent_runs.claim, run_id, options)
        yield run
    finally:
        client.held.remove(run_id)
        with contextlib.suppress(LedgerError):  # The node's end frees it too.
            await client.ledger.commit(agent_runs.release, run_id)


@contextlib.contextmanager
def as_own_errors(on_conflict: type[OncewardError] = UsageError) -> Iterator[None]:
    try:
        yield
    except agent_runs.Conflict as fault:
        raise on_conflict(str(fault)) from None
    except LedgerError as fault:
        raise NotRun(str(fault), code=Code.LEDGER_UNAVAILABLE.value) from None
