"""Makes a service that speaks context packets look like an MCP server of the new era."""

import asyncio
import time
from collections import Counter
from typing import Any
from urllib.parse import quote

import aiohttp
from msgspec import Raw
from yarl import URL

from onceward.config import ServerSettings
from onceward.core import contract, envelope, trace_context
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.operation import Effect
from onceward.core.text import masked, one_line, timestamp
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Answer, Message, Request
from onceward.protocol.rawjson import Fields, as_object, encode, items, members, plain, string
from onceward.upstream.exchange import (
    OPERATION_ID,
    Exchange,
    MaybeSent,
    NotSent,
    Outcome,
    Unavailable,
)
from onceward.upstream.transport import Receiver
from onceward.upstream.web import FAULTS, REFUSALS, WebTransport

CHECK_EVERY = 2.0
CHECK_WITHIN = 5.0
POLL_EVERY = 0.5
LATE = 600.0  # How long a call that was given up is still listened to, or polled.

_HEADERS = {"Accept": "application/json", contract.VERSION_HEADER: envelope.VERSION}
_NOT_RUN = ("UNAUTHENTICATED", "OVERLOADED")
_FAILED_INSIDE = ("INTERNAL_ERROR", "INVALID_RESULT")
_HINTS = {"read": {"readOnlyHint": True}, "idempotent": {"idempotentHint": True}}


class Packets(WebTransport):
    def __init__(self, settings: ServerSettings, max_message: int) -> None:
        super().__init__(settings, max_message)
        self._endpoints: dict[str, str] = {}  # By the tool's name.
        self._reads: set[str] = set()  # The tools that the service says have no effect.

    async def open(self, receiver: Receiver) -> None:
        await super().open(receiver)
        await self._check_health()
        self._tasks.start(self._watch_health())

    def send(self, message: Message, exchange: Exchange | None) -> None:
        """A packet that has left cannot be cancelled, so it may still be answered late."""
        if isinstance(message, Request) and exchange:
            exchange.is_held = True
            self._start(exchange, self._answer(message, exchange))

    async def _answer(self, request: Request, exchange: Exchange) -> None:
        try:
            outcome = await self._outcome(request, exchange)
        except Unavailable as fault:
            outcome = NotSent(str(fault))
        except MemoryError:
            outcome = MaybeSent(jsonrpc.NO_MEMORY, unreadable=not exchange.is_held)
        self._receiver.end(exchange, outcome)

    def _drop_overdue(self) -> None:
        """A service that never answers would otherwise cost a socket or a poll for ever."""
        long_ago = asyncio.get_running_loop().time() - LATE
        for exchange, answering in list(self._under_way.items()):
            if exchange.cancelled_at is not None and exchange.cancelled_at < long_ago:
                answering.cancel()
                self._receiver.end(exchange, MaybeSent("it never answered"))

    async def _outcome(self, request: Request, exchange: Exchange) -> Outcome:
        match request.method:
            case "server/discover":
                return Answer({"supportedVersions": [mcp.NEW], "capabilities": {"tools": {}}})
            case "tools/list":
                return Answer({"tools": await self._list_tools()})
            case "tools/call":
                return await self._call(request.params, exchange)
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {request.method}")

    async def _check_health(self) -> None:
        health = members(await self._read("/healthz"))
        if plain(health.get("mcp_compatible")) is not True:
            raise Unavailable("its /healthz does not say mcp_compatible: true")

    async def _watch_health(self) -> None:
        """Calls that are under way may finish. New ones need a new link, which checks again."""
        try:
            while True:
                await asyncio.sleep(CHECK_EVERY)
                self._drop_overdue()
                await self._check_health()
        except Unavailable as fault:
            self._receiver.retire(str(fault))

    async def _list_tools(self) -> list[Fields]:
        index = members(await self._read(contract.INDEX))
        entries = {
            name: entry
            for entry in map(members, items(index.get("endpoints")))
            if "/" in (name := string(entry.get("name")) or "")
        }
        uses = Counter(name.partition("/")[2] for name in entries)
        tools, endpoints, reads = [], {}, set()
        for name, entry in entries.items():
            server, _, tool = name.partition("/")
            own_name = tool if uses[tool] == 1 else f"{server}__{tool}"
            endpoints[own_name] = name
            if string(entry.get("effect")) == Effect.READ:
                reads.add(own_name)
            tools.append({"name": own_name, **await self._describe(server, tool, entry)})
        self._endpoints, self._reads = endpoints, reads
        return tools

    async def _describe(self, server: str, tool: str, entry: Fields) -> Fields:
        given, returned = [
            await self._read(f"/schemas/{contract.schema_name(server, tool, side)}")
            for side in ("input", "output")
        ]
        # With any other type, clients reject the whole list of tools.
        described: Fields = {"inputSchema": {**members(given), "type": "object"}}
        if string(members(returned).get("type")) == "object":  # Older clients take no other.
            described["outputSchema"] = returned
        if description := string(entry.get("description")):
            described["description"] = description
        if hints := _HINTS.get(string(entry.get("effect")) or ""):
            described["annotations"] = hints
        return described

    async def _read(self, path: str) -> Raw:
        try:
            async with (
                asyncio.timeout(CHECK_WITHIN),
                await self._request("GET", self._at(path), _HEADERS) as response,
            ):
                if response.status != 200:
                    raise Unavailable(f"at {one_line(path)} {self._judge_status(response).reason}")
                body = await self._body(response)
        except TimeoutError:
            raise Unavailable(f"it did not answer at {one_line(path)} in time") from None
        except FAULTS as fault:
            raise Unavailable(self._judge_fault(fault).reason) from None
        if (fields := _object_in(body)) is None:
            raise Unavailable(f"what it serves at {one_line(path)} is no JSON object")
        return Raw(encode(fields))

    async def _call(self, params: Fields, exchange: Exchange) -> Outcome:
        name = string(params["name"]) or ""
        if name not in self._endpoints:
            await self._list_tools()
        if name not in self._endpoints:
            return jsonrpc.error(jsonrpc.INVALID_PARAMS, f"Unknown tool: {name}")
        url, packet = self._at(f"/v1/{self._endpoints[name]}"), _packet_for(params)
        headers, body = _HEADERS | packet.trace_context, envelope.write(packet)
        try:
            async with await self._request("POST", url, headers, body, exchange) as response:
                exchange.status = response.status
                if response.status != 202:
                    return await self._judge(response, packet, name)
                location = response.headers.get("Location", "")
        except FAULTS as fault:
            return self._judge_fault(fault)
        return await self._poll(url, location, packet, name)

    async def _poll(self, posted_to: URL, location: str, sent: Envelope, tool: str) -> Outcome:
        """The service has the call by now, so no fault here shows that it had no effect."""
        try:
            url = posted_to.join(URL(location))
            # Our headers may hold credentials, so no other origin is polled.
            if not location or url.origin() != posted_to.origin():
                return MaybeSent("it answered HTTP 202 with no Location of its own to poll")
            while True:
                await asyncio.sleep(POLL_EVERY)
                async with await self._request("GET", url, _HEADERS) as response:
                    if response.status in (*REFUSALS, 404, 503):
                        return MaybeSent(f"a poll got HTTP {response.status}")
                    if response.status != 202:
                        return await self._judge(response, sent, tool)
        except FAULTS as fault:
            return MaybeSent(f"it could not be polled: {self._judge_fault(fault).reason}")

    async def _judge(self, response: aiohttp.ClientResponse, sent: Envelope, tool: str) -> Outcome:
        """Decides what a service's response proves: an answer, "not sent" or "maybe sent".

        Only a packet with our context id counts as a successful answer. A response that is no
        packet may be a proxy's, after the service acted.
        """
        body = await self._body(response)
        if isinstance(body, Oversized) and body.lacked_memory:
            raise MemoryError
        packet = envelope.read(_object_in(body) or {})[0]
        is_ours = packet.context_id.lower() == sent.context_id
        code, message = (string((packet.error or {}).get(name)) for name in ("code", "message"))
        # A route may answer 403 or 429 after its effect. Only a refusal from in front of the route
        # proves "not sent".
        is_from_route = is_ours and code not in _NOT_RUN
        if not packet.context_id or (response.status in REFUSALS and not is_from_route):
            return self._judge_status(response)
        if packet.error is None:
            if is_ours and response.status < 300 and packet.payload is not None:
                return _result(packet.payload)
            return MaybeSent(f"what came with HTTP {response.status} is no answer to this packet")
        # A route that failed may have had its effect first. A read has none, so its error stands.
        if code == "OUTCOME_UNKNOWN" or (code in _FAILED_INSIDE and not self._is_read(tool)):
            said = one_line(masked(message or code, self._settings.secrets))
            return MaybeSent(f"it said: {said}", unreadable=code == "INVALID_RESULT")
        details = members(packet.error.get("details"))
        text = f"{code}: {message}" + (f"\n{encode(details).decode()}" if details else "")
        return Answer({"content": [mcp.text_block(text)], "isError": True})

    def _is_read(self, tool: str) -> bool:
        if effect := self._settings.policy(tool).effect:
            return effect is Effect.READ
        return self._settings.trust_hints and tool in self._reads

    def _at(self, path: str) -> URL:
        whole = self._url.raw_path.rstrip("/") + quote(path, errors="replace")
        return self._url.with_path(whole, encoded=True, keep_query=True)


def _packet_for(params: Fields) -> Envelope:
    meta, arguments = members(params.get("_meta")), params.get("arguments")
    return Envelope(
        context_id=string(meta.get(OPERATION_ID)) or "",
        timestamp=timestamp(time.time()),
        source=envelope.OWN_SOURCE,
        payload=arguments if envelope.is_given(arguments) else {},
        metadata=members(meta.get(envelope.METADATA)),
        trace_context=trace_context.found_in(meta),
    )


def _result(payload: Any) -> Answer:
    result: Fields = {"content": [mcp.text_block(encode(payload).decode())]}
    if as_object(payload) is not None:
        result["structuredContent"] = payload
    return Answer(result)


def _object_in(body: object) -> Fields | None:
    try:
        return contract.parse(body) if isinstance(body, bytes) else None
    except Refusal:
        return None
