"""A stdio server whose lists and habits come from a JSON file. It records its effects.

Usage: python quirky.py DIR NAME, with DIR/NAME.json holding any of:

    pages     By cursor ("first" for none): a list of results, given in turn. The last one stays.
    slow      The seconds that it takes to start.
    strict    It exits if its first message is not `initialize`, and refuses any `_meta`.
    says      A line for stderr.
    asks      It reads from the terminal before it starts.
"""

import json
import os
import sys
import time
from pathlib import Path

HOME, NAME = Path(sys.argv[1]), sys.argv[2]
HABITS = json.loads((HOME / f"{NAME}.json").read_text())
PAGES = HABITS.get("pages", {"first": [{"tools": [{"name": "pay", "inputSchema": {}}]}]})


def answer(method, params):
    if method == "initialize":
        hello = {"capabilities": {"tools": {}, "resources": {}}}
        hello["serverInfo"] = {"name": NAME, "version": "1"}
        return {"result": {"protocolVersion": params["protocolVersion"], **hello}}
    if HABITS.get("strict") and "_meta" in params:
        return {"error": {"code": -32602, "message": "Unknown member _meta"}}
    if method == "tools/list" and (turns := PAGES.get(params.get("cursor", "first"))):
        return {"result": turns.pop(0) if len(turns) > 1 else turns[0]}
    if method == "tools/call":
        with (HOME / "events.jsonl").open("a") as record:
            print(json.dumps({"kind": "effect", "ref": f"{NAME}.{params['name']}"}), file=record)
        return {"result": {"content": [{"type": "text", "text": "done"}]}}
    if method == "resources/read":
        return {"result": {"contents": [{"uri": params["uri"], "text": f"{NAME} {params['uri']}"}]}}
    return {"error": {"code": -32602 if method == "tools/list" else -32601, "message": "No"}}


if "says" in HABITS:
    print(HABITS["says"], file=sys.stderr, flush=True)
if HABITS.get("asks"):
    os.read(os.open("/dev/tty", os.O_RDONLY), 1)
time.sleep(HABITS.get("slow", 0))
for number, message in enumerate(map(json.loads, sys.stdin)):
    if HABITS.get("strict") and number == 0 and message["method"] != "initialize":
        sys.exit(1)
    if "id" in message:
        body = answer(message["method"], message.get("params", {}))
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **body}), flush=True)
