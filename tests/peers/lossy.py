"""Stands before a stdio server, and dies with it when a mark says so.

With `before.mark` the next call never reaches the server. With `after.mark` its answer is lost.
A mark that holds a tool's name waits for that tool.
Each call that does reach the server is noted in `sent.txt`.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

home, *command = sys.argv[1:]
server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=-1)
doomed = set()


def take(mark, tool):
    path = Path(home, f"{mark}.mark")
    return path.exists() and path.read_text() in ("", tool) and not path.unlink()


def die():
    server.kill()
    server.wait()
    os._exit(1)


def answers():
    for line in server.stdout:
        if json.loads(line).get("id") in doomed:
            die()
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()


threading.Thread(target=answers, daemon=True).start()
for line in sys.stdin.buffer:
    message = json.loads(line)
    if message.get("method") == "tools/call":
        tool = message["params"]["name"]
        if take("before", tool):
            die()
        if take("after", tool):
            doomed.add(message["id"])
        with Path(home, "sent.txt").open("a") as sent:
            print(tool, file=sent)
    server.stdin.write(line)
    server.stdin.flush()
die()
