"""Prepares a model's calls to be stored: malformed ones become errors, and secrets are removed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import Raw

from onceward.config.errors import nearest
from onceward.core import schemas
from onceward.core.agent_run import ToolCall, Turn
from onceward.core.text import one_line
from onceward.engine import Call, describe
from onceward.library import arguments, own_tools
from onceward.library.arguments import storable
from onceward.library.client import LocalClient
from onceward.library.errors import UsageError
from onceward.library.results import Tool

_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")


def vetted(call: ToolCall, tools: Mapping[str, Tool]) -> ToolCall:
    """The call with arguments that are a JSON object, and with a result if it must not be sent."""
    tool, fault = tools.get(call.tool), None
    try:
        text = bytes(arguments.from_json(storable(call.arguments).strip().encode() or b"{}"))
    except UsageError as error:
        text, fault = b"{}", f"{error}. You gave: {one_line(call.arguments, 300)}"
    name = _NOT_IN_A_NAME.sub("_", call.tool)[:64] or "unnamed"
    call = replace(call, tool=name, arguments=text.decode())
    if call.result is not None:
        return replace(call, result=storable(call.result))
    if tool is None:
        fault = f"There is no such tool. The nearest name is {nearest(name, tools)}"
    elif fault is None:
        given = own_tools.without_purpose(call.arguments)
        fault = "; ".join(schemas.faults(tool.input_schema, given))
    if not fault:
        return call
    advice = "Nothing was sent. Correct the call and make it again."
    return replace(call, result=f"INVALID_CALL: {fault}. {advice}", is_error=True)


def with_own_ids(calls: Sequence[ToolCall], earlier: Sequence[Turn]) -> list[ToolCall]:
    """A provider pairs a result with its call by id, and some models repeat one or give none."""
    taken, named = {call.id for turn in earlier for call in turn.calls}, []
    for call in calls:
        name, count = _NOT_IN_A_NAME.sub("_", call.id), len(taken)
        while not name or name in taken:
            name, count = f"call{count:05}", count + 1
        taken.add(name)
        named.append(replace(call, id=name))
    return named


def redacted(client: LocalClient, call: ToolCall, as_written: str) -> ToolCall:
    """The call without the arguments that `redact` names. `call` itself if it has none."""
    if call.tool in (own_tools.ROADMAP.name, own_tools.OPEN.name):
        return call
    origin = client.session.origin
    if call.result is not None or not (found := client.front.router.known_tool(call.tool, origin)):
        # It is malformed, or its tool is no longer listed: nothing says which part is secret.
        if not any(name in as_written for name in _redacted_names(client)):
            return call
        result = call.result and call.result.partition(" You gave: ")[0]
        return replace(call, arguments="{}", result=result)
    params = {"arguments": Raw(call.arguments)}
    stored, is_redacted = describe.arguments_to_store(Call(*found, params, origin))
    return replace(call, arguments=stored.decode()) if is_redacted else call


def _redacted_names(client: LocalClient) -> set[str]:
    names: set[str] = set()
    for server in (backend.settings for backend in client.engine.backends.values()):
        names.update(
            server.defaults.redact, *(table.get("redact", ()) for _, table in server.tools)
        )
    return names
