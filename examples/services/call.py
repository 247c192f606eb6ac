"""Calls both services with the official MCP client. Start them first: each file says how."""

import asyncio
import os
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

CONFIG = Path(__file__).with_name("onceward.toml")


async def main():
    serve = ["-m", "onceward", "serve", "--config", str(CONFIG)]
    gateway = StdioServerParameters(command=sys.executable, args=serve, env=dict(os.environ))
    async with Client(gateway) as client:
        stock = await client.call_tool("stock__count", {"item": "lamp"})
        print("lamps:", stock.structured_content["count"])
        for _ in range(2):  # The key makes the second call a replay of the first.
            charge = {"account": "shop", "amount": 30}
            paid = await client.call_tool("billing__charge", charge, meta={"onceward/key": "lamp"})
            print("balance:", paid.structured_content["balance"])


asyncio.run(main())
