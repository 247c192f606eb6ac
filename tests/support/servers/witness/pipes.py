"""The stdio transport."""

import json
import sys
import threading

from calls import Session
from dispatch import receive
from options import OPTIONS

OUTPUT = threading.Lock()


def write(data):
    with OUTPUT:
        sys.stdout.buffer.write(data + b"\n")
        sys.stdout.buffer.flush()


def serve():
    session = Session(write)
    for line in sys.stdin.buffer:
        if OPTIONS.noisy:
            write(b'witness banner \xbd\n\n42\n{"level": "info"}')
        receive(session, json.loads(line))
