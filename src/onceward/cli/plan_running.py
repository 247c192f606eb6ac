"""`onceward plan run`, `check`, `resume` and `cancel`."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

from onceward import config
from onceward.cli import output, plan_showing, wording
from onceward.cli.deciding import actor
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.opening import require_ledger
from onceward.cli.plan_board import Board
from onceward.cli.serving import load_servers
from onceward.concurrency import Background
from onceward.core.text import one_line
from onceward.engine import Engine
from onceward.front.mcp.merged import Merged
from onceward.ledger import open_ledger
from onceward.ledger.runs.plan_runs import PlanRun
from onceward.plans import PlanFile, Plans, RunReport, RunState, inputs, survey
from onceward.plans.checker import compile_plan


@contextlib.asynccontextmanager
async def _node(file: Path | None, location: str | None) -> AsyncIterator[tuple[Engine, Plans]]:
    settings, helpers = load_servers(file), Background()
    log_to_stderr(logging.WARNING)
    async with (
        contextlib.aclosing(await open_ledger(config.ledger_location(location))) as ledger,
        Engine(settings, ledger, "plan").running() as engine,
        contextlib.aclosing(Plans(engine, Merged([*engine.backends.values()], helpers))) as plans,
    ):
        yield engine, plans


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
    async with _node(settings, location) as (_, plans):
        plan = await plans.check(file, _values(file, given) or None)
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
    async with _node(settings, location) as (engine, plans):
        stored = await plans.store(file, values, key=key)
        return _judge(await _attend(engine, plans, stored, values, as_json), RunState.SUCCEEDED)


async def resume(
    settings: Path | None,
    location: str | None,
    name: str,
    skip_undo: bool | None,
    given: list[str],
    as_json: bool,
) -> Exit:
    await require_ledger(location)
    async with _node(settings, location) as (engine, plans):
        if skip_undo is not None:
            await plans.decide_undo(name, skip=skip_undo)
        stored = await survey.find(engine.ledger, name)
        report = await _attend(engine, plans, stored, _texts(given), as_json)
    return _judge(report, RunState.SUCCEEDED)


async def cancel(
    settings: Path | None, location: str | None, name: str, given: list[str], as_json: bool
) -> Exit:
    await require_ledger(location)
    async with _node(settings, location) as (_, plans):
        with Board(is_quiet=as_json) as board:
            report = await plans.cancel(name, actor(), _texts(given), on_step=board.note)
            board.close(report)
    if as_json:
        output.write_json(plan_showing.fields(report))
    return _judge(report, RunState.CANCELLED)


async def _attend(
    engine: Engine, plans: Plans, stored: PlanRun, secrets: dict[str, Any], as_json: bool
) -> RunReport:
    def on_signal(number: int) -> Coroutine[Any, Any, None]:
        if number == signal.SIGTERM:
            return engine.drain()
        output.remark("Cancelling, and undoing what was done. Ctrl-C again leaves it to resume")
        return plans.stop(stored.id, f"Cancelled by {actor()}")

    with _first_signal(on_signal), Board(is_quiet=as_json) as board:
        report = await plans.attend(stored, secrets, board.note)
        board.close(report)
    if as_json:
        output.write_json(plan_showing.fields(report))
    return report


@contextlib.contextmanager
def _first_signal(handle: Callable[[int], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """A second one ends the process at once, which a run is built to survive."""
    loop, tasks, numbers = asyncio.get_running_loop(), Background(), (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def on_signal(number: int, _frame: object) -> None:
        restore()
        loop.call_soon_threadsafe(lambda: tasks.start(handle(number)))

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()


def _judge(report: RunReport, wanted: RunState) -> Exit:
    if report.state is wanted:
        return Exit.OK
    parts = (f"Plan run {wording.short(report.id)}: {report.state}", report.detail)
    said = ". ".join(filter(None, (*parts, plan_showing.next_step(report))))
    status = Exit.NEEDS_DECISION if report.state is RunState.PAUSED else Exit.FAILURE
    raise Failure(wording.with_short_ids(said), status)
