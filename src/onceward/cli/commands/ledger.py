"""`onceward ledger check`, `repair`, `prune`, `backup`, `export` and `import`."""

import contextlib
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from onceward import config
from onceward.cli import run_async
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import require_ledger
from onceward.cli.ui import output
from onceward.cli.ui.wording import counted
from onceward.config.locations import expand_home, is_ledger_named
from onceward.core.text import one_line
from onceward.ledger import nodes, open_ledger
from onceward.ledger.admin import checking, copying, export_file, files, pruning, repairing, tables
from onceward.ledger.admin.access import Access
from onceward.ledger.admin.copying import Summary


def check(location: str | None, as_json: bool) -> Exit:
    with copying.snapshot(config.ledger_location(location)) as ledger:
        problems = checking.problems(ledger)
    if as_json:
        output.write_json({"ok": not problems, "format": ledger.format, "problems": problems})
    else:
        _show(problems)
        if any(problem.rule in repairing.RULES for problem in problems):
            output.write("`onceward ledger repair` frees what is stuck\n")
    return Exit.FAILURE if problems else Exit.OK


def _show(problems: list[checking.Problem]) -> None:
    if not problems:
        output.write("The ledger is sound\n")
    for problem in problems:
        more = problem.count - len(problem.examples)
        lines = [*map(one_line, problem.examples), *[f"and {more:,} more"] * (more > 0)]
        output.write("\n  ".join([f"{problem.message}:", *lines]) + "\n")


def repair(location: str | None, as_json: bool) -> Exit:
    place = config.ledger_location(location)
    problems, repairs = _problems(place), []
    # A change to a damaged database, or to rows that cannot be read, could only do harm.
    if not any(problem.rule in repairing.UNSAFE_WITH for problem in problems):
        repairs = run_async(_repair(place))
        problems = _problems(place)
    if as_json:
        output.write_json({"ok": not problems, "repairs": repairs, "problems": problems})
    else:
        for each in repairs:
            output.write(one_line(f"{each.subject}: {each.action}") + "\n")
        if problems:
            output.write("What follows was not repaired\n")
        _show(problems)
    return Exit.FAILURE if problems else Exit.OK


def _problems(place: str) -> list[checking.Problem]:
    with copying.snapshot(place) as ledger:
        return checking.problems(ledger)


async def _repair(place: str) -> list[repairing.Repair]:
    async with contextlib.aclosing(await open_ledger(place, may_create=False)) as ledger:
        await nodes.reap(ledger)
        return await ledger.commit(repairing.repair, durable=True)


async def prune(location: str | None, age: float | None, is_dry_run: bool, as_json: bool) -> None:
    opening = open_ledger(config.ledger_location(location), may_create=False)
    async with contextlib.aclosing(await opening) as ledger:
        now = ledger.world.now()
        order = pruning.Order(None if age is None else now - age, is_dry_run)
        counts = await pruning.prune(ledger, order)
    if as_json:
        names = ("operations", "keys", "plan_runs", "agent_runs", "kept")
        output.write_json({"dry_run": is_dry_run, **{name: counts[name] for name in names}})
    else:
        output.write(
            f"{'Would remove' if is_dry_run else 'Removed'} "
            f"{counted(counts['operations'], 'operation')} with {counted(counts['keys'], 'key')}, "
            f"{counted(counts['plan_runs'], 'plan run')} and "
            f"{counted(counts['agent_runs'], 'agent run')}\n"
        )
        if counts["kept"]:
            kept = counted(counts["kept"], "old operation")
            output.write(f"{'Would keep' if is_dry_run else 'Kept'} {kept}: unsettled, or needed\n")
    if counts["keys"] or counts["plan_runs"] or counts["agent_runs"]:
        output.remark("A pruned key is no longer honoured: a call or a run with it runs again")


def backup(location: str | None, file: str, as_json: bool) -> None:
    if file == "-":
        raise Failure("A backup is a file. For a pipe, use `onceward ledger export -`", Exit.USAGE)
    path = _path(file)
    with _source(location) as source:
        summary = copying.create(str(path), copying.contents(source))
    _report("Backed up", summary, as_json)


def export(location: str | None, file: str, as_json: bool) -> None:
    path = None if file == "-" else _path(file)
    with _source(location) as source:
        summary, lines = copying.summarise(source), export_file.lines(copying.contents(source))
        if path is None:
            _pipe(lines)
        else:
            with files.new_file(path) as draft, draft.open("wb") as sink:
                sink.writelines(lines)
    if path is None:
        _warn_of_live_nodes(summary)
    else:
        _report("Exported", summary, as_json)


def import_(location: str | None, file: str, as_json: bool) -> None:
    _clean_up_on_signals()
    place = config.ledger_location(location)
    with _input(file) as source:
        contents = export_file.Reader(source, "stdin" if file == "-" else file).contents()
        if not is_ledger_named(location):
            Path(place).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        summary = copying.create(place, contents)
    _report("Imported", summary, as_json)


def _path(file: str) -> Path:
    if "://" in file:  # It is not shown, since it may hold a password.
        raise Failure("FILE must be a path. A database's URL goes with --ledger", Exit.USAGE)
    return Path(expand_home(file))


@contextlib.contextmanager
def _source(location: str | None) -> Iterator[Access]:
    """A snapshot to copy. Dead nodes are taken over first, or the copy would think them alive."""
    place = config.ledger_location(location)
    with copying.snapshot(place) as ledger:
        # Opening an older ledger as a node would migrate it, and a backup must not.
        may_have_dead = ledger.format == tables.latest_format() and ledger.count("nodes")
    if may_have_dead:
        run_async(require_ledger(place))
    _clean_up_on_signals()
    with copying.snapshot(place) as ledger:
        yield ledger


def _input(file: str) -> BinaryIO:
    try:
        return sys.stdin.buffer if file == "-" else _path(file).open("rb")
    except OSError as fault:
        raise Failure(f"Cannot read {file}: {fault.strerror}") from None


def _pipe(lines: Iterable[bytes]) -> None:
    if sys.stdout.isatty():
        raise Failure("An export is not for a terminal. Give a file, or a pipe", Exit.USAGE)
    try:
        with open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
            stdout.writelines(lines)
    except OSError as fault:  # Unlike a listing, half an export is a failure.
        raise Failure(f"Cannot write the export: {fault.strerror}") from None


def _clean_up_on_signals() -> None:
    """Turns signals into SystemExit, so that a half-written copy is removed."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: sys.exit(128 + received))


def _report(verb: str, summary: Summary, as_json: bool) -> None:
    if as_json:
        output.write_json(summary)
    else:
        output.write(
            f"{verb} {counted(summary.operations, 'operation')} "
            f"({summary.keys:,} with a key, {summary.unknown:,} unknown), "
            f"{counted(summary.plan_runs, 'plan run')} and "
            f"{counted(summary.agent_runs, 'agent run')}\n"
        )
    _warn_of_live_nodes(summary)


def _warn_of_live_nodes(summary: Summary) -> None:
    if summary.live_nodes:
        output.remark(
            f"The original was in use, by {counted(summary.live_nodes, 'node')}. The copy lacks "
            "later calls, and takes open writes for unknown. To move a ledger, stop its nodes first"
        )
