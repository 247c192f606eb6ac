"""`onceward plan list` and `show`."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from rich.text import Text

from onceward.cli import output, screen, wording
from onceward.cli.exits import Exit
from onceward.cli.opening import ledger_at
from onceward.core.text import one_line, timestamp
from onceward.ledger.runs import plan_runs
from onceward.plans import RunReport, RunState, StepReport, StepState, survey

LISTED = 50

_STYLES = {
    "running": "cyan",
    "undoing": "magenta",
    "undone": "magenta",
    "succeeded": "green",
    "failed": "red",
    "not undone": "bold red",
    "unknown": "bold yellow",
    "paused": "bold yellow",
}
_FILLS = {
    StepState.RUNNING: "#cfe8ff",
    StepState.SUCCEEDED: "#d3f0d3",
    StepState.FAILED: "#ffd6d6",
    StepState.NOT_UNDONE: "#ffd6d6",
    StepState.UNKNOWN: "#fff2b3",
    StepState.UNDOING: "#ead9ff",
    StepState.UNDONE: "#ead9ff",
}


async def list_runs(location: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        reports = list(map(survey.describe, await ledger.read(plan_runs.latest, None, LISTED)))
    if as_json:
        for report in reports:
            output.write_json({n: value for n, value in fields(report).items() if n != "steps"})
    elif not reports:
        output.remark("No plan has run yet")
    else:
        table = screen.table("RUN", "BEGAN", "STATE", "PLAN", "KEY", "", folding=3)
        for report in reports:
            words = (report.name, report.key or "", wording.with_short_ids(report.detail))
            cells = (screen.text(one_line(text, 200)) for text in words)
            began = wording.clock(report.created_at)
            table.add_row(wording.short(report.id), began, _state(report.state), *cells)
        screen.draw(table)
    return Exit.OK


async def show(location: str | None, name: str, as_mermaid: bool, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        report = await survey.report(ledger, (await survey.find(ledger, name)).id)
    if as_json:
        output.write_json(fields(report))
    elif as_mermaid:
        output.write("".join(f"{line}\n" for line in _mermaid(report.steps)))
    else:
        screen.draw(title(report))
        draw_steps(report.steps)
        for words in filter(None, (report.detail, next_step(report))):
            screen.draw(screen.text(wording.with_short_ids(words), "yellow"), wrap=False)
    return Exit.OK


def fields(report: RunReport) -> dict[str, Any]:
    times = {name: timestamp(getattr(report, name)) for name in ("created_at", "updated_at")}
    steps = [msgspec.structs.asdict(step) for step in report.steps]
    return {**msgspec.structs.asdict(report), **times, "steps": steps}


def title(report: RunReport) -> Text:
    name = screen.text(one_line(report.name), "bold")
    return Text.assemble((wording.short(report.id), "dim"), " ", name, " ", _state(report.state))


def next_step(report: RunReport) -> str:
    resume = f"onceward plan resume {wording.short(report.id)}"
    if report.blocker:
        return f"{wording.how_to_resolve(report.blocker)}, and then: {resume}"
    if report.stuck:
        return f"Put it right, then: {resume} --retry-undo|--skip-undo"
    if report.state in (RunState.RUNNING, RunState.UNDOING, RunState.PAUSED, RunState.STORED):
        return f"To go on with it, or follow it: {resume}"
    return ""


def draw_steps(steps: Sequence[StepReport]) -> None:
    screen.draw(Text("\n").join(rows(steps)), wrap=False)


def rows(steps: Sequence[StepReport]) -> Iterator[Text]:
    ids = max((len(step.id) for step in steps), default=0)
    tools = max((len(step.tool) for step in steps), default=0)
    width = screen.row_width()
    for step in steps:
        said = wording.with_short_ids(step.detail) or wording.result_text(step.result)
        row = Text.assemble(
            (f"{wording.short(step.operation or ''):8}  ", "dim"),
            (f"{step.state:10}  ", _STYLES.get(step.state, "dim")),
            (f"{step.id:{ids}}  ", "bold"),
            f"{one_line(step.tool):{tools}}  {one_line(said)}",
        )
        row.truncate(width, overflow="ellipsis")
        yield row


def _state(state: RunState) -> Text:
    return Text(state, _STYLES.get(state, "dim"))


def _mermaid(steps: Sequence[StepReport]) -> Iterator[str]:
    nodes = {step.id: f"s{number}" for number, step in enumerate(steps)}  # An id may be `end`.
    yield "flowchart TD"
    for step in steps:
        tool = "".join(c if c.isalnum() or c in "_-." else f"#{ord(c)};" for c in step.tool)
        yield f'    {nodes[step.id]}["{step.id}<br>{tool}<br>{step.state}"]'
        yield from (f"    {nodes[need]} --> {nodes[step.id]}" for need in step.needs)
        if step.state in _FILLS:
            yield f"    style {nodes[step.id]} fill:{_FILLS[step.state]},color:#000"
