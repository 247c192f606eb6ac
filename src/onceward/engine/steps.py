"""Everything that must come before an attempt, in order. `STEPS` is the table in docs/order.md.

Admission runs each step's `check` until one says wait. If none does, the call is admitted and
marked as sent in one commit. Otherwise, and before every later attempt, `pass_all` goes through
the same list and waits where it must. So a new rule is one class here, and holds for every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import msgspec

from onceward.concurrency import Wakeup
from onceward.core import hold_wording, permission, schemas
from onceward.core.operation import Code, Effect, Operation, Pause
from onceward.core.text import seconds
from onceward.core.undo import Requirement
from onceward.engine import questions, rules
from onceward.engine.call import Abort, Overloaded, Removed
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks, records, transitions, undos
from onceward.protocol.rawjson import encode, plain
from onceward.upstream.exchange import Unavailable

if TYPE_CHECKING:
    from onceward.engine.execution import Execution
    from onceward.engine.servers import Route


class Step:
    holds_locks = True  # Whether a call stands in its locks' queues while it waits here.

    def applies(self, route: Route) -> bool:
        """Whether the settings can make this step hold up a new call. If not, admission skips it.

        A call that follows other keys, is a step of a plan or has the careful guard skips nothing.
        """
        return False

    def check(self, execution: Execution) -> bool:
        """True to pass, and False to wait. Raises Abort to refuse. It never blocks."""
        raise NotImplementedError

    async def wait(self, execution: Execution) -> None:
        """Returns once the call may pass, or raises Abort. The call is in the ledger by now."""
        raise NotImplementedError


class StillConfigured(Step):
    def applies(self, route: Route) -> bool:
        return route.is_removed

    def check(self, execution: Execution) -> bool:
        if execution.route.is_removed and not execution.is_continuing:
            raise Removed(execution.call.backend.name)
        return True


class Permission(Step):
    """`allow`, `deny` and `validate`. It needs the tool's hints, so it passes until they come."""

    def applies(self, route: Route) -> bool:
        return bool(route.policy.allow or route.policy.deny or route.policy.validate)

    def check(self, execution: Execution) -> bool:
        if catalog := execution.connection.current_catalog:
            execution.tool = catalog.tools.get(execution.call.tool)
        if catalog or execution.link:  # The list that it got with its link may have expired since.
            self._vet(execution)
        return True

    def _vet(self, execution: Execution) -> None:
        call, policy, tool = execution.call, execution.route.policy, execution.tool
        if policy.allow or policy.deny:
            effect, caller = call.backend.effect(call.tool, tool), call.origin.caller
            if denial := permission.denial(policy, call.tool, effect, caller, call.variables):
                raise Abort(Code.DENIED, denial)
        schema = tool.fields.get("inputSchema") if tool and policy.validate else None
        if schema is None:
            return
        if faults := schemas.faults(schema, call.arguments_for(execution.operation)):
            raise Abort(Code.INVALID_ARGUMENTS, f"Its arguments are invalid: {'; '.join(faults)}")


class KeyRequired(Step):
    def applies(self, route: Route) -> bool:
        return route.policy.require_key

    def check(self, execution: Execution) -> bool:
        operation = execution.operation
        lacks_key = operation.key is None and operation.is_write
        if lacks_key and execution.route.policy.require_key and not execution.is_admitted:
            reason = 'It needs a key: _meta["onceward/key"], or the header Idempotency-Key'
            raise Abort(Code.INVALID_ARGUMENTS, reason)
        return True


class Rate(Step):
    """It counts new calls, so it is paid once, at admission. A repeat gets its turn back."""

    def applies(self, route: Route) -> bool:
        return any(limiter.rate or limiter.caller_rates for limiter in route.limiters)

    def check(self, execution: Execution) -> bool:
        if execution.is_admitted:
            return True
        now, caller = execution.ledger.world.monotonic(), execution.call.origin.caller
        if spent := execution.permit.take_rate(now, caller):
            reason = f"The rate of {spent[0]} is spent. Retry after {seconds(spent[1])}"
            raise Abort(Code.OVERLOADED, reason)
        return True


class Approval(Step):
    holds_locks = False

    def applies(self, route: Route) -> bool:
        return route.policy.approve is not False

    def check(self, execution: Execution) -> bool:
        if execution.is_admitted:
            operation = execution.operation
            if operation.pause is Pause.APPROVAL:  # Perhaps by the rule of another node.
                return False
            # A call that has begun must keep its locks, so a new rule cannot make it wait here.
            if operation.approved or (execution.was_sent and execution.has_joined):
                return True
        call, policy = execution.call, execution.route.policy
        if call.parent and call.parent.wants_approval:
            return False
        return policy.approve is False or not permission.needs_approval(policy, call.variables)

    async def wait(self, execution: Execution) -> None:
        execution.has_joined = False  # Asking takes it out of its locks' queues.
        if execution.permit.is_running and not execution.permit.queue():
            raise Overloaded(execution.permit)
        await questions.ask_for_approval(execution)
        await _until_clear(execution, [], _approval_obstacle)


class After(Step):
    holds_locks = False

    def check(self, execution: Execution) -> bool:
        if not execution.is_admitted:
            return not execution.call.after
        return not execution.operation.after or execution.has_joined

    async def wait(self, execution: Execution) -> None:
        operation = execution.operation
        topics = [records.key_topic(operation.principal, key) for key in operation.after]
        await _until_clear(execution, topics, locks.predecessor_obstacle)


class Locks(Step):
    """At admission this step runs in the ledger: the admitting transaction joins the queues, and
    marks the call as sent only if it is first in all of them."""

    def check(self, execution: Execution) -> bool:
        if execution.is_admitted and not execution.operation.locks:
            execution.has_joined = True
        return not (execution.is_admitted and execution.operation.locks)

    async def wait(self, execution: Execution) -> None:
        if not execution.has_joined:
            await execution.change(transitions.join_queues)
            execution.has_joined = True
        await _until_clear(execution, [], locks.obstacle)


class Slot(Step):
    def applies(self, route: Route) -> bool:
        return True

    def check(self, execution: Execution) -> bool:
        permit = execution.permit
        return permit.is_running if execution.is_admitted else permit.start_now()

    async def wait(self, execution: Execution) -> None:
        permit, wakeup = execution.permit, Wakeup()
        permit.on_running = wakeup.wake
        permit.ask_for_slots()
        while not permit.is_running:
            execution.say(f"Waiting for a free slot on server {execution.call.backend.name}")
            await wakeup.wait()


class Connected(Step):
    def applies(self, route: Route) -> bool:
        return True

    def check(self, execution: Execution) -> bool:
        return execution.link is not None and not execution.is_admitted

    async def wait(self, execution: Execution) -> None:
        call = execution.call
        connection = call.connection
        try:
            execution.link = await connection.prepare(call.origin.client)
        except Unavailable as fault:
            raise Abort(Code.SERVER_UNAVAILABLE, str(fault)) from None
        execution.tool = connection.listed(call.tool)


class PermissionAgain(Permission):
    """The server may have changed its tools while the call waited, or listed none at all."""

    def applies(self, route: Route) -> bool:
        return False

    def check(self, execution: Execution) -> bool:
        if execution.is_admitted:
            self._vet(execution)
            effect = execution.call.backend.effect(execution.call.tool, execution.tool)
            if not execution.operation.is_write and effect is not Effect.READ:
                reason = "The server no longer lists the tool as a read"
                raise Abort(Code.SERVER_UNAVAILABLE, reason)
        return True


class SameProcess(Step):
    """A model hears that its server was restarted before its next write goes there.

    It comes twice: so that nobody approves a call that is then held, and after the last wait.
    """

    def check(self, execution: Execution) -> bool:
        link, restarts = execution.link, execution.engine.restarts
        if not (link and execution.is_careful and execution.operation.is_write):
            return True
        if execution.was_sent or execution.is_continuing:
            return True
        if restarts.is_untold(execution.call, link.transport.mark, execution.arrived_at):
            raise Abort(Code.SERVER_RESTARTED, hold_wording.RESTARTED)
        return True


class Precondition(Step):
    def applies(self, route: Route) -> bool:
        return route.policy.require is not None

    def check(self, execution: Execution) -> bool:
        return execution.route.policy.require is None or execution.is_continuing

    async def wait(self, execution: Execution) -> None:
        if rule := execution.route.policy.require:
            await rules.require(execution.call, execution.operation, rule)


class Unchanged(Step):
    """An undo's `require`, or else that no write has taken its write's locks since the preview.

    It is in the ledger, so a node that picks the undo up checks it too.
    """

    def check(self, execution: Execution) -> bool:
        parent = execution.call.parent
        has_none = execution.operation.undoes is None or (parent and parent.requirement is None)
        return bool(has_none) or execution.is_continuing

    async def wait(self, execution: Execution) -> None:
        stored = await execution.read(records.payload, execution.operation.id, undos.REQUIREMENT)
        if stored is None:
            return
        if isinstance(wanted := plain(stored), dict):
            await rules.require_unchanged(execution.call, msgspec.convert(wanted, Requirement))
        elif change := await execution.read(
            undos.change_since,
            execution.operation.undoes or "",
            msgspec.convert(wanted, undos.Mark),
        ):
            raise Abort(Code.PRECONDITION_FAILED, change)


class ReadBefore(Step):
    """The sync before the send covers this too. Once the write may have landed, it is too late."""

    def applies(self, route: Route) -> bool:
        return bool(route.policy.reads_before)

    def check(self, execution: Execution) -> bool:
        policy, operation = execution.route.policy, execution.operation
        if not (policy.undo and operation.is_write) or operation.undoes:
            return True
        return execution.was_sent or execution.is_continuing or not policy.reads_before

    async def wait(self, execution: Execution) -> None:
        results = await rules.read_before(execution.call, execution.operation)
        await execution.change(undos.keep_before, encode(results))


STEPS = (
    STILL_CONFIGURED := StillConfigured(),
    PERMISSION := Permission(),
    KeyRequired(),
    SameProcess(),
    Rate(),
    Approval(),
    After(),
    Locks(),
    Slot(),
    Connected(),
    PermissionAgain(),
    SameProcess(),
    Precondition(),
    Unchanged(),
    ReadBefore(),
)


async def pass_all(execution: Execution) -> None:
    """Returns once an admitted call has passed every step under one and the same settings.

    A reload may come during any wait. The steps that were passed before it are then passed again.
    """
    route = None
    while route is None or not route.is_like(execution.route):
        route = execution.route
        for step in STEPS:
            if not step.check(execution):
                await step.wait(execution)


async def _until_clear(
    execution: Execution, topics: list[str], look: Callable[[Tx, Operation], locks.Obstacle | None]
) -> None:
    wakeup, topics = Wakeup(), [records.run_topic(execution.operation.id), *topics]
    with execution.ledger.signals.awaiting(topics, wakeup.wake):
        while obstacle := await execution.read(look, execution.operation):
            if obstacle.code:
                raise Abort(obstacle.code, obstacle.reason)
            execution.say(obstacle.reason)
            await wakeup.wait()
    await execution.refresh()


def _approval_obstacle(tx: Tx, operation: Operation) -> locks.Obstacle | None:
    stored = records.get(tx, operation.id)
    if stored is None or stored.pause is not Pause.APPROVAL:
        return None
    return locks.Obstacle(questions.approval_hint(operation))
