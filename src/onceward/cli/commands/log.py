"""`onceward log`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rich.text import Text

from onceward.cli.exits import Exit
from onceward.cli.opening import ledger_at
from onceward.cli.ui import output, screen, wording
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.database import Tx
from onceward.ledger.reports import fields, reports
from onceward.ledger.reports.reports import Report, Wanted

TABLE_ROWS = 50
POLL = 0.1
SEARCH_STEP = 5000  # Operations, from the newest back.
REMEMBERED = 50_000  # Operations whose last printed version is kept, so that it is not repeated.


async def log(
    location: str | None, wanted: Wanted, limit: int | None, follow: bool, as_json: bool
) -> Exit:
    rows = TABLE_ROWS if limit is None and not as_json else limit
    printer = _Printer(as_json)
    async with ledger_at(location) as ledger:
        changes = _Changes(ledger, wanted, await ledger.read(reports.last_signal))
        last = await ledger.read(reports.last_position)
        start, end = await ledger.read(reports.bounds, wanted)
        cut = None if rows is None else await _start_of_last(ledger, wanted, start, end, rows)
        if cut and limit is None:
            output.remark(f"These are the last {rows}. --limit shows more")
        async for page in _pages(ledger, wanted, cut or start, end):
            printer.print(page)
        if follow:
            async for page in changes.after(last):
                printer.print(page)
    if not (printer.has_printed or as_json or cut):
        output.remark(_none_found(wanted))
    return Exit.OK


def _none_found(wanted: Wanted) -> str:
    if wanted != Wanted(wanted.states):
        return "No operation matches"
    return f"No operation is {' or '.join(wanted.states) or 'in the ledger yet'}"


async def _pages(
    ledger: Ledger, wanted: Wanted, start: int, end: int, changed_since: float = 0
) -> AsyncIterator[list[Report]]:
    """Each page is its own short read, since printing it may wait on a full pipe for ever."""
    while start < end:
        page, start = await ledger.read(reports.page, wanted, start, end, changed_since)
        yield page


async def _start_of_last(
    ledger: Ledger, wanted: Wanted, start: int, end: int, count: int
) -> int | None:
    if wanted.phrase is None:
        return await ledger.read(reports.start_of_last, wanted, start, end, count)
    while end > start:
        floor = max(end - SEARCH_STEP, start)
        found = [it.position async for page in _pages(ledger, wanted, floor, end) for it in page]
        if len(found) > count:
            return found[-count - 1]
        end, count = floor, count - len(found)
    return None


class _Changes:
    """Operations as they are admitted or changed, by any node."""

    def __init__(self, ledger: Ledger, wanted: Wanted, signal: int) -> None:
        self._ledger, self._wanted, self._signal = ledger, wanted, signal
        self._began_at = ledger.world.now()

    async def after(self, position: int) -> AsyncIterator[list[Report]]:
        ledger, looked_at = self._ledger, self._began_at
        while True:
            await asyncio.sleep(POLL)
            output.check_reader()
            with contextlib.suppress(LedgerError):
                await nodes.reap(ledger)
            now = ledger.world.now()
            self._signal, touched = await ledger.read(reports.touched, self._signal)
            end = await ledger.read(reports.last_position)
            # Too far behind for the signals, so search by time. The extra second covers a change
            # that was stamped before the last look, and committed after it.
            if touched is None:
                since = max(looked_at - 1, self._began_at)
                async for page in _pages(ledger, self._wanted, 0, position, since):
                    yield page
            for operation_id in touched or ():
                yield await ledger.read(self._if_news, operation_id, position)
            async for page in _pages(ledger, self._wanted, position, end):
                yield page
            position, looked_at = end, now

    def _if_news(self, tx: Tx, operation_id: str, last: int) -> list[Report]:
        for position in tx.column("SELECT position FROM operations WHERE id = ?1", operation_id):
            return reports.page(
                tx, self._wanted, position - 1, min(position, last), self._began_at
            )[0]
        return []


class _Printer:
    """Columns have fixed widths, so that rows printed later still line up."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._printed: dict[str, int] = {}

    @property
    def has_printed(self) -> bool:
        return bool(self._printed)

    def print(self, page: list[Report]) -> None:
        is_first = not self.has_printed
        page = [report for report in page if self._note(report)]
        if self._as_json:
            for report in page:
                output.write_json(fields.of_report(report))
        elif page:
            header = [Text(name, "dim") for name in ("ID", "TIME", "STATE", "CALL", "RESULT")]
            rows = [header] * is_first + [_cells(report) for report in page]
            screen.draw(*map(_row, rows), wrap=False)

    def _note(self, report: Report) -> bool:
        """False if the operation was last printed as it stands now."""
        operation = report.operation
        before = self._printed.pop(operation.id, None)
        self._printed[operation.id] = operation.version
        if len(self._printed) > REMEMBERED:
            self._printed = dict(list(self._printed.items())[REMEMBERED // 2 :])
        return before != operation.version


def _cells(report: Report) -> list[Text]:
    operation = report.operation
    return [
        screen.identity(operation),
        Text(wording.clock(operation.created_at)),
        screen.state(operation.state),
        screen.call(report),
        screen.text(wording.outcome(report)),
    ]


def _row(cells: list[Text]) -> Text:
    rest = max(screen.row_width() - 33, 20)
    widths = (8, 8, 9, rest * 3 // 5, rest - rest * 3 // 5)
    return Text("  ").join(map(screen.fit, cells, widths))
