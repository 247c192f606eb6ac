"""Offers the tools over MCP."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import anyio
import apsw
from mcp import MCPError, types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from pydantic import ValidationError

from onceward import __version__
from onceward.servers.code import answers, reading, renaming, requests
from onceward.servers.code.exact import LanguageServers
from onceward.servers.code.index import Index, Stale
from onceward.servers.code.resolving import Resolver
from onceward.servers.code.store import DAMAGE
from onceward.servers.code.symbols import Refused
from onceward.servers.root import OutsideRoot

_READS = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
_WRITES = types.ToolAnnotations(
    read_only_hint=False, destructive_hint=True, idempotent_hint=False, open_world_hint=False
)
_ATTEMPTS = 4
_PROGRESS_SECONDS = 0.25


class Tool(NamedTuple):
    run: Callable[[Resolver, Any], Awaitable[answers.Answer]]
    takes: type[requests.Paged]
    gives: type[answers.Answer]
    description: str
    hints: types.ToolAnnotations = _READS


_TOOLS = {
    tool.run.__name__: tool
    for tool in (
        Tool(
            reading.find_definition,
            requests.Lookup,
            answers.Definitions,
            "Where a symbol is defined. Give its name, or the position of a use to learn which "
            "definition that use means.",
        ),
        Tool(
            reading.find_references,
            requests.Lookup,
            answers.References,
            "Where a symbol is used, by name or by position. Comments and strings never match.",
        ),
        Tool(
            reading.callers,
            requests.Lookup,
            answers.Calls,
            "Each call of a function, method or class, with the function that makes it.",
        ),
        Tool(
            reading.search_symbols,
            requests.Search,
            answers.Definitions,
            "Definitions whose name holds some words, best first. For a name half remembered.",
        ),
        Tool(
            reading.outline,
            requests.Outline,
            answers.Definitions,
            "What a file defines, in order, with the lines of each definition.",
        ),
        Tool(
            reading.read_symbol,
            requests.Read,
            answers.Passages,
            "The source of a function, class or other symbol, without the rest of its file.",
        ),
        Tool(
            renaming.rename_symbol,
            requests.Rename,
            answers.Renamed,
            "Renames a symbol everywhere, if its language has a language server. The first call "
            "only shows the diff. Repeat it with `confirm` to apply that diff.",
            _WRITES,
        ),
    )
}


async def run(index: Index, servers: LanguageServers) -> None:
    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if not (tool := _TOOLS.get(params.name)):
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")
        async with anyio.create_task_group() as group:
            group.start_soon(_show_progress, context, index)
            result = await _call(tool, params.arguments or {}, index, servers)
            group.cancel_scope.cancel()
        return result

    server = Server(
        "onceward-code", version=__version__, on_list_tools=_list_tools, on_call_tool=call_tool
    )
    try:
        async with stdio_server() as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())
    finally:
        await servers.close()


async def _list_tools(*_: object) -> types.ListToolsResult:
    tools = [
        types.Tool(
            name=name,
            description=tool.description,
            input_schema=tool.takes.model_json_schema(),
            output_schema=tool.gives.model_json_schema(),
            annotations=tool.hints,
        )
        for name, tool in _TOOLS.items()
    ]
    return types.ListToolsResult(tools=tools)


async def _call(
    tool: Tool, arguments: dict[str, Any], index: Index, servers: LanguageServers
) -> types.CallToolResult:
    try:
        asked = tool.takes.model_validate(arguments)
    except ValidationError as fault:
        errors = fault.errors()[:10]
        return _error("; ".join(f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in errors))
    for _ in range(_ATTEMPTS):
        while not index.settled.is_set():
            await asyncio.sleep(0.01)
        if index.fault:
            return _error(f"The index cannot be kept: {index.fault}")
        try:
            answer = await tool.run(Resolver(index, servers), asked)
        except Stale:
            await asyncio.to_thread(index.scan)
        except DAMAGE:
            await asyncio.to_thread(index.rebuild)
        except apsw.Error as fault:
            return _error(f"The index cannot be kept: {fault}")
        except (Refused, OutsideRoot) as refusal:
            return _error(str(refusal))
        else:
            answer.skipped = index.skipped()
            content = types.TextContent(text=answer.text())
            return types.CallToolResult(content=[content], structured_content=answer.model_dump())
    return _error("The files keep changing. Try again.")


def _error(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=message[:4000])], is_error=True)


async def _show_progress(context: ServerRequestContext[Any], index: Index) -> None:
    """Progress must grow, and a call has several stages, so it counts the seconds."""
    began = time.monotonic()
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            done, total = index.progress
            message = f"Indexed {done:,} of {total:,} files" if total else "Searching"
            await context.session.report_progress(round(time.monotonic() - began, 2), None, message)
