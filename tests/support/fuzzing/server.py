"""A stdio server of both eras that agrees to anything, so that any fault is the gateway's."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
OFFERS = {name: {"listChanged": True} for name in ["tools", "prompts", "logging", "completions"]}
CAPABILITIES = {"capabilities": {**OFFERS, "resources": {"subscribe": True}}}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", **CAPABILITIES},
    "server/discover": {"supportedVersions": ["2026-07-28"], **CAPABILITIES},
    "tools/list": {
        "tools": [
            {"name": "echo", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
            {"name": "pay", "inputSchema": SCHEMA},
            {"name": "route", "inputSchema": SCHEMA},
        ]
    },
    "tools/call": {"content": []},
    "prompts/list": {"prompts": [{"name": "greet"}]},
    "resources/list": {"resources": [{"uri": "bank://rates", "name": "rates"}]},
    "resources/templates/list": {
        "resourceTemplates": [{"uriTemplate": "bank://account/{id}", "name": "account"}]
    },
}

sys.set_int_max_str_digits(0)
for line in sys.stdin.buffer:
    message = json.loads(line)
    if message.get("method") == "subscriptions/listen":
        meta = {"io.modelcontextprotocol/subscriptionId": message["id"]}
        params = {"notifications": message["params"].get("notifications"), "_meta": meta}
        reply = {"method": "notifications/subscriptions/acknowledged", "params": params}
    elif "id" in message and "method" in message:
        reply = {"id": message["id"], "result": RESULTS.get(message["method"], {})}
    else:
        continue
    print(json.dumps({"jsonrpc": "2.0", **reply}), flush=True)
