"""An SDK server that uses onceward.EventStore: `resumable.py FOLDER OPTIONS`. Prints its port."""

import asyncio
import itertools
import json
import socket
import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.streamable_http import StreamableHTTPServerTransport

import onceward

folder, options = Path(sys.argv[1]), json.loads(sys.argv[2])
restored_session = options.pop("restored_session", None)
if options.pop("counted_ids", False):
    options["new_id"] = map("stream{}".format, itertools.count()).__next__
store = onceward.EventStore(folder / "events.db", **options)
server = MCPServer("resumable", log_level="ERROR")


@server.tool()
async def talk(
    ctx: Context, word: str, logs: int = 0, progress: int = 0, gate: str = "", hang_up: bool = False
) -> str:
    if hang_up:
        await ctx.close_sse_stream()
    while gate and not (folder / gate).exists():
        await asyncio.sleep(0.01)
    for number in range(logs):
        await ctx.info(f"{word} {number}")
    for number in range(progress):
        await ctx.report_progress(number)
    return word


@server.tool()
async def announce(ctx: Context) -> str:
    await ctx.session.send_tool_list_changed()
    return "announced"


async def main():
    if restored_session:  # As a host that keeps its own list of sessions would.
        app = StreamableHTTPServerTransport(restored_session, event_store=store)
        async with app.connect():
            await serve(app.handle_request, lifespan="off")
    else:
        await serve(server.streamable_http_app(event_store=store, retry_interval=20))


async def serve(app, **settings):
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(app, interface="asgi3", log_level="error", **settings)
    await uvicorn.Server(config).serve([listener])


asyncio.run(main())
