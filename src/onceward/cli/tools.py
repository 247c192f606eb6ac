"""`onceward tools`."""

import asyncio
from pathlib import Path

from rich.text import Text

from onceward.cli import output, screen
from onceward.cli.client import Client, connected
from onceward.cli.exits import Exit, Failure
from onceward.core.operation import Effect
from onceward.core.text import one_line
from onceward.protocol.jsonrpc import METHOD_NOT_FOUND
from onceward.protocol.rawjson import Fields, items, members, string

_COLOURS = {Effect.READ: "green", Effect.IDEMPOTENT: "cyan", Effect.WRITE: "yellow"}


async def tools(file: Path | None, location: str | None, as_json: bool) -> Exit:
    async with connected(file, location, "tools") as client:
        gateway = client.gateway
        # A client's list goes without a slow server. A person would rather wait for it.
        connections = gateway.router.connections(client.session.origin)
        catalogs = await asyncio.gather(*(each.list_tools({}) for each in connections))
        answer = await gateway.answer(client.request("tools/list", {}))
        assert answer is not None
        if answer.is_error:
            raise Failure(answer.error_message)
        listed = [_described(client, members(tool)) for tool in items(answer.body.get("tools"))]
    if as_json:
        for tool in listed:
            output.write_json(tool)
    else:
        _draw(listed)
    is_partial = any(c.fault and c.fault.error_code != METHOD_NOT_FOUND for c in catalogs)
    return Exit.FAILURE if is_partial else Exit.OK


def _described(client: Client, tool: Fields) -> Fields:
    origin = client.session.origin
    found = client.gateway.router.known_tool(tool["name"], origin)
    assert found is not None
    target, own_name = found
    catalog = target.server.connection(origin).catalog
    effect = target.effect(own_name, catalog.tools.get(own_name) if catalog else None)
    return {"name": tool["name"], **tool, "server": target.name, "effect": effect}


def _draw(listed: list[Fields]) -> None:
    width = max([4, *(len(tool["name"]) for tool in listed)])
    rest = max(screen.row_width() - width - 14, 1)
    lines = [Text(f"{'TOOL':{width}}  {'EFFECT':10}  DESCRIPTION", "dim")]
    for tool in listed:
        name = screen.text(f"{tool['name']:{width}}", "bold")
        effect = Text(f"{tool['effect']:10}", _COLOURS[tool["effect"]])
        description = screen.fit(Text(one_line(string(tool.get("description")) or "")), rest)
        lines.append(Text("  ").join([name, effect, description]))
    screen.draw(*lines, wrap=False)
