"""A safe with one dial. It opens only if the last three turns were its combination."""

import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

COMBINATION = ["right 12", "left 34", "right 56"]
DIAL = Path("dial.log")  # In a file, so that every process of this server turns the same dial.

server = MCPServer("safe")


def history() -> list[str]:
    return DIAL.read_text().splitlines() if DIAL.exists() else []


def note(event: str) -> None:
    with DIAL.open("a") as log:
        print(event, file=log)


@server.tool()
def turn(direction: str, to: int) -> str:
    """Turns the dial left or right, to a number."""
    note(f"{direction} {to}")
    time.sleep(0.2)
    return f"The dial is at {to}"


@server.tool()
def pull() -> str:
    """Pulls the handle."""
    note("open" if history()[-3:] == COMBINATION else "stuck")
    return "Pulled"


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def door() -> dict[str, bool]:
    """Looks at the door."""
    return {"open": history()[-1:] == ["open"]}


server.run()
