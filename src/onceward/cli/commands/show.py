"""`onceward show`."""

from collections.abc import Sequence
from datetime import datetime

from rich.text import Text

from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.core.needs import Need
from onceward.core.operation import Operation
from onceward.engine import decisions
from onceward.ledger import Ledger
from onceward.ledger.database import Tx
from onceward.ledger.operations import undos
from onceward.ledger.operations.records import KEPT_ERROR, RECOVERED_RESULT
from onceward.ledger.reports import attention, fields, reports
from onceward.ledger.reports.reports import Attempt, Entry, Report

Story = tuple[Report, list[Entry], list[Attempt]]
_PAYLOADS = (
    "arguments",
    undos.BEFORE,
    "result",
    "error",
    RECOVERED_RESULT,
    KEPT_ERROR,
    "late result",
    "late error",
)


async def show(location: str | None, part: str, as_json: bool) -> Exit:
    async with ledger_at(location) as ledger:
        report, history, attempts = await story(ledger, await decisions.find(ledger, part))
    if as_json:
        output.write_json(fields.of_story(report, history, attempts))
        return Exit.OK
    _draw_facts(report, history)
    for kind in _PAYLOADS:
        draw_payload(report, kind)
    _draw_attempts(attempts)
    _draw_history(history)
    if advice := next_step(report.operation):
        screen.draw("", screen.text(advice, "yellow"))
    return Exit.OK


async def story(ledger: Ledger, operation: Operation) -> Story:
    def read(tx: Tx) -> Story:
        if (report := reports.with_undo(tx, operation.id)) is None:
            raise Failure(f"Operation {operation.id} has just passed its retention")
        return report, *reports.history(tx, operation.id)

    return await ledger.read(read)


def next_step(operation: Operation) -> str | None:
    if (item := attention.of_operation(operation)) is None:
        return None
    first = item.detail if item.need is Need.APPROVAL else "Check whether it happened"
    return "\n".join(filter(None, [first, *wording.choices(item.choices)]))


def draw_payload(report: Report, kind: str) -> None:
    """Whole and as it was stored: never cut, wrapped or rounded."""
    operation, body = report.operation, report.payloads.get(kind)
    title = kind.capitalize() + " (some are redacted)" * (
        kind == "arguments" and operation.redacted
    )
    if body is not None:
        shown = output.json_text(body)
        if len(shown) > screen.console.width - 2:
            shown = output.json_text(body, indent=2)
    elif kind == "arguments" or (
        kind == "result" and operation.answered and "error" not in report.payloads
    ):
        shown = "(no longer stored)"
    else:
        return
    screen.draw(screen.heading(title))
    output.write("  " + shown.replace("\n", "\n  ") + "\n")


def _draw_facts(report: Report, history: Sequence[Entry]) -> None:
    operation, undo = report.operation, report.undo
    code = f" ({operation.code})" if operation.code else ""
    began = datetime.fromtimestamp(operation.created_at).astimezone()
    facts = [
        ("Operation", Text(operation.id)),
        ("State", Text.assemble(screen.state(operation.state), code)),
        *(("Conflict", screen.text(e.reason, "bold red")) for e in history if e.conflict),
        ("Tool", screen.text(f"{wording.tool_name(operation)} ({operation.shown_effect})")),
        ("Called", screen.text(f"{began:%Y-%m-%d %H:%M:%S %Z} by {operation.principal}")),
        ("Key", screen.text(operation.key or "")),
        ("Conversation", screen.text(operation.conversation or "")),
        ("Source", screen.text(operation.source or "")),
        ("Undoes", Text(operation.undoes or "")),
        ("Undo", Text.assemble(f"{undo.id} ", screen.state(undo.state)) if undo else Text()),
        ("Locks", screen.text(", ".join(lock.label for lock in operation.locks))),
        ("After", screen.text(", ".join(operation.after))),
    ]
    table = screen.table("", "", folding=1)
    for name, value in facts:
        if value:
            table.add_row(Text(name, "bold"), value)
    screen.draw(table)


def _draw_attempts(attempts: Sequence[Attempt]) -> None:
    screen.draw(screen.heading("Attempts"))
    table = screen.table("", "", "", folding=1)
    for attempt in attempts:
        ending = "no answer yet"
        if attempt.ended_at is not None:
            took = wording.duration(attempt.ended_at - attempt.began_at)
            ending = f"{attempt.result}, after {took}"
        table.add_row(f"  {_time(attempt.began_at)}", f"#{attempt.number}", ending)
    screen.draw(table if attempts else "  None: it was not sent")


def _draw_history(history: Sequence[Entry]) -> None:
    table = screen.table("", "", "", "", folding=2)
    for entry in history:
        table.add_row(
            f"  {_time(entry.at)}",
            screen.state(entry.state),
            screen.text(entry.actor, "dim"),
            screen.text(entry.reason, "bold red" if entry.conflict else ""),
        )
    screen.draw(screen.heading("History"), table)


def _time(time: float) -> str:
    return f"{wording.clock(time):8}"
