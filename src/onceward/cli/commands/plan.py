"""`onceward plan run`, `check`, `resume`, `cancel`, `list` and `show`."""

import contextlib
import itertools
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any

from msgspec import structs
from rich.console import Group
from rich.live import Live
from rich.text import Text

from onceward import config
from onceward.cli.client import handling_signals
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.opening import actor, ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.concurrency import Background
from onceward.config.loading import load_servers
from onceward.core.text import one_line, timestamp
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun
from onceward.node import Node, open_node
from onceward.plans import (
    PlanFile,
    RunReport,
    RunState,
    StepReport,
    StepState,
    inputs,
    queries,
)
from onceward.plans.checker import compile_plan


def _node(file: Path | None, location: str | None) -> contextlib.AbstractAsyncContextManager[Node]:
    """A node that serves no plans, so that a faulty configured plan does not stop the command."""
    settings = structs.replace(load_servers(file), plans=None)
    log_to_stderr(logging.WARNING)
    return open_node(settings, config.ledger_location(location), "plan")


@contextlib.asynccontextmanager
async def _node_for(name: str, file: Path | None, location: str | None) -> AsyncIterator[Node]:
    """The run of `onceward undo` may need a server that only a client's file names."""
    async with ledger_at(location) as ledger:
        run, secret = await queries.find(ledger, name), ledger.database.secret
    if run.is_undo:
        from onceward.cli import wrapped

        log_to_stderr(logging.WARNING)
        wanted = {binding.setup for binding in run.tools.values()}
        async with wrapped.connected_to(file, location, "plan", secret, wanted) as client:
            yield client.node
    else:
        async with _node(file, location) as node:
            yield node


def _texts(given: list[str]) -> dict[str, str]:
    texts = {}
    for pair in given:
        name, has_value, value = pair.partition("=")
        if not has_value and name not in os.environ:  # It may be a secret, so it is not shown.
            raise Failure("--input takes NAME=VALUE, or the NAME of a variable", Exit.USAGE)
        if name in texts:
            raise Failure(f"--input gives {one_line(name, 60)} twice", Exit.USAGE)
        texts[name] = value if has_value else os.environ[name]
    return texts


def _values(file: PlanFile, given: list[str]) -> dict[str, Any]:
    return inputs.from_text(compile_plan(file.data)[0], _texts(given)) if given else {}


async def check(
    settings: Path | None, location: str | None, path: Path, given: list[str], as_json: bool
) -> Exit:
    file = PlanFile(path)
    async with _node(settings, location) as node:
        plan = await node.plans.check(file, _values(file, given) or None)
    if as_json:
        output.write_json(file.data)
    else:
        count = len(plan.steps)
        output.write(f"{one_line(plan.name)}: {count} step{'s' * (count > 1)}, no faults\n")
    return Exit.OK


async def run(
    settings: Path | None,
    location: str | None,
    path: Path,
    key: str | None,
    given: list[str],
    as_json: bool,
) -> Exit:
    file = PlanFile(path)
    values = _values(file, given)
    async with _node(settings, location) as node:
        stored = await node.plans.store(file, values, key=key)
        return _judge(await _attend(node, stored, values, as_json), RunState.SUCCEEDED)


async def resume(
    settings: Path | None,
    location: str | None,
    name: str,
    skip_undo: bool | None,
    given: list[str],
    as_json: bool,
) -> Exit:
    async with _node_for(name, settings, location) as node:
        if skip_undo is not None:
            await node.plans.decide_undo(name, skip=skip_undo)
        stored = await queries.find(node.ledger, name)
        report = await _attend(node, stored, _texts(given), as_json)
    return _judge(report, RunState.SUCCEEDED)


async def cancel(
    settings: Path | None, location: str | None, name: str, given: list[str], as_json: bool
) -> Exit:
    async with _node_for(name, settings, location) as node:
        with Board(is_quiet=as_json) as board:
            report = await node.plans.cancel(name, actor(), _texts(given), on_step=board.note)
            board.close(report)
    if as_json:
        output.write_json(_fields(report))
    return _judge(report, RunState.CANCELLED)


async def _attend(node: Node, stored: PlanRun, secrets: dict[str, Any], as_json: bool) -> RunReport:
    report = await attend(node, stored, secrets, is_quiet=as_json)
    if as_json:
        output.write_json(_fields(report))
    return report


async def attend(
    node: Node, stored: PlanRun, secrets: dict[str, Any], *, is_quiet: bool
) -> RunReport:
    tasks = Background()

    def on_signal(number: int) -> None:
        if number == signal.SIGTERM:
            tasks.start(node.engine.drain())
            return
        what = "Stopping" if stored.is_undo else "Cancelling, and undoing what was done"
        output.remark(f"{what}. Ctrl-C again leaves it to resume")
        tasks.start(node.plans.stop(stored.id, f"Cancelled by {actor()}"))

    with handling_signals(on_signal, once=True), Board(is_quiet=is_quiet) as board:
        report = await node.plans.attend(stored, secrets, board.note)
        board.close(report)
    return report


def _judge(report: RunReport, wanted: RunState) -> Exit:
    if report.state is wanted:
        return Exit.OK
    parts = (f"Plan run {wording.short(report.id)}: {report.state}", report.detail)
    said = ". ".join(filter(None, (*parts, *_next_steps(report))))
    status = Exit.NEEDS_DECISION if report.state is RunState.PAUSED else Exit.FAILURE
    raise Failure(wording.with_short_ids(said), status)


LISTED = 50

_STYLES = {
    "running": "cyan",
    "undoing": "magenta",
    "undone": "magenta",
    "succeeded": "green",
    "failed": "red",
    "not undone": "bold red",
    "unknown": "bold yellow",
    "undo unknown": "bold yellow",
    "paused": "bold yellow",
    "interrupted": "bold yellow",
}
_FILLS = {
    StepState.RUNNING: "#cfe8ff",
    StepState.SUCCEEDED: "#d3f0d3",
    StepState.FAILED: "#ffd6d6",
    StepState.NOT_UNDONE: "#ffd6d6",
    StepState.UNKNOWN: "#fff2b3",
    StepState.UNDO_UNKNOWN: "#fff2b3",
    StepState.UNDOING: "#ead9ff",
    StepState.UNDONE: "#ead9ff",
}


async def list_runs(location: str | None, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        reports = await ledger.read(queries.latest, LISTED)
    if as_json:
        for report in reports:
            output.write_json({n: value for n, value in _fields(report).items() if n != "steps"})
    elif not reports:
        output.remark("No plan has run yet")
    else:
        table = screen.table("RUN", "BEGAN", "STATE", "PLAN", "KEY", "", folding=3)
        for report in reports:
            words = (report.name, report.key or "", wording.with_short_ids(report.detail))
            cells = (screen.text(one_line(text, 200)) for text in words)
            began = wording.clock(report.created_at)
            table.add_row(wording.short(report.id), began, _state(report), *cells)
        screen.draw(table)
    return Exit.OK


async def show(location: str | None, name: str, as_mermaid: bool, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        report = await queries.report(ledger, (await queries.find(ledger, name)).id)
    if as_json:
        output.write_json(_fields(report))
    elif as_mermaid:
        output.write("".join(f"{line}\n" for line in _mermaid(report.steps)))
    else:
        screen.draw(_title(report))
        _draw_steps(report)
        for words in filter(None, (report.detail, *_next_steps(report))):
            screen.draw(screen.text(wording.with_short_ids(words), "yellow"), wrap=False)
    return Exit.OK


def _fields(report: RunReport) -> dict[str, Any]:
    times = {name: timestamp(getattr(report, name)) for name in ("created_at", "updated_at")}
    steps = [structs.asdict(step) for step in report.steps]
    own = {name: it for name, it in structs.asdict(report).items() if name != "is_stopped"}
    return {**own, **times, "steps": steps, "need": report.need and report.need.need}


def _title(report: RunReport) -> Text:
    name = screen.text(one_line(report.name), "bold")
    return Text.assemble((wording.short(report.id), "dim"), " ", name, " ", _state(report))


def _next_steps(report: RunReport) -> list[str]:
    if report.need:
        return wording.choices(report.need.choices)
    resume = f"To go on with it, or follow it: onceward plan resume {wording.short(report.id)}"
    return [] if report.state in plan_runs.ENDED else [resume]


def _draw_steps(report: RunReport) -> None:
    screen.draw(Text("\n").join(_rows(report.steps, report.standing_of)), wrap=False)


def _rows(steps: Sequence[StepReport], standing: Callable[[StepReport], str]) -> Iterator[Text]:
    ids = max((len(step.id) for step in steps), default=0)
    tools = max((len(step.tool) for step in steps), default=0)
    width = screen.row_width()
    for step in steps:
        said = wording.with_short_ids(step.detail) or wording.result_text(step.result)
        row = Text.assemble(
            (f"{wording.short(step.operation or ''):8}  ", "dim"),
            (f"{standing(step):12}  ", _STYLES.get(step.state, "dim")),
            (f"{step.id:{ids}}  ", "bold"),
            f"{one_line(step.tool):{tools}}  {one_line(said)}",
        )
        row.truncate(width, overflow="ellipsis")
        yield row


def _state(report: RunReport) -> Text:
    return Text(report.standing, _STYLES.get(report.standing, "dim"))


def _mermaid(steps: Sequence[StepReport]) -> Iterator[str]:
    nodes = {step.id: f"s{number}" for number, step in enumerate(steps)}  # An id may be `end`.
    yield "flowchart TD"
    for step in steps:
        tool = "".join(c if c.isalnum() or c in "_-." else f"#{ord(c)};" for c in step.tool)
        yield f'    {nodes[step.id]}["{step.id}<br>{tool}<br>{step.state}"]'
        yield from (f"    {nodes[need]} --> {nodes[step.id]}" for need in step.needs)
        if step.state in _FILLS:
            yield f"    style {nodes[step.id]} fill:{_FILLS[step.state]},color:#000"


_PAST = (StepState.SUCCEEDED, StepState.SKIPPED)


class Board:
    """On a terminal, a table that is redrawn. Elsewhere, a line for each wait or fault."""

    def __init__(self, *, is_quiet: bool) -> None:
        self._is_quiet = is_quiet
        self._steps: dict[str, StepReport] = {}
        self._live: Live | None = None
        if screen.console.is_interactive and not is_quiet:
            self._live = Live(console=screen.console, get_renderable=self._draw, transient=True)

    def __enter__(self) -> "Board":
        if self._live:
            self._live.start()
            screen.console.show_cursor()  # Rich hides the cursor, and a kill would leave it hidden.
        return self

    def __exit__(
        self, kind: type | None, fault: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._live:
            self._live.stop()

    def note(self, step: StepReport) -> None:
        earlier, self._steps[step.id] = self._steps.get(step.id), step
        is_news = not earlier or (earlier.state, earlier.detail) != (step.state, step.detail)
        # That a step waits, perhaps for a person, must be seen even beside JSON.
        if is_news and not self._live and step.detail and step.state not in _PAST:
            output.remark(wording.with_short_ids(f"{step.id}: {step.state}: {step.detail}"))

    def close(self, report: RunReport) -> None:
        """Leaves the steps on the screen as they ended."""
        if self._live:
            self._live.stop()
        if not self._is_quiet:
            # The exit status must still report the run.
            with contextlib.suppress(output.ReaderLeft):
                _draw_steps(report)
                if report.state in (RunState.SUCCEEDED, RunState.CANCELLED):
                    screen.draw(_title(report))

    def _draw(self) -> Group:
        """As many steps as fit, from just before the first that is not over. Runs on a thread."""
        steps, room = list(self._steps.values()), max(screen.console.height - 2, 1)
        busy = (n for n, step in enumerate(steps) if step.state is StepState.UNDOING)
        ahead = (n for n, step in enumerate(steps) if step.state not in _PAST)
        first = next(itertools.chain(busy, ahead), len(steps))
        start = max(min(first - 2, len(steps) - room), 0)
        count = Text(f"{sum(step.state in _PAST for step in steps)} of {len(steps)} steps", "dim")
        return Group(*_rows(steps[start : start + room], lambda step: step.state), count)
