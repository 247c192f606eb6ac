"""Takes a run from whatever is stored to its end, or to a pause."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from onceward.agent.options import Options, limit_reached
from onceward.core.agent_run import AgentRun, AgentState, Turn
from onceward.core.text import one_line, seconds
from onceward.ledger import Ledger
from onceward.ledger.runs import agent_runs
from onceward.library.context import Context
from onceward.library.errors import OncewardError
from onceward.library.prompt import Prompt

Ask = Callable[[Prompt], Awaitable[Turn]]


async def drive(
    ledger: Ledger, run: AgentRun, context: Context, options: Options, ask: Ask
) -> None:
    """The caller holds the run. Raises the cause of a pause, once the pause is stored."""
    try:
        if (time_left := options.max_time - run.seconds) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(time_left):  # A write that was sent still finishes.
                    return await _converse(context, options, ask)
        raise OncewardError(f"It has worked for its {seconds(options.max_time)} (--max-time)")
    except OncewardError as fault:
        # Read through `commit`, to see a final answer that was queued just as time ran out.
        if (await ledger.commit(agent_runs.get, run.id)).state is not AgentState.FINISHED:
            cause = one_line(str(fault), 2000)
            await ledger.commit(agent_runs.enter, run.id, AgentState.PAUSED, cause)
            raise


async def _converse(context: Context, options: Options, ask: Ask) -> None:
    while prompt := await context.prompt():
        if cause := limit_reached(options, prompt.turns):
            raise OncewardError(cause)
        await context.record(await ask(prompt))
