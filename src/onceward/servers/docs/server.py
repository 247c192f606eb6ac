"""Speaks MCP: checks a call's arguments, waits for the index with progress, and answers."""

import json
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import anyio
import apsw
import jsonschema_rs
from anyio.to_thread import run_sync
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from onceward import __version__
from onceward.servers.docs.shelf import Backlog, Refusal, Shelf
from onceward.servers.docs.tools import TOOLS

Context = ServerRequestContext[Any]

_VALIDATORS = {
    name: jsonschema_rs.validator_for(tool.input_schema, mask="the value")
    for name, tool in TOOLS.items()
}


async def run(shelf: Shelf) -> None:
    server = Server(
        "onceward-docs",
        version=__version__,
        on_list_tools=_list_tools,
        on_call_tool=partial(_call_tool, shelf),
    )
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def _list_tools(context: Context, params: object) -> types.ListToolsResult:
    return types.ListToolsResult(tools=list(TOOLS.values()))


async def _call_tool(
    shelf: Shelf, context: Context, params: types.CallToolRequestParams
) -> types.CallToolResult:
    name, arguments = params.name, params.arguments or {}
    if name not in TOOLS:
        raise MCPError(types.INVALID_PARAMS, f"There is no tool {name[:100]!r}.")
    try:
        _check(name, arguments)
        await _wait(context, shelf.backlog if name == "query" else shelf.reading)
        answer = await run_sync(partial(getattr(shelf, name), **arguments))
    except Refusal as refusal:
        return types.CallToolResult(content=_text(str(refusal)), is_error=True)
    except apsw.Error as fault:
        return types.CallToolResult(content=_text(f"The index failed: {fault}."), is_error=True)
    text = json.dumps(answer, ensure_ascii=False)
    return types.CallToolResult(content=_text(text), structured_content=answer)


def _check(name: str, arguments: dict[str, Any]) -> None:
    faults = [
        f"{'.'.join(map(str, fault.instance_path)) or 'arguments'}: {fault.message}"[:300]
        for fault in islice(_VALIDATORS[name].iter_errors(arguments), 5)
    ]
    if faults:
        raise Refusal("\n".join(["Invalid arguments.", *faults]))


async def _wait(context: Context, backlog: Callable[[], Backlog | None]) -> None:
    """A cancel ends this wait, and the indexing goes on."""
    reported, next_report = -1, 0.0
    while work := await run_sync(backlog):
        if anyio.current_time() >= next_report:
            # Progress must rise, even while a download shows none.
            reported, next_report = max(work.done, reported + 1), anyio.current_time() + 0.5
            total = reported + work.left if work.left else None
            await context.session.report_progress(reported, total, work.message)
        await anyio.sleep(0.02)


def _text(text: str) -> list[types.ContentBlock]:
    return [types.TextContent(type="text", text=text)]
