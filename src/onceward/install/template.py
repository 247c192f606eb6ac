"""The text of the `onceward.toml` that `init` writes. Each `# name = value` line can be used."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from onceward.config.ready_made import preset_for
from onceward.core.text import one_line
from onceward.install.drafts import Draft, variables_in
from onceward.library.results import Tool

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
