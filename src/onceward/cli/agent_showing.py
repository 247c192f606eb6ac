"""`onceward agent show`."""

from collections.abc import Sequence

from msgspec import Raw
from rich.text import Text

from onceward.agent import options
from onceward.cli import output, screen, wording
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import ledger_at
from onceward.core.agent_run import AgentRun, AgentState, ToolCall, Turn, call_key, reference
from onceward.core.text import one_line, printable, timestamp
from onceward.ledger import Ledger
from onceward.ledger.database import Tx
from onceward.ledger.runs import agent_runs
from onceward.library import own_tools
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import LOCAL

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
            _list(await ledger.read(agent_runs.latest, LOCAL, LISTED), as_json)
            return Exit.OK
        run, turns = await ledger.read(story, (await find(ledger, name)).id)
    if as_json:
        output.write_json(fields(run, turns))
    else:
        _draw(run, turns)
    return Exit.OK


async def find(ledger: Ledger, name: str) -> AgentRun:
    found = await ledger.read(agent_runs.find, LOCAL, printable(name))
    if not found:
        raise Failure(f"No agent run has the key or id {one_line(name, 60)!r}")
    if len(found) > 1:
        raise Failure(f"Several runs match {name!r}: {', '.join(run.id for run in found)}")
    return found[0]


def story(tx: Tx, run_id: str) -> tuple[AgentRun, list[Turn]]:
    return agent_runs.get(tx, run_id), agent_runs.turns(tx, run_id)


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


def fields(run: AgentRun, turns: Sequence[Turn]) -> Fields:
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
