"""What a person or a model can decide about an operation, from any node."""

import asyncio
import contextlib
from collections.abc import Sequence

from onceward.concurrency import Wakeup
from onceward.core import approvers
from onceward.core.callers import Caller
from onceward.core.operation import ACTIVE, Code, Operation, State, Transition
from onceward.core.text import one_line
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.operations import records, transitions
from onceward.ledger.reports import reports
from onceward.protocol.jsonrpc import Answer

CANCEL_WITHIN = 3.0


class Refused(Exception):
    """The decision does not apply. The text says why."""


class Forbidden(Refused):
    """The decision is not this caller's to make."""


def require_right(caller: Caller, operation: Operation, on_behalf_of: str | None = None) -> None:
    """For every way in that takes a token, before it approves, denies or resolves."""
    own = Caller(operation.principal) if on_behalf_of == operation.principal else None
    if refusal := approvers.refusal(caller, operation) or (
        own and approvers.refusal(own, operation)
    ):
        raise Forbidden(refusal)


async def find(
    ledger: Ledger,
    part: str,
    principal: str | None = None,
    server: str | None = None,
    fingerprints: Sequence[str] | None = None,
) -> Operation:
    """The operation whose id starts or ends with `part`, after any takeover that is due."""
    with contextlib.suppress(LedgerError):  # A ledger that takes no writes can still be read.
        await nodes.reap(ledger)
    found = await ledger.read(reports.find, part, principal, server, fingerprints)
    if not found:
        among = "" if fingerprints is None else ", among those of the servers that are served here"
        raise Refused(f"No operation's id starts or ends with {one_line(part, 60)!r}{among}")
    if len(found) > 1:
        ids = ", ".join(operation.id for operation in found)
        raise Refused(f"Several operations match {part!r}, such as {ids}")
    return found[0]


async def resolve(
    ledger: Ledger,
    operation: Operation,
    done: bool,
    actor: str,
    note: str,
    result: Answer | None = None,
) -> Operation:
    if operation.is_plan_call and operation.state is State.UNKNOWN:
        for run_id in await ledger.read(nodes.open_runs_called_by, operation):
            cause = f"Operation {operation.id} is the call to a plan, and ends as its run does"
            raise Refused(f"{cause}. See: onceward plan show {run_id[-8:]}")
    reason = f"Resolved as {'done' if done else 'not done'} by {actor}"
    reason += f": {one_line(note, 2000)}" if note else ""
    change = (
        Transition(State.SUCCEEDED, reason, result=result)
        if done
        else Transition(State.ABORTED, reason, Code.CANCELLED, cleared=True)
    )
    if settled := await ledger.commit(transitions.settle, operation, change, actor, durable=True):
        return settled
    state = (await ledger.read(records.get, operation.id) or operation).state
    if state is State.UNKNOWN:
        raise Refused(f"Operation {operation.id} was tried again just now. Look at it once more")
    raise Refused(f"Operation {operation.id} is {state}. Only an unknown one can be resolved")


async def approve(
    ledger: Ledger, operation: Operation, yes: bool, actor: str, note: str
) -> Operation:
    note = one_line(note, 2000)
    if decided := await ledger.commit(
        transitions.decide_approval, operation.id, yes, actor, note, durable=True
    ):
        return decided
    raise Refused(f"Operation {operation.id} is not waiting for approval")


async def cancel(
    ledger: Ledger, operation: Operation, actor: str, within: float = CANCEL_WITHIN
) -> Operation:
    """Gives the operation as it ended, or as it stands if its node did not act in time."""
    if operation.state not in ACTIVE:
        raise Refused(f"Operation {operation.id} has already ended: it is {operation.state}")
    wakeup, loop = Wakeup(), asyncio.get_running_loop()
    give_up_at = loop.time() + within
    with ledger.signals.awaiting([operation.id], wakeup.wake):
        latest = await ledger.commit(transitions.request_stop, operation.id, actor, durable=True)
        while latest and latest.state in ACTIVE and loop.time() < give_up_at:
            await wakeup.wait(0.1)
            latest = await ledger.read(records.get, operation.id)
    return latest or operation
