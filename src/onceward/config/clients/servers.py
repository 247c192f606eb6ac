"""Reads the server entries of a client's own file as if they were ours, for `--config`."""

import os
import re
from pathlib import Path
from typing import Any

from onceward.config import schema
from onceward.config.clients.entries import Entry, read_entries
from onceward.config.clients.files import ClientFile, by_tables, identify
from onceward.config.clients.known import OTHER
from onceward.config.clients.source import Source, dig
from onceward.config.command_line import own_command, read_wrapping
from onceward.config.document import Document
from onceward.config.errors import Invalid, Place
from onceward.config.kinds import Reader, Value, table

_ANYTHING = Value("anything", {}, lambda value: value)
_CARRIED_FLAGS = ("deadline", "guard", "preset", "transport", "start-within")


class OnlyInClient(Invalid):
    """The entry may be sound, but it needs something that only its client has."""


def read_document(path: Path | None) -> Document:
    """A Source if it is a client's file. Raises ConfigError."""
    if path and path.suffix.lower() in (".yaml", ".yml"):
        return Source(path)
    document = Document(path)
    return Source(path, document.raw) if _is_clients(document) else document


def _is_clients(document: Document) -> bool:
    data = document.data
    if not document.is_json:
        return "mcp_servers" in data and "servers" not in data
    if "mcpServers" in data or "servers" not in data:
        return not data.keys().isdisjoint(("mcpServers", "context_servers", "mcp", "projects"))
    # VS Code's table has the name of ours.
    entries = data["servers"].values() if isinstance(data["servers"], dict) else ()
    return "inputs" in data or any(isinstance(each, dict) and "type" in each for each in entries)


def entries_in(source: Source) -> dict[str, Entry]:
    """By name. Of Claude Code's projects, only the working folder's counts. Raises Invalid."""
    assert source.path
    file = identify(source.path, source=source)
    if not (entries := read_entries(file, source)):  # Its place may suggest the wrong client.
        file = ClientFile(file.path, (by_tables(source),), file.project)
        entries = read_entries(file, source)
    key = file.clients[0].tables[0][0]
    if not (entries or isinstance(source.data.get(key, {}), list)):
        table(source.data.get(key, {}), (key,))
    return {
        entry.name: entry
        for entry in entries
        if entry.place[0] != "projects" or entry.project == Path.cwd()
    }


def as_server_table(entry: Entry) -> dict[str, Any] | None:
    """One of our server tables. None if it is disabled, is no server, or runs `serve`.

    Raises Invalid, and OnlyInClient.
    """
    if not entry.is_enabled or str(entry.whole.get("disabled")).lower() == "true":
        return None
    if entry.client.has_extensions and not entry.names_server:
        return None
    server = _own_settings(entry) | _connection(entry)
    args = server.get("args", [])
    # A gateway in front of another on the same ledger would wait for its own locks.
    while own := own_command([server.get("command"), *args] if isinstance(args, list) else []):
        if own[0] == "serve":
            return None
        server = _unwrap(server, own[1:], entry.place)
        args = server.get("args", [])
    if str(server.get("url")).lower().startswith(("ws://", "wss://")):
        raise OnlyInClient((*entry.place, "url"), "Onceward reaches a URL only over HTTP")
    return {key: _in_our_words(entry, value) for key, value in server.items()}


def check_variables(server: dict[str, Any], place: Place) -> None:
    """Raises OnlyInClient if one of them has no value here."""
    try:
        Reader().read(_ANYTHING, server, place)
    except Invalid as fault:
        raise OnlyInClient(fault.place, fault.cause) from None


def _own_settings(entry: Entry) -> dict[str, Any]:
    theirs = ("command", "args", "env", "cwd", "url", "headers", *entry.form.false_friends)
    known = schema.SERVER.settings.keys() - theirs
    own = {key: value for key, value in entry.whole.items() if key in known and value is not None}
    if isinstance(own.get("tools"), list):  # Some clients have a field of that name.
        del own["tools"]
    if own.get("transport") != "streamable":  # Clients have many other words for it.
        own.pop("transport", None)
    if entry.is_sse:
        own["transport"] = "sse"
    if entry.start_within:
        own.setdefault("start_within", entry.start_within)
    return own


def _connection(entry: Entry) -> dict[str, Any]:
    """The values are as the file has them, so that a wrong one gets the error that ours would."""
    form, fields = entry.form, entry.fields
    command, args = fields.get(form.command), fields.get(form.args or "args")
    if form.args is None and command and isinstance(command, list):
        command, *args = command
    urls = (fields.get(key) for key in ("httpUrl", "url", *form.urls, *OTHER.form.urls))
    found = {"command": command, "url": next(filter(None, urls), None), "headers": _headers(entry)}
    if command:
        found |= {"args": args, "env": fields.get(form.env), "cwd": fields.get("cwd")}
    return {key: value for key, value in found.items() if value not in (None, "")}


def _headers(entry: Entry) -> Any:
    """With those that Codex takes from variables. It leaves one out if that is unset."""
    headers, named = dig(entry.fields, entry.form.headers), entry.fields.get("env_http_headers")
    pairs = named.items() if isinstance(named, dict) else ()
    more = {name: f"${{{variable}}}" for name, variable in pairs if os.environ.get(str(variable))}
    if variable := entry.fields.get("bearer_token_env_var"):
        more["Authorization"] = f"Bearer ${{{variable}}}"
    return {**(headers or {}), **more} if more and isinstance(headers, dict | None) else headers


def _in_our_words(entry: Entry, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _in_our_words(entry, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_in_our_words(entry, item) for item in value]
    if not isinstance(value, str):
        return value
    # OpenCode's `{file:PATH}` gets the spelling that is refused, so it is not passed on as text.
    return re.sub(r"(?<!\$)(?=\{file:[^}]+\})", "$", entry.in_our_words(value))


def _unwrap(server: dict[str, Any], words: list[str], place: Place) -> dict[str, Any]:
    """The server that an `onceward wrap …` entry stands in for."""
    server = {key: value for key, value in server.items() if key not in ("command", "args")}
    env = {
        name: str(value) for name, value in table(server.get("env", {}), (*place, "env")).items()
    }
    wrapping = read_wrapping(words, {**os.environ, **env})
    for name in wrapping.variables:
        if name not in env and name not in os.environ:
            raise OnlyInClient((*place, "args"), f"the environment variable {name} is not set")
    for name in _CARRIED_FLAGS:
        if f"--{name}" in wrapping.options:
            server[name.replace("-", "_")] = wrapping.options[f"--{name}"]
    if not (target := wrapping.target):
        cause = "this `onceward wrap` names no command or URL; add one, or disable the entry"
        raise Invalid((*place, "args"), cause)
    if wrapping.is_remote:
        local = ("env", "cwd")
        remote = {key: value for key, value in server.items() if key not in local}
        return {**remote, "url": target[0], "headers": wrapping.headers}
    return {**server, "command": target[0], "args": target[1:]}
