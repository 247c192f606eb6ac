"""The headers of 2026-07-28 that must mirror the body."""

import base64

from calls import META

NAMED = ["tools/call", "prompts/get", "resources/read", "tasks/get", "tasks/update", "tasks/cancel"]


def decode(value):
    if value and value.startswith("=?base64?") and value.endswith("?="):
        return base64.b64decode(value[9:-2]).decode()
    return value


def mismatch(headers, message):
    """The name of the first header that differs from the body, if any does."""
    method, params = message["method"], message["params"]
    due = {"MCP-Protocol-Version": params["_meta"][META + "protocolVersion"], "Mcp-Method": method}
    if method in NAMED:
        due["Mcp-Name"] = params.get("name") or params.get("uri") or params.get("taskId")
    if method == "tools/call" and params["name"] == "route":
        due["Mcp-Param-Region"] = params["arguments"].get("region")
    return next((name for name, value in due.items() if decode(headers[name]) != value), None)
