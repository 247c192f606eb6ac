"""Runs the two payments, and tells what happens as it happens."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rich.text import Text

from onceward.cli.commands.demo import bank
from onceward.cli.commands.demo.client import connected
from onceward.cli.exits import Exit, Failure
from onceward.cli.opening import ledger_at
from onceward.cli.ui import screen
from onceward.engine.results import OPERATION
from onceward.ledger.reports import reports

TIMEOUT = 0.6
AMOUNT = 100
PAYMENT = {"to": "Alice", "amount": AMOUNT}


async def demo() -> Exit:
    screen.draw(
        Text(f"An agent pays Alice ${AMOUNT}. The bank is slow, so the call times out,", "bold"),
        Text("and the agent does what agents do: it tries again.", "bold"),
    )
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as name:
        folder = Path(name)
        ledger, settings = folder / "ledger.db", folder / "empty.toml"
        settings.touch()  # Keeps the user's own configuration out of it.
        wrap = [sys.executable, "-m", "onceward", "wrap", "--name", "bank"]
        wrap += ["--ledger", str(ledger), "--config", str(settings), "--"]
        without = await _pay_with_a_retry("Without Onceward", [], folder / "without.jsonl")
        through = await _pay_with_a_retry("With Onceward", wrap, folder / "with.jsonl")
        await _draw_ledger(ledger)
    if (without, through) != (2, 1):
        raise Failure(f"The bank should have counted 2 and 1, but counted {without} and {through}")
    screen.draw(
        "",
        "The same client and the same server, both real. The only change:",
        Text.assemble("  ", ("onceward wrap --", "bold cyan"), " python bank.py"),
    )
    return Exit.OK


async def _pay_with_a_retry(title: str, prefix: Sequence[str], books: Path) -> int:
    """Gives the number of payments that the bank itself wrote down."""

    def tell(who: str, what: str, style: str = "") -> None:
        when = f"  {time.monotonic() - began_at:3.1f} s  {who:9}"
        screen.draw(Text.assemble((when, "dim"), screen.text(what, style)))

    screen.draw(screen.heading(title))
    books.touch()
    call = {"name": "pay", "arguments": PAYMENT}
    command = [*prefix, sys.executable, "-I", bank.__file__, str(books)]
    async with connected(command, books.parent) as client:
        began_at = time.monotonic()
        tell("agent", f"pay {json.dumps(PAYMENT)}")
        try:
            result = await client.request("tools/call", call, TIMEOUT)
        except TimeoutError:
            tell("agent", "Timed out. Did it go through? Trying again", "yellow")
            result = await client.request("tools/call", call)
        if result.get("_meta", {}).get(OPERATION, {}).get("replayed"):
            tell("onceward", "That call was already sent. Here is its answer", "cyan")
        tell("bank", result["content"][-1]["text"])
    return _draw_books(books)


def _draw_books(books: Path) -> int:
    amounts = [json.loads(line)["amount"] for line in books.read_text().splitlines()]
    count = f"{len(amounts)} payment{'s' * (len(amounts) != 1)}, ${sum(amounts)}"
    colour = "green" if len(amounts) == 1 else "red"
    screen.draw(Text.assemble("  The bank's own books: ", (count, f"bold {colour}")))
    return len(amounts)


async def _draw_ledger(location: Path) -> None:
    async with ledger_at(str(location)) as ledger:
        end = await ledger.read(reports.last_position)
        page, _ = await ledger.read(reports.page, reports.Wanted(), 0, end)
    screen.draw(screen.heading("And it is on record"))
    for report in page:
        operation = report.operation
        sent = f"sent {operation.attempts} time{'s' * (operation.attempts != 1)}"
        cells = screen.identity(operation), screen.state(operation.state), screen.call(report)
        screen.draw(Text("  ").join([Text(), *cells, Text(sent)]))
