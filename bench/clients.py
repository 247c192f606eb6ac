"""Small MCP clients, for handshakes and single calls. Load over HTTP comes from wrk."""

import contextlib
import http.client
import itertools
import json
import select
import uuid
from typing import NamedTuple

from bench.checks import Failed, check, check_done

OLD, NEW = "2025-11-25", "2026-07-28"
INFO = {"name": "bench", "version": "1"}
HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": INFO}
NEW_META = {
    "io.modelcontextprotocol/protocolVersion": NEW,
    "io.modelcontextprotocol/clientCapabilities": {},
    "io.modelcontextprotocol/clientInfo": INFO,
}
ids = itertools.count(1)


class Form(NamedTuple):
    """A call as load.lua fills it in."""

    path: str
    headers: dict
    body: str
    id_pattern: str


def notification(method, **params):
    return {"jsonrpc": "2.0", "method": method, "params": params}


def request(method, **params):
    return {"id": next(ids), **notification(method, **params)}


def tool_call(tool, ref, meta=None, **arguments):
    """`ref` tells the call from others in the server's record and in its answer."""
    arguments = {"ref": ref, "text": "x" * 200, **arguments}
    return request(
        "tools/call", name=tool, arguments=arguments, **({"_meta": meta} if meta else {})
    )


def events(response):
    """The messages of an SSE stream."""
    for line in response:
        if line.startswith(b"data:") and line[5:].strip():
            yield json.loads(line[5:])


class Http:
    """One session, or none in the new era. Each message takes a new connection."""

    def __init__(self, gateway, revision=OLD, patience=60, hello=HELLO):
        self.port, self._patience = gateway.port, patience
        self.meta = NEW_META if revision == NEW else {}
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": revision,
        }
        if revision == OLD:
            answer = self.ask(request("initialize", **hello))
            check(answer.get("result", {}).get("protocolVersion") == OLD, f"greeted with {answer}")
            self.tell(notification("notifications/initialized"))

    def headers(self, message):
        if not self.meta:
            return self._headers
        return self._headers | {"Mcp-Method": "tools/call", "Mcp-Name": message["params"]["name"]}

    def form(self, tool, meta, **arguments):
        message = tool_call(tool, "@REF@", self.meta | meta, **arguments) | {"id": "@ID@"}
        body = json.dumps(message).replace('"@ID@"', "@ID@")
        return Form("/mcp", self.headers(message), body, '"id":%s*(%d+)')

    def _connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=self._patience)

    def send(self, message):
        connection = self._connect()
        connection.request("POST", "/mcp", json.dumps(message).encode(), self.headers(message))
        return connection

    def answer(self, connection):
        with contextlib.closing(connection):
            try:
                return self._read(connection.getresponse())
            except (http.client.HTTPException, ValueError) as fault:
                raise Failed(f"a broken answer: {fault!r}") from None

    def _read(self, response):
        if session := response.getheader("Mcp-Session-Id"):
            self._headers["Mcp-Session-Id"] = session
        if "event-stream" not in response.getheader("Content-Type", ""):
            return json.loads(response.read())
        answer = next((event for event in events(response) if "method" not in event), None)
        check(answer, "the stream ended with no answer")
        return answer

    def ask(self, message):
        return self.answer(self.send(message))

    def tell(self, message):
        with contextlib.closing(self.send(message)) as connection:
            status = connection.getresponse().status
        check(status == 202, f"{message['method']} got HTTP {status}")

    def call(self, tool, ref, meta=None, **arguments):
        check_done(self.ask(tool_call(tool, ref, self.meta | (meta or {}), **arguments)), ref)

    def listen(self):
        """Opens the session's own stream."""
        connection = self._connect()
        connection.request("GET", "/mcp", headers=self._headers)
        response = connection.getresponse()
        check(response.status == 200, f"opening a stream got HTTP {response.status}")
        return response


def packet(ref, context_id=None):
    return {
        "context_id": context_id or str(uuid.uuid4()),
        "timestamp": "2026-05-06T14:23:18Z",
        "source": "bench-1",
        "payload": tool_call("write", ref)["params"]["arguments"],
    }


class Packets:
    def __init__(self, gateway):
        self.port, self._headers = gateway.port, {"Content-Type": "application/json"}

    def form(self, tool, meta):
        body = json.dumps(packet("@REF@", "@UUID@"))
        return Form(f"/v1/bench/{tool}", self._headers, body, '"context_id":"[^"]*%-0*(%d+)"')

    def post(self, path, body):
        """A body that is an iterator goes in chunks."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", f"/v1/bench/{path}", body, self._headers)
        return connection.getresponse()

    def call(self, tool, ref):
        with self.post(tool, json.dumps(packet(ref))) as response:
            self.check(response.read(), ref)

    def check(self, answer, ref):
        is_done = json.loads(answer).get("payload") == [{"type": "text", "text": f"done {ref}"}]
        check(is_done, f"packet {ref} got {answer[:300]}")


class Stdio:
    def __init__(self, gateway):
        self._input, self._output = gateway.process.stdin, gateway.process.stdout.raw
        self._refs, self._lines, self._rest = {}, [], b""
        self._send(request("initialize", **HELLO))
        check("result" in self._receive(), "initialize was refused")
        self._send(notification("notifications/initialized"))

    def _send(self, message):
        self._input.write(json.dumps(message).encode() + b"\n")
        self._input.flush()

    def _receive(self):
        while not self._lines:
            check(select.select([self._output], [], [], 120)[0], "no answer for two minutes")
            chunk = self._output.read(1 << 16)
            check(chunk, "the gateway closed its output")
            *self._lines, self._rest = (self._rest + chunk).split(b"\n")
        return json.loads(self._lines.pop(0))

    def start(self, tool, ref, meta=None):
        message = tool_call(tool, ref, meta)
        self._refs[message["id"]] = ref
        self._send(message)

    def finish(self):
        """Checks the next answer, and gives its call's ref."""
        answer = self._receive()
        ref = self._refs.pop(answer.get("id"), None)
        check_done(answer, ref)
        return ref

    def call(self, tool, ref):
        self.start(tool, ref)
        self.finish()
