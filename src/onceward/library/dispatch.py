"""Gets the result of a stored call, whether or not an earlier node already sent it."""

import asyncio
import contextlib

from onceward.core.agent_run import AgentRun, Due, call_key
from onceward.core.operation import PLAN_SERVER, Code, Operation, State
from onceward.engine.results import HELD
from onceward.ledger.operations import records
from onceward.ledger.runs import plan_runs
from onceward.library import own_tools
from onceward.library.client import LocalClient, OnProgress
from onceward.library.errors import NotRun, OncewardError, OutcomeUnknown, ResultLost, UsageError
from onceward.library.results import Result

MAX_RESULT = 1_000_000  # Characters. The operation itself keeps the whole of a longer one.

# These pause the run, because the model cannot and should not work around them.
_PAUSING = (Code.RESOURCE_IN_DOUBT, Code.LEDGER_UNAVAILABLE)


async def outcome_of(
    client: LocalClient, run: AgentRun, call: Due, on_progress: OnProgress | None
) -> tuple[str, bool]:
    """What to tell the model, and whether it is an error. Raises if the run must pause."""
    get = _unless_a_plan_pauses if client.engine.settings.plans else _result
    try:
        text, is_error = (await get(client, run, call, on_progress)).text, False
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
    if fault.code == Code.POSSIBLE_REPEAT:
        return f" {HELD}"
    if isinstance(fault, ResultLost):
        return " The call itself ran: do not repeat a write."
    return " It had no effect." if isinstance(fault, NotRun) else ""


async def _unless_a_plan_pauses(
    client: LocalClient, run: AgentRun, call: Due, on_progress: OnProgress | None
) -> Result:
    """Like `_result`, but raises OutcomeUnknown if the call is to a plan and that plan pauses.

    The call itself is left running, because cancelling it would undo the plan.
    """
    from onceward.plans.runner import POLL_INTERVAL

    key = call_key(run.id, call.turn, call.number)
    waiting = asyncio.create_task(_result(client, run, call, on_progress))
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        while not (await asyncio.wait([waiting], timeout=POLL_INTERVAL))[0]:
            if held := await client.ledger.read(plan_runs.held_up_call, run.principal, key):
                raise _paused(held)
    except asyncio.CancelledError:
        waiting.cancel()
        raise
    return waiting.result()


def _paused(plan: plan_runs.PlanRun) -> OutcomeUnknown:
    said = f"Plan run {plan.id} is paused. {plan.pause.removesuffix('.')}."
    if plan.stuck:
        said += f" Put it right, then: onceward plan resume {plan.id} --retry-undo|--skip-undo"
    return OutcomeUnknown(said, code=Code.OUTCOME_UNKNOWN.value, operation=plan.blocker)


async def _result(
    client: LocalClient, run: AgentRun, call: Due, on_progress: OnProgress | None
) -> Result:
    """Joins the operation that has this call's key, or sends the call if none has had an effect.

    The key comes from the call's position in the run, so a resumed run finds what a dead node sent.
    If the ledger may have forgotten the key by now, the call is not sent.
    """
    key = call_key(run.id, call.turn, call.number)
    earlier = await client.ledger.read(records.by_key, run.principal, key)
    if earlier and earlier.state is not State.ABORTED:
        with contextlib.suppress(NotRun):
            return await _rejoin(client, earlier, call, key, on_progress)
        earlier = await client.ledger.read(records.by_key, run.principal, key)
    if earlier and (earlier.stopped_by or earlier.code is Code.DENIED):
        # A person cancelled or denied it, so it is not sent again.
        raise NotRun(f"{earlier.code}: {earlier.detail}.", code=earlier.code)
    retention = min(run.keep_for, client.engine.settings.retention)
    if earlier is None and client.ledger.world.now() > call.stored_at + retention:
        raise OncewardError(
            "This call is older than the ledger's memory, so it may or may not have happened. "
            "Check whether it took effect before you make it again."
        )
    if call.redacted:
        raise NotRun("The run was interrupted, and redacted arguments are not stored. Call again.")
    return await _send(client, call, key, on_progress)


async def _rejoin(
    client: LocalClient, earlier: Operation, call: Due, key: str, on_progress: OnProgress | None
) -> Result:
    try:
        # Waits on the operation itself. Calling again would fail if the server's command has
        # changed.
        return await client.attend(earlier, on_progress)
    except OutcomeUnknown:
        # A shutdown leaves a plan's call unknown, and the plan goes on only if that call is
        # repeated.
        if earlier.server == PLAN_SERVER and not (call.redacted or client.engine.is_draining):
            with contextlib.suppress(UsageError, NotRun):
                return await _send(client, call, key, on_progress)
        raise


async def _send(client: LocalClient, call: Due, key: str, on_progress: OnProgress | None) -> Result:
    meta = {"onceward/key": key, "progressToken": 0}
    return await client.call(
        call.tool, own_tools.without_purpose(call.arguments), meta, on_progress
    )
