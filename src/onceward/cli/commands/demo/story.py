"""Runs the payments, and tells what happens as it happens."""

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
from onceward.cli.ui import screen
from onceward.engine.results import OPERATION

TIMEOUT = 0.6
AMOUNT = 100
PAYMENT = {"to": "Alice", "amount": AMOUNT, "memo": "rent"}
REWORDED = {**PAYMENT, "memo": "May rent"}


async def demo() -> Exit:
    opening = f"An agent pays Alice ${AMOUNT}. The bank is slow, so it times out and tries again."
    screen.draw(Text(opening, "bold"))
    with tempfile.TemporaryDirectory(prefix="onceward-demo-") as name:
        folder = Path(name)
        settings = folder / "onceward.toml"  # It also keeps the user's own out of it.
        settings.write_text('guard = "careful"')  # As for any client that a model drives.
        wrap = [sys.executable, "-m", "onceward", "wrap", "--name", "bank"]
        wrap += ["--config", str(settings), "--ledger"]
        counts = [
            await _pay_with_a_retry(title, prefix, folder / f"{number}.jsonl", retry)
            for number, (title, prefix, retry) in enumerate(
                [
                    ("Without Onceward", [], PAYMENT),
                    ("With Onceward", [*wrap, str(folder / "1.db"), "--"], PAYMENT),
                    ("And if it rewords the retry", [*wrap, str(folder / "2.db"), "--"], REWORDED),
                ]
            )
        ]
    if counts != [2, 1, 1]:
        raise Failure(f"The bank should have counted [2, 1, 1], but counted {counts}")
    change = Text.assemble(
        "The only change: ", ("onceward wrap --", "bold cyan"), " python bank.py"
    )
    screen.draw("", change)
    return Exit.OK


async def _pay_with_a_retry(title: str, prefix: Sequence[str], books: Path, retry: object) -> int:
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
        if retry == PAYMENT:
            tell("agent", f"pay {json.dumps(PAYMENT)}")
        try:
            result = await client.request("tools/call", call, TIMEOUT)
        except TimeoutError:
            again = "Trying again" if retry == PAYMENT else f"Again, as {REWORDED['memo']!r}"
            tell("agent", f"Timed out. Did it go through? {again}", "yellow")
            result = await client.request("tools/call", {**call, "arguments": retry})
        tag = result.get("_meta", {}).get(OPERATION, {})
        if tag.get("replayed"):
            tell("onceward", "That call was already sent. Here is its answer", "cyan")
        if code := tag.get("code"):
            tell("onceward", f"{code}: not sent. It is told of its first call", "cyan")
        else:
            tell("bank", result["content"][-1]["text"])
    return _draw_books(books)


def _draw_books(books: Path) -> int:
    amounts = [json.loads(line)["amount"] for line in books.read_text().splitlines()]
    count = f"{len(amounts)} payment{'s' * (len(amounts) != 1)}, ${sum(amounts)}"
    colour = "green" if len(amounts) == 1 else "red"
    screen.draw(Text.assemble("  The bank's own books: ", (count, f"bold {colour}")))
    return len(amounts)
