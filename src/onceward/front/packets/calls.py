"""One packet's way through the engine, whichever transport brought it."""

import logging
from collections.abc import Mapping
from typing import Any

from onceward.core import contract, envelope, trace_context
from onceward.core.callers import Caller
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.model_clients import AnswerWithin
from onceward.core.operation import Code, Operation, State
from onceward.core.schemas import Fault
from onceward.core.text import one_line
from onceward.engine import Backend, Call, Engine, Waiter
from onceward.engine.arrivals import Ticket
from onceward.front.packets import tools
from onceward.front.packets.answers import Reply, reply_to
from onceward.ledger import LedgerError, nodes
from onceward.ledger.operations import records
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Origin
from onceward.upstream.handshake import OWN_INFO

log = logging.getLogger(__name__)


class Sender:
    """The sender of a packet, as a client of the server. It cannot be asked for input."""

    client = Client(mcp.OLD, {}, OWN_INFO)
    wants_progress = False

    def __init__(self, caller: Caller, headers: Mapping[str, str] | None = None) -> None:
        self.origin, self.headers = Origin(caller, self.client), headers

    def follows(self, operation_id: str) -> None:
        pass

    def notify(self, method: str, params: Fields) -> None:
        pass

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "The sender of a packet cannot be asked")


class Calls:
    """A call goes on if its connection closes. The same packet finds it again."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def call(
        self,
        endpoint: str,
        fields: Fields,
        sender: Sender,
        patience: AnswerWithin,
        ticket: Ticket | None = None,
    ) -> Reply:
        """`patience` is how long it waits before it answers STILL_RUNNING. Never raises."""
        packet, faults = envelope.read(fields)
        try:
            server, _, name = endpoint.partition("/")
            backend, waiter = tools.backend_named(self._engine, server), self._waiter(sender)
            refusal = await self._refusal(backend, name, packet, faults, sender.origin)
            # A repeat is not refused, even if its tool has changed: the first call may have run.
            if refusal and (faults or not await self._is_repeat(backend, name, packet, sender)):
                raise refusal
            waiter.answer_within(patience)
            call = _call_for(backend, name, packet, sender)
            outcome = await self._engine.call(call, waiter, ticket)
            assert outcome is not None  # A sender never leaves.
            if refusal and refusal.status in (400, 413) and outcome.code is Code.KEY_REUSED:
                raise refusal  # It was no repeat after all.
            return reply_to(packet, outcome, _output_schema(backend, name, sender.origin), waiter)
        except Exception as fault:
            return Reply(packet, refusal_for(fault))
        finally:
            if ticket:
                ticket.pass_through()

    async def poll(
        self, endpoint: str, context_id: str, sender: Sender, patience: AnswerWithin
    ) -> Reply:
        is_id = envelope.fault_in_id(context_id) is None
        asked, (server, _, name) = Envelope(context_id if is_id else ""), endpoint.partition("/")
        try:
            backend = tools.backend_named(self._engine, server)
            operation = await self._earlier(backend, name, asked, sender.origin)
            if operation is None:
                raise Refusal("NOT_FOUND", "No packet with this context_id came to this tool")
            waiter = self._waiter(sender)
            waiter.answer_within(patience)
            outcome = await self._engine.attend(operation, waiter)
            assert outcome is not None
            return reply_to(asked, outcome, _output_schema(backend, name, sender.origin), waiter)
        except Exception as fault:
            return Reply(asked, refusal_for(fault))

    def _waiter(self, sender: Sender) -> Waiter:
        waiter = Waiter(self._engine.ledger, sender, 0 if sender.wants_progress else None)
        waiter.on_operation = sender.follows
        return waiter

    async def _refusal(
        self, backend: Backend, name: str, packet: Envelope, faults: list[Fault], origin: Origin
    ) -> Refusal | None:
        max_payload = self._engine.settings.max_payload
        try:
            try:
                tool = await _listed(backend, name, origin)
            except Refusal as refusal:
                if refusal.status != 404:  # Faults that need no schema are reported first.
                    contract.vet(packet, faults, None, max_payload)
                raise
            # A tool that is denied is refused by the engine, and its schema stays unseen.
            schema = (
                tool.fields.get("inputSchema") if tools.may_see(backend, tool, origin) else None
            )
            contract.vet(packet, faults, schema, max_payload)
        except Refusal as refusal:
            return refusal
        return None

    async def _is_repeat(
        self, backend: Backend, name: str, packet: Envelope, sender: Sender
    ) -> bool:
        earlier = await self._earlier(backend, name, packet, sender.origin)
        return bool(packet.payload) and earlier is not None and earlier.state is not State.ABORTED

    async def _earlier(
        self, backend: Backend, name: str, packet: Envelope, origin: Origin
    ) -> Operation | None:
        if not (packet.context_id and name.isprintable()):
            return None
        ledger, key = self._engine.ledger, envelope.key_of(packet.context_id, backend.name, name)
        await nodes.reap(ledger)
        return await ledger.read(records.by_key, origin.principal, key)


def refusal_for(fault: Exception) -> Refusal:
    if isinstance(fault, Refusal):
        return fault
    if isinstance(fault, LedgerError):
        return Refusal("LEDGER_UNAVAILABLE", str(fault))
    if isinstance(fault, MemoryError):
        message = "The packet or its answer does not fit in memory. A write may have happened"
        return Refusal("INTERNAL_ERROR", message)
    log.error("Internal error in a packet's call", exc_info=fault)
    return Refusal("INTERNAL_ERROR", "Internal error in Onceward: its log has more")


async def _listed(backend: Backend, name: str, origin: Origin) -> Tool:
    catalog = backend.server.connection(origin).current_catalog
    if catalog is None or catalog.fault:
        catalog = await tools.catalog_of(backend, origin)
    if (tool := catalog.tools.get(name)) is None:
        raise Refusal("NOT_FOUND", f"Server {backend.name} has no tool {one_line(name, 100)!r}")
    return tool


def _output_schema(backend: Backend, name: str, origin: Origin) -> Any:
    catalog = backend.server.connection(origin).catalog
    tool = catalog.tools.get(name) if catalog else None
    return tool.fields.get("outputSchema") if tool else None


def _call_for(backend: Backend, name: str, packet: Envelope, sender: Sender) -> Call:
    meta: Fields = dict(packet.trace_context)
    if sender.headers and trace_context.PARENT in sender.headers:
        meta = trace_context.continued(meta, sender.headers)
    if packet.metadata:
        meta[envelope.METADATA] = packet.metadata
    if sender.wants_progress:
        meta["progressToken"] = 0
    params = {"name": name, "arguments": packet.payload} | ({"_meta": meta} if meta else {})
    key = envelope.key_of(packet.context_id, backend.name, name)
    return Call(backend, name, params, sender.origin, key=key, source=packet.source)
