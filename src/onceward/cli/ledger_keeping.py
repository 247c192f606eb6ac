"""`onceward ledger check`, `repair` and `prune`."""

import contextlib

from onceward import config
from onceward.cli import output, serving
from onceward.cli.exits import Exit
from onceward.cli.wording import counted
from onceward.core.text import one_line
from onceward.ledger import nodes, open_ledger
from onceward.ledger.admin import checking, copying, pruning, repairing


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
        repairs = serving.run(_repair(place))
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
