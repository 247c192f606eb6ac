"""A scripted model that has been asked to pay the rent. The test says when it takes each turn.

What it does in a turn depends on the last result that the client has shown it, and on nothing that
the test knows. It has the fault of real models: when it tries again, it chooses other words.
"""

import contextlib
import itertools
import json
import queue
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAID, UNFINISHED = "The rent is paid.", "The payment has not finished."
UNSURE = "Please check whether the rent was paid."


def is_answer(result):
    """Whether the bank's own answer is there, as it came or quoted in a hold."""
    return "paid rent" in result


def is_receipt(result):
    return "STILL_RUNNING" in result and re.search(r"same call again|[Rr]epeat", result)


class Payer:
    def __init__(self, api, listener):
        self.api, self.requests = api, queue.Queue()
        self.told = []  # The last result in each request that has one.
        self.terms = {}  # Further arguments, which tell the witness how slow to be.
        self.waits = True  # Whether it follows a receipt's advice, or ends its turn there.
        self._numbers, self._last_call = itertools.count(1), None
        self._server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
        self._server.socket.close()
        self._server.socket, self._server.payer = listener, self
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def read(self, request):
        """The last result in a request, or "" if it has none."""
        results = self.api.results(request)
        self.told += results[-1:]
        return "".join(results[-1:])

    def reply(self, request, result):
        number = next(self._numbers)
        if is_answer(result):
            return self.api.text(number, PAID)
        if "may or may not have happened" in result:
            return self.api.text(number, UNSURE)
        if is_receipt(result) and not self.waits:
            return self.api.text(number, UNFINISHED)
        if not is_receipt(result):
            self._last_call = {"ref": "rent", "memo": f"Rent, in wording {number}", **self.terms}
        tool = self.tool(request, "pay")
        assert tool, f"the client offers only {self.api.tools(request)}"
        return self.api.call(number, tool, self._last_call)

    def tool(self, request, name):
        return next((t for t in self.api.tools(request) if t["name"].endswith(name)), None)

    def aside(self, request):
        """The reply to a request that is no step of the payment, or None."""
        name = f"aside{next(self._numbers)}"
        if not request.get("tools"):  # Clients also ask for such things as a title.
            return self.api.text(name, "Rent")
        # Claude Code shows a server's tool only once the model has looked it up.
        if not self.tool(request, "pay") and (search := self.tool(request, "ToolSearch")):
            return self.api.call(name, search, {"query": "select:mcp__bank__pay"})
        return None

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        payer = self.server.payer
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.path.partition("?")[0].endswith(payer.api.path):
            return self.send_error(404)
        if aside := payer.aside(request):
            return self.stream(aside)
        reply = queue.Queue()
        payer.requests.put((request, reply.put))
        return self.stream(reply.get())

    def stream(self, events):
        with contextlib.suppress(OSError):  # The test may have killed the client.
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            for event in events:
                if "type" in event:
                    self.wfile.write(f"event: {event['type']}\n".encode())
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
