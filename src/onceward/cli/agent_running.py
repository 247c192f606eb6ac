"""`onceward agent run` and `resume`."""

import asyncio
import contextlib
import importlib.util
import os
import signal
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from onceward.agent import loop, options
from onceward.agent.options import Options
from onceward.cli import agent_showing, output, wording
from onceward.cli.client import as_failure, connected
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import require_ledger
from onceward.cli.progress import Progress
from onceward.core.agent_run import AgentRun, AgentState, Due, ToolCall, reference
from onceward.core.text import masked, needs_extra, one_line, printable
from onceward.ledger.runs import agent_runs
from onceward.library import context, own_tools
from onceward.library.errors import OncewardError, OutcomeUnknown
from onceward.library.node import Node

Env = Mapping[str, str]


async def run(
    file: Path | None,
    location: str | None,
    goal: str,
    key: str | None,
    given: Mapping[str, Any],
    as_json: bool,
) -> Exit:
    async with _started(file, location) as (node, env):
        earlier = None
        if key is not None and key.isprintable():
            earlier = await node.ledger.read(agent_runs.by_key, node.session.origin.principal, key)
        chosen = options.choose(options.from_json(earlier.options) if earlier else None, given, env)
        goal = masked(goal, options.secrets_of(options.api_key(chosen, env)))
        begun = await context.begin(node, goal, key, chosen.as_json())
        return await _finish(node, begun, given, env, as_json)


async def resume(
    file: Path | None, location: str | None, name: str, given: Mapping[str, Any], as_json: bool
) -> Exit:
    await require_ledger(location)
    async with _started(file, location) as (node, env):
        return await _finish(node, await agent_showing.find(node.ledger, name), given, env, as_json)


@contextlib.asynccontextmanager
async def _started(file: Path | None, location: str | None) -> AsyncIterator[tuple[Node, Env]]:
    if not all(map(importlib.util.find_spec, ("pydantic_ai", "openai", "anthropic"))):
        raise Failure(needs_extra("The agent", "agent"), Exit.USAGE)
    starting, env = connected(file, location, "agent"), dict(os.environ)
    # A server would inherit the keys, and a tool that prints its environment would store them.
    for variable in options.KEY_VARIABLES.values():
        os.environ.pop(variable, None)
    try:
        async with starting as node:
            yield node, env
    except OncewardError as fault:
        raise as_failure(fault) from None


async def _finish(
    node: Node, run: AgentRun, given: Mapping[str, Any], env: Env, as_json: bool
) -> Exit:
    failure = None
    if run.state is not AgentState.FINISHED:
        chosen = options.choose(options.from_json(run.options), given, env)
        key = options.api_key(chosen, env)
        async with context.holding(node, run.id, chosen.as_json()) as run:
            failure = await _work(node, run, chosen, key)
    run, turns = await node.ledger.read(agent_showing.story, run.id)
    if as_json:
        output.write_json(agent_showing.fields(run, turns))
    elif run.state is AgentState.FINISHED:
        output.write(printable(turns[-1].text.replace("\r\n", "\n").rstrip()) + "\n")
    if failure and run.state is not AgentState.FINISHED:
        advice = f"To go on: onceward agent resume {wording.short(run.id)}"
        raise Failure(f"{str(failure).removesuffix('.')}. {advice}", failure.status)
    return Exit.OK


async def _work(node: Node, run: AgentRun, chosen: Options, key: str) -> Failure | None:
    output.remark(f"Run {run.id}")
    from onceward.agent import model  # It takes seconds to import.

    progress = Progress()

    def remark(text: str) -> None:
        progress.clear()
        output.remark(text)

    def announce(due: Due) -> None:
        purpose = own_tools.purpose_of(ToolCall("", due.tool, due.arguments))
        call = f"{reference(due.turn, due.number)} {due.tool}"
        remark(f"{call}: {one_line(purpose, 200)}" if purpose else call)

    conversation = context.Context(node, run, chosen.context, announce, progress.show)
    async with model.connect(chosen, key, remark) as asked:
        driving = asyncio.create_task(loop.drive(node.ledger, run, conversation, chosen, asked.ask))
        with _stopped_by_signals(driving):
            await asyncio.wait([driving])
    progress.clear()
    if driving.cancelled():
        return Failure("Stopped")
    try:
        driving.result()
    except OncewardError as fault:
        failure = as_failure(fault)
        status = Exit.NEEDS_DECISION if isinstance(fault, OutcomeUnknown) else failure.status
        return Failure(f"Paused. {failure}", status)
    return None


@contextlib.contextmanager
def _stopped_by_signals(task: asyncio.Task[None]) -> Iterator[None]:
    """A stopped run is meant to be resumed, so even Ctrl-C lets a sent write finish."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    for number in numbers:
        signal.signal(number, lambda *_: task.get_loop().call_soon_threadsafe(task.cancel))
    try:
        yield
    finally:
        for number in numbers:  # A second one ends the process at once.
            signal.signal(number, signal.SIG_DFL)
