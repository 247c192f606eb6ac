"""HTTP servers and proxies on loopback, each with one real fault."""

import contextlib
import http.client
import socketserver
import ssl
import threading
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import trustme


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, headers, text = self.server.respond(self, body)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(text)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text)

    do_GET = do_POST = do_DELETE = answer


class Site(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, respond, tls=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.respond, self.port = respond, self.server_address[1]
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.port}/mcp"
        if tls is True:  # Signed by an authority that nobody trusts.
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *fault):
        self.shutdown()
        self.socket.close()


def always(status, text="", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request, body: (status, headers, text.encode())


def proxy(url):
    """Knows only the server's own path, and passes nothing on until it has all of it."""
    target = urlsplit(url)

    def respond(request, body):
        if request.path != target.path:
            return 404, {}, b""
        try:
            with contextlib.closing(http.client.HTTPConnection(target.netloc)) as server:
                server.request(request.command, request.path, body, dict(request.headers))
                response = server.getresponse()
                return response.status, dict(response.headers), response.read()
        except OSError:
            return 502, {}, b"Bad Gateway"

    return respond
