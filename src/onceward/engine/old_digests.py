"""Recognises the repeat of a call that was stored before digests were abridged.

Such a call's digests were made with every zero of its numbers spelt out. That is slow, so it is
done on a thread, and only if the ledger holds an operation that could match.
"""

import asyncio

from onceward.core.operation import Operation
from onceward.engine import describe
from onceward.engine.call import Call
from onceward.ledger import Ledger
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.protocol.rawjson import Abridged, canonical

_UNDELIVERED = "delivery != 'done' AND principal = ?1 AND setup = ?2 AND tool = ?3"


async def matching(call: Call, digests: tuple[str, str], ledger: Ledger) -> tuple[str, str]:
    """The call's digests in the old form if it repeats such an operation, or else `digests`."""
    if not (candidates := await ledger.read(_candidates, call)):
        return digests
    whole, dedup_key = old = await asyncio.to_thread(describe.digests, call, in_full=True)
    if call.key is not None:
        return old if candidates[0].digest == whole else digests
    return old if any(each.dedup_key == dedup_key for each in candidates) else digests


def _candidates(tx: Tx, call: Call) -> list[Operation]:
    principal = call.origin.principal
    if call.key is not None:
        found = records.find(tx, records.with_key(principal, call.key))
    else:
        found = records.select(tx, _UNDELIVERED, principal, call.backend.fingerprint, call.tool)
    return [each for each in found if _may_be_spelt_out(tx, each)]


def _may_be_spelt_out(tx: Tx, operation: Operation) -> bool:
    if operation.digest.startswith(describe.ABRIDGED):
        return False
    arguments = None if operation.redacted else records.payload(tx, operation.id, "arguments")
    return arguments is None or type(canonical(arguments)) is Abridged
