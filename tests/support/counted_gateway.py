"""`onceward`, counting its Python calls and SQL statements between a SIGUSR1 and a SIGUSR2.

Each signal is confirmed by a line in counts.jsonl. With `server` as its only argument this is the
server instead, which answers a batch of calls in one write once it has them all.
"""

import collections
import json
import signal
import sys
from pathlib import Path

CALLS, STATEMENTS = collections.Counter(), collections.Counter()


def count_call(frame, event, _):
    if event == "call" and (code := frame.f_code).co_filename != __file__:
        CALLS[code] += 1


def count_statement(_cursor, sql, _bindings):
    STATEMENTS[sql] += 1
    return True


def report(number, _):
    sys.setprofile(None)
    calls = collections.Counter()
    for code, count in CALLS.items():
        calls[f"{'/'.join(Path(code.co_filename).parts[-2:])} {code.co_qualname}"] += count
    with Path("counts.jsonl").open("a") as file:
        print(json.dumps({"calls": calls, "statements": STATEMENTS}), file=file)
    CALLS.clear()
    STATEMENTS.clear()
    if number == signal.SIGUSR1:
        sys.setprofile(count_call)


def serve():
    tools = [{"name": "write", "inputSchema": {"type": "object"}}]
    tools += [{**tools[0], "name": "read", "annotations": {"readOnlyHint": True}}]
    results = {
        "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
        "tools/list": {"tools": tools},
        "tools/call": {"content": [{"type": "text", "text": "done"}]},
    }
    held = []
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            result = results.get(message["method"], {})
            held.append(json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}))
            if len(held) >= message.get("params", {}).get("arguments", {}).get("batch", 1):
                sys.stdout.buffer.write("".join(f"{line}\n" for line in held).encode())
                sys.stdout.buffer.flush()
                held.clear()


if __name__ == "__main__" and sys.argv[1:] == ["server"]:
    serve()
elif __name__ == "__main__":
    import apsw

    from onceward.cli import main

    apsw.connection_hooks.append(lambda ledger: setattr(ledger, "exec_trace", count_statement))
    signal.signal(signal.SIGUSR1, report)
    signal.signal(signal.SIGUSR2, report)
    sys.exit(main())
