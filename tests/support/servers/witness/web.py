"""Streamable HTTP in both eras, and HTTP+SSE, on a free loopback port.

A call's `fault` may be `status_N` (refuse it, unrun), `status_N_after` (run it, then answer with
that status), `cut` (run it, but close its stream at once) or `cut_midway` (close after one event).
POST /forget ends every session, and POST /hang-up closes every open stream.
"""

import contextlib
import json
import select
import socketserver
import uuid
from http.server import BaseHTTPRequestHandler

import changes
import dispatch
from calls import META, Session, encode
from journal import record
from mirrored import mismatch
from options import NEW, OPTIONS
from streams import Stream
from tools import strikes

STATUS = {-32020: 400, -32021: 400, -32022: 400, -32602: 400, -32601: 404}
SESSIONS, OPEN = {}, set()


class WebSession(Session):
    def __init__(self):
        self.id, self.general, self.streams = uuid.uuid4().hex, Stream(), {}
        super().__init__(self.general.send)


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def head(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status, body=b"", headers=None):
        kind = {"Content-Type": "application/json"} if body else {}
        self.head(status, {"Content-Length": len(body), **kind, **(headers or {})})
        self.wfile.write(body)

    def refuse(self, status, code, message, request_id=None):
        self.reply(status, encode(id=request_id, error={"code": code, "message": message}))

    def connected(self):
        return self in OPEN and not select.select([self.connection], [], [], 0)[0]

    def pour(self, stream, position=0, limit=None, opening=b""):
        OPEN.add(self)
        self.head(200, {"Content-Type": "text/event-stream"})
        self.wfile.write(opening)
        if limit == 0:
            return
        for number, data in stream.follow(position, self.connected):
            cursor = f"id: {stream.number}-{number}\n" if OPTIONS.resumable else ""
            self.wfile.write(b"%bevent: message\ndata: %b\n\n" % (cursor.encode(), data))
            if number == limit:
                return

    def session(self):
        """The request's session. Without one, the request has been refused."""
        name = self.headers["Mcp-Session-Id"]
        if name is None:
            self.refuse(400, -32600, "Missing session id")
        elif name not in SESSIONS and OPTIONS.forgotten >= 500:
            self.reply(OPTIONS.forgotten)
        elif name not in SESSIONS:
            self.refuse(OPTIONS.forgotten, -32600, "Session not found")
        return SESSIONS.get(name)

    def do_GET(self):
        if OPTIONS.over == "sse":
            session = WebSession()
            SESSIONS[session.id] = session
            endpoint = f"event: endpoint\ndata: /messages/{session.id}\n\n"
            self.pour(session.general, opening=endpoint.encode())
        elif OPTIONS.revisions == [NEW]:
            self.reply(405)
        elif session := self.session():
            self.resume_or_listen(session)

    def resume_or_listen(self, session):
        cursor = self.headers["Last-Event-ID"]
        if cursor and OPTIONS.resumable:
            record("resume", cursor=cursor)
            number, position = map(int, cursor.split("-"))
            stream = session.streams.get(number, session.general)
            self.pour(stream, max(0, position - OPTIONS.overlap))
        else:
            record("listening")
            self.pour(session.general, session.general.sent)

    def do_DELETE(self):
        if session := self.session():
            record("closed")
            del SESSIONS[session.id]
            self.reply(200)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path in ["/forget", "/hang-up"]:
            if self.path == "/forget":
                SESSIONS.clear()
                changes.SESSIONS.clear()
            OPEN.clear()
            self.reply(204)
        elif OPTIONS.over != "sse":
            self.take(json.loads(body))
        elif session := SESSIONS.get(self.path.removeprefix("/messages/")):
            self.reply(202)
            dispatch.receive(session, json.loads(body), headers=dict(self.headers))
        else:
            self.reply(404 if self.path.startswith("/messages/") else 405)

    def take(self, message):
        meta = (message.get("params") or {}).get("_meta") or {}
        if NEW in OPTIONS.revisions and META + "protocolVersion" in meta:
            if header := mismatch(self.headers, message):
                self.refuse(400, -32020, f"{header} differs from the body", message.get("id"))
            else:
                self.answer(WebSession(), message)
        elif message.get("method") == "initialize":
            session = WebSession()
            SESSIONS[session.id] = session
            self.answer(session, message)
        elif session := self.session():
            self.answer(session, message)

    def answer(self, session, message):
        if "method" not in message or "id" not in message:
            dispatch.receive(session, message)
            return self.reply(202)
        args = (message.get("params") or {}).get("arguments") or {}
        fault = args.get("fault", "")
        if not (fault.startswith(("status", "cut")) and strikes(args, fault)):
            fault = ""
        if fault.startswith("status") and not fault.endswith("after"):
            record("refused", ref=args["ref"])
            return self.reply(int(fault.split("_")[1]))
        stream = Stream()
        session.streams[stream.number] = stream
        headers = {name.lower(): value for name, value in self.headers.items()}
        call = dispatch.receive(session, message, stream.send, stream.end, headers)
        return self.deliver(call, stream, fault)

    def deliver(self, call, stream, fault):
        OPEN.add(self)
        if fault.startswith("cut"):
            return self.pour(stream, limit=int(fault == "cut_midway"))
        if fault or (OPTIONS.json and call.method != "subscriptions/listen"):
            list(stream.follow(0, self.connected))
        elif call.modern:  # An error needs its own HTTP status, so see what comes first.
            next(stream.follow(0, self.connected), None)
        if fault:
            return self.reply(int(fault.split("_")[1]))
        quiet = len(stream.events) == 1 and (call.modern or call.method == "initialize")
        if stream.ended and (OPTIONS.json or quiet):
            return self.reply_whole(call, stream.events[-1])
        with contextlib.suppress(ConnectionError):
            self.pour(stream)
        if call.modern and not stream.ended:
            dispatch.cancel(call)
        return None

    def reply_whole(self, call, data):
        code = json.loads(data.decode(errors="replace")).get("error", {}).get("code")
        session = {"Mcp-Session-Id": call.session.id} if call.method == "initialize" else {}
        self.reply(STATUS.get(code, 200) if call.modern else 200, data, session)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256


def serve():
    with Server(("127.0.0.1", 0), Handler) as server:
        path = "sse" if OPTIONS.over == "sse" else "mcp"
        record("serving", url=f"http://127.0.0.1:{server.server_address[1]}/{path}")
        server.serve_forever()
