"""A stdio bank that appends each effect to a record. Every copy of it shares that one file.

It never deduplicates. It outlasts SIGTERM and its input to finish what it has begun, so a write
can still land after its gateway has died. It imports little, since it is started very often.
"""

import contextlib
import heapq
import itertools
import json
import mmap
import os
import resource
import select
import signal
import sys
import time

SCHEMA = {"type": "object"}
TOOLS = [
    {"name": "pay", "inputSchema": SCHEMA},
    {"name": "send", "inputSchema": SCHEMA},
    {"name": "receipt", "inputSchema": SCHEMA, "annotations": {"readOnlyHint": True}},
]
CAPABILITIES = {"capabilities": {"tools": {}}}
RESULTS = {
    "initialize": {"protocolVersion": "2025-11-25", **CAPABILITIES},
    "server/discover": {"supportedVersions": ["2026-07-28"], **CAPABILITIES},
    "tools/list": {"tools": TOOLS},
}


class Bank:
    def __init__(self, path):
        self.record = os.open(path, os.O_RDWR | os.O_APPEND)
        self.agenda, self.numbers = [], itertools.count()

    def serve(self):
        inputs, rest = [0], b""
        while inputs or self.agenda:
            wait = max(0, self.agenda[0][0] - time.monotonic()) if self.agenda else None
            if select.select(inputs, [], [], wait)[0]:
                chunk = os.read(0, 1 << 16)
                inputs = inputs if chunk else []
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    self.receive(json.loads(line))
            while self.agenda and self.agenda[0][0] <= time.monotonic():
                _, _, step, arguments = heapq.heappop(self.agenda)
                step(*arguments)

    def later(self, seconds, step, *arguments):
        due = time.monotonic() + seconds
        heapq.heappush(self.agenda, (due, next(self.numbers), step, arguments))

    def receive(self, message):
        if message["method"] == "tools/call":
            name, arguments = message["params"]["name"], message["params"]["arguments"]
            if name == "receipt":
                self.receipt(message, arguments["ref"])
            else:
                self.later(arguments["before"], self.take_effect, message, arguments)
        elif "id" in message:
            self.answer(message, RESULTS.get(message["method"], {}))

    def take_effect(self, request, arguments):
        operation = request["params"]["_meta"]["onceward/operationId"]
        state = "failed" if arguments["fails"] else "succeeded"
        serial = f"serial-{os.urandom(6).hex()}"
        # The line end comes first, so a line that a kill cuts short does not spoil the next.
        line = f"\n{arguments['ref']} {operation} {time.time()} {state} {serial} ."
        os.write(self.record, line.encode())
        result = {"content": [{"type": "text", "text": serial}], "isError": arguments["fails"]}
        self.later(arguments["after"], self.answer, request, result)

    def receipt(self, request, ref):
        with mmap.mmap(self.record, 0, prot=mmap.PROT_READ) as record:
            start = record.rfind(f"\n{ref} ".encode())
            found = start >= 0 and record[start + 1 : start + 200].split(b"\n")[0].endswith(b" .")
        self.answer(request, {"content": [], "structuredContent": {"found": found}})

    def answer(self, request, result):
        if "io.modelcontextprotocol/protocolVersion" in request.get("params", {}).get("_meta", {}):
            result = {"resultType": "complete", **result}
        line = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
        with contextlib.suppress(BrokenPipeError):
            os.write(1, line.encode() + b"\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))  # Only the gateway's disk fills up.
    Bank(sys.argv[1]).serve()
