"""A language server that misbehaves as the file `mode` in a folder says, and logs what it gets."""

import json
import os
import sys
from pathlib import Path

folder = Path(sys.argv[1])
CALL = {"line": 2, "character": 11}  # The one use in the tests' file.


def send(**message):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    sys.stdout.buffer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    sys.stdout.flush()


def progress(kind):
    send(method="$/progress", params={"token": 1, "value": {"kind": kind}})


while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
    with (folder / "received").open("a") as log:
        print(os.getpid(), message["method"], file=log)
    if message["method"] == "initialize":
        send(id=message["id"], result={"capabilities": {}})
    elif "id" in message:
        start = message["params"]["position"]
        here = {**message["params"]["textDocument"], "range": {"start": start, "end": start}}
        match (folder / "mode").read_text():
            case "die":
                sys.exit(1)
            case "nonsense":
                send(id=message["id"], result=[7])
            case "indexing":
                (folder / "mode").write_text("answer")
                progress("begin")
                send(id=message["id"], result=[])
                progress("end")
            case "answer":
                send(
                    id=message["id"], result=[here, {**here, "range": {"start": CALL, "end": CALL}}]
                )
