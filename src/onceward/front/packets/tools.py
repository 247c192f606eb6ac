"""The tools that a caller of the packet API may see."""

import asyncio
from typing import Any

from msgspec import Struct

from onceward.core.contract import Refusal
from onceward.core.text import one_line
from onceward.engine import Engine, Target
from onceward.front.router import is_shown
from onceward.upstream.catalog import Catalog, Tool
from onceward.upstream.exchange import Origin, Unavailable

PATIENCE = 20.0  # For a server to start and list its tools, when only a document waits for it.

# Without a schema of its own, a tool may answer with any structured result, or with its content.
_ANY_RESULT = {"description": "The tool's structured result, or else the array of its content."}


class Endpoint(Struct, frozen=True):
    target: Target
    tool: Tool

    def schema(self, side: str) -> Any:
        return self.tool.fields.get(f"{side}Schema", _ANY_RESULT if side == "output" else {})


def target_named(engine: Engine, server: str) -> Target:
    if (target := engine.targets.get(server)) is None:
        raise Refusal("NOT_FOUND", f"There is no server named {one_line(server, 100)!r}")
    return target


async def catalog_of(target: Target, origin: Origin) -> Catalog:
    """Raises a Refusal if the server does not list its tools."""
    connection = target.server.connection(origin)
    try:
        await connection.prepare(origin.client)
    except Unavailable as fault:
        raise Refusal("SERVER_UNAVAILABLE", str(fault)) from None
    if (catalog := connection.current_catalog) is None or catalog.fault:
        cause = f": {catalog.fault.error_message}" if catalog and catalog.fault else ""
        raise Refusal("SERVER_UNAVAILABLE", f"Server {target.name} did not list its tools{cause}")
    return catalog


async def endpoints_of(target: Target, origin: Origin) -> list[Endpoint]:
    try:
        async with asyncio.timeout(PATIENCE):
            tools = (await catalog_of(target, origin)).tools.values()
    except TimeoutError:
        raise Refusal("SERVER_UNAVAILABLE", f"Server {target.name} has not started yet") from None
    return [Endpoint(target, tool) for tool in tools if may_see(target, tool, origin)]


def may_see(target: Target, tool: Tool, origin: Origin) -> bool:
    return is_shown(target, target.server.connection(origin), tool, origin.caller)


async def all_endpoints(engine: Engine, origin: Origin) -> list[Endpoint]:
    """A server that is down is left out."""

    async def listed(target: Target) -> list[Endpoint]:
        try:
            return await endpoints_of(target, origin)
        except Refusal:
            return []

    lists = await asyncio.gather(*map(listed, list(engine.targets.values())))
    return [endpoint for endpoints in lists for endpoint in endpoints]
