"""Small MCP clients that show exactly what is on the wire, and can misbehave on purpose."""

import contextlib
import http.client
import itertools
import json
import queue
import socket
import threading

from waiting import PATIENCE, until

OLD, NEW = "2025-11-25", "2026-07-28"
META = "io.modelcontextprotocol/"
INFO = {"name": "tests", "version": "1"}
HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": INFO}
ASKABLE = {"elicitation": {}, "sampling": {}, "roots": {}}
TAKES_TASKS = {"extensions": {META + "tasks": {}}}
TIMED_OUT = "McpError: MCP error -32001: Request timed out"
REPLIES = {
    "ping": {},
    "elicitation/create": {"action": "accept", "content": {"name": "Ada"}},
    "roots/list": {"roots": [{"uri": "file:///notes"}]},
    "sampling/createMessage": {
        "role": "assistant",
        "content": {"type": "text", "text": "yes"},
        "model": "m",
    },
}
MODEL = "claude-code"  # The name of a client that a model drives.
IDS = itertools.count(1000)


def in_background(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()


class Client:
    """What all transports share. `start` sends a call, and `finish` waits for its result."""

    def __init__(self, process, era, capabilities, name=INFO["name"]):
        self.info = {**INFO, "name": name}
        self.process, self.era, self.capabilities = process, era, capabilities or {}
        self.answers, self.received = {}, []
        self.replies = dict(REPLIES)  # A request for any other method is left unanswered.
        self.level = None

    def hello(self):
        params = {**HELLO, "protocolVersion": self.era, "capabilities": self.capabilities}
        return self.message("initialize", {**params, "clientInfo": self.info})

    def shake_hands(self):
        self.greeting = self.finish(self.send(self.hello()))
        self.notify("notifications/initialized", {})

    def message(self, method, params):
        if self.era == NEW:
            stamp = {"protocolVersion": NEW, "clientCapabilities": self.capabilities}
            stamp |= {"clientInfo": self.info, **({"logLevel": self.level} if self.level else {})}
            meta = {META + name: value for name, value in stamp.items()}
            params = {**params, "_meta": {**meta, **params.get("_meta", {})}}
        return {"jsonrpc": "2.0", "id": next(IDS), "method": method, "params": params}

    def tool_call(self, tool, arguments=None, key=None, meta=None):
        meta = {**(meta or {}), **({"onceward/key": key} if key else {})}
        params = {"name": tool, "arguments": arguments or {}, **({"_meta": meta} if meta else {})}
        return self.message("tools/call", params)

    def start(self, tool, arguments=None, key=None, meta=None):
        return self.send(self.tool_call(tool, arguments, key, meta))

    def finish(self, pending):
        answer = self.answer(pending)
        assert "result" in answer, answer
        return answer["result"]

    def call(self, tool, arguments=None, key=None, meta=None):
        return self.finish(self.start(tool, arguments, key, meta))

    def manage(self, action, operation=None, **more):
        named = {"operation": operation} if operation else {}
        return self.call("onceward_operation", {"action": action, **named, **more})

    def request(self, method, params=None):
        return self.finish(self.send(self.message(method, params or {})))

    def error(self, method, params=None):
        answer = self.answer(self.send(self.message(method, params or {})))
        assert "error" in answer, answer
        return answer["error"]

    def notify(self, method, params):
        self.post({"jsonrpc": "2.0", "method": method, "params": params})

    def converse(self, method, params):
        """A request, and as many further rounds as the server asks for."""
        result = self.request(method, params)
        while result.get("resultType") == "input_required":
            result = self.request(method, {**params, **self.next_round(result)})
        return result

    def next_round(self, result):
        asked = result.get("inputRequests", {})
        responses = {key: self.replies[request["method"]] for key, request in asked.items()}
        state = {"requestState": result["requestState"]} if "requestState" in result else {}
        return {"inputResponses": responses, **state}

    def listing(self, method, field):
        page = self.request(method)
        items = page[field]
        while page.get("nextCursor") is not None:
            page = self.request(method, {"cursor": page["nextCursor"]})
            items += page[field]
        return items

    def tools(self):
        return {tool["name"]: tool for tool in self.listing("tools/list", "tools")}

    def introduction(self):
        return self.request("server/discover") if self.era == NEW else self.greeting

    def set_level(self, level):
        if self.era == NEW:
            self.level = level
        else:
            self.request("logging/setLevel", {"level": level})

    def listen(self, *uris):
        """Asks to hear of every list change, and of updates to these resources."""
        if self.era != NEW:
            for uri in uris:
                self.request("resources/subscribe", {"uri": uri})
            return self.open_general_stream()
        wanted = {f"{kind}ListChanged": True for kind in ["tools", "prompts", "resources"]}
        params = {"notifications": {**wanted, "resourceSubscriptions": list(uris)}}
        pending = self.watch(self.send(self.message("subscriptions/listen", params)))
        until(lambda: self.heard("notifications/subscriptions/acknowledged"))
        return pending

    def heard(self, method):
        """The params of each notification or request of this method, so far."""
        return [m.get("params", {}) for m in list(self.received) if m.get("method") == method]

    def steps(self):
        return [params["progress"] for params in self.heard("notifications/progress")]

    def take(self, message):
        self.received.append(message)
        if "id" in message and message.get("method") in self.replies:
            self.reply(message, result=self.replies[message["method"]])

    def reply(self, request, **outcome):
        self.post({"jsonrpc": "2.0", "id": request["id"], **outcome})

    def kill(self):
        self.process.kill()
        self.process.wait()


class Duplex(Client):
    """A transport on which everything arrives on one stream."""

    def arrived(self, message):
        self.take(message)
        if "method" not in message:
            self.box(message.get("id")).put(message)

    def box(self, request_id):
        return self.answers.setdefault(request_id, queue.Queue())

    def send(self, message):
        self.post(message)
        return message.get("id")

    def answer(self, request_id, seconds=PATIENCE):
        with contextlib.suppress(queue.Empty):
            return self.box(request_id).get(timeout=seconds)
        raise AssertionError(f"no answer to {request_id} in {seconds} s")

    def watch(self, request_id):
        return request_id

    def open_general_stream(self):
        pass

    def cancel(self, request_id, reason="user pressed stop"):
        self.notify("notifications/cancelled", {"requestId": request_id, "reason": reason})


class Stdio(Duplex):
    def __init__(self, process, era, capabilities=None, handshake=True, **more):
        super().__init__(process, era, capabilities, **more)
        self.lines, self.writing = [], threading.Lock()
        in_background(self.read)
        if era != NEW and handshake:
            self.shake_hands()

    def read(self):
        for line in self.process.stdout:
            self.lines.append(line)
            with contextlib.suppress(ValueError, AttributeError):
                parsed = json.loads(line)
                for message in parsed if isinstance(parsed, list) else [parsed]:
                    self.arrived(message)

    def write(self, data):
        with self.writing:
            self.process.stdin.write(data + b"\n")
            self.process.stdin.flush()

    def post(self, message):
        self.write(json.dumps(message).encode())


class Exchange(http.client.HTTPConnection):
    """One HTTP request on a connection of its own."""

    request_id = answers = received = None

    def __init__(self, port, verb, path, body, headers):
        super().__init__("127.0.0.1", port, timeout=PATIENCE)
        self.request(verb, path, body, {k: v for k, v in headers.items() if v is not None})
        self.wire = self.sock

    def response(self):
        self.received = self.received or self.getresponse()
        return self.received

    def drop(self):
        """Cuts the connection, even under a thread that is reading it."""
        with contextlib.suppress(OSError):
            self.wire.shutdown(socket.SHUT_RDWR)

    def frames(self):
        """Yields the fields of each SSE event. A comment is the field with no name."""
        fields = {}
        for line in self.response():
            name, _, value = line.decode().rstrip("\r\n").partition(":")
            if line.strip():
                value = value.removeprefix(" ")
                fields[name] = f"{fields[name]}\n{value}" if name in fields else value
            elif fields:
                yield fields
                fields = {}


class Http(Client):
    """Each request has its own connection: closing it is a dropped connection."""

    def __init__(self, process, port, era, session=None, capabilities=None, path="/mcp", **more):
        super().__init__(process, era, capabilities, **more)
        self.port, self.session, self.path = port, session, path
        if era != NEW and not session:
            self.shake_hands()

    def another(self, era=None, **options):
        """A second client of the same gateway."""
        return Http(self.process, self.port, era or self.era, **options)

    def open(self, verb, path, body=None, headers=None):
        base = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": self.era if self.era >= "2025-06-18" else None,
            "Mcp-Session-Id": self.session,
        }
        return Exchange(self.port, verb, path, body, {**base, **(headers or {})})

    def send(self, message, headers=None):
        mirrored, params = {}, message.get("params", {})
        if self.era == NEW:
            name = params.get("name") or params.get("taskId") or params.get("uri")
            mirrored = {"Mcp-Method": message.get("method"), "Mcp-Name": name}
        exchange = self.open("POST", self.path, json.dumps(message), mirrored | (headers or {}))
        exchange.request_id = message.get("id")
        if message.get("method") == "initialize":
            self.session = exchange.response().getheader("Mcp-Session-Id")
        return exchange

    def post(self, message):
        with contextlib.closing(self.send(message)) as exchange:
            assert exchange.response().status == 202, exchange.response().read()

    def resume(self, event_id):
        return self.open("GET", self.path, headers={"Last-Event-ID": event_id})

    def open_general_stream(self):
        exchange = self.open("GET", self.path)
        assert exchange.response().status == 200
        return self.watch(exchange)

    def end_session(self):
        return self.open("DELETE", self.path).response().status

    def events(self, exchange):
        """Yields (event id, message) from an SSE or a plain JSON response."""
        response = exchange.response()
        with contextlib.closing(response), contextlib.closing(exchange):
            if "event-stream" in response.getheader("Content-Type", ""):
                bodies = ((frame.get("id"), frame.get("data")) for frame in exchange.frames())
            else:
                bodies = [(None, response.read())]
            for event_id, body in bodies:
                parsed = json.loads(body) if body else []
                for message in parsed if isinstance(parsed, list) else [parsed]:
                    yield event_id, message

    def read_answer(self, exchange):
        for _, message in self.events(exchange):
            self.take(message)
            if "method" not in message:
                return message
        return {"no answer": f"HTTP {exchange.response().status}"}

    def watch(self, exchange):
        """Reads a response in the background, so that `heard` fills while the test goes on."""

        def read():
            with contextlib.suppress(OSError, http.client.HTTPException):
                exchange.answers.put(self.read_answer(exchange))

        exchange.answers = queue.Queue()
        in_background(read)
        return exchange

    def answer(self, exchange):
        if exchange.answers:
            return exchange.answers.get(timeout=PATIENCE)
        return self.read_answer(exchange)

    def cancel(self, exchange, reason="user pressed stop"):
        if self.era == NEW:
            exchange.drop()
        else:
            params = {"requestId": exchange.request_id, "reason": reason}
            self.notify("notifications/cancelled", params)


class Sse(Duplex):
    """The HTTP+SSE transport of 2024-11-05."""

    def __init__(self, process, port, era="2024-11-05", capabilities=None):
        super().__init__(process, era, capabilities)
        self.port = port
        self.stream = Exchange(port, "GET", "/sse", None, {"Accept": "text/event-stream"})
        frames = (frame for frame in self.stream.frames() if "data" in frame)
        opening = next(frames)
        assert opening["event"] == "endpoint"
        self.endpoint = opening["data"].removeprefix(f"http://127.0.0.1:{port}")
        in_background(self.read, frames)
        self.shake_hands()

    def read(self, frames):
        with contextlib.suppress(OSError, http.client.HTTPException):
            for frame in frames:
                self.arrived(json.loads(frame["data"]))

    def post(self, message):
        headers = {"Content-Type": "application/json"}
        exchange = Exchange(self.port, "POST", self.endpoint, json.dumps(message), headers)
        with contextlib.closing(exchange):
            assert exchange.response().status == 202
