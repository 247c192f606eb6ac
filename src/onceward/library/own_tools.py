"""What a context adds to the tools: a purpose on each, a roadmap, and a way to open a result."""

import re
from collections.abc import Sequence
from dataclasses import replace

from msgspec import Raw

from onceward.core.agent_run import ToolCall, Turn
from onceward.library.arguments import storable
from onceward.library.results import Tool
from onceward.protocol.rawjson import Fields, encode, members, plain, string

PURPOSE = "onceward_purpose"
ROADMAP = Tool(
    name="onceward_roadmap",
    description="Replaces your roadmap, which is always shown beside the goal.",
    input_schema={
        "type": "object",
        "properties": {
            "roadmap": {"type": "string", "description": "One step a line. Mark those done."}
        },
        "required": ["roadmap"],
    },
    effect="read",
)
OPEN = Tool(
    name="onceward_open",
    description="Reads a result that was shortened. It does not run the call again.",
    input_schema={
        "type": "object",
        "properties": {
            "reference": {"type": "string"},
            "offset": {"type": "integer", "minimum": 0, "description": "In characters."},
        },
        "required": ["reference"],
    },
    effect="read",
)


def offered(tools: Sequence[Tool]) -> dict[str, Tool]:
    return {tool.name: tool for tool in (*map(_with_purpose, tools), ROADMAP, OPEN)}


def _with_purpose(tool: Tool) -> Tool:
    purpose = {"type": "string", "description": "Why you make this call, in a few words."}
    properties = {**members(tool.input_schema.get("properties")), PURPOSE: purpose}
    schema = {"type": "object", **tool.input_schema, "properties": properties}
    return replace(tool, input_schema=schema)


def _arguments(call: ToolCall) -> Fields:
    return members(Raw(call.arguments))


def purpose_of(call: ToolCall) -> str:
    return string(_arguments(call).get(PURPOSE)) or ""


def without_purpose(arguments: str) -> Raw:
    fields = members(Raw(arguments))
    fields.pop(PURPOSE, None)
    return Raw(encode(fields))


def roadmap_of(turns: Sequence[Turn]) -> str:
    calls = [c for turn in turns for c in turn.calls if c.tool == ROADMAP.name and not c.is_error]
    latest = _arguments(calls[-1]) if calls else {}
    return storable(string(latest.get("roadmap")) or "")


def answered(call: ToolCall, turns: Sequence[Turn], page: int) -> ToolCall:
    """The call with its result, if it is for one of these two tools."""
    if call.tool == ROADMAP.name:
        return replace(call, result="The roadmap is stored.")
    if call.tool != OPEN.name:
        return call
    given = plain(_arguments(call))
    name, start = given["reference"], int(given.get("offset", 0))
    if (result := _result_at(turns, name)) is None:
        cause = 'No result has that reference. Give one from a shortened result, such as "2.1".'
        return replace(call, result=cause, is_error=True)
    if start >= len(result):
        return replace(call, result=f"That result has {len(result)} characters.", is_error=True)
    return replace(call, result=excerpt(result, name, start, page))


def _result_at(turns: Sequence[Turn], name: str) -> str | None:
    if not (found := re.fullmatch(r"([1-9][0-9]{0,8})\.([1-9][0-9]{0,8})", name)):
        return None
    try:
        return turns[int(found[1]) - 1].calls[int(found[2]) - 1].result
    except IndexError:
        return None


def excerpt(result: str, name: str, start: int, length: int) -> str:
    end = start + length
    if end >= len(result):
        return result[start:]
    rest = encode({"reference": name, "offset": end}).decode()
    return f"{result[start:end]}\n[{len(result) - end} more characters: {OPEN.name} {rest}]"
