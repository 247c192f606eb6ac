"""What `builtin` and `preset` stand for, as the settings that a user would otherwise write."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from onceward.config import schema
from onceward.config.command_line import own_words
from onceward.config.errors import Invalid, Place
from onceward.config.kinds import Reader
from onceward.config.locations import expand_home

Fields = Mapping[str, Any]

_PRESETS = Path(__file__).with_name("presets")
_SHELL_TOOLS = {"run": {"key_argument": "request_id"}}


def with_command(fields: dict[str, Any], place: Place, folder: Path) -> dict[str, Any]:
    """A bundled server becomes the command line that starts it."""
    if "builtin" not in fields:
        if "root" in fields:
            raise Invalid((*place, "root"), "only a server with `builtin` has a `root`")
        return fields
    for key in ("command", "url"):
        if key in fields:
            raise Invalid((*place, key), f"a server with `builtin` cannot have `{key}`")
    if "root" not in fields:
        raise Invalid(place, 'a server with `builtin` needs its folder, such as root = "."')
    root = str(folder.absolute() / expand_home(fields["root"]))
    # Without -P, a folder named `onceward` in the working folder would be run in our place.
    args = ("-P", "-m", "onceward", "server", fields["builtin"], "--root", root)
    return {**fields, "command": sys.executable, "args": (*args, *fields.get("args", ()))}


def preset(name: str) -> dict[str, Any]:
    """Its tool tables, as they are written."""
    import tomllib

    return tomllib.loads((_PRESETS / f"{name}.toml").read_text(encoding="utf-8"))


def preset_for(tools: Collection[str]) -> str | None:
    """The preset of the server that has these tools."""
    for name in sorted(file.stem for file in _PRESETS.glob("*.toml")):
        if preset(name).keys() <= {"*", *tools}:
            return name
    return None


def tool_tables(fields: Fields) -> list[tuple[str, Fields]]:
    """A preset's tool tables, less what the server's table sets. The user's apply after them."""
    tables: list[tuple[str, Fields]] = []
    if "preset" in fields:
        kind = schema.SERVER.settings["tools"].kind
        tables += Reader().read(kind, preset(fields["preset"]), ("preset",)).items()
    if own_words([fields.get("command"), *fields.get("args", ())])[:2] == ["server", "shell"]:
        tables += _SHELL_TOOLS.items()
    return [
        (glob, {key: value for key, value in table.items() if key not in fields})
        for glob, table in tables
    ]
