"""Sets up the server in servers/quirky.py."""

import json
import sys
from pathlib import Path

QUIRKY = Path(__file__).parent / "servers" / "quirky.py"


def quirky(rig, name="odd", **habits):
    """Its command line."""
    (rig.home / f"{name}.json").write_text(json.dumps(habits))
    return [sys.executable, "-S", str(QUIRKY), str(rig.home), name]


def quirky_table(rig, name="odd", **habits):
    command, *args = quirky(rig, name, **habits)
    return f"[servers.{name}]\ncommand = {json.dumps(command)}\nargs = {json.dumps(args)}\n"


def tool(name, **meta):
    return {"name": name, "inputSchema": {}, **({"_meta": meta} if meta else {})}
