"""`onceward tools`."""

from pathlib import Path

from msgspec import Raw
from rich.text import Text

from onceward.cli.client import as_failure, connected
from onceward.cli.exits import Exit
from onceward.cli.ui import output, screen
from onceward.core.text import one_line
from onceward.library.errors import OncewardError
from onceward.library.results import Tool
from onceward.protocol.rawjson import members

_COLOURS = {"read": "green", "idempotent": "cyan", "write": "yellow", "session": "yellow"}


async def tools(file: Path | None, location: str | None, as_json: bool) -> Exit:
    async with connected(file, location, "tools") as client:
        try:
            listed, is_whole = await client.tools()
        except OncewardError as fault:
            raise as_failure(fault) from None
    if as_json:
        for tool in listed:
            ours = {"server": tool.server, "effect": tool.effect}
            output.write_json({"name": tool.name, **members(Raw(tool.json)), **ours})
    else:
        _draw(listed)
    return Exit.OK if is_whole else Exit.FAILURE


def _draw(listed: list[Tool]) -> None:
    width = max([4, *(len(tool.name) for tool in listed)])
    rest = max(screen.row_width() - width - 14, 1)
    lines = [Text(f"{'TOOL':{width}}  {'EFFECT':10}  DESCRIPTION", "dim")]
    for tool in listed:
        name = screen.text(f"{tool.name:{width}}", "bold")
        effect = Text(f"{tool.effect:10}", _COLOURS[tool.effect])
        description = screen.fit(Text(one_line(tool.description)), rest)
        lines.append(Text("  ").join([name, effect, description]))
    screen.draw(*lines, wrap=False)
