"""To the ledger, a server that a reload has set up differently is another server.

To a caller it is the same one. So for a while, a retry or a further round of a call is looked for
under the earlier set-ups too, and goes to the one that has its operation.
"""

import asyncio
import contextlib
import math

from msgspec import structs

from onceward.core.repeats import Verdict
from onceward.engine import describe, rounds
from onceward.engine.call import Call
from onceward.ledger import Ledger
from onceward.ledger.ledger import LINGER
from onceward.ledger.operations import admission
from onceward.protocol.jsonrpc import RpcError


async def as_first_made(call: Call, ledger: Ledger, repeat_window: float) -> Call:
    """The call itself, unless it belongs to an operation of a predecessor. Raises LedgerError."""
    backend = call.backend
    backend.predecessors = [t for t in backend.predecessors if t.server.unused_for < repeat_window]
    for predecessor in backend.predecessors:
        earlier = structs.replace(call, backend=predecessor)
        if rounds.is_further(call.params):
            with contextlib.suppress(RpcError):
                if await rounds.find(ledger, earlier, server_is_new=True):
                    return earlier
        elif await _is_repeat(earlier, call, ledger, repeat_window):
            return earlier
    return call


async def _is_repeat(earlier: Call, call: Call, ledger: Ledger, repeat_window: float) -> bool:
    tool = call.listed(call.connection)
    operation = describe.describe(
        earlier, tool, (), ledger, redacted=False, time_left=math.inf, keep_for=0
    )
    while operation.is_write or call.key is not None:
        verdict = await ledger.read(admission.foresee, operation, repeat_window)
        if verdict is not Verdict.AWAIT_DELIVERY:
            return verdict not in (Verdict.RUN, Verdict.KEY_REUSED)
        await asyncio.sleep(2 * LINGER)
    return False
