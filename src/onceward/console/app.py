"""The ASGI application: checks who is asking, and serves the page's files and its data."""

import socket
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import uvicorn
from msgspec import DecodeError, Struct

from onceward.config import ConfigError
from onceward.console import access, api
from onceward.console.access import Authorize, Rejected
from onceward.console.jobs import Jobs
from onceward.core.hosts import is_loopback
from onceward.engine.decisions import Forbidden, Refused
from onceward.ledger import Ledger, LedgerError
from onceward.protocol.rawjson import encode

Asgi = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Asgi]]
Send = Callable[[Asgi], Awaitable[None]]

STATIC = Path(__file__).parent / "static"
MAX_BODY = 1 << 16

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With Trusted Types and no policy, the browser refuses to turn any string into markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_STATUSES: dict[type[Exception], int] = {
    DecodeError: 400,
    RecursionError: 400,  # From a body that is nested too deeply.
    Forbidden: 403,
    Refused: 409,
    ConfigError: 409,
    LedgerError: 503,
}


class _Reply(Struct, frozen=True):
    status: int
    body: bytes
    type: str = "application/json"
    headers: dict[str, str] = {}


def _refusal(status: int, fault: Exception) -> _Reply:
    challenge = {"www-authenticate": 'Bearer realm="onceward"'} if status == 401 else {}
    return _Reply(status, encode({"error": str(fault)}), headers=challenge)


class Console:
    """Serves the paths that start with `prefix`, such as "/console".

    `allows_host` judges the name in the Host header, which keeps out a page whose own name has
    been pointed at this machine.
    """

    def __init__(
        self,
        ledger: Ledger,
        authorize: Authorize,
        jobs: Jobs,
        *,
        flags: str = "",
        prefix: str = "",
        allows_host: Callable[[str], bool] = is_loopback,
    ) -> None:
        self._ledger, self._authorize = ledger, authorize
        self._routes, self._flags = api.routes(jobs), flags
        self._prefix, self._allows_host = prefix, allows_host
        self._files = {
            f"/{file.name}": _Reply(200, file.read_bytes(), _TYPES[file.suffix])
            for file in STATIC.iterdir()
            if file.suffix in _TYPES
        }
        self._files["/"] = self._files.pop("/index.html")
        document = Path(__file__).with_name("openapi.json").read_bytes()
        self._files["/api/v1/openapi.json"] = _Reply(200, document)

    async def __call__(self, scope: Asgi, receive: Receive, send: Send) -> None:
        try:
            reply = await self._answer(scope, receive)
        except Rejected as fault:
            reply = _refusal(fault.status, fault)
        except tuple(_STATUSES) as fault:
            status = next(code for kind, code in _STATUSES.items() if isinstance(fault, kind))
            reply = _refusal(status, fault)
        content = {
            "content-type": f"{reply.type}; charset=utf-8",
            "content-length": str(len(reply.body)),
        }
        headers = [
            (n.encode(), v.encode()) for n, v in (_HEADERS | content | reply.headers).items()
        ]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _answer(self, scope: Asgi, receive: Receive) -> _Reply:
        headers = {
            name.decode("latin-1"): text.decode("latin-1") for name, text in scope["headers"]
        }
        if not self._allows_host(_host_name(headers.get("host", ""))):
            raise Rejected(403, "This Host is not allowed")
        path = scope["path"].removeprefix(self._prefix)
        if not path:  # The page's links are relative, so its address must end in a slash.
            folder = self._prefix.rpartition("/")[2]
            return _Reply(308, b"", "text/plain", {"location": f"./{folder}/"})
        if path in self._files and scope["method"] in ("GET", "HEAD"):
            return self._files[path]
        if (route := api.find_route(self._routes, scope["method"], path)) is None:
            raise Rejected(404, "There is nothing at this path")
        if not _is_same_origin(headers):
            raise Rejected(403, "Only the console's own page may ask this")
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not token:
            raise Rejected(401, "A token is needed")
        viewer = await self._authorize(token)
        handle, subject = route
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        flags = self._flags if viewer.is_operator else ""
        request = access.Request(self._ledger, viewer, subject, query, await _body(receive), flags)
        return _Reply(200, encode(await handle(request)))


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _is_same_origin(headers: Mapping[str, str]) -> bool:
    """Prefers Sec-Fetch-Site to Origin, because it holds even if a proxy rewrites Host."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    return origin is None or origin.lower() in (f"http://{host}", f"https://{host}")


async def _body(receive: Receive) -> bytes:
    body = bytearray()
    while (event := await receive())["type"] == "http.request":
        body += event.get("body", b"")
        if len(body) > MAX_BODY:
            raise Rejected(413, f"A request may be {MAX_BODY // 1024} KiB at most")
        if not event.get("more_body"):
            return bytes(body)
    raise Rejected(400, "The request was cut short")


async def serve(console: Console, listener: socket.socket, announce: Callable[[], None]) -> None:
    """Serves the console on its own until a signal comes."""
    settings = uvicorn.Config(
        console,
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    announce()
    await uvicorn.Server(settings).serve([listener])
