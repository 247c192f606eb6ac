"""Makes a REST API look like an MCP server of the new era, and says what each response proves."""

import asyncio
import base64
import contextlib
import email.utils
import logging
import time
from pathlib import Path

import aiohttp
import msgspec
from msgspec import Raw, structs
from yarl import URL

from onceward import system
from onceward.config import ServerSettings
from onceward.core import trace_context
from onceward.core.text import masked, one_line, seconds
from onceward.protocol import jsonrpc, mcp, rawjson
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Answer, Message, Request
from onceward.protocol.rawjson import Fields, members, string
from onceward.upstream.exchange import (
    OPERATION_ID,
    Exchange,
    Insight,
    MaybeSent,
    NotSent,
    Outcome,
    Unavailable,
)
from onceward.upstream.packets import LATE
from onceward.upstream.rest import document, requests
from onceward.upstream.rest.document import Api, Endpoint
from onceward.upstream.transport import Receiver, Transport
from onceward.upstream.web import FAULTS, WebTransport

log = logging.getLogger(__name__)

STATUS = "onceward/status"  # In a result's `_meta`, for rules that must tell a 404 from a 401.
LONGEST_ERROR = 4000  # Characters of an error's body, which may be a whole page.

_ACCEPT = {"Accept": "application/json, */*;q=0.5"}
_READS = ("GET", "HEAD")


class ApiSource:
    """Reads a server's document once, for all its links."""

    def __init__(self, settings: ServerSettings, max_message: int) -> None:
        self._settings, self._max_message = settings, max_message
        self._api: Api | None = None
        self._reading = asyncio.Lock()

    async def read(self) -> Api:
        """Raises Unavailable."""
        async with self._reading:
            self._api = self._api or await self._read()
        return self._api

    async def _read(self) -> Api:
        settings, place = self._settings, self._settings.openapi or ""
        location = place if "://" in place else None
        own_headers = [*settings.headers, *filter(None, [settings.key_header])]
        try:
            if location:
                data = await _Download(settings, self._max_message, location).take()
            else:
                data = await asyncio.to_thread(Path(place).read_bytes)
            api = await asyncio.to_thread(document.read, data, location, own_headers)
        except (OSError, document.BadDocument) as fault:
            cause = f"cannot be read: {fault.strerror}" if isinstance(fault, OSError) else fault
            raise Unavailable(masked(f"{place} {cause}", settings.secrets)) from None
        if not (settings.url or api.url):
            raise Unavailable("its document gives no address for the API, so it needs a `url`")
        for operation, reason in api.skipped.items():
            log.warning("%s: %s is left out, since %s", settings.name, operation, reason)
        return api


class _Download(WebTransport):
    def __init__(self, settings: ServerSettings, max_message: int, url: str) -> None:
        """The API's credentials are not for another site that merely keeps its document."""
        is_own = settings.url is not None and URL(settings.url).origin() == URL(url).origin()
        headers = settings.headers if is_own else {}
        super().__init__(structs.replace(settings, headers=headers), max_message, url)
        self._bearer = None

    async def take(self) -> bytes:
        try:
            _, response = await self._follow("GET", self._url, _ACCEPT)
            async with response:
                if response.status != 200:
                    raise document.BadDocument(f"answers HTTP {response.status}")
                data = await self._body(response)
        except FAULTS as fault:
            cause = self._judge_fault(fault).reason
            raise document.BadDocument(f"cannot be fetched: {cause}") from None
        finally:
            await self.close(at_once=True)
        if isinstance(data, Oversized):
            raise document.BadDocument("is larger than max_message")
        return data


class Rest(Transport):
    mark = system.REMOTE

    def __init__(self, settings: ServerSettings, max_message: int, source: ApiSource) -> None:
        super().__init__(settings, max_message)
        self._source = source
        self._client: _Client | None = None  # Only the document may say where the API is.

    async def open(self, receiver: Receiver) -> None:
        self._client = _Client(self._settings, self.max_message, await self._source.read())
        await self._client.open(receiver)

    def configure(self, settings: ServerSettings) -> None:
        super().configure(settings)
        if self._client:
            self._client.configure(settings)

    def send(self, message: Message, exchange: Exchange | None) -> None:
        assert self._client is not None
        self._client.send(message, exchange)

    def withdraw(self, exchange: Exchange) -> None:
        assert self._client is not None
        self._client.withdraw(exchange)

    def hang_up(self, exchange: Exchange) -> bool:
        return self._client is not None and self._client.hang_up(exchange)

    async def close(self, *, at_once: bool) -> None:
        if self._client:
            await self._client.close(at_once=at_once)


class _Client(WebTransport):
    def __init__(self, settings: ServerSettings, max_message: int, api: Api) -> None:
        super().__init__(settings, max_message, settings.url or api.url)
        self._api, self._bearer = api, None  # `onceward login` is for MCP servers.

    def send(self, message: Message, exchange: Exchange | None) -> None:
        if isinstance(message, Request) and exchange:
            exchange.is_held = True
            self._start(exchange, self._answer(message, exchange))

    def hang_up(self, exchange: Exchange) -> bool:
        """HTTP cannot cancel a write, so its answer is still listened for, for a while."""
        if (task := self._under_way.get(exchange)) is None:
            return False
        if exchange.may_leave is None:  # Only a write has that.
            return task.cancel()

        def give_up() -> None:
            task.cancel()
            self._receiver.end(exchange, MaybeSent("it never answered"))

        timer = asyncio.get_running_loop().call_later(LATE, give_up)
        task.add_done_callback(lambda _: timer.cancel())
        return False

    async def _answer(self, request: Request, exchange: Exchange) -> None:
        outcome: Outcome
        match request.method:
            case "server/discover":
                outcome = Answer({"supportedVersions": [mcp.NEW], "capabilities": {"tools": {}}})
            case "tools/list":
                outcome = Answer({"tools": [*map(self._definition, self._api.endpoints.values())]})
            case "tools/call":
                outcome = await self._call(request.params, exchange)
            case other:
                outcome = jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {other}")
        self._receiver.end(exchange, outcome)

    def _definition(self, endpoint: Endpoint) -> Fields:
        """A resend needs the same definition, so it never has a key that the write first lacked."""
        header = self._settings.key_header
        return endpoint.definition | ({"_meta": {"onceward/keyHeader": header}} if header else {})

    async def _call(self, params: Fields, exchange: Exchange) -> Outcome:
        name = string(params["name"]) or ""
        try:
            if (endpoint := self._api.endpoints.get(name)) is None:
                raise requests.BadArguments(f"The API has no operation {one_line(name, 100)}")
            request = requests.build(endpoint, members(params.get("arguments")))
        except requests.BadArguments as fault:
            exchange.insight = Insight(had_no_effect=True)
            return Answer(
                {"content": [mcp.text_block(f"{fault}. Nothing was sent.")], "isError": True}
            )
        meta, method = members(params.get("_meta")), endpoint.method
        headers = self._with_configured(request.headers) | trace_context.found_in(meta)
        key = string(meta.get(OPERATION_ID))
        if key and self._settings.key_header and method not in _READS:
            headers[self._settings.key_header] = key
        url = self._url_of(request)
        try:
            if method not in _READS:
                response = await self._send(method, url, headers, request.body or b"", exchange)
            elif self._receiver.release(exchange):
                _, response = await self._follow(method, url, headers)
            else:
                return NotSent("it was withdrawn")
            async with response:
                exchange.status = response.status
                return self._judge(method, response, await self._body(response), exchange)
        except FAULTS as fault:
            return self._judge_fault(fault)

    def _with_configured(self, headers: dict[str, str]) -> dict[str, str]:
        """The other configured headers are added as the request is sent, unless it has its own."""
        configured = {name.lower(): value for name, value in self._settings.headers.items()}
        headers = {"Accept": configured.get("accept", _ACCEPT["Accept"]), **headers}
        if "Cookie" in headers and "cookie" in configured:
            headers["Cookie"] = f"{configured['cookie']}; {headers['Cookie']}"
        return headers

    def _url_of(self, request: requests.Request) -> URL:
        base = self._url
        query = "&".join(filter(None, [base.raw_query_string, request.query]))
        path = base.raw_path.rstrip("/") + request.path
        return URL.build(
            scheme=base.scheme,
            authority=base.raw_authority,
            path=path,
            query_string=query,
            encoded=True,
        )

    def _judge(
        self,
        method: str,
        response: aiohttp.ClientResponse,
        body: bytes | Oversized,
        exchange: Exchange,
    ) -> Outcome:
        status, pause = response.status, _retry_after(response.headers.get("Retry-After"))
        line = f"HTTP {status} {one_line(response.reason or '', 100)}".strip()
        line += f". Retry after {seconds(pause)}" if pause else ""
        is_throttled = status == 429 or (status == 403 and pause is not None)
        exchange.insight = Insight(retry_after=pause)
        if is_throttled and self._settings.trust_refusals:
            return NotSent(f"it answered {line}", status=status, is_busy=True)
        if status >= 500 and method in _READS:
            said = one_line(masked(_text_of(response, body), self._settings.secrets))
            return MaybeSent(f"it answered {line}: {said}".removesuffix(": "), status=status)
        if status < 300 or status == 303:  # The second says where a write's result can be seen.
            if isinstance(body, Oversized):
                lost = f"It answered {line}, with more than max_message"
                exchange.insight = Insight(lost_result=lost)
            return Answer({**_result(line, response, body), "_meta": {STATUS: status}})
        # A 301 or a 302 may come before a write or after it.
        is_open = status >= 500 or is_throttled or status in (301, 302)
        is_refused = status in (307, 308) or (
            status in (401, 407) and self._settings.trust_refusals
        )
        exchange.insight = Insight(is_refused, is_open, retry_after=pause)
        said = masked(_text_of(response, body), self._settings.secrets)[:LONGEST_ERROR]
        text = mcp.text_block(f"{line}\n{said}".strip())
        return Answer({"content": [text], "isError": True, "_meta": {STATUS: status}})


def _result(line: str, response: aiohttp.ClientResponse, body: bytes | Oversized) -> Fields:
    kind = response.content_type
    if isinstance(body, Oversized) or not body:
        place = response.headers.get("Location")
        return {"content": [mcp.text_block(f"{line}. Location: {place}" if place else line)]}
    with contextlib.suppress(ValueError):
        data = body.decode("utf-8-sig").strip().encode()
        if "json" in kind and not rawjson.nests_deeper_than(data, jsonrpc.MAX_DEPTH - 4):
            # The answer goes out as one line, and JSON has no line break but between its tokens.
            value = Raw(msgspec.json.format(data, indent=-1))
            structured = value if data.startswith(b"{") else {"result": value}
            text = mcp.text_block(bytes(value).decode())
            return {"content": [text], "structuredContent": structured}
    if kind.startswith("text/") or response.charset or kind.endswith(("json", "xml", "yaml")):
        return {"content": [mcp.text_block(_text_of(response, body))]}
    blob = {"uri": "rest:response", "mimeType": kind, "blob": base64.b64encode(body).decode()}
    return {"content": [{"type": "resource", "resource": blob}]}


def _text_of(response: aiohttp.ClientResponse, body: bytes | Oversized) -> str:
    if isinstance(body, Oversized):
        return ""
    try:
        return body.decode(response.charset or "utf-8", "replace")
    except LookupError:  # A write that succeeded must not be lost to a misspelt charset.
        return body.decode(errors="replace")


def _retry_after(header: str | None) -> float | None:
    """It is a number of seconds, or a date."""
    if header and header.isascii() and header.isdigit():
        return float(header[:12])
    try:
        return max(email.utils.parsedate_to_datetime(header or "").timestamp() - time.time(), 0)
    except (ValueError, OverflowError):
        return None
