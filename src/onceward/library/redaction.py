"""Keeps the arguments that `redact` names out of a stored turn, as they are out of an operation."""

from dataclasses import replace

from msgspec import Raw

from onceward.core.agent_run import ToolCall
from onceward.engine import Call, describe
from onceward.library import own_tools
from onceward.library.node import Node


def to_store(node: Node, call: ToolCall, as_written: str) -> ToolCall:
    """`call` itself, if it has nothing to hide."""
    if call.tool in (own_tools.ROADMAP.name, own_tools.OPEN.name):
        return call
    origin = node.session.origin
    if call.result is not None or not (found := node.front.router.known_tool(call.tool, origin)):
        # It is malformed, or its tool is no longer listed: nothing says which part is secret.
        if not any(name in as_written for name in _redacted_names(node)):
            return call
        result = call.result and call.result.partition(" You gave: ")[0]
        return replace(call, arguments="{}", result=result)
    params = {"arguments": Raw(call.arguments)}
    stored, is_redacted = describe.arguments_to_store(Call(*found, params, origin))
    return replace(call, arguments=stored.decode()) if is_redacted else call


def _redacted_names(node: Node) -> set[str]:
    names: set[str] = set()
    for server in (backend.settings for backend in node.engine.backends.values()):
        names.update(
            server.defaults.redact, *(table.get("redact", ()) for _, table in server.tools)
        )
    return names
