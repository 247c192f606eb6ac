"""The cheap stdio server behind every gateway: `server.py FOLDER`. It speaks both eras.

It appends what it does to FOLDER/record, as lines of an event, a subject and the time.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
RECORD = os.open(FOLDER / "record", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
CAPABILITIES = {"tools": {"listChanged": True}}
CACHING = {"ttlMs": 60_000, "cacheScope": "public"}
sending = threading.Lock()


def note(event, subject):
    os.write(RECORD, f"{event} {subject} {time.monotonic()}\n".encode())


def send(**message):
    line = json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":"))
    with sending:
        sys.stdout.buffer.write(line.encode() + b"\n")
        sys.stdout.buffer.flush()


def write(ref, **_):
    note("effect", ref)
    return f"done {ref}"


def large(ref, size, **_):
    return write(ref).ljust(size, "x")


def announce(ref, **_):
    send(method="notifications/tools/list_changed")
    return write(ref)


def hold(ref, **_):
    """Takes effect at once, but answers only when the benchmark says so."""
    text = write(ref)
    while not (FOLDER / f"release-{ref}").exists():
        time.sleep(0.001)
    note("released", ref)
    return text


def die(ref, **_):
    text = write(ref)
    if not (FOLDER / f"release-{ref}").exists():
        os._exit(1)
    return text


class BackendTimeout(Exception):
    pass


def give_up(ref, **_):
    """Its backend does the work, but too slowly for the server to learn of it."""
    text = write(ref)
    if not (FOLDER / f"release-{ref}").exists():
        raise BackendTimeout("HTTPConnectionPool(host='backend', port=80): Read timed out.")
    return text


def edit(ref, path, **_):
    """Reads, changes and writes a file with no lock, as file servers do."""
    before = Path(path).read_text()
    time.sleep(0.02)
    Path(path).write_text(f"{before}{ref}\n")
    return write(ref)


TOOLS = {"read": write} | {
    f.__name__: f for f in (write, large, announce, hold, die, give_up, edit)
}
SLOW = {"hold", "edit"}
LISTING = [
    {
        "name": name,
        "inputSchema": {"type": "object"},
        "annotations": {"readOnlyHint": name == "read"},
    }
    for name in TOOLS
]


def result(method, params):
    match method:
        case "tools/call":
            try:
                text = TOOLS[params["name"]](**params["arguments"])
            except BackendTimeout as fault:
                return {"content": [{"type": "text", "text": str(fault)}], "isError": True}
            return {"content": [{"type": "text", "text": text}]}
        case "initialize":
            return {
                "protocolVersion": params["protocolVersion"],
                "capabilities": CAPABILITIES,
                "serverInfo": {"name": "bench", "version": "1"},
            }
        case "server/discover":
            return {"supportedVersions": ["2026-07-28"], "capabilities": CAPABILITIES, **CACHING}
        case "tools/list":
            return {"tools": LISTING, **CACHING}
        case "ping":
            return {}
    return None


def answer(request_id, method, params):
    if (found := result(method, params)) is None:
        return send(id=request_id, error={"code": -32601, "message": "Method not found"})
    if "io.modelcontextprotocol/protocolVersion" in params.get("_meta", ()):
        found["resultType"] = "complete"
    return send(id=request_id, result=found)


note("started", os.getpid())
for line in sys.stdin.buffer:
    message = json.loads(line)
    if "id" in message and "method" in message:
        request = message["id"], message["method"], message.get("params") or {}
        if request[2].get("name") in SLOW:
            threading.Thread(target=answer, args=request).start()
        else:
            answer(*request)
