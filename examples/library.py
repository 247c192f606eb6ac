"""Onceward as a library: a retry that pays once, a plan, and a model loop of your own.

Run it with `python examples/library.py`. It needs no network, and works in a temporary folder.
"""

import asyncio
import json
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import onceward

# The bank of `onceward demo`. It pays at once, and takes over a second to say so.
BANK = files("onceward.cli.commands.demo") / "bank.py"


async def retry_after_a_timeout(gateway: onceward.Gateway) -> None:
    rent = {"to": "alice", "amount": 100}
    try:
        async with asyncio.timeout(0.5):
            await gateway.call("bank__pay", rent, key="rent-march")
    except TimeoutError:
        print("Timed out. Trying again with the same key.")
    result = await gateway.call("bank__pay", rent, key="rent-march")
    print(result.text)

    try:
        await gateway.call("bank__pay", {"to": "alice", "amount": 999}, key="rent-march")
    except onceward.UsageError as error:
        print("Another payment under that key:", error.code)


async def run_a_plan(gateway: onceward.Gateway) -> None:
    payment = {"to": "bob", "amount": 20}
    plan = {"name": "bills", "steps": [{"id": "gas", "tool": "bank__pay", "arguments": payment}]}
    for _ in range(2):  # The second time, nothing is sent.
        run = await gateway.run_plan(plan, key="bills-march")
        print("The plan:", run.steps)


async def keep_your_own_loop(gateway: onceward.Gateway) -> None:
    async with gateway.context("Pay Carol 5 dollars", key="carol") as context:
        while prompt := await context.prompt():
            await context.record(ask_a_model(prompt))
        print("The model:", (await context.turns())[-1].text)


def ask_a_model(prompt: onceward.Prompt) -> onceward.Turn:
    """In place of a real model: one call, and then it reports the result."""
    if prompt.turns:
        return onceward.Turn(f"Done. {prompt.turns[-1].calls[0].result}")
    arguments = json.dumps({"to": "carol", "amount": 5})
    return onceward.Turn(calls=(onceward.ToolCall("call-1", "bank__pay", arguments),))


async def main(folder: Path) -> None:
    books, config = folder / "books.jsonl", folder / "servers.json"
    bank = {"command": sys.executable, "args": [str(BANK), str(books)]}
    config.write_text(json.dumps({"mcpServers": {"bank": bank}}))

    async with onceward.Gateway(config, ledger=folder / "ledger.db") as gateway:
        print("Tools:", [tool.name for tool in await gateway.tools()])
        await retry_after_a_timeout(gateway)
        await run_a_plan(gateway)
        await keep_your_own_loop(gateway)
    print("The bank paid:", [json.loads(line)["to"] for line in books.read_text().splitlines()])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))
