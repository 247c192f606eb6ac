"""`onceward agent run`, `resume` and `show`."""

import asyncio
import contextlib
import importlib.util
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec import Raw, structs
from rich.text import Text

from onceward.agent import loop, options
from onceward.agent.options import Options
from onceward.cli.client import as_failure, connected, handling_signals
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import ledger_at, require_ledger
from onceward.cli.ui import output, screen, wording
from onceward.cli.ui.progress import Progress
from onceward.core.agent_run import AgentRun, AgentState, Due, ToolCall, Turn, call_key, reference
from onceward.core.text import masked, needs_extra, one_line, printable, timestamp
from onceward.ledger import Ledger
from onceward.ledger.database import Tx
from onceward.ledger.reports import attention
from onceward.ledger.runs import agent_runs
from onceward.library import context, own_tools
from onceward.library.client import LocalClient
from onceward.library.errors import OncewardError, OutcomeUnknown
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import LOCAL

Env = Mapping[str, str]


async def run(
    file: Path | None,
    location: str | None,
    goal: str,
    key: str | None,
    given: Mapping[str, Any],
    as_json: bool,
) -> Exit:
    async with _started(file, location) as (client, env):
        earlier = None
        if key is not None and key.isprintable():
            earlier = await client.ledger.read(
                agent_runs.by_key, client.session.origin.principal, key
            )
        chosen = options.choose(options.from_json(earlier.options) if earlier else None, given, env)
        goal = masked(goal, options.secrets_of(options.api_key(chosen, env)))
        begun = await context.begin(client, goal, key, chosen.as_json())
        return await _finish(client, begun, given, env, as_json)


async def resume(
    file: Path | None, location: str | None, name: str, given: Mapping[str, Any], as_json: bool
) -> Exit:
    await require_ledger(location)
    async with _started(file, location) as (client, env):
        return await _finish(client, await _find(client.ledger, name), given, env, as_json)


@contextlib.asynccontextmanager
async def _started(
    file: Path | None, location: str | None
) -> AsyncIterator[tuple[LocalClient, Env]]:
    if not all(map(importlib.util.find_spec, ("pydantic_ai", "openai", "anthropic"))):
        raise Failure(needs_extra("The agent", "agent"), Exit.USAGE)
    starting, env = connected(file, location, "agent"), dict(os.environ)
    # A server would inherit the keys, and a tool that prints its environment would store them.
    for variable in options.KEY_VARIABLES.values():
        os.environ.pop(variable, None)
    try:
        async with starting as client:
            yield client, env
    except OncewardError as fault:
        raise as_failure(fault) from None


async def _finish(
    client: LocalClient, run: AgentRun, given: Mapping[str, Any], env: Env, as_json: bool
) -> Exit:
    failure = None
    if run.state is not AgentState.FINISHED:
        chosen = options.choose(options.from_json(run.options), given, env)
        key = options.api_key(chosen, env)
        async with context.holding(client, run.id, chosen.as_json()) as run:
            failure = await _work(client, run, chosen, key)
    run, turns = await client.ledger.read(_story, run.id)
    if as_json:
        output.write_json(_fields(run, turns))
    elif run.state is AgentState.FINISHED:
        output.write(printable(turns[-1].text.replace("\r\n", "\n").rstrip()) + "\n")
    if failure and run.state is not AgentState.FINISHED:
        advice = f"To go on: onceward agent resume {wording.short(run.id)}"
        raise Failure(f"{str(failure).removesuffix('.')}. {advice}", failure.status)
    return Exit.OK


async def _work(client: LocalClient, run: AgentRun, chosen: Options, key: str) -> Failure | None:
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

    conversation = context.Context(client, run, chosen.context, announce, progress.show)
    async with model.connect(chosen, key, remark) as asked:
        driving = asyncio.create_task(
            loop.drive(client.ledger, run, conversation, chosen, asked.ask)
        )
        # A stopped run is meant to be resumed, so even Ctrl-C lets a sent write finish.
        with handling_signals(lambda _: driving.cancel()):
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


LISTED = 50

_COLOURS = {
    AgentState.IDLE: "dim",
    AgentState.RUNNING: "cyan",
    AgentState.WAITING: "magenta",
    AgentState.PAUSED: "bold yellow",
    AgentState.FINISHED: "green",
}


async def show(location: str | None, name: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        if name is None:
            runs = await ledger.read(agent_runs.latest, LOCAL, LISTED)
            _list([await ledger.read(_as_it_stands, run) for run in runs], as_json)
            return Exit.OK
        run, turns = await ledger.read(_story, (await _find(ledger, name)).id)
    if as_json:
        output.write_json(_fields(run, turns))
    else:
        _draw(run, turns)
    return Exit.OK


async def _find(ledger: Ledger, name: str) -> AgentRun:
    found = await ledger.read(agent_runs.find, LOCAL, printable(name))
    if not found:
        raise Failure(f"No agent run has the key or id {one_line(name, 60)!r}")
    if len(found) > 1:
        raise Failure(f"Several runs match {name!r}: {', '.join(run.id for run in found)}")
    return found[0]


def _story(tx: Tx, run_id: str) -> tuple[AgentRun, list[Turn]]:
    return _as_it_stands(tx, agent_runs.get(tx, run_id)), agent_runs.turns(tx, run_id)


def _as_it_stands(tx: Tx, run: AgentRun) -> AgentRun:
    """What it paused for may have been settled since, or its process may have died."""
    need = attention.of_agent_run(tx, run)
    return structs.replace(run, detail=need.detail) if need else run


def _summary(run: AgentRun) -> Fields:
    return {
        "id": run.id,
        "key": run.key,
        "state": run.state,
        "detail": run.detail,
        "goal": run.goal,
        "created_at": timestamp(run.created_at),
        "seconds": round(run.seconds, 3),
        "options": options.from_json(run.options),
    }


def _fields(run: AgentRun, turns: Sequence[Turn]) -> Fields:
    return {
        **_summary(run),
        "tokens": sum(turn.tokens for turn in turns),
        "roadmap": own_tools.roadmap_of(turns),
        "answer": turns[-1].text if run.state is AgentState.FINISHED else None,
        "turns": [
            {
                "text": turn.text,
                "calls": [
                    _call_fields(call, call_key(run.id, number, place))
                    for place, call in enumerate(turn.calls, 1)
                ],
            }
            for number, turn in enumerate(turns, 1)
        ],
    }


def _call_fields(call: ToolCall, key: str) -> Fields:
    arguments: Raw = own_tools.without_purpose(call.arguments)
    return {
        "key": key,
        "tool": call.tool,
        "purpose": own_tools.purpose_of(call),
        "arguments": arguments,
        "result": call.result,
        "is_error": call.is_error,
    }


def _heading(run: AgentRun) -> Text:
    state = Text(f"{run.state:8}", _COLOURS[run.state])
    return Text("  ").join([Text(wording.short(run.id), "dim"), state, Text(one_line(run.goal))])


def _list(runs: Sequence[AgentRun], as_json: bool) -> None:
    if as_json:
        for run in runs:
            output.write_json(_summary(run))
    elif runs:
        screen.draw(*(screen.fit(_heading(run), screen.row_width()) for run in runs), wrap=False)
    else:
        output.remark("There are no agent runs")


def _draw(run: AgentRun, turns: Sequence[Turn]) -> None:
    chosen, tokens = options.from_json(run.options), sum(turn.tokens for turn in turns)
    model = f"{chosen.provider}:{chosen.model}" if chosen else "A program's own loop"
    spent = f"{model}. Turns: {len(turns)}. Tokens: {tokens}. Time: {wording.duration(run.seconds)}"
    lines = [_heading(run), screen.text(spent, "dim")]
    if roadmap := own_tools.roadmap_of(turns):
        lines += [screen.heading("Roadmap"), screen.text(roadmap)]
    for number, turn in enumerate(turns, 1):
        lines.append(screen.heading(f"Turn {number}" if turn.calls else "Answer"))
        lines += [screen.text(turn.text)] if turn.text else []
        for place, call in enumerate(turn.calls, 1):
            lines += _call_lines(reference(number, place), call)
    if run.detail:
        lines.append(screen.text(f"\n{run.detail}", "yellow"))
    screen.draw(*lines)


def _call_lines(name: str, call: ToolCall) -> list[Text]:
    arguments = one_line(output.json_text(own_tools.without_purpose(call.arguments)), 200)
    lines = [Text.assemble((name, "dim"), " ", (call.tool, "bold"), " ", arguments)]
    if purpose := own_tools.purpose_of(call):
        lines.append(Text(f"    why: {one_line(purpose, 200)}"))
    if call.result is None:
        return [*lines, Text("    no result yet", "yellow")]
    label, style = ("error", "red") if call.is_error else ("result", "")
    return [*lines, Text(f"    {label}: {one_line(call.result, 200)}", style)]
