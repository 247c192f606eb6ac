"""Sends packets as a program without our client would."""

import http.client
import http.server
import json
import socket
import sys
import threading
import uuid
from pathlib import Path
from types import SimpleNamespace

from rig import free_port
from waiting import PATIENCE

SERVERS = Path(__file__).parent / "servers"


def packet(payload, **fields):
    return {
        "context_id": str(uuid.uuid4()),
        "timestamp": "2026-05-06T14:23:18.123+08:00",
        "source": "checkout-1.0",
        "payload": payload,
        **fields,
    }


def request(port, verb, path, body=None, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(verb, path, body, {"Content-Type": "application/json", **(headers or {})})
    response = connection.getresponse()
    data = response.read()
    connection.close()
    is_json = response.headers.get_content_type() == "application/json"
    parsed = json.loads(data) if is_json else {}
    error = parsed.get("error")
    return SimpleNamespace(
        status=response.status,
        headers=response.headers,
        data=data,
        json=parsed,
        code=error.get("code") if isinstance(error, dict) else None,
    )


def post(port, body, path="/v1/bank/pay", headers=None):
    return request(port, "POST", path, body, headers)


def get(port, path, headers=None):
    return request(port, "GET", path, None, headers)


def paths(answer):
    return [fault["path"] for fault in answer.json["error"]["details"]["faults"]]


def start_service(rig, framework, folder=SERVERS, module="packet_service"):
    port = free_port()
    command = {
        "fastapi": ["uvicorn", f"{module}:app", "--port", str(port)],
        "flask": ["flask", "--app", module, "run", "--port", str(port)],
    }[framework]
    rig.env["FRAMEWORK"] = framework
    process = rig.launch([sys.executable, "-m", *command], cwd=folder, stdout=-3)
    rig.await_port(process, port)
    return process, port


class Cutter:
    """A TCP proxy that cuts the connection in place of the first answer that holds some bytes."""

    def __init__(self, port, at):
        self._target, self._at, self.cuts = port, at, 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._listener.accept()[0]
            far = socket.create_connection(("127.0.0.1", self._target))
            for pipe in [(near, far, False), (far, near, True)]:
                threading.Thread(target=self._pipe, args=pipe, daemon=True).start()

    def _pipe(self, source, sink, is_answer):
        try:
            while data := source.recv(65536):
                if is_answer and self._at in data and not self.cuts:
                    self.cuts += 1
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass


class Scripted:
    """A service with one route, shop/order. Its last answer is repeated.

    Each answer is a status with a packet, or with the code of an error. None cuts the connection.
    """

    def __init__(self, answers):
        left = list(answers)
        pages = {
            "/healthz": {"mcp_compatible": True},
            "/schemas/index.json": {"endpoints": [{"name": "shop/order"}]},
        }

        class Handler(http.server.BaseHTTPRequestHandler):
            def answer(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                if not self.path.startswith("/v1/"):
                    self.reply(200, pages.get(self.path, {}))
                elif answer := left.pop(0) if left[1:] else left[0]:
                    self.reply(*answer)

            def reply(self, status, body):
                if isinstance(body, str):
                    body = packet(None, error={"code": body, "message": body, "details": {}})
                self.send_response(status)
                self.send_header("Location", "/v1/shop/order/1")
                self.send_header("X-Onceward-Resend", "safe")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            do_GET = do_POST = answer

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.port = self._server.server_port

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
