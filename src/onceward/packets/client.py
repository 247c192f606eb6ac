"""The client, for code with an event loop."""

import asyncio
import contextlib
import os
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
from onceward.packets import answers
from onceward.packets.answers import RetryState
from onceward.packets.double import Double
from onceward.packets.errors import OutcomeUnknown, PacketError
from onceward.packets.link import Declined, Http, Link
from onceward.packets.packet import Event, Packet, opened
from onceward.protocol.rawjson import Fields, encode, members, plain, string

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
                    fault = answers.not_a_packet(declined.status)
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
            raise (
                answers.error_of(said, reply.status) if said else answers.not_a_packet(reply.status)
            )
        self._schemas[endpoint, side] = Raw(encode(fields))

    async def _prefetch_schema(self, endpoint: str) -> None:
        """Fetches the output schema if it can. A failure is ignored, since a stored answer needs no
        server.
        """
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
        return answers.read(reply.status, reply.body, packet.context_id)

    async def _checked(self, endpoint: str, answer: Envelope) -> Packet:
        if answers.check_payload(self._schemas.get((endpoint, "output")), answer):
            with contextlib.suppress(PacketError):
                await self._fetch(endpoint, "output")  # Ours may be out of date.
            if fault := answers.check_payload(self._schemas[endpoint, "output"], answer):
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
        packet = answers.read(None, encode(fields.get("packet")), sent.context_id)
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
