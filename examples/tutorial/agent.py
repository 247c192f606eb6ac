"""Stands in for an agent: it starts the server that mcp.json names, and pays one invoice.

python agent.py INVOICE AMOUNT
"""

import asyncio
import json
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters


async def tell(progress: float, total: float | None, message: str | None) -> None:
    print(message, flush=True)


async def main(invoice: str, amount: str) -> None:
    entry = json.loads(Path("mcp.json").read_text())["mcpServers"]["bank"]
    server = StdioServerParameters(
        command=entry["command"], args=entry["args"], env=dict(os.environ)
    )
    async with Client(server) as client:
        payment = {"invoice": invoice, "amount": int(amount)}
        result = await client.call_tool("pay", payment, progress_callback=tell)
    print(*(getattr(block, "text", "") for block in result.content), sep="\n")


asyncio.run(main(*sys.argv[1:]))
