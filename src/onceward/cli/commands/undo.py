"""`onceward undo`."""

import logging
from pathlib import Path

from rich.text import Text

from onceward.cli import wrapped
from onceward.cli.commands.plan import attend
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.opening import ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.cli.ui.asking import agrees
from onceward.core.operation import State
from onceward.core.text import one_line
from onceward.node import Node
from onceward.plans import undoing
from onceward.plans.undoing import Preview, Selection, Verdict

_STYLES = {
    Verdict.UNDO: "cyan",
    Verdict.UNDONE: "green",
    Verdict.NOTHING: "dim",
    Verdict.CANNOT: "red",
}


async def undo(
    file: Path | None,
    location: str | None,
    selection: Selection,
    *,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> Exit:
    log_to_stderr(logging.WARNING)
    async with ledger_at(location) as ledger:
        writes, secret = await undoing.select(ledger, selection), ledger.database.secret
        wanted = await undoing.servers_of(ledger, writes)
    async with wrapped.connected_to(file, location, "undo", secret, wanted) as client:
        entries = await undoing.preview(client.ledger, client.engine.backends, writes)
        is_done = bool(entries) and all(it.verdict is Verdict.UNDONE for it in entries)
        if not dry_run and undoing.has_work(entries):
            if not as_json:
                draw(entries)
            count = wording.counted(sum(it.verdict is Verdict.UNDO for it in entries), "write")
            if not (yes or agrees(f"Undo {count}?")):
                raise Failure("Nothing was undone")
            entries = await run(client.node, entries)
            if not as_json:
                screen.draw("")
    if as_json:
        for entry in entries:
            output.write_json(undoing.as_fields(entry))
    else:
        draw(entries)
        if is_done:
            output.remark("Each of these was undone already, so nothing is sent")
    return judge(entries, is_preview=dry_run)


async def run(node: Node, entries: Preview) -> Preview:
    stored = await node.plans.store_undo(entries)
    report = await attend(node, stored, {}, is_quiet=True)
    return await node.ledger.read(undoing.after, entries, report)


def draw(entries: Preview) -> None:
    for entry in entries:
        write, said = entry.operation, wording.with_short_ids(entry.reason)
        if entry.verdict is Verdict.UNDO and entry.call:
            call = one_line(f"{entry.call.tool} {output.json_text(entry.call.arguments)}", 300)
            said = ". ".join(filter(None, [call, said]))
        verdict = Text(f"{entry.verdict:15}", _STYLES.get(entry.verdict, "yellow"))
        cells = screen.identity(write), verdict, screen.text(wording.tool_name(write), "bold")
        screen.draw(Text("  ").join([*cells, screen.text(one_line(said, 1000))]), wrap=False)
    if not entries:
        output.remark("There is no write to undo")


def judge(entries: Preview, *, is_preview: bool) -> Exit:
    by_verdict = {entry.verdict: entry.operation for entry in entries}
    if unsettled := by_verdict.get(Verdict.UNSETTLED):
        is_unknown = unsettled.state is State.UNKNOWN
        advice = wording.how_to_resolve(unsettled.id) if is_unknown else "See: onceward status"
        raise Failure(
            f"Nothing more is undone until that is settled. {advice}", Exit.NEEDS_DECISION
        )
    if Verdict.STOPS in by_verdict:
        cause = "It stops rather than overwrite a later change. Name the others by id to undo them"
        raise Failure(cause, Exit.NEEDS_DECISION)
    left = sum(entry.verdict in (Verdict.CANNOT, Verdict.LEFT) for entry in entries)
    if left and not is_preview:
        raise Failure(f"Not undone: {wording.counted(left, 'write')}")
    return Exit.OK
