"""The `onceward.toml` that `init` writes: a table for each server, with no secret in it."""

import json
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import Any

from msgspec import Struct

from onceward.config import ServerSettings
from onceward.config.clients.entries import Entry
from onceward.config.locations import expand_home
from onceward.config.ready_made import preset_for
from onceward.config.secrets import find_secrets
from onceward.core.text import one_line
from onceward.library.results import Tool


class Draft(Struct, frozen=True):
    server: ServerSettings  # To start it with now.
    table: dict[str, Any]  # To write, with a variable in the place of each secret.


def from_server(server: ServerSettings) -> Draft:
    """For a command line, where a `${` is just text."""
    table = _each_text(_table(server), lambda text: text.replace("${", "$${"))
    return Draft(server, _without_secrets(server.name, table, {}))


def from_entry(entry: Entry, taken: dict[str, str]) -> Draft | None:
    """The server behind an entry, whether or not it is wrapped. None if there is none.

    `taken` has the secret that each variable stands for so far, and gets those of this entry.
    """
    if (written := _server(entry)) is None:
        return None

    def translate(text: str) -> str:
        asked = r"\$\{input:([^}]+)\}"  # VS Code asks its user for these.
        return re.sub(asked, lambda m: f"${{{_variable(m[1])}}}", entry.in_our_words(text))

    table = _without_secrets(entry.name, _each_text(_table(written), translate), taken)
    return Draft(_server(entry.filled()) or written, table)


def variables_in(table: dict[str, Any]) -> list[str]:
    """Those that must be set for it to load."""
    return list(dict.fromkeys(re.findall(r"(?<!\$)\$\{(\w+)\}", str(table))))


def _server(entry: Entry) -> ServerSettings | None:
    target: Sequence[str] = entry.argv or [entry.url or ""]
    headers, is_remote = entry.headers, not entry.argv
    if wrapping := entry.wrapping:
        target, headers, is_remote = wrapping.target, wrapping.headers, wrapping.is_remote
    if not (target and target[0]):
        return None
    fields: dict[str, Any] = {"url": target[0], "headers": headers}
    if entry.is_sse or (wrapping and wrapping.options.get("--transport") == "sse"):
        fields["transport"] = "sse"
    if not is_remote:
        fields = {"command": expand_home(target[0]), "args": tuple(target[1:])}
        fields |= {"env": entry.env, "cwd": entry.cwd}
    values = [*entry.env.values(), *headers.values()]
    secrets = find_secrets(args=target, values=values)
    return ServerSettings(name=entry.name, prefix="", secrets=secrets, **fields)


def _table(server: ServerSettings) -> dict[str, Any]:
    names = ("command", "args", "cwd", "env", "url", "headers", "transport")
    return {name: value for name in names if (value := getattr(server, name))}


def _without_secrets(name: str, table: dict[str, Any], taken: dict[str, str]) -> dict[str, Any]:
    """Replaces each secret with a variable, named after its `env` key or else after its server."""
    variables: dict[str, str] = {}
    for part, prefix in (("env", ""), ("headers", f"{name}_")):
        for key, value in table.get(part, {}).items():
            if _secrets([f"{key}={value}"]):
                secret = re.sub(r"(?i)^(bearer|basic|token) +", "", value)
                variables[secret] = _claim(prefix + key, secret, taken)
    words = [*table.get("args", ()), table.get("url", "")]
    for number, secret in enumerate(_secrets(words), 1):
        variables.setdefault(secret, _claim(f"{name}_secret_{number}", secret, taken))
    if not variables:
        return table
    pattern = "|".join(map(re.escape, sorted(variables, key=len, reverse=True)))
    hidden = _each_text(table, lambda t: re.sub(pattern, lambda m: f"${{{variables[m[0]]}}}", t))
    return {**hidden, **{key: table[key] for key in ("command", "cwd") if key in table}}


def _secrets(words: Sequence[str]) -> list[str]:
    """The literal secrets in these words. A `${VAR}` is not one: its value is not in the file."""
    found = find_secrets(args=[re.sub(r"\$\{[^}]*\}", "\0", word) for word in words])
    return [secret for secret in found if "\0" not in secret and secret.lower() != "bearer"]


def _claim(wanted: str, secret: str, taken: dict[str, str]) -> str:
    """A variable for this secret alone. If two shared one, a server would get the other's."""
    first = _variable(wanted)
    names = chain([first], (f"{first}_{number}" for number in count(2)))
    return next(name for name in names if taken.setdefault(name, secret) == secret)


def _variable(text: str) -> str:
    return re.sub(r"^(?=\d)|[^A-Za-z0-9]", "_", text).upper()


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_each_text(item, change) for item in value]
    return change(value)


HEAD = """\
# Onceward's configuration. `onceward init --schema` lists every setting.

# When a slow call gets a receipt. Keep it just under your client's timeout.
# answer_within = "50s"
"""
EXAMPLE = """
# Each server has a table, with `command` and `args` or with `url`.
# [servers.files]
# command = "npx"
# args = ["-y", "@modelcontextprotocol/server-filesystem", "."]
# preset = "filesystem"
"""
_LEGEND = """
# Each write below has the settings that are worth a thought:
#   effect     Only a read or an idempotent call is sent again when its answer is lost.
#   approve    The call waits for a person. It may be a condition on `args`.
#   identity   The arguments that make two calls the same, however a retry is worded.
#   locks      Calls that share a lock take effect one at a time, in order.
#   reconcile  A read that tells whether a lost write happened. Without one, a person decides."""
_KEY_ARGUMENT = r"(?i)idempotency_?(key|token)|(client_?)?request_?id|client_?token"


def server_text(draft: Draft, tools: Sequence[Tool] | None) -> str:
    """`tools` is None if the server could not list them."""
    table = f"servers.{_key(draft.server.name)}"
    lines = [f"\n[{table}]", *(f"{key} = {_value(value)}" for key, value in draft.table.items())]
    if variables := variables_in(draft.table):
        lines += _comment(f"Set in the environment: {', '.join(variables)}.")
    if tools is None:
        lines += _comment("It did not list its tools. `onceward doctor` says why.")
    elif preset := preset_for([tool.name for tool in tools]):
        lines.append(f'preset = "{preset}"  # Tested locks and reconcile rules for this server.')
    else:
        lines += _tools(table, [tool for tool in tools if tool.name.isprintable() and tool.name])
    return "\n".join(lines) + "\n"


def _tools(table: str, tools: list[Tool]) -> Iterator[str]:
    reads = [tool.name for tool in tools if tool.effect == "read"]
    writes = [tool for tool in tools if tool.effect != "read"]
    if reads:
        yield from _comment(f"Reads, by the server's own hints: {', '.join(reads)}.")
    if writes:
        yield _LEGEND
    for tool in writes:
        yield ""
        yield from _comment(one_line(tool.description, 180))
        yield f"[{table}.tools.{_key(tool.name)}]"
        yield from (f"# {key} = {_value(value)}" for key, value in _suggestions(tool).items())


def _suggestions(tool: Tool) -> dict[str, Any]:
    properties, required = (tool.input_schema.get(key) for key in ("properties", "required"))
    names = [name for name in _names(properties) if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]
    needed = [name for name in names if name in _names(required)]
    settings: dict[str, Any] = {"effect": tool.effect, "approve": True}
    if needed and needed != names:
        settings["identity"] = needed
    if needed:
        settings["locks"] = [f"{needed[0]}:{{{{ args.{needed[0]} }}}}"]
    if key := next((name for name in names if re.fullmatch(_KEY_ARGUMENT, name)), None):
        settings["key_argument"] = key
    elif tool.effect == "write":
        arguments = {name: f"{{{{ args.{name} }}}}" for name in needed[:1]}
        done = "result.structuredContent.found"
        settings["reconcile"] = {"tool": "A_READ_TOOL", "arguments": arguments, "done": done}
    return settings


def _names(given: Any) -> list[str]:
    """A server's schema may hold anything."""
    return [str(name) for name in given] if isinstance(given, dict | list) else []


def _comment(text: str) -> list[str]:
    lines = textwrap.wrap(one_line(text, 100_000), 96, break_on_hyphens=False)
    return [f"# {line}" for line in lines]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if value else "{}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
