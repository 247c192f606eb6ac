"""A tool's rules that look at its server: preconditions, reconciling, and reads for an undo."""

import asyncio
import logging
from typing import Any

from onceward import system
from onceward.core import recovered, schemas
from onceward.core.attempts import judge_reconcile
from onceward.core.expressions import Condition, ExpressionError, Template, Variables
from onceward.core.operation import Code, Effect, Operation, State, Transition
from onceward.core.policy import Check, operation_fields
from onceward.core.text import one_line
from onceward.core.undo import Requirement
from onceward.engine.call import Abort, Call
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import plain
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Unavailable
from onceward.world import World

log = logging.getLogger(__name__)

READ_WITHIN = 60.0
TREE_ENDS_WITHIN = 3.0  # A dead gateway's servers get a moment to stop before they are killed.


class Undecided(Exception):
    """A rule's read or its condition failed."""


def result_faults(tool: Tool | None, answer: Answer) -> list[str]:
    schema = tool.fields.get("outputSchema") if tool else None
    if schema is None:
        return []
    if "structuredContent" not in answer.body:
        return ["$: there is no structuredContent"]
    return schemas.faults(schema, answer.body["structuredContent"])


def is_safe_to_repeat(call: Call, operation: Operation) -> bool:
    """It must have been so when it was sent, and today's settings must still agree."""
    policy = call.policy
    if operation.undoes and policy.reconcile:
        return False  # Its `require` could not tell its own first attempt from a later change.
    hinted = operation.effect if call.backend.settings.trust_hints else Effect.WRITE
    is_harmless = {operation.effect, policy.effect or hinted} <= {Effect.READ, Effect.IDEMPOTENT}
    return call.is_whole and (is_harmless or policy.deduplicates(operation))


def variables(call: Call, operation: Operation) -> dict[str, Any]:
    """What the rules of an admitted call see."""
    return {**call.variables, "operation": operation_fields(operation)}


async def require(call: Call, operation: Operation, check: Check) -> None:
    refusal = f"Its precondition is false: {check.done.source}"
    await _insist(call, check, variables(call, operation), refusal)


async def require_unchanged(call: Call, wanted: Requirement) -> None:
    check = Check(wanted.tool, Template(wanted.arguments), Condition(wanted.done))
    refusal = f"{check.tool} shows a change since the write that it would undo"
    await _insist(call, check, wanted.variables, refusal)


async def read_before(call: Call, operation: Operation) -> dict[str, Any]:
    """By the read's name. One that fails gives an error, for the rule's `when` to judge."""
    results = {}
    for read in call.policy.reads_before:
        try:
            answer = await _read(call, read.tool, read.arguments.render(variables(call, operation)))
            if answer.is_error:
                raise Undecided(answer.error_message)
            results[read.name] = {"isError": False, **answer.body}
        except (Undecided, ExpressionError) as fault:
            results[read.name] = {"isError": True, "content": [mcp.text_block(str(fault))]}
    return results


async def _insist(call: Call, check: Check, seen: Variables, refusal: str) -> None:
    try:
        if await look(call, check, seen) is None:
            raise Abort(Code.PRECONDITION_FAILED, refusal)
    except Undecided as fault:
        reason = f"Its precondition could not be checked: {fault}"
        raise Abort(Code.PRECONDITION_FAILED, reason) from None


async def reconcile(
    call: Call, operation: Operation, lost_for: float, world: World, *, has_erred: bool = False
) -> Transition | None:
    """Reads until the lost write is seen, or could no longer land. None if it stays unknown.

    "Not found" proves nothing while the write may still be on its way. So it is believed only from
    a read that began after `settle`, or after the server's processes were seen to end. If the
    server `has_erred`, their end proves nothing: it may have passed the write on.
    """
    check = call.policy.reconcile
    if check is None or not call.is_whole or operation.fails_if_lost:
        return None
    marks, server = operation.processes.split(), call.backend.settings
    if has_erred:
        marks.append(system.REMOTE)
    if system.launches_elsewhere([server.command or "", *server.args]):
        marks.append(system.REMOTE)  # An earlier release stored the mark of the launcher itself.
    patience = check.settle or (0 if system.REMOTE in marks else TREE_ENDS_WITHIN)
    settled_at, delay = world.monotonic() + patience - lost_for, 0.05
    while True:
        # Decided before the read: a write that lands during it may be missed by it.
        remaining = settled_at - world.monotonic()
        can_still_land = remaining > 0 if check.settle else not all(map(world.has_ended, marks))
        try:
            seen = await look(call, check, variables(call, operation))
            found = seen is not None
        except Undecided as fault:
            log.warning("Cannot reconcile %s of %s: %s", call.tool, call.backend.name, fault)
            seen = found = None
        state = judge_reconcile(found, can_still_land=can_still_land)
        if state is State.SUCCEEDED:
            reason = f"Its answer was lost, but {check.tool} shows that it happened"
            return Transition(state, reason, result=_result(call, check, seen))
        if state is State.ABORTED:
            reason = f"Its answer was lost, and {check.tool} shows that it did not happen"
            return Transition(state, reason, Code.SERVER_UNAVAILABLE, cleared=True)
        if found is None or remaining <= 0:
            return None
        await asyncio.sleep(min(delay, remaining))
        delay = min(2 * delay, 5)


def _result(call: Call, check: Check, seen: Variables | None) -> Answer | None:
    """The write has happened whether or not its result can be worked out."""
    try:
        return recovered.as_answer(check.result.evaluate(seen)) if check.result and seen else None
    except (ExpressionError, ValueError) as fault:
        log.warning("Cannot recover a result of %s of %s: %s", call.tool, call.backend.name, fault)
        return None


async def look(call: Call, check: Check, given: Variables) -> Variables | None:
    """Reads once. Gives what the condition saw if it holds, and None if it does not."""
    seen = dict(given)
    try:
        answer = await _read(call, check.tool, check.arguments.render(seen))
        seen["result"] = result = {"isError": False, **plain(answer.body)}
        # An error's text must not pass for "not found", unless the condition itself looks for one.
        if answer.is_error or (result["isError"] and "isError" not in check.done.source):
            raise Undecided(f"{check.tool} answered with an error")
        return seen if check.done.holds(seen) else None
    except ExpressionError as fault:
        raise Undecided(str(fault)) from None


async def _read(call: Call, name: str, arguments: object) -> Answer:
    """Goes past the locks and the bounds, which the call that it serves already holds."""
    cause = ""
    for tries in range(call.policy.retries + 1):
        await asyncio.sleep(0.1 * (2**tries - 1))
        try:
            async with asyncio.timeout(min(READ_WITHIN, call.backend.policy(name).deadline)):
                connection = call.connection
                link = await connection.prepare(call.origin.client)
                tool = connection.catalog.tools.get(name) if connection.catalog else None
                mirrors = tool.mirrors if tool else None
                params = {"name": name, "arguments": arguments}
                answer = await link.request("tools/call", params, mirrors=mirrors)
        except (Unavailable, TimeoutError) as fault:
            cause = one_line(str(fault)) or f"{name} did not answer in time"
            continue
        if mcp.result_type(answer) != "complete":
            raise Undecided(f"{name} gave no complete result")
        return answer
    raise Undecided(cause)
