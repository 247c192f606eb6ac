"""`onceward ledger check` and `prune`."""

import contextlib

from onceward import config
from onceward.cli import output
from onceward.cli.exits import Exit
from onceward.cli.wording import counted
from onceward.core.text import one_line
from onceward.ledger import open_ledger, pruning
from onceward.ledger.whole import checking, copying


def check(location: str | None, as_json: bool) -> Exit:
    with copying.snapshot(config.ledger_location(location)) as ledger:
        problems = checking.problems(ledger)
    if as_json:
        output.write_json({"ok": not problems, "format": ledger.format, "problems": problems})
    elif not problems:
        output.write("The ledger is sound\n")
    else:
        for problem in problems:
            more = problem.count - len(problem.examples)
            lines = [*map(one_line, problem.examples), *[f"and {more:,} more"] * (more > 0)]
            output.write("\n  ".join([f"{problem.message}:", *lines]) + "\n")
    return Exit.FAILURE if problems else Exit.OK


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
