"""Puts a call into the ledger, and starts its run if it is no repeat."""

import asyncio

from msgspec import structs

from onceward.concurrency import Background
from onceward.config import Settings
from onceward.core.limits import Permit
from onceward.core.operation import Code, Delivery, Lock, Operation, State, Transition, apply
from onceward.core.repeats import Verdict
from onceward.core.text import seconds
from onceward.engine import describe, old_digests, rules
from onceward.engine.call import Abort, Call, Closing, Outcome, Overdue, Overloaded, Removed
from onceward.engine.run import Run
from onceward.engine.runs import Runs
from onceward.engine.stint import Stint
from onceward.engine.turnstile import Ticket
from onceward.engine.watch import GRACE, TOO_LATE, Waiter
from onceward.ledger import Ledger, LedgerError
from onceward.ledger.database import Unstored
from onceward.ledger.operations import admission
from onceward.ledger.operations.admission import AdmitRequest
from onceward.ledger.operations.records import Stored
from onceward.protocol.rawjson import members, string
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import Origin
from onceward.upstream.link import Link


class Unrecorded(Exception):
    """The ledger did not take the call, so it was not sent."""

    def __init__(self, operation: Operation, cause: str, *, is_new: bool) -> None:
        """Unless it is known to be new, its key may be that of a write which has happened."""
        state = State.ABORTED
        if operation.is_write and operation.key is not None and not (is_new or operation.parent):
            state, cause = State.UNKNOWN, f"{cause}. An earlier call with this key may have run"
        operation = structs.replace(operation, state=state)
        self.outcome = Outcome(operation, code=Code.LEDGER_UNAVAILABLE, detail=cause)


def caller_of(origin: Origin) -> str:
    """Whose share of a server's bounds a call counts against."""
    if not origin.caller.is_local:  # Or opening more sessions would win a larger share.
        return origin.principal
    return origin.session or f"{origin.principal} {string(members(origin.client.info).get('name'))}"


class Admissions:
    def __init__(self, settings: Settings, ledger: Ledger, runs: Runs, helpers: Background) -> None:
        self.settings, self._ledger, self._runs, self._helpers = settings, ledger, runs, helpers

    async def admit(
        self, call: Call, waiter: Waiter, ticket: Ticket | None, refusal: Abort | None
    ) -> tuple[Verdict, Stored] | None:
        """None if the caller left first. A refusal applies only if the call is no repeat."""
        arguments, redacted = describe.arguments_to_store(call)
        locks: tuple[Lock, ...] = ()
        try:
            locks = describe.locks_of(call, redacted=redacted)
        except Abort as stop:
            refusal = refusal or stop
        digests = describe.digests(call)
        if digests[0].startswith(describe.ABRIDGED):
            matching = self._helpers.start(old_digests.matching(call, digests, self._ledger))
            digests = matching.result() if await waiter.until(matching) else digests
        while ticket and (ahead := ticket.ahead(call.backend.name, takes_locks=bool(locks))):
            if not await waiter.until(ahead):
                break
        if waiter.has_left:
            return None
        connection = call.connection
        tool, now = call.listed(connection), self._ledger.world.monotonic()
        operation = describe.describe(
            call,
            tool,
            locks,
            self._ledger,
            redacted=redacted,
            time_left=waiter.deadline_at - now,
            keep_for=self.settings.retention,
            known_digests=digests,
        )
        if waiter.is_away and operation.is_write:
            operation = structs.replace(operation, delivery=Delivery.MISSED)
        permit = Permit(call.backend.limiters(call.tool), caller_of(call.origin))
        joins_queues = not call.after and not rules.needs_approval(call)
        is_ready = joins_queues and connection.is_ready_for(call.origin.client)
        link = connection.link if is_ready and not call.policy.require else None
        first = self._first_step(call, operation, tool, permit, link, refusal, now)
        request = AdmitRequest(
            operation, arguments, self.settings.repeat_window, joins_queues, first
        )
        write_behind = not (operation.is_write or call.key or locks or call.after) and joins_queues
        try:
            admitted = self._submit(request, write_behind=write_behind)
            if ticket:
                ticket.pass_through()
            verdict, stored = await self._await_verdict(admitted, operation, waiter)
        except BaseException:
            permit.leave()
            raise
        if verdict is Verdict.RUN and stored.operation.state is not State.ABORTED:
            stint = Stint(
                self._ledger, stored.operation, waiter.deadline_at, write_behind=write_behind
            )
            is_sent = stored.operation.state is State.RUNNING
            run = self._start(call, waiter, stint, permit, link if is_sent else None, tool)
            run.turn.is_in_queues = joins_queues
        else:
            permit.leave()
            permit.refund_rate(now)
        return verdict, stored

    def _start(
        self,
        call: Call,
        waiter: Waiter,
        stint: Stint,
        permit: Permit,
        link: Link | None,
        tool: Tool | None,
    ) -> Run:
        if link is None:  # It waits, so it gives back any slot that it took.
            permit.queue()
        waiter.follows(stint.id)
        if stint.operation.is_write:
            waiter.owe()
        return self._runs.start(call, stint, permit, link, tool)

    def _first_step(
        self,
        call: Call,
        operation: Operation,
        tool: Tool | None,
        permit: Permit,
        link: Link | None,
        refusal: Abort | None,
        now: float,
    ) -> Transition | None:
        """With nothing in its way, a call is admitted and marked as sent in one commit."""
        try:
            if refusal or self._runs.is_draining:
                raise refusal or Closing()
            if operation.created_at >= operation.deadline_at:
                raise Overdue
            if call.backend.is_removed:
                raise Removed(call.backend)
            if link or call.connection.current_catalog:  # Until then, its effect is not known.
                rules.vet(call, tool)
            if spent := permit.take_rate(now, call.origin.caller):
                reason = f"The rate of {spent[0]} is spent. Retry after {seconds(spent[1])}"
                raise Abort(Code.OVERLOADED, reason)
            if link and permit.start_now():
                return Transition(State.RUNNING, "Admitted and sent", process=link.transport.mark)
            if not permit.reserve():
                raise Overloaded(permit)
        except Abort as stop:
            return Transition(State.ABORTED, stop.reason, stop.code)
        return None

    def _submit(
        self, request: AdmitRequest, *, write_behind: bool
    ) -> asyncio.Future[tuple[Verdict, Stored]]:
        ledger, operation, first = self._ledger, request.operation, request.first
        if not write_behind:
            needs_disk = operation.is_write and not (first and first.state is State.ABORTED)
            return ledger.commit(admission.admit, request, durable=needs_disk)
        ledger.defer(admission.note, request)
        expected = apply(operation, first, ledger.now()) if first else operation
        admitted: asyncio.Future[tuple[Verdict, Stored]] = asyncio.Future()
        admitted.set_result((Verdict.RUN, Stored(expected)))
        return admitted

    async def _await_verdict(
        self, admitted: asyncio.Future[tuple[Verdict, Stored]], operation: Operation, waiter: Waiter
    ) -> tuple[Verdict, Stored]:
        ledger, window = self._ledger, self.settings.repeat_window
        timer = admitted.get_loop().call_later(waiter.patience(GRACE), _give_up, admitted)
        try:
            return await admitted
        except LedgerError as fault:
            cause, may_be_stored = str(fault), not isinstance(fault, Unstored)
        finally:
            timer.cancel()
        if may_be_stored:  # Only then, or a long outage would leave more work than can be done.
            self._helpers.start(ledger.commit_with_retry(admission.withdraw, operation, cause))
        # A retry must not hear "no effect" of a write that happened, and reading may still work.
        try:
            async with waiter.in_time():
                repeat = await ledger.read(admission.as_repeat, operation, window)
        except LedgerError:
            raise Unrecorded(operation, cause, is_new=False) from None
        if repeat is None:
            raise Unrecorded(operation, cause, is_new=True)
        return repeat


def _give_up(admitted: asyncio.Future[tuple[Verdict, Stored]]) -> None:
    if not admitted.done():
        admitted.set_exception(LedgerError(TOO_LATE))
