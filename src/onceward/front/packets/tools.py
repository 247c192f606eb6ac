"""The tools that a caller of the packet API may see."""

import asyncio
from typing import Any

from msgspec import Struct

from onceward.core.contract import Refusal
from onceward.core.text import one_line
from onceward.engine import Backend, Engine
from onceward.front.mcp.router import is_shown
from onceward.upstream.catalog import Catalog, Tool
from onceward.upstream.exchange import Origin, Unavailable

LISTING_TIMEOUT = (
    20.0  # For a server to start and list its tools, when only a document waits for it.
)

# Without a schema of its own, a tool may answer with any structured result, or with its content.
_ANY_RESULT = {"description": "The tool's structured result, or else the array of its content."}


class Endpoint(Struct, frozen=True):
    backend: Backend
    tool: Tool

    def schema(self, side: str) -> Any:
        return self.tool.fields.get(f"{side}Schema", _ANY_RESULT if side == "output" else {})


def backend_named(engine: Engine, server: str) -> Backend:
    if (backend := engine.backends.get(server)) is None:
        raise Refusal("NOT_FOUND", f"There is no server named {one_line(server, 100)!r}")
    return backend


async def catalog_of(backend: Backend, origin: Origin) -> Catalog:
    """Raises a Refusal if the server does not list its tools."""
    connection = backend.server.connection(origin)
    try:
        await connection.prepare(origin.client)
    except Unavailable as fault:
        raise Refusal("SERVER_UNAVAILABLE", str(fault)) from None
    if (catalog := connection.current_catalog) is None or catalog.fault:
        cause = f": {catalog.fault.error_message}" if catalog and catalog.fault else ""
        raise Refusal("SERVER_UNAVAILABLE", f"Server {backend.name} did not list its tools{cause}")
    return catalog


async def endpoints_of(backend: Backend, origin: Origin) -> list[Endpoint]:
    try:
        async with asyncio.timeout(LISTING_TIMEOUT):
            tools = (await catalog_of(backend, origin)).tools.values()
    except TimeoutError:
        raise Refusal("SERVER_UNAVAILABLE", f"Server {backend.name} has not started yet") from None
    return [Endpoint(backend, tool) for tool in tools if may_see(backend, tool, origin)]


def may_see(backend: Backend, tool: Tool, origin: Origin) -> bool:
    return is_shown(backend, backend.server.connection(origin), tool, origin.caller)


async def all_endpoints(engine: Engine, origin: Origin) -> list[Endpoint]:
    """A server that is down is left out."""

    async def listed(backend: Backend) -> list[Endpoint]:
        try:
            return await endpoints_of(backend, origin)
        except Refusal:
            return []

    lists = await asyncio.gather(*map(listed, list(engine.backends.values())))
    return [endpoint for endpoints in lists for endpoint in endpoints]
