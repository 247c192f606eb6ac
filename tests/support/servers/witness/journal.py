"""What the witness shares with its test: the record of events, and marks that either may set."""

import json
import os
import time

from options import OPTIONS

PATH = OPTIONS.home / "events.jsonl"
FILE = os.open(PATH, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


def record(kind, **fields):
    event = {"kind": kind, "at": time.time(), "pid": os.getpid(), "server": OPTIONS.name}
    os.write(FILE, json.dumps({**event, **fields}).encode() + b"\n")


def happened(ref):
    events = map(json.loads, PATH.read_text().split("\n")[:-1])
    return any(event["kind"] == "effect" and event["ref"] == ref for event in events)


def marked(name):
    return (OPTIONS.home / f"{name}.mark").exists()


def mark(name):
    """Sets a mark, which outlives this process. True if it was not set before."""
    try:
        (OPTIONS.home / f"{name}.mark").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def wait_for(gate):
    """Blocks until the test opens the gate, if one is named."""
    while gate and not marked(gate):
        time.sleep(0.01)
