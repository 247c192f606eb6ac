"""Why a server with a URL cannot be used. A failed handshake says little, so it is probed again."""

import asyncio
import contextlib
import ssl

import aiohttp
from msgspec import Struct
from yarl import URL

from onceward.core.text import masked, one_line, seconds
from onceward.doctor.findings import Finding, Level, fault, warning
from onceward.doctor.launches import Launch
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import Unavailable
from onceward.upstream.handshake import OWN_INFO
from onceward.upstream.link import Link
from onceward.upstream.logins import (
    IssuerFailed,
    has_own_credentials,
    login_command,
    missing_scope,
    step_up_command,
)
from onceward.upstream.pending import LISTEN
from onceward.upstream.server import HOUSEKEEPER
from onceward.upstream.sse import Sse
from onceward.upstream.streamable import Streamable
from onceward.upstream.web import FAULTS, WebTransport, Withheld, is_stream

CONNECT_TIMEOUT = 15.0
_CHECK_PROXY = "Correct HTTPS_PROXY or HTTP_PROXY, or name the server's host in NO_PROXY"
_HELLO = {"protocolVersion": mcp.OLD, "capabilities": {}, "clientInfo": OWN_INFO}


class Reply(Struct, frozen=True):
    status: int
    kind: str  # Its content type.
    said: str  # The start of its body.
    location: str
    challenge: str


class Probe(WebTransport):
    """Single requests, with the headers, the login and the trace of the real ones."""

    async def ask(self, verb: str, url: URL) -> Reply:
        hello = jsonrpc.serialize(jsonrpc.Request(1, "initialize", _HELLO))
        body = hello if verb == "POST" else None
        async with asyncio.timeout(min(CONNECT_TIMEOUT, self._settings.start_within)):
            _, response = await self._follow(verb, url, {}, body)
            async with response:
                data = b"" if is_stream(response) else await self._body(response)
        text = data.decode(errors="replace") if isinstance(data, bytes) else ""
        return Reply(
            response.status,
            response.content_type,
            one_line(masked(text, self._settings.secrets), 200),
            response.headers.get("Location", ""),
            response.headers.get("WWW-Authenticate", ""),
        )


async def explain(launch: Launch, failure: Exception) -> Finding:
    try:
        url, probe = URL(launch.server.url or ""), Probe(launch.server, launch.max_message)
    except Unavailable as error:
        return fault("unreachable", str(error), _CHECK_PROXY)
    try:
        if launch.server.protocol == "packet":
            return await _explain_service(launch, probe, url, failure)
        reply = await probe.ask("POST", url)
        if reply.status in (404, 405):
            return await _explain_absence(probe, url, reply, failure)
        return _explain_reply(launch, url, reply, failure)
    except FAULTS as error:
        return _explain_silence(launch, url, error)
    finally:
        await probe.close(at_once=True)


async def _explain_service(launch: Launch, probe: Probe, url: URL, failure: Exception) -> Finding:
    health = url.with_path(f"{url.path.rstrip('/')}/healthz", keep_query=True)
    reply = await probe.ask("GET", health)
    if reply.status >= 300 and reply.status not in (404, 405):
        return _explain_reply(launch, url, reply, failure)
    fix = "Give the address under which it has /healthz. For an MCP server, remove `protocol`"
    return fault("wrong_url", f"It is no service for packets: {failure}", fix)


def _explain_silence(launch: Launch, url: URL, error: Exception) -> Finding:
    if isinstance(error, Withheld):
        if isinstance(error.__context__, IssuerFailed):
            return fault("unreachable", f"It was not asked, since {error}", "Try again later")
        cause = str(error).partition(". Run `")[0]
        return fault("login_needed", f"It was not asked: {cause}", _log_in(launch))
    if isinstance(error, aiohttp.ClientHttpProxyError):
        cause = f"Its proxy refused a tunnel with HTTP {error.status}"
        return fault("unreachable", cause, _CHECK_PROXY)
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        cause = f"No connection to its proxy, port {error.port} of {error.host}"
        return fault("unreachable", f"{cause}: {_why(error.os_error)}", _CHECK_PROXY)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", error.certificate_error)
        fix = "Renew it, use the name it was made for, or name its authority in SSL_CERT_FILE"
        return fault("certificate", f"Its certificate is not trusted: {why}", fix)
    if isinstance(error, ssl.SSLError):
        cause = f"Port {url.port} of {url.host} does not speak TLS as expected"
        return fault("wrong_url", cause, "Try http:// in place of https://, or another port")
    if isinstance(error, aiohttp.ClientConnectorError):
        cause = f"No connection to port {url.port} of {url.host}: {_why(error.os_error)}"
        return fault("unreachable", cause, "Start the server, or correct the URL's host and port")
    if isinstance(error, TimeoutError):
        fix = "See that the server runs, and that no firewall or proxy holds its answers back"
        return fault("no_answer", f"Port {url.port} of {url.host} does not answer", fix)
    cause = f"What listens on port {url.port} of {url.host} gave no HTTP answer"
    return fault("wrong_url", cause, "Check the URL's port, and whether it should be https://")


def _why(error: OSError) -> str:
    return "nothing listens there" if isinstance(error, ConnectionRefusedError) else str(error)


async def _explain_absence(probe: Probe, url: URL, reply: Reply, failure: Exception) -> Finding:
    """An HTTP+SSE server refuses a POST in the same way, and answers a GET."""
    if isinstance(failure, TimeoutError):
        cause = "Its event stream does not arrive. A proxy seems to be buffering it"
        return fault("buffering", cause, UNBUFFER)
    fix = "Correct the URL's path. It is often /mcp"
    for path in dict.fromkeys([f"{url.path.rstrip('/')}/mcp", "/mcp", "/sse"]):
        with contextlib.suppress(*FAULTS):
            other = await probe.ask("GET" if path == "/sse" else "POST", url.with_path(path))
            is_mcp = other.kind == "text/event-stream" or '"jsonrpc"' in other.said
            if path != url.path and other.status == 200 and is_mcp:
                fix = f"Change the URL's path to {path}, where an MCP server answers"
                break
    return fault(
        "wrong_url", f"It answered HTTP {reply.status}: no MCP server is at that path", fix
    )


def _explain_reply(launch: Launch, url: URL, reply: Reply, failure: Exception) -> Finding:
    status = reply.status
    said = f": {reply.said}" if reply.said and reply.kind != "text/html" else ""
    cause = f"It answered HTTP {status}{said}"
    if status == 407:
        return fault("unreachable", f"{cause}. Its proxy wants a password", _CHECK_PROXY)
    if status in (401, 403):
        return _explain_refusal(launch, reply, cause)
    if 300 <= status < 400:
        target = url.join(URL(reply.location)).with_query(None).with_user(None)
        cause = f"It redirects to {target}, which is not followed, lest a write be sent twice"
        return fault("wrong_url", cause, "If that is the server, make it the URL")
    if status in (502, 503, 504):
        fix = "A proxy answered, and could not reach the server. Start it, or correct the proxy"
        return fault("bad_gateway", cause, fix)
    if status >= 500:
        return fault("server_error", cause, "The fault is in the server. See its log")
    if status == 429:
        return fault("rate_limited", cause, "Wait, and try again")
    if status >= 400:
        fix = "Check its `headers` and `revision`, and whether the URL should be https://"
        return fault("bad_request", cause, fix)
    if reply.kind != "text/event-stream" and '"jsonrpc"' not in reply.said:
        cause = f"It answered with {reply.kind}, and not with MCP"
        return fault("wrong_url", cause, "Correct the URL's port or path. The path is often /mcp")
    return fault("handshake", f"The handshake failed: {failure}", "Run doctor with --trace")


def _explain_refusal(launch: Launch, reply: Reply, cause: str) -> Finding:
    if has_own_credentials(launch.server):
        return fault("refused", cause, "Renew the credentials in its `headers` or its URL")
    if reply.status == 401 and not launch.is_protected:
        return Finding(Level.NOTE, "login_needed", "It needs a login, which the client keeps")
    if reply.status == 401:
        return fault("login_needed", cause, f"{_log_in(launch)}, or put its key in `headers`")
    if scope := missing_scope(reply.challenge):
        return fault("login_needed", cause, f"Run `{step_up_command(launch.server, scope)}`")
    return fault("refused", cause, "See that this account, and this machine, may use the server")


def _log_in(launch: Launch) -> str:
    return f"Run `{login_command(launch.server)}`"


def mismatch(launch: Launch, link: Link) -> Finding | None:
    """Checks the entry's `type`. Onceward detects the transport, but a client trusts its file."""
    declared = launch.entry.fields.get("type") if launch.entry else None
    if launch.is_protected or not launch.entry or not isinstance(declared, str):
        return None
    is_sse = isinstance(link.transport, Sse)
    if (declared == "sse") == is_sse:
        return None
    spoken = "HTTP+SSE" if is_sse else "Streamable HTTP"
    right = "sse" if is_sse else launch.entry.form.remote_type or "http"
    cause = f"Its `type` is {declared}, but it speaks {spoken}"
    return fault("wrong_transport", cause, f"Set `type` to {right}")


STREAM_TIMEOUT = 4.0
UNBUFFER = (
    "Turn buffering off in the proxy (nginx: `proxy_buffering off`), "
    "or have the server send `X-Accel-Buffering: no`"
)


class _Subscriber:
    origin = HOUSEKEEPER

    def __init__(self) -> None:
        self.has_heard = asyncio.Event()

    def notify(self, method: str, params: Fields) -> None:
        self.has_heard.set()

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A subscription takes no requests")


async def buffering(link: Link) -> Finding | None:
    """Looks for a proxy that buffers. Behind one, not even the start of an open stream arrives."""
    if not isinstance(link.transport, Streamable):  # An HTTP+SSE handshake is proof enough.
        return None
    has_heard = link.transport.has_heard_get
    if link.revision >= mcp.NEW:
        subscriber = _Subscriber()
        has_heard = subscriber.has_heard
        exchange = link.send(LISTEN, {"notifications": {"toolsListChanged": True}}, subscriber)
        exchange.on_end = lambda _: has_heard.set()
    try:
        await asyncio.wait_for(has_heard.wait(), STREAM_TIMEOUT)
    except TimeoutError:
        cause = f"An open stream brought nothing in {seconds(STREAM_TIMEOUT)}"
        harm = "If a proxy buffers it, progress and questions come late or never"
        return warning("buffering", f"{cause}. {harm}", UNBUFFER)
    return None
