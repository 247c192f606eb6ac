"""Draws for people. Every string becomes `Text` first, so none is ever read as markup."""

import sys

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from onceward.cli.ui import output, wording
from onceward.core.operation import Operation, State
from onceward.core.text import one_line, printable
from onceward.ledger.reports.reports import Report

_COLOURS = {
    State.QUEUED: "cyan",
    State.WAITING: "magenta",
    State.RUNNING: "cyan",
    State.SUCCEEDED: "green",
    State.FAILED: "red",
    State.ABORTED: "dim",
    State.UNKNOWN: "bold yellow",
}

console = Console(markup=False, emoji=False, highlight=False)


def draw(*parts: RenderableType, wrap: bool = True) -> None:
    """Each part on lines of its own. Without `wrap`, long lines are left to the terminal."""
    with console.capture() as capture:
        for part in parts:
            console.print(part, soft_wrap=not wrap)
    output.write("".join(f"{line.rstrip(' ')}\n" for line in capture.get().split("\n")[:-1]))


def text(words: str, style: str = "") -> Text:
    return Text(printable(words), style)


def heading(words: str) -> Text:
    return text(f"\n{words}", "bold")


def state(value: State) -> Text:
    return Text(value, _COLOURS[value])


def identity(operation: Operation) -> Text:
    return Text(wording.short(operation.id), "dim")


def call(report: Report) -> Text:
    arguments = report.payloads.get("arguments")
    shown = "" if arguments is None else one_line(output.json_text(arguments))
    return Text.assemble((wording.tool_name(report.operation), "bold"), " ", shown)


def row_width() -> int:
    """How long a row may be before it is cut. A pipe has no width, so it gets a generous one."""
    return console.width if sys.stdout and sys.stdout.isatty() else 200


def fit(cell: Text, width: int) -> Text:
    cell.truncate(width, overflow="ellipsis", pad=True)
    return cell


def table(*headers: str, folding: int) -> Table:
    """A table without rules. The last `folding` columns fold, so that nothing is cut off."""
    grid = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for number, header in enumerate(headers):
        grid.add_column(header, overflow="fold", no_wrap=number < len(headers) - folding)
    return grid
