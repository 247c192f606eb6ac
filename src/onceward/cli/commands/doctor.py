"""`onceward doctor`."""

import collections
import contextlib
import logging

from msgspec import structs
from rich.text import Text

from onceward.cli.exits import Exit
from onceward.cli.logs import log_to_stderr
from onceward.cli.ui import output, screen
from onceward.core.text import one_line
from onceward.doctor.examination import Scope, examine
from onceward.doctor.findings import Finding, Level, Section
from onceward.upstream import trace

_COLOURS = {Level.OK: "green", Level.NOTE: "cyan", Level.WARNING: "yellow", Level.FAULT: "bold red"}
_INDENT = " " * 11


async def doctor(scope: Scope, as_json: bool, traced: bool) -> Exit:
    # The findings repeat what would be logged.
    log_to_stderr(logging.INFO if traced else logging.ERROR)
    counts: collections.Counter[Level] = collections.Counter()
    sections = examine(scope, trace.switch_on if traced else lambda _: None)
    async with contextlib.aclosing(sections):
        async for section in sections:
            counts.update(finding.level for finding in section.findings)
            (_write if as_json else _draw)(section)
    if not as_json:
        totals = [_count(counts[level], level) for level in (Level.FAULT, Level.WARNING)]
        screen.draw(Text(" and ".join(totals).capitalize() + ".", "bold"))
    return Exit.FAILURE if counts[Level.FAULT] else Exit.OK


def _write(section: Section) -> None:
    for finding in section.findings:
        output.write_json({"subject": section.subject, **structs.asdict(finding)})


def _draw(section: Section) -> None:
    lines = [line for finding in section.findings for line in _lines(finding)]
    # Unwrapped, so that a path or a command can be copied.
    screen.draw(Text(one_line(section.subject), "bold"), *lines, Text(), wrap=False)


def _lines(finding: Finding) -> list[Text]:
    level = f"  {finding.level:9}", _COLOURS[finding.level]
    lines = [Text.assemble(level, one_line(finding.cause, 4000))]
    if finding.tools:
        lines.append(Text(_INDENT + ", ".join(map(one_line, finding.tools))))
    if finding.fix:
        lines.append(Text.assemble((f"{_INDENT}Fix: ", "dim"), one_line(finding.fix, 4000)))
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
