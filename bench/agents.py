"""A client as the faults need it: it gives up, reconnects, and is alike over HTTP and stdio."""

import contextlib
import json
import queue
import threading
from collections import defaultdict

from bench import peers
from bench.checks import Failed, check
from bench.clients import HELLO, Http, notification, request

PATIENCE = 5  # How long it waits for an answer.
# Onceward tells a model's calls from a program's by the client's name.
AGENT_HELLO = HELLO | {"clientInfo": {"name": "claude-code", "version": "1"}}


def start_agent(rig, name, prefix=()):
    """Starts the gateway behind the command `prefix`, and connects to it."""
    if name in peers.STDIO_VERSIONS:
        return StdioAgent(lambda: rig.stdio(name, prefix))
    return HttpAgent(rig.http(name, prefix))


class HttpAgent(Http):
    def __init__(self, gateway):
        self.gateway, self._left_open = gateway, []
        super().__init__(gateway, patience=PATIENCE, hello=AGENT_HELLO)

    def leave_open(self, message):
        """Sends a call whose answer will never be read."""
        self._left_open.append(self.send(message))

    def drop(self):
        for connection in self._left_open:
            connection.close()

    def reconnected(self):
        return HttpAgent(self.gateway)


class StdioAgent:
    def __init__(self, start_gateway):
        self._start_gateway, self.gateway = start_gateway, start_gateway()
        self._answers = defaultdict(queue.SimpleQueue)  # By the request's id.
        threading.Thread(target=self._read, daemon=True).start()
        check("result" in self.ask(request("initialize", **AGENT_HELLO)), "initialize was refused")
        self.tell(notification("notifications/initialized"))

    def _read(self):
        for line in self.gateway.process.stdout:
            if "method" not in (message := json.loads(line)):
                self._answers[message["id"]].put(message)

    def tell(self, message):
        pipe = self.gateway.process.stdin
        if pipe.closed:
            raise Failed("the connection is closed")
        pipe.write(json.dumps(message).encode() + b"\n")
        pipe.flush()

    def send(self, message):
        pending = self._answers[message["id"]]
        self.tell(message)
        return pending

    def answer(self, pending):
        try:
            return pending.get(timeout=PATIENCE)
        except queue.Empty:
            raise TimeoutError from None

    def ask(self, message):
        return self.answer(self.send(message))

    def leave_open(self, message):
        self.tell(message)

    def drop(self):
        with contextlib.suppress(BrokenPipeError):
            self.gateway.process.stdin.close()

    def reconnected(self):
        self.drop()
        return StdioAgent(self._start_gateway)
