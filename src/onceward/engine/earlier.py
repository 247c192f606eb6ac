"""Recognises a retry whose first call was recorded under other digests than it would get now.

That has two causes. To the ledger, a server that a reload has set up differently is another server,
though to a caller it is the same one. And format 1 spelt out every zero of a number.
"""

import asyncio
import contextlib
import math

from msgspec import structs

from onceward.core.operation import Operation
from onceward.core.repeats import Verdict
from onceward.engine import describe, questions
from onceward.engine.call import Call
from onceward.engine.describe import Description
from onceward.engine.servers import Backend
from onceward.engine.waiter import Waiter
from onceward.ledger import Ledger
from onceward.ledger.database import Tx
from onceward.ledger.ledger import LINGER
from onceward.ledger.operations import admission, records
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.rawjson import Abridged, canonical

_UNDELIVERED = "delivery != 'done' AND principal = ?1 AND setup = ?2 AND tool = ?3"


async def backend_of(call: Call, waiter: Waiter, ledger: Ledger, repeat_window: float) -> Backend:
    """The call's own, unless it repeats or continues an operation of a predecessor."""
    backend = call.backend
    backend.predecessors = [b for b in backend.predecessors if b.server.unused_for < repeat_window]
    for predecessor in backend.predecessors:
        as_before = structs.replace(call, backend=predecessor)
        if questions.is_further_round(call.params):
            with contextlib.suppress(RpcError):
                if await questions.find_round(ledger, as_before, server_is_new=True):
                    return predecessor
        elif await _is_repeat(as_before, call, waiter, ledger, repeat_window):
            return predecessor
    return backend


async def _is_repeat(
    as_before: Call, call: Call, waiter: Waiter, ledger: Ledger, repeat_window: float
) -> bool:
    route, tool = as_before.route, call.connection.listed(call.tool)
    description = describe.describe(as_before, route)
    operation = describe.new_operation(as_before, route, description, tool, ledger, math.inf, 0)
    while operation.is_write or call.key is not None:
        verdict = await ledger.read(admission.foresee, operation, repeat_window)
        if verdict is not Verdict.AWAIT_DELIVERY:
            return verdict not in (Verdict.RUN, Verdict.KEY_REUSED)
        if waiter.has_left or ledger.world.monotonic() >= waiter.deadline_at:
            break  # The call now ends without being sent.
        await asyncio.sleep(2 * LINGER)
    return False


async def with_old_digests(call: Call, description: Description, ledger: Ledger) -> Description:
    """The call as format 1 described it, if it repeats such an operation, or if a node of that
    format is running, which must recognise a retry of this call.

    That is slow, so it is done on a thread, and only if it could matter.
    """
    candidates, has_old_nodes = await ledger.read(_spelt_out, call, description)
    if not (candidates or has_old_nodes):
        return description
    old = await asyncio.to_thread(describe.describe, call, call.route, in_full=True)
    is_repeat = any(_is_same(call, old, each) for each in candidates)
    return old if is_repeat or has_old_nodes else description


def _is_same(call: Call, description: Description, operation: Operation) -> bool:
    if call.key is None:
        return operation.dedup_key == description.dedup_key
    return operation.digest == description.digest


def _spelt_out(tx: Tx, call: Call, abridged: Description) -> tuple[list[Operation], bool]:
    """The operations of format 1 that the call may repeat, and whether to write as that did."""

    def may_be(operation: Operation) -> bool:
        if operation.digest.startswith(describe.ABRIDGED):
            return False
        arguments = None if operation.redacted else records.payload(tx, operation.id, "arguments")
        return arguments is None or type(canonical(arguments)) is Abridged

    principal = call.origin.principal
    if call.key is None:
        found = records.select(tx, _UNDELIVERED, principal, call.backend.fingerprint, call.tool)
    else:
        found = list(filter(None, [records.by_key(tx, principal, call.key)]))
    is_known = any(_is_same(call, abridged, each) for each in found)
    return list(filter(may_be, found)), not is_known and records.has_old_nodes(tx)
