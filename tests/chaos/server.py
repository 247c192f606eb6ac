"""A bank that appends each effect to a record. Every copy of it shares that one file.

    server.py RECORD        speaks stdio
    server.py RECORD PORT   speaks HTTP: 2025-11-25 with sessions at /old, and 2026-07-28 at /new

It never deduplicates. It outlasts SIGTERM and its input to finish what it has begun, so a write
can still land after its gateway has died. It imports little, since it is started very often.
"""

import contextlib
import heapq
import itertools
import json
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
        self.refs, self.indexed = set(), 0  # Of the effects in the record's first bytes.
        self.agenda, self.numbers = [], itertools.count()
        self.poll, self.readers = select.epoll(), {}

    def watch(self, descriptor, read):
        """Calls `read` whenever there is input, until it returns False."""
        self.readers[descriptor] = read
        self.poll.register(descriptor, select.EPOLLIN)

    def serve(self):
        while self.readers or self.agenda:
            wait = max(0, self.agenda[0][0] - time.monotonic()) if self.agenda else None
            for descriptor, _ in self.poll.poll(wait):
                if not self.readers[descriptor]():
                    self.poll.unregister(descriptor)
                    del self.readers[descriptor]
            while self.agenda and self.agenda[0][0] <= time.monotonic():
                _, _, step, arguments = heapq.heappop(self.agenda)
                step(*arguments)

    def later(self, seconds, step, *arguments):
        due = time.monotonic() + seconds
        heapq.heappush(self.agenda, (due, next(self.numbers), step, arguments))

    def receive(self, message, reply):
        message["reply"] = reply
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
        """Reads only what is new. A search of a long record would stall the bank past `settle`."""
        new = os.pread(self.record, os.fstat(self.record).st_size - self.indexed, self.indexed)
        lines = new.split(b"\n")
        self.refs.update(line.partition(b" ")[0] for line in lines if line.endswith(b" ."))
        self.indexed += len(new) - len(lines[-1])  # The last line may not be whole yet.
        found = ref.encode() in self.refs
        self.answer(request, {"content": [], "structuredContent": {"found": found}})

    def answer(self, request, result):
        if "io.modelcontextprotocol/protocolVersion" in request.get("params", {}).get("_meta", {}):
            result = {"resultType": "complete", **result}
        request["reply"](encode(request, result=result))


def encode(request, **outcome):
    return json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}).encode()


class Stdio:
    def __init__(self, bank):
        self.bank, self.rest = bank, b""
        bank.watch(0, self.read)

    def read(self):
        chunk = os.read(0, 1 << 16)
        *lines, self.rest = (self.rest + chunk).split(b"\n")
        for line in lines:
            self.bank.receive(json.loads(line), self.reply)
        return bool(chunk)

    def reply(self, body):
        with contextlib.suppress(BrokenPipeError):
            os.write(1, body + b"\n")


class Listener:
    def __init__(self, bank, port):
        import socket

        self.bank, self.socket = bank, socket.create_server(("127.0.0.1", port), backlog=1024)
        self.socket.setblocking(False)
        bank.watch(self.socket.fileno(), self.accept)
        print("listening", flush=True)

    def accept(self):
        """Takes all that wait, or reads on open connections would overtake their writes."""
        with contextlib.suppress(BlockingIOError):
            while True:
                Http(self.bank, self.socket.accept()[0])
        return True


class Http:
    """One connection. Its socket closes once its input has ended and no call is left to answer."""

    session = os.urandom(6).hex()  # A restart forgets it.

    def __init__(self, bank, connection):
        self.bank, self.connection, self.rest = bank, connection, b""
        bank.watch(connection.fileno(), self.read)

    def read(self):
        try:
            chunk = self.connection.recv(1 << 16)
        except ConnectionError:
            chunk = b""
        if not chunk:
            return False
        self.rest += chunk
        head, is_whole, body = self.rest.partition(b"\r\n\r\n")
        if is_whole:
            first, *lines = head.decode().lower().split("\r\n")
            headers = dict(line.split(": ", 1) for line in lines)
            if len(body) >= int(headers.get("content-length", 0)):
                self.rest = b""
                self.handle(*first.split()[:2], headers, body)
        return True

    def handle(self, verb, path, headers, body):
        if verb != "post":
            return self.reply(b"", 405)
        if headers.get("mcp-session-id", self.session) != self.session:
            return self.reply(b"", 404)
        message = json.loads(body)
        if "id" not in message:
            return self.reply(b"", 202)
        if path == "/old" and message["method"] == "server/discover":
            return self.reply(encode(message, error={"code": -32601, "message": "No such method"}))
        is_hello = message["method"] == "initialize"
        session = f"mcp-session-id: {self.session}\r\n" * is_hello
        return self.bank.receive(message, lambda answer: self.reply(answer, 200, session))

    def reply(self, body, status=200, headers=""):
        headers += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n"
        with contextlib.suppress(ConnectionError):
            self.connection.sendall(f"HTTP/1.1 {status} -\r\n{headers}\r\n".encode() + body)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))  # Only the gateway's disk fills up.
    bank = Bank(sys.argv[1])
    if sys.argv[2:]:
        Listener(bank, int(sys.argv[2]))
    else:
        Stdio(bank)
    bank.serve()
