"""A webhook's other end, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from waiting import until

SECRET = "whsec_c2VjcmV0LW9mLXRoZS1yZWNlaXZlcg=="


class Receiver(ThreadingHTTPServer):
    """`answer` gives the status of each request. With None, the request hangs."""

    def __init__(self, answer=lambda: 204):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hooks/s3cr3t-path"
        self.answer, self.tries, self.taken = answer, [], []
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def settings(self, more=""):
        return f'[[notify]]\nurl = "{self.url}"\nsecret = "{SECRET}"\n{more}\n'

    def events(self, kind):
        """The data of those that it took, whether they came alone or in a summary."""
        found = [
            event
            for message in list(self.taken)
            for event in (message["data"]["events"] if message["type"] == "summary" else [message])
        ]
        return [event["data"] for event in found if event["type"] == kind]

    def hears(self, kind):
        return until(lambda: self.events(kind))[0]

    def handle_error(self, *_):
        """A sender may be killed in the middle of a request."""

    def close(self):
        self.closed.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.answer()
        self.server.tries.append((self.path, dict(self.headers), body))
        if status is None:
            self.server.closed.wait()
            return
        if status < 300:
            self.server.taken.append(json.loads(body))
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()

    def log_message(self, *_):
        pass
