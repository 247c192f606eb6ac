"""Gets the result of a stored call, whether or not an earlier node already sent it."""

import contextlib

from onceward.core.agent_run import AgentRun, Due, call_key
from onceward.core.operation import Code, State
from onceward.ledger import records
from onceward.library import own_tools
from onceward.library.errors import NotRun, OncewardError, OutcomeUnknown, ResultLost
from onceward.library.node import Node, OnProgress
from onceward.library.results import Result

MAX_RESULT = 1_000_000  # Characters. The operation itself keeps the whole of a longer one.

# Nothing that a model could do about these, or should.
_PAUSING = (Code.RESOURCE_IN_DOUBT, Code.LEDGER_UNAVAILABLE)


async def outcome_of(
    node: Node, run: AgentRun, call: Due, on_progress: OnProgress | None
) -> tuple[str, bool]:
    """What to tell the model, and whether it is an error. Raises if the run must pause."""
    try:
        text, is_error = (await _result(node, run, call, on_progress)).text, False
    except OncewardError as fault:
        if isinstance(fault, OutcomeUnknown) or fault.code in _PAUSING:
            raise
        text, is_error = f"{fault}{_advice(fault)}", True
    if len(text) > MAX_RESULT:
        text = f"{text[:MAX_RESULT]}\n[The last {len(text) - MAX_RESULT} characters were dropped]"
    return text or "(empty)", is_error


def _advice(fault: OncewardError) -> str:
    if fault.code == Code.DENIED:
        return " Nothing was sent. Do not try to get around this."
    if isinstance(fault, ResultLost):
        return " The call itself ran: do not repeat a write."
    return " It had no effect." if isinstance(fault, NotRun) else ""


async def _result(node: Node, run: AgentRun, call: Due, on_progress: OnProgress | None) -> Result:
    key = call_key(run.id, call.turn, call.number)
    earlier = await node.ledger.read(records.by_key, run.principal, key)
    if earlier and earlier.state is not State.ABORTED:
        # Not by calling again, which would fail if the server's set-up has changed since.
        with contextlib.suppress(NotRun):
            return await node.attend(earlier, on_progress)
        earlier = await node.ledger.read(records.by_key, run.principal, key)
    if earlier and (earlier.stopped_by or earlier.code is Code.DENIED):
        raise NotRun(f"{earlier.code}: {earlier.detail}.", code=earlier.code)  # A decision stands.
    retention = min(run.keep_for, node.engine.settings.retention)
    if earlier is None and node.ledger.world.now() > call.stored_at + retention:
        raise OncewardError(
            "This call is older than the ledger's memory, so it may or may not have happened. "
            "Check whether it took effect before you make it again."
        )
    if call.redacted:
        raise NotRun("The run was interrupted, and redacted arguments are not stored. Call again.")
    meta = {"onceward/key": key, "progressToken": 0}
    return await node.call(call.tool, own_tools.without_purpose(call.arguments), meta, on_progress)
