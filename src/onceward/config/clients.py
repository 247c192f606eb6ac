"""Reads the server entries of a client's own JSON file as if they were ours."""

from typing import Any

from onceward.config import schema
from onceward.config.command_line import own_command, read_wrapping
from onceward.config.errors import Invalid, Place
from onceward.config.kinds import table


def servers_key(data: dict[str, Any]) -> str | None:
    """Where a client's file keeps its servers. None if the file is in our own form."""
    if "mcpServers" in data:
        return "mcpServers"
    servers = data.get("servers")
    entries = servers.values() if isinstance(servers, dict) else ()
    if "inputs" in data or any(isinstance(entry, dict) and "type" in entry for entry in entries):
        return "servers"  # VS Code.
    return None


def as_server_table(entry: dict[str, Any], place: Place) -> dict[str, Any] | None:
    """A client's entry as one of our server tables. None if it is disabled, or runs `serve`."""
    if str(entry.get("disabled")).lower() == "true" or entry.get("enabled") is False:
        return None
    known = schema.SERVER.settings
    server = {key: value for key, value in entry.items() if key in known and value is not None}
    if isinstance(server.get("tools"), list):  # Some clients have a field of that name.
        del server["tools"]
    if url := entry.get("httpUrl") or entry.get("url") or entry.get("serverUrl"):
        server["url"] = url
    for key in ("command", "url", "cwd"):
        if server.get(key) == "":
            del server[key]
    args = server.get("args", [])
    # A gateway in front of another on the same ledger would wait for its own locks.
    while own := own_command([server.get("command"), *args] if isinstance(args, list) else []):
        if own[0] == "serve":
            return None
        server = _unwrap(server, own[1:], place)
        args = server.get("args", [])
    return server


def _unwrap(server: dict[str, Any], words: list[str], place: Place) -> dict[str, Any]:
    """The server that an `onceward wrap …` entry stands in for."""
    server = {key: value for key, value in server.items() if key not in ("command", "args")}
    env = table(server.get("env", {}), (*place, "env"))
    wrapping = read_wrapping(words, {name: str(value) for name, value in env.items()})
    for name in ("deadline", "guard", "preset"):
        if f"--{name}" in wrapping.options:
            server[name] = wrapping.options[f"--{name}"]
    if not (target := wrapping.target):
        cause = "this `onceward wrap` names no command or URL; add one, or disable the entry"
        raise Invalid((*place, "args"), cause)
    if wrapping.is_remote:
        local = ("env", "cwd")
        remote = {key: value for key, value in server.items() if key not in local}
        return {**remote, "url": target[0], "headers": wrapping.headers}
    return {**server, "command": target[0], "args": target[1:]}
