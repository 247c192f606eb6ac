"""The client for code with an event loop, and how it reads answers and decides to retry."""

import asyncio
import contextlib
import os
import random
import ssl
import sys
import time
import uuid
from collections.abc import AsyncGenerator, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import quote

from msgspec import Raw

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.text import timestamp
from onceward.packets.double import Double
from onceward.packets.errors import ConnectError, OutcomeUnknown, PacketError, ValidationError
from onceward.packets.link import Declined, Http, Link
from onceward.packets.packet import Event, Packet, opened
from onceward.protocol.rawjson import Fields, encode, members, plain, string

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5.0

_INVALID = ("INVALID_PACKET", "INVALID_PAYLOAD_SCHEMA", "INVALID_ARGUMENTS", "INVALID_RESULT")
_TRANSIENT = ("SERVER_UNAVAILABLE", "LEDGER_UNAVAILABLE", "OVERLOADED")
_UNKNOWN = ("OUTCOME_UNKNOWN", "INTERNAL_ERROR")
# These refusals may come before the ledger is consulted, so they say nothing about an earlier try.
_BEFORE_THE_LEDGER = (
    *_TRANSIENT,
    *("UNAUTHENTICATED", "DENIED", "NOT_FOUND", "METHOD_NOT_ALLOWED", "REQUEST_TIMEOUT"),
    *("PAYLOAD_TOO_LARGE", "UNSUPPORTED_VERSION", None),
)


def read(status: int | None, body: bytes, context_id: str) -> Envelope:
    """The packet in an answer, which has a payload. Anything else is raised."""
    try:
        packet, faults = envelope.read(contract.parse(body))
    except Refusal:
        raise not_a_packet(status or 200) from None
    if packet.error is not None:
        error = error_of(packet.error, status)
        error._is_on_record = "operation" in packet.metadata and error.code != "LEDGER_UNAVAILABLE"
        raise error
    if not packet.context_id or (status or 200) >= 300:
        raise not_a_packet(status or 200)
    if packet.context_id.lower() != context_id.lower():
        raise OutcomeUnknown("The answer has another context_id", status=status)
    if faults:
        raise error_of(contract.invalid_result(faults).error, status)
    return packet


def error_of(error: Fields, status: int | None) -> PacketError:
    code, message, details = (plain(error.get(name)) for name in ("code", "message", "details"))
    kind = PacketError
    if code in _INVALID:
        kind = ValidationError
    elif code in _UNKNOWN:
        kind = OutcomeUnknown
    return kind(f"{code}: {message}", code=code, status=status, details=details)


def not_a_packet(status: int) -> PacketError:
    """The error for an answer that is no packet. A proxy may pass a call on and then say 5xx."""
    kind = PacketError if 300 <= status < 500 else OutcomeUnknown
    return kind(f"The answer, HTTP {status}, is no packet", status=status)


def check_payload(schema: Any, packet: Envelope) -> ValidationError | None:
    if faults := contract.payload_faults(schema, packet.payload):
        error = error_of(contract.invalid_result(faults).error, 200)
        assert isinstance(error, ValidationError)
        return error
    return None


class RetryState:
    """Decides whether one call is tried again, and remembers whether any try may have run."""

    def __init__(self, retries: int) -> None:
        self._retries, self._failures = retries, 0
        self._may_have_run = False

    def began(self) -> None:
        """The other side has said that it has the call."""
        self._may_have_run = True

    def got_through(self) -> None:
        self._failures = 0

    def pause_after(self, fault: PacketError, *, may_resend: bool) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        is_lost = isinstance(fault, OutcomeUnknown) and fault.code is None
        self._may_have_run |= is_lost
        may_pass = is_lost or fault.code in _TRANSIENT or fault.status == 429
        self._failures += 1
        if self._failures > self._retries or not (
            isinstance(fault, ConnectError) or (may_pass and may_resend)
        ):
            raise self._final_error(fault)
        longest = min(FIRST_PAUSE * 2.0 ** (self._failures - 1), LONGEST_PAUSE)
        return random.uniform(longest / 2, longest)

    def _final_error(self, fault: PacketError) -> PacketError:
        """The error to raise. A refused retry does not prove that an earlier try had no effect."""
        is_refused = fault.code in _BEFORE_THE_LEDGER and not isinstance(fault, OutcomeUnknown)
        if not (self._may_have_run and is_refused) or fault._is_on_record:
            return fault
        doubt = OutcomeUnknown(f"The call may have run, and asking again failed. {fault}")
        doubt.__cause__ = fault
        return doubt


POLL_EVERY = 0.2  # The gateway holds a poll open, but another service may answer at once.


class AsyncClient:
    """Calls the tools of a gateway, the routes of a service, or a `Double`."""

    def __init__(
        self,
        url: str | Double,
        *,
        source: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        token: str | None = None,
        retries: int = 4,
        connect_timeout: float = 5.0,
        read_timeout: float = 60.0,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._link: Link = (
            url if isinstance(url, Double) else Http(url, connect_timeout, read_timeout, tls)
        )
        self._source = source or os.environ.get("MCP_SOURCE") or Path(sys.argv[0]).stem or "python"
        self._metadata, self._retries = dict(metadata or {}), retries
        self._headers = {
            "Content-Type": "application/json",
            contract.VERSION_HEADER: envelope.VERSION,
            "Prefer": f"wait={int(read_timeout / 2)}",  # Long work then gets 202, not a timeout.
            **({"Authorization": f"Bearer {token}"} if token else {}),
        }
        self._schemas: dict[tuple[str, str], Raw] = {}
        self._may_resend: dict[str, bool] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._link.close()

    async def call(
        self,
        endpoint: str,
        payload: Mapping[str, Any],
        *,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        trace_context: Mapping[str, str] | None = None,
    ) -> Packet:
        """Calls "server/tool", and waits for the answer.

        Every try has the same `context_id`. A call that may have run is sent again only if the
        other side has said that it deduplicates, or that a repeat is harmless.
        """
        packet = self._packet(endpoint, payload, context_id, metadata, trace_context)
        tries = RetryState(self._retries)
        with _errors_named_for(packet):
            while True:
                try:
                    await self._prefetch_schema(endpoint)
                    answer = await self._send(endpoint, packet, tries)
                except PacketError as fault:
                    may_resend = self._may_resend.get(endpoint, False)
                    await asyncio.sleep(tries.pause_after(fault, may_resend=may_resend))
                else:
                    return await self._checked(endpoint, answer)

    async def stream(
        self,
        endpoint: str,
        payload: Mapping[str, Any],
        *,
        context_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        trace_context: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Event, None]:
        """Gives a gateway's progress and output, and then its answer. It reconnects by itself."""
        packet = self._packet(endpoint, payload, context_id, metadata, trace_context)
        tries = RetryState(self._retries)
        opening: Fields = {"type": "INIT", "endpoint": endpoint}
        opening["packet"] = Raw(envelope.write(packet))
        with _errors_named_for(packet):
            while True:
                messages = self._link.converse(self._headers, encode(opening))
                try:
                    async with contextlib.aclosing(messages):
                        async for message in messages:
                            if event := await self._event(endpoint, packet, message, tries):
                                opening["after"] = event.sequence
                                yield event
                                if event.kind == "answer":
                                    return
                    raise OutcomeUnknown("The WebSocket closed before the answer came")
                except Declined as declined:
                    fault = not_a_packet(declined.status)
                except PacketError as failure:
                    fault = failure
                await asyncio.sleep(tries.pause_after(fault, may_resend=True))

    async def schema(self, endpoint: str, side: Literal["input", "output"]) -> dict[str, Any]:
        """An endpoint's JSON Schema. It is fetched once."""
        if (endpoint, side) not in self._schemas:
            await self._fetch(endpoint, side)
        return dict(plain(self._schemas[endpoint, side]))

    def _packet(
        self,
        endpoint: str,
        payload: Mapping[str, Any],
        context_id: str | None,
        metadata: Mapping[str, Any] | None,
        trace_context: Mapping[str, str] | None,
    ) -> Envelope:
        if not all(endpoint.partition("/")):
            raise ValueError(f'An endpoint is "server/tool", not {endpoint!r}')
        return Envelope(
            context_id=str(uuid.uuid4() if context_id is None else context_id),
            timestamp=timestamp(time.time()),
            source=self._source,
            payload=Raw(encode(payload)),  # As it is now, whatever the caller does with it later.
            metadata=self._metadata | dict(metadata or {}),
            trace_context=dict(trace_context or {}),
        )

    async def _fetch(self, endpoint: str, side: str) -> None:
        server, _, tool = endpoint.partition("/")
        path = quote(f"/schemas/{contract.schema_name(server, tool, side)}")
        reply = await self._link.request("GET", path, self._headers)
        self._may_resend[endpoint] = reply.headers.get(contract.RESEND_HEADER) == "safe"
        try:
            fields = contract.parse(reply.body)
        except Refusal:
            fields = None
        if fields is None or reply.status != 200:
            said = members((fields or {}).get("error"))
            raise (error_of(said, reply.status) if said else not_a_packet(reply.status))
        self._schemas[endpoint, side] = Raw(encode(fields))

    async def _prefetch_schema(self, endpoint: str) -> None:
        """Fetches the output schema if it can. A stored answer is replayed even without one."""
        if (endpoint, "output") not in self._schemas:
            with contextlib.suppress(PacketError):
                await self._fetch(endpoint, "output")

    async def _send(self, endpoint: str, packet: Envelope, tries: RetryState) -> Envelope:
        path = quote(f"/v1/{endpoint}")
        reply = await self._link.request("POST", path, self._headers, envelope.write(packet))
        while reply.status == 202:
            tries.began()
            await asyncio.sleep(POLL_EVERY)
            try:
                reply = await self._link.request(
                    "GET", f"{path}/{packet.context_id}", self._headers
                )
            except PacketError as fault:
                raise OutcomeUnknown(f"The call began, but polling failed: {fault}") from fault
            if reply.status == 202:
                tries.got_through()
        return read(reply.status, reply.body, packet.context_id)

    async def _checked(self, endpoint: str, answer: Envelope) -> Packet:
        if check_payload(self._schemas.get((endpoint, "output")), answer):
            with contextlib.suppress(PacketError):
                await self._fetch(endpoint, "output")  # Ours may be out of date.
            if fault := check_payload(self._schemas[endpoint, "output"], answer):
                raise fault
        return opened(answer)

    async def _event(
        self, endpoint: str, sent: Envelope, message: bytes, tries: RetryState
    ) -> Event | None:
        fields = members(Raw(message))
        said = string(fields.get("type"))
        if said == "INIT_ACK":
            tries.began()
        if said == "HEARTBEAT":  # The connection works, though the call has nothing to report.
            tries.got_through()
        if said not in ("DATA", "ERROR"):
            return None
        packet = read(None, encode(fields.get("packet")), sent.context_id)
        kind, sequence = string(fields.get("kind")) or "", plain(fields.get("sequence"))
        tries.got_through()
        if kind != "answer":
            return Event(kind, sequence, opened(packet))
        await self._prefetch_schema(endpoint)
        return Event(kind, sequence, await self._checked(endpoint, packet))


@contextlib.contextmanager
def _errors_named_for(packet: Envelope) -> Iterator[None]:
    try:
        yield
    except PacketError as fault:
        fault.context_id = packet.context_id
        raise
