"""A batch: packets in, one a line, and their answers out in the same order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from onceward.core import contract
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.model_clients import AnswerWithin
from onceward.engine.arrivals import ArrivalOrder, Ticket
from onceward.front.http.exchange import Gone, HttpExchange
from onceward.front.mcp.server import McpServer
from onceward.front.packets.answers import Reply
from onceward.front.packets.calls import Calls, Sender
from onceward.front.packets.spool import Spool
from onceward.protocol.framing import LineReader, Oversized

MEDIA_TYPES = ("application/x-ndjson", "application/jsonl", "application/json")
WINDOW = 32  # About this many lines are under way at once.

_ON_ONE_LINE = bytes.maketrans(b"\r\n", b"  ")  # A server's own JSON passes as it came.


class Batches:
    def __init__(self, mcp_server: McpServer, calls: Calls) -> None:
        self.mcp_server, self.calls = mcp_server, calls
        self.spools: set[Spool] = set()


class Batch:
    def __init__(
        self, shared: Batches, exchange: HttpExchange, endpoint: str, patience: AnswerWithin
    ) -> None:
        self._mcp_server, self._calls, self._exchange = shared.mcp_server, shared.calls, exchange
        self._endpoint, self._patience = endpoint, patience
        self._max_payload = shared.mcp_server.engine.settings.max_payload
        self._sender, self._spool = Sender(exchange.caller, exchange.headers), Spool(shared.spools)
        self._is_whole = False
        self._under_way: asyncio.Queue[asyncio.Task[Reply] | None] = asyncio.Queue(WINDOW)

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._start_calls())
                group.create_task(self._collect())
                excusing = group.create_task(self._excuse_sender())
                await self._send()
                excusing.cancel()
        finally:
            self._spool.discard()

    async def _excuse_sender(self) -> None:
        """While slow tools hold its lines back, a sender can neither write nor begin to read."""
        while True:
            await asyncio.sleep(self._mcp_server.engine.settings.request_within / 4)
            if not self._spool.is_full:
                self._exchange.excuse_sender()

    async def _start_calls(self) -> None:
        """They are admitted in the order of their lines, so locks keep that order."""
        arrivals, server = ArrivalOrder(), self._endpoint.partition("/")[0]
        number = 0
        with contextlib.suppress(Gone):
            async for line in self._lines():
                if self._exchange.is_closed or self._mcp_server.stopping.is_set():
                    raise Gone
                number += 1
                if isinstance(line, Oversized) or line.strip():
                    answering = self._answer(number, line, arrivals.ticket([server]))
                    await self._under_way.put(self._mcp_server.helpers.start(answering))
            self._is_whole = True
        await self._under_way.put(None)

    async def _lines(self) -> AsyncIterator[bytes | Oversized]:
        reader = LineReader(self._max_payload + contract.ENVELOPE_ROOM)
        async for piece in self._exchange.pieces():
            for line in reader.feed(piece):
                yield line
        for line in reader.finish():
            yield line

    async def _answer(self, number: int, line: bytes | Oversized, ticket: Ticket) -> Reply:
        try:
            if isinstance(line, Oversized):
                if line.lacked_memory:
                    raise contract.out_of_memory()
                raise contract.too_large(self._max_payload)
            fields = contract.parse(line)
        except Refusal as refusal:
            ticket.pass_through()
            reply = Reply(Envelope(), refusal)
        else:
            sender, patience = self._sender, self._patience
            reply = await self._calls.call(self._endpoint, fields, sender, patience, ticket)
        reply.metadata = {**reply.metadata, "line": number}
        return reply

    async def _collect(self) -> None:
        while answering := await self._under_way.get():
            reply = await asyncio.shield(answering)
            await self._spool.put(reply.body.translate(_ON_ONE_LINE) + b"\n")
            reply.report(written=not self._exchange.is_closed)
        self._spool.end()

    async def _send(self) -> None:
        """The head waits for the first answer: some clients stop sending when it comes too soon."""
        exchange, data = self._exchange, await self._spool.take()
        await exchange.open_body(MEDIA_TYPES[0].encode())
        while data:
            await exchange.write(data)
            data = await self._spool.take()
        if self._is_whole:
            await exchange.end_stream()
        else:  # An orderly end would pass for the end of the batch.
            exchange.cut()
