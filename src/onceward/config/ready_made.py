"""What `builtin` and `preset` stand for, as the settings that a user would otherwise write."""

import sys
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from onceward.config import schema, values
from onceward.config.command_line import derive_name, own_words
from onceward.config.errors import Invalid, Place
from onceward.config.kinds import Reader
from onceward.config.locations import expand_home

Fields = Mapping[str, Any]

_PRESETS = Path(__file__).with_name("presets")
_PRESET_OF_PACKAGE = {
    "@modelcontextprotocol/server-filesystem": "filesystem",
    "@modelcontextprotocol/server-memory": "memory",
    "@playwright/mcp": "playwright",
    "chrome-devtools-mcp": "chrome-devtools",
    "mcp-server-git": "git",
    "mcp-server-sqlite": "sqlite",
    # The programs that the packages install, where those have other names.
    "mcp-server-filesystem": "filesystem",
    "mcp-server-memory": "memory",
    "playwright-mcp": "playwright",
}
# No bundled server passes a call on. A timeout in its errors is a command's, or a file's own word.
_BUNDLED_TOOLS = {"*": {"unknown_when": "false"}}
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


def keeps_contents(name: str) -> bool:
    """Whether it reads before a write, to be able to undo it."""
    return any(
        "before" in rule for table in preset(name).values() for rule in table.get("undo", ())
    )


def preset_for(tools: Collection[str]) -> str | None:
    """The preset of the server that has these tools."""
    for name in values.PRESET_NAMES:
        if all(any(fnmatchcase(tool, glob) for tool in tools) for glob in preset(name)):
            return name
    return None


def preset_for_command(argv: Sequence[str]) -> str | None:
    """The preset of the server that this command line starts, judged without starting it."""
    program = derive_name(argv).replace("_", "-")  # `python -m` takes it with underscores.
    # The program's name has lost its scope, so that is looked for in the whole line.
    line = " ".join(argv).replace("\\", "/").replace("_", "-")
    for package, name in _PRESET_OF_PACKAGE.items():
        if program == package.rpartition("/")[2] and package in line:
            return name
    return None


def tool_tables(fields: Fields) -> list[tuple[str, Fields]]:
    """A preset's tool tables, less what the server's table sets. The user's apply after them."""
    written = [preset(fields["preset"])] if "preset" in fields else []
    own = own_words([fields.get("command"), *fields.get("args", ())])
    if own[:1] == ["server"]:
        written.append(_BUNDLED_TOOLS)
    if own[:2] == ["server", "shell"]:
        written.append(_SHELL_TOOLS)
    kind = schema.SERVER.settings["tools"].kind
    return [
        (glob, {key: value for key, value in table.items() if key not in fields})
        for tables in written
        for glob, table in Reader().read(kind, tables, ("preset",)).items()
    ]
