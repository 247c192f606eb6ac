"""One call, from its arrival to its outcome. This file is the path of a write.

    run
      _admit    One commit finds an earlier operation, or records this one.
      _work     Passes the steps, sends, and tries again where that is safe.
      _finish   A second commit stores the outcome, and only then is the caller answered.

Whatever ends a call early, such as a deadline, a cancel or a stop, calls `interrupt`. That cancels
`_work` at the `await` where it stands, and `_give_up` then says truthfully what is known.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVarTuple

from msgspec import Raw, Struct, field, structs

from onceward.concurrency import LATER, report
from onceward.core.attempts import Attempts, Failure
from onceward.core.budgets import Claim
from onceward.core.error_meaning import Meaning
from onceward.core.limits import Permit
from onceward.core.operation import (
    ABORTED,
    ANSWERED,
    QUEUED,
    READ,
    RUNNING,
    AttemptResult,
    Code,
    Delivery,
    Operation,
    Pause,
    Question,
    State,
    Transition,
    apply,
    as_it_ends,
    give_up,
)
from onceward.core.repeats import RUN, Verdict
from onceward.core.text import masked, one_line
from onceward.engine import care, describe, earlier, errors, questions, rules, steps
from onceward.engine.arrivals import Ticket
from onceward.engine.call import (
    Abort,
    Call,
    Closing,
    Disowned,
    Outcome,
    Overdue,
    Overloaded,
    Removed,
    is_failure,
    outcome_of,
)
from onceward.engine.describe import Description
from onceward.engine.servers import Backend, Route
from onceward.engine.waiter import GRACE, TOO_LATE, Waiter
from onceward.ledger import Ledger, LedgerError
from onceward.ledger.database import T, Tx, Unstored
from onceward.ledger.operations import admission, batch, losses, records, transitions
from onceward.ledger.operations.admission import AdmitRequest
from onceward.ledger.operations.records import Stored
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, members, plain, string
from onceward.upstream.attempt import TASK_FIELDS, Attempt
from onceward.upstream.catalog import Tool
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import (
    OPERATION_ID,
    Exchange,
    MaybeSent,
    NotSent,
    Origin,
    Unavailable,
)
from onceward.upstream.link import Link

if TYPE_CHECKING:
    from onceward.engine.engine import Engine

Args = TypeVarTuple("Args")
# None if the caller left. An exception if the request itself was at fault, or Onceward was.
OnOutcome = Callable[[Outcome | Exception | None], None]
Ending = tuple[Transition, Answer | None]

log = logging.getLogger(__name__)

SAVE_PROGRESS_AFTER = 1.0  # A quick call ends before this, and so never pays for it.
EXIT_FOLLOWS_WITHIN = 1.0  # From a client's last cancel to its exit.
STORE_ENDING_WITHIN = 0.2  # After this, an ending that is safe to tell is told without the ledger.
_NO_ATTEMPTS = Attempts()


class Execution(Struct, eq=False):
    """It owns the operation. Requests only wait for it, so a caller's timeout loses nothing."""

    engine: Engine
    call: Call
    # The request that brought the call, until it is answered. A recovered operation has none,
    # and starts with `take_over` in place of admission.
    _waiter: Waiter | None = None
    _on_outcome: OnOutcome | None = None
    _ticket: Ticket | None = None

    ledger: Ledger = LATER
    route: Route = LATER
    task: asyncio.Task[None] = LATER
    deadline_at: float = math.inf  # By the monotonic clock.
    is_careful: bool = False  # It has the careful guard, which no step of a plan has.
    arrived_at: float = 0.0  # Set only then.

    # Set at admission.
    operation: Operation = LATER  # As this node last saw it.
    connection: Connection = LATER
    permit: Permit = LATER
    is_admitted: bool = False
    write_behind: bool = False  # Nothing depends on a plain read's record, so nothing waits for it.
    has_joined: bool = False  # It stands in its locks' queues.

    # The next attempt, or the one in flight.
    link: Link | None = None
    tool: Tool | None = None
    attempts: Attempts = _NO_ATTEMPTS
    is_continuing: bool = False  # A further round goes on with what was already allowed.
    _attempt: Attempt | None = None
    _round: Fields | None = None  # What a further round adds to the call's params.
    _definition: str | None = None  # Of the tool, as it was last sent.
    _recorded_at: float = 0.0
    _exchange: Exchange | None = None  # Of the latest attempt, kept after its end.
    _error: Answer | None = None  # The latest that counted as maybe sent.

    # What its waiters can see.
    waiters: list[Waiter] = field(default_factory=list)
    progress: str | None = None
    bookmark: Fields | None = None  # How another node could pick the attempt up.
    question: Question | None = None
    ending: Stored | None = None  # Set once callers may hear it.
    is_active: bool = False  # From admission until its ending is stored.
    is_task: bool = False  # Someone polls it, though nobody waits.

    _abort: Abort | None = None
    _is_interruptible: bool = False
    _was_woken: bool = False
    _was_reloaded: bool = False
    _admitting: asyncio.Future[tuple[Verdict, Stored]] | None = None
    _asker: questions.Asker | None = None
    _saving: asyncio.TimerHandle | None = None

    def __post_init__(self) -> None:
        """Starts the call's one task."""
        engine, call = self.engine, self.call
        self.ledger = engine.ledger
        self.route = call.backend.route(call.tool, call.origin.caller.principal)
        if waiter := self._waiter:
            limit = self.route.policy.deadline
            self.deadline_at = waiter.arrived_at + min(limit, call.deadline or limit)
            waiter.deadline_at, waiter.on_wake = self.deadline_at, self._wake
            engine.waiters[waiter] = None
            engine.sweep.add(self._look_at_time, min(self.deadline_at, waiter.receipt_at))
            if self.route.policy.guard in call.origin.careful_guards and not call.parent:
                self.is_careful, self.arrived_at = True, waiter.arrived_at
                self.call = care.take_call(engine, call, waiter, self.route.policy)
        if engine.is_draining:
            self._abort = Closing()
        engine.executions[self] = None
        self.task = engine.loop.create_task(self.run())

    # The path of a call

    async def run(self) -> None:
        """Runs a new call, or finds the operation that it repeats. Answers its waiter once."""
        engine, signals = self.engine, self.ledger.signals
        try:
            while (waiter := self._waiter) and not self.is_admitted:
                description = await self._get_ready(waiter)
                if description is None or waiter.has_left:
                    return self._answer(None)
                try:
                    verdict, stored = await self._admit(waiter, description)
                except LedgerError as fault:
                    await self._end_unrecorded(waiter, fault)
                    continue
                if verdict is RUN and stored.operation.state is not ABORTED:
                    self._own(stored.operation)
                else:
                    await self._repeat(waiter, verdict, stored)
            if not self.is_admitted:
                return None
            signals.owners[topic := records.RUN_TOPIC + self.operation.id] = self._signalled
            try:
                if ending := await self._work():
                    await self._finish(*ending)
            finally:
                self.is_active = False
                self.connection.executions -= 1
                if engine.by_id.get(self.operation.id) is self:  # A retry may own that id by now.
                    del engine.by_id[self.operation.id]
                    signals.owners.pop(topic, None)
                for other in self.waiters:
                    other.wake()
            if waiter := self._waiter:  # Someone else has the operation, so the ledger must tell.
                waiter.on_wake = None
                waiter.detach()
                self._answer(await engine.follow(waiter, self.operation, self.call))
        except Exception as fault:
            if self._waiter is None:
                report("Internal error", fault)
            self._answer(fault)
        finally:
            if self._waiter:  # The node is closing.
                self._answer(None)
            if self._admitting:  # Its commit raised something unforeseen.
                self.permit.leave()
            if self._ticket:
                self._ticket.pass_through()
            engine.sweep.due.pop(self._look_at_time, None)
            del engine.executions[self]
        return None

    async def _get_ready(self, waiter: Waiter) -> Description | None:
        """Whatever must be known before a call can be recorded. Usually nothing is waited for.

        Gives None if the request turns out to continue an operation, and has been answered.
        """
        call, ticket = self.call, self._ticket
        self.connection = call.backend.server.connection(call.origin)
        if (catalog := self.connection.ready_catalog(call.origin.client)) is None:
            await self._await_server(waiter)
        if call.headers is not None and (tool := self.connection.listed(call.tool)):
            headers.check_mirrors(call.headers, call.params, tool.mirrors or {})
        if call.backend.predecessors:
            catalog = None
            await self._look_back(waiter)
        if "inputResponses" in call.params or "requestState" in call.params:
            catalog = None
            if await self._continue_round(waiter):
                return None
        description = describe.describe(self.call, self.route)
        if description.is_abridged:
            catalog = None
            looking = earlier.with_old_digests(self.call, description, self.ledger)
            if await waiter.until(found := self.engine.helpers.start(looking)):
                description = found.result()
        while ticket and (ahead := ticket.ahead(call.backend.name, bool(description.locks))):
            catalog = None
            if not await waiter.until(ahead):
                break
        if catalog is None:  # It has waited, so the server may have come or gone meanwhile.
            self.connection = self.call.connection
            catalog = self.connection.ready_catalog(call.origin.client)
        self.link = self.connection.link if catalog else None
        self.tool = catalog.tools.get(call.tool) if catalog else self.connection.listed(call.tool)
        return description

    def _admit(
        self, waiter: Waiter, description: Description
    ) -> asyncio.Future[tuple[Verdict, Stored]]:
        """Puts the call to the ledger, which says whether it is new.

        The ledger looks for an earlier operation and records the new one in one transaction, so of
        two equal calls that race, on any nodes, only one is new. A refusal applies only then: a
        retry must hear what became of its write, even from a gateway that is full or stopping.
        """
        call, ledger, settings = self.call, self.ledger, self.engine.settings
        now = ledger.world.monotonic()
        time_left, waited = waiter.deadline_at - now, now - waiter.arrived_at
        operation = describe.new_operation(
            call, self.route, description, self.tool, ledger, time_left, settings.retention
        )
        is_write = operation.effect is not READ
        if waiter.is_away and is_write:
            operation = structs.replace(operation, delivery=Delivery.MISSED)
        call_care = None
        may_be_held = self.is_careful or self.route.policy.repeats == "confirm"
        if may_be_held and is_write and not call.parent:
            call_care = care.CallCare(call, self.route, self.tool)
            operation = call_care.under_guard(operation) if self.is_careful else operation
        self.operation, self.permit = operation, Permit(self.route.limiters, call.origin.share)
        first, window = self._check_steps(description, time_left), settings.repeat_window
        claims: tuple[Claim, ...] = ()
        if self.route.policy.budget and not (first and first.state is ABORTED):
            try:
                claims = describe.claims_of(call, operation)
            except Abort as abort:
                first = Transition(ABORTED, abort.reason, abort.code)
        arguments, has_joined = description.arguments, self.has_joined
        request = AdmitRequest(
            operation, arguments, window, has_joined, first, waited, call_care, claims
        )
        if run := call.parent:
            request = structs.replace(request, requirement=run.requirement, replaces=run.replaces)
        is_ordered = operation.key or operation.locks or operation.after or not has_joined
        self.write_behind = not (is_write or is_ordered or claims)
        if self.is_careful and (read := self.engine.slow_reads.take(call.listener, operation, now)):
            self._admitting = self.engine.loop.create_future()
            self._admitting.set_result((Verdict.JOIN, Stored(read)))
        elif self.write_behind:
            ledger.defer(admission.note, request)
            expected = apply(operation, first, ledger.now()) if first else operation
            self._admitting = self.engine.loop.create_future()
            self._admitting.set_result((RUN, Stored(expected)))
        else:
            may_be_sent = is_write and not (first and first.state is ABORTED)
            self._admitting = ledger.commit(admission.admit, request, durable=may_be_sent)
        if ticket := self._ticket:
            self._ticket = None
            ticket.pass_through()
        return self._admitting

    def _check_steps(self, description: Description, time_left: float) -> Transition | None:
        """A new call's first transition: refused, sent, or None if it must wait."""
        call, self.has_joined = self.call, True
        if refusal := self._abort or description.fault:
            return Transition(ABORTED, refusal.reason, refusal.code)
        try:
            if time_left <= 0:
                raise Overdue
            is_plain = not (call.after or call.parent or self.is_careful)
            for step in self.route.steps if is_plain else steps.STEPS:
                if not step.check(self):
                    self.has_joined = step.holds_locks
                    if not self.permit.reserve():
                        raise Overloaded(self.permit)
                    return None
        except Abort as abort:
            return Transition(ABORTED, abort.reason, abort.code)
        assert self.link is not None
        return Transition(RUNNING, batch.SENT_AT_ONCE, process=self.link.transport.mark)

    def _own(self, operation: Operation) -> None:
        """From here on the operation is this execution's to end, whatever becomes of its caller."""
        self.operation, self._admitting = operation, None
        self.is_admitted = self.is_active = True
        self.is_task, self._definition = operation.is_task, operation.definition
        self._recorded_at = self.ledger.world.monotonic()
        self.engine.by_id[operation.id] = self
        self.connection.executions += 1
        if waiter := self._waiter:
            if operation.state is not RUNNING:  # It waits, so it gives back any slot.
                self.link = None
                self.permit.queue()
                if self._was_reloaded:
                    self.reconsider()
            self.waiters.append(waiter)
            waiter.attach(self, operation)
            if self._was_woken or waiter.wants_task:
                self._wake()

    async def _work(self) -> Ending | None:
        """Makes attempts until the call has an ending. This is all that `interrupt` can cancel."""
        self._is_interruptible = True
        try:
            outcome = None if self.link else await self._pick_up()
            while True:
                if outcome is None:
                    if self.link is None:
                        await self._take_turn()
                    outcome = await self._send()
                    if isinstance(outcome, Answer) and (
                        outcome.is_error or not TASK_FIELDS.isdisjoint(outcome.body)
                    ):
                        outcome = await self._conclude(outcome)
                    self._attempt = self.link = None
                if self._asker:
                    self._close_questions()
                if not isinstance(outcome, Answer):
                    if settled := await self._recover(outcome):
                        return settled, None
                elif self.connection.is_unreachable:
                    self.connection.note_reached()
                    continue
                elif (outcome.is_error or "isError" in outcome.body) and is_failure(outcome):
                    if ending := await self._after_error(outcome):
                        return ending
                elif "resultType" in outcome.body and mcp.result_type(outcome) == "input_required":
                    await self._ask_for_round(outcome)
                else:
                    return self._answered(outcome)
                outcome = None
        except asyncio.CancelledError:
            if self._abort is None or self.task.uncancel():
                raise
            return self._give_up(self._abort)
        except Abort as abort:
            return self._give_up(abort.with_traceback(None))
        except Exception as fault:
            log.exception("Internal error in operation %s", self.operation.id)
            return self._give_up(Abort(Code.SERVER_UNAVAILABLE, f"Internal error: {type(fault)}"))
        finally:
            self._is_interruptible, self._attempt, self._exchange = False, None, None
            self.permit.leave()
            self.permit.on_evicted = None
            if self._asker:
                self._close_questions()
            if self._saving:
                self._saving.cancel()

    async def _take_turn(self) -> None:
        """Passes every step, and puts the next attempt on record."""
        self.is_continuing = self._round is not None and self.has_joined
        self.permit.on_evicted = lambda: self.interrupt(Overloaded(self.permit))
        if self.permit.refused_by:
            raise Overloaded(self.permit)
        await steps.pass_all(self)
        if not self.call.is_whole:
            raise Abort(Code.SERVER_UNAVAILABLE, "Its arguments are not all in the ledger")
        definition = self.tool.definition if self.tool else None
        if self.attempts.is_resend and self.operation.is_write and definition != self._definition:
            reason = "The tool's definition changed, so it was not resent"
            raise Abort(Code.SERVER_UNAVAILABLE, reason)
        assert self.link is not None
        await self.advance(Transition(RUNNING, "Sent", process=self.link.transport.mark))
        self._definition = definition
        self._restart_progress()

    def _send(self) -> asyncio.Future[Answer | NotSent | MaybeSent]:
        """The one place where a call leaves. Its attempt is already on disk.

        That commit took time, in which the call may have been ended. Its node may also have been
        taken over, so the transport asks about that last of all, just before its write.
        """
        call, link, operation = self.call, self.link, self.operation
        assert link is not None
        if self._abort:
            raise self._abort
        if self.ledger.world.monotonic() >= self.deadline_at:
            raise Overdue
        if self.route.is_removed and not self.is_continuing:
            raise Removed(call.backend.name)
        if link.settings.send_meta:
            params = mcp.with_meta(call.params, {OPERATION_ID: operation.id})
        else:
            params = dict(call.params)
        if self._round and link.is_new:
            params |= self._round
        if operation.key_argument:
            params["arguments"] = call.arguments_for(operation)
        self._attempt = Attempt(link, self)
        exchange = self._exchange = self._attempt.send(
            params, self.tool, call.headers, call.as_task
        )
        if operation.effect is not READ:
            exchange.may_leave = partial(self.ledger.database.has_held, self._recorded_at)
        return exchange.ended

    async def _conclude(self, answer: Answer) -> Answer | NotSent | MaybeSent:
        """An answer may only be a task to follow, a refusal to run, or a request for input."""
        assert self._attempt is not None
        outcome = await self._attempt.conclude(answer)
        if isinstance(outcome, Answer) and self.call.origin.client.is_new:
            return translate.url_elicitations_as_input(outcome)
        return outcome

    def _answered(self, answer: Answer) -> Ending:
        """For an answer that is no error."""
        exchange = self._exchange
        fault = exchange.insight.lost_result if exchange and exchange.insight else None
        if self.route.policy.validate and (faults := rules.result_faults(self.tool, answer)):
            fault = fault or f"Its result is invalid: {'; '.join(faults)}"
        if fault is None:
            return batch.SUCCEEDED, answer
        code = Code.INVALID_RESULT
        return Transition(State.SUCCEEDED, fault, code, AttemptResult.ANSWERED), answer

    async def _finish(self, transition: Transition, answer: Answer | None) -> None:
        """Stores how the operation ended, and tells its waiters.

        A write's answer is on disk before anyone hears it (P2), however long that takes. Any other
        ending is true whether or not it is stored, so a slow ledger does not hold it back.
        """
        operation = self.operation
        stored: Operation | None = None
        try:
            change, arguments = _change_for(operation, transition, answer)
            if self.write_behind:
                self.ledger.defer(change, *arguments)
            elif operation.effect is not READ and transition.state in ANSWERED:
                stored = await self.ledger.commit_with_retry(change, *arguments, durable=True)
                stored = stored or await self._store(transition, answer)
            else:
                storing = self.engine.helpers.start(self._store(transition, answer))
                is_kept = operation.is_write or operation.key is not None
                await asyncio.wait([storing], timeout=STORE_ENDING_WITHIN if is_kept else 0)
                if not storing.done():
                    self._publish(_expected(operation, transition, answer))
                stored = await storing
        except MemoryError:
            if answer is None:
                raise
            reason = "The server's answer does not fit in the gateway's memory"
            lost = AttemptResult.MAYBE_SENT
            transition = give_up(operation.is_write, Code.INVALID_RESULT, reason, lost)
            return await self._finish(transition, None)
        if stored is None:
            return self._publish(_expected(operation, transition, answer))
        is_ours = stored.fencing_token == operation.fencing_token
        if is_ours and stored.answered == (answer is not None):
            if answer is None and stored.state is transition.state:
                answer = transition.answer
            return self._publish(Stored(stored, answer))
        return None  # Someone else ended it first, and its waiters read how.

    async def _store(self, transition: Transition, answer: Answer | None) -> Operation | None:
        """Stores an ending however long that takes, even if the ledger has lost the record."""
        known = self.operation
        change, arguments = _change_for(known, transition, answer)
        while True:
            stored = await self.ledger.commit_with_retry(change, *arguments, durable=known.is_write)
            if stored is not None or not known.is_write:
                return stored
            await self._put_back(known)

    def _publish(self, ending: Stored) -> None:
        self.ending = ending
        if self.is_careful and ending.answer:
            self.engine.restarts.answered(self.call, ending.operation)
        if waiter := self._waiter:
            waiter.owes = waiter.owes and ending.operation.state in ANSWERED
            self._answer(outcome_of(ending, replayed=False))
        for other in self.waiters:
            other.wake()

    def _answer(self, result: Outcome | Exception | None) -> None:
        """Answers the request that brought the call, unless that has been done."""
        waiter, on_outcome = self._waiter, self._on_outcome
        if waiter is None or on_outcome is None:
            return
        self._waiter = self._on_outcome = waiter.on_wake = None
        waiter.detach()
        outcome = result if isinstance(result, Outcome) and not waiter.has_left else None
        del self.engine.waiters[waiter]
        if isinstance(result, Outcome) and result.code:
            care.note_telling(self.engine, self.call, waiter, result)
        try:
            for observer in self.engine.observers:
                observer.end(self.call, waiter, outcome)
            on_outcome(result if isinstance(result, Exception) else outcome)
        except Exception as fault:
            report("Internal error in an answer", fault)

    # Before admission, where something is out of the ordinary

    async def _await_server(self, waiter: Waiter) -> None:
        """Its hints tell a read from a write. After `admit_by`, a call goes on without them."""

        async def prepare(call: Call) -> Abort | None:
            try:
                await call.connection.prepare(call.origin.client)
            except Unavailable as fault:
                return Abort(Code.SERVER_UNAVAILABLE, str(fault))
            return None

        if self._abort is None:
            preparing = self.engine.helpers.start(prepare(self.call))
            if await waiter.until(preparing, waiter.admit_by, unless=lambda: self._abort):
                self._abort = self._abort or preparing.result()

    async def _look_back(self, waiter: Waiter) -> None:
        call, window = self.call, self.engine.settings.repeat_window
        try:
            async with waiter.in_time():
                backend = await earlier.backend_of(call, waiter, self.ledger, window)
        except LedgerError as fault:
            self._abort = self._abort or Abort(Code.LEDGER_UNAVAILABLE, str(fault))
        else:
            if backend is not call.backend:
                self._move_to(backend)

    async def _continue_round(self, waiter: Waiter) -> bool:
        """False if the request responds to no question of ours, and so is a call of its own."""
        call, link = self.call, self.call.connection.link
        server_is_new = link is None or link.is_new
        async with waiter.in_time():
            found = await questions.find_round(self.ledger, call, server_is_new=server_is_new)
        if found is None:
            self.call = self.call if server_is_new else questions.first_round(self.call)
            return False
        if self._ticket:
            self._ticket.pass_through()
        waiter.on_wake = None
        self._answer(await questions.respond(self.engine, waiter, call, *found))
        return True

    async def _repeat(self, waiter: Waiter, verdict: Verdict, stored: Stored) -> None:
        """For a call that is no new work. If it is left unanswered, it is admitted anew."""
        self._admitting = waiter.on_wake = None
        self.permit.leave()
        self.permit.refund_rate()
        outcome = await self.engine.repeat(waiter, self.call, verdict, stored)
        if outcome is not None or waiter.has_left:
            return self._answer(outcome)
        waiter.on_wake = self._wake
        return self.engine.sweep.add(self._look_at_time, min(self.deadline_at, waiter.receipt_at))

    async def _end_unrecorded(self, waiter: Waiter, fault: LedgerError) -> None:
        """The ledger did not take the call, so it is not sent. Reading may still work, and a retry
        must not hear "no effect" of a write that has happened."""
        ledger, operation, cause, state = self.ledger, self.operation, str(fault), ABORTED
        self._admitting = repeat = None
        self.permit.leave()
        if not isinstance(fault, Unstored):  # Only then, or a long outage would pile up work.
            withdrawal = ledger.commit_with_retry(admission.withdraw, operation, cause)
            self.engine.helpers.start(withdrawal)
        try:
            async with waiter.in_time():
                window = self.engine.settings.repeat_window
                repeat = await ledger.read(admission.as_repeat, operation, window)
        except LedgerError:
            if operation.is_write and operation.key is not None and not operation.parent:
                state, cause = State.UNKNOWN, f"{cause}. An earlier call with this key may have run"
        if repeat:
            return await self._repeat(waiter, *repeat)
        operation = structs.replace(operation, state=state)
        return self._answer(Outcome(operation, code=Code.LEDGER_UNAVAILABLE, detail=cause))

    # After an attempt that brought no final answer

    def take_over(self, operation: Operation, deadline_at: float) -> None:
        """In place of admission, for an operation that this node has taken from the ledger."""
        self.deadline_at, self.attempts = deadline_at, Attempts.on_record(operation)
        self.connection = self.call.connection
        self.permit = Permit(self.route.limiters, self.call.origin.share)
        self.engine.sweep.add(self._look_at_time, deadline_at)
        self._own(operation)

    async def _pick_up(self) -> Answer | NotSent | MaybeSent | None:
        """Goes on from where the record stands. None if that is before an attempt."""
        operation = self.operation
        if self._abort:
            raise self._abort
        if operation.pause is Pause.ROUND:
            await self._await_round()
        if operation.state is not RUNNING:
            return None
        self.bookmark = bookmark = members(Raw(operation.resume or "{}"))
        try:
            async with self.call.connection.rejoined(bookmark) as link:
                self._attempt = Attempt(link, self)
                outcome = await self._attempt.resume(bookmark)
        except Unavailable as fault:
            return MaybeSent(str(fault))
        self._attempt = None
        if not (isinstance(outcome, Answer) and outcome.is_error):
            return outcome
        if self.call.origin.client.is_new:
            outcome = translate.url_elicitations_as_input(outcome)
        if outcome.is_error and "task" not in bookmark:
            # Its last node may have cancelled it, and died before it could record that.
            return MaybeSent(f"its error may only confirm a cancel: {outcome.error_message}")
        return outcome

    async def _ask_for_round(self, answer: Answer) -> None:
        self.attempts = self.attempts.ended(AttemptResult.ANSWERED)
        self.note_bookmark(None)
        if self.operation.attempts >= questions.MAX_ROUNDS:
            reason = f"The server asked for input {questions.MAX_ROUNDS} times"
            raise Abort(Code.SERVER_UNAVAILABLE, reason)
        await questions.ask(self, Pause.ROUND, answer.body)
        self.attempts = self.attempts.recorded()
        await self._await_round()

    async def _await_round(self) -> None:
        self.permit.leave()  # It keeps its locks, but a slot is for work at the server.
        self._round = questions.next_round(await questions.until_answered(self))
        await self.advance(Transition(QUEUED, "The caller responded", pause=Pause.ROUND))

    async def _after_error(self, error: Answer) -> Ending | None:
        """An error is not always a no. None if the write may have another attempt."""
        call, attempts = self.call, self.attempts
        meaning = errors.judge(
            call, self.operation, attempts, error, self._exchange, is_final=False
        )
        if meaning not in (Meaning.MAYBE_SENT, Meaning.INCONCLUSIVE):
            return errors.ending(meaning, error, call)
        self._error, self.attempts = error, structs.replace(attempts, has_erred=True)
        failure = MaybeSent(errors.LEFT_OPEN, unreadable=meaning is Meaning.INCONCLUSIVE)
        settled = await self._recover(failure)
        return (settled, None) if settled else None

    async def _recover(self, failure: NotSent | MaybeSent) -> Transition | None:
        """Gives how the operation ends, or None if it may have another attempt. Raises Abort.

        A write that may have been sent is sent again only if it is safe to repeat, or if its
        server's own state shows that it had no effect and no longer can (P1).
        """
        call, operation, retries = self.call, self.operation, self.route.policy.retries
        if isinstance(failure, NotSent) and failure.is_forbidden:
            raise Abort(Code.LEDGER_UNAVAILABLE, "Onceward was cut off from its ledger just then")
        reason = f"Server {call.backend.name} gave no answer: {failure.reason}"
        reason = one_line(masked(reason, call.backend.settings.secrets), 2000)
        self.note_bookmark(None)
        if isinstance(failure, NotSent) and failure.is_unreachable:
            self.connection.note_unreachable(failure.reason)
        self.attempts = attempts = self.attempts.failed(failure.kind)
        if failure.kind is Failure.STALE or (attempts.is_resend and operation.is_write):
            call.connection.forget_tools()  # The server may have been replaced.
        requeue = Transition(QUEUED, reason, attempt=attempts.last)
        insight = self._exchange.insight if self._exchange else None
        asked_pause = (insight and insight.retry_after) or 0
        is_safe = rules.is_safe_to_repeat(call, operation)
        has_time = not asked_pause or self.ledger.world.monotonic() + asked_pause < self.deadline_at
        if not (has_time and attempts.may_resend(failure.kind, retries, is_safe)):
            settled = None
            if operation.is_write and isinstance(failure, MaybeSent):
                world, has_erred = self.ledger.world, attempts.has_erred
                settled = await rules.reconcile(call, operation, 0, world, has_erred=has_erred)
            if settled is None:
                is_unreadable = failure.kind is Failure.UNREADABLE
                code = Code.INVALID_RESULT if is_unreadable else Code.SERVER_UNAVAILABLE
                raise Abort(code, reason)
            settled = structs.replace(settled, attempt=attempts.last)
            is_awaited = self.waiters or self.is_task
            if settled.state is State.SUCCEEDED or not (is_awaited and attempts.may_renew(retries)):
                return errors.keeping(settled, self._error, call)
            self.attempts, self._round = attempts.disproved(), None
            requeue = structs.replace(settled, state=QUEUED, code=None)
        pause = None if self._round is None else Pause.ROUND
        await self.advance(errors.keeping(structs.replace(requeue, pause=pause), self._error, call))
        self.attempts = self.attempts.recorded()
        await asyncio.sleep(asked_pause + self.ledger.world.jitter(attempts.backoff))
        return None

    def _give_up(self, abort: Abort) -> Ending | None:
        """How an interrupted call ends: `aborted` only if nothing of it can have landed (P3).

        None leaves the operation as it stands, for another node to pick up.
        """
        operation, attempt, reason = self.operation, self._attempt, abort.reason
        outcome = attempt.outcome if attempt else None
        before = self.attempts
        if attempt and isinstance(outcome, Answer):  # It came in the same turn as the interrupt.
            return self._last_word(attempt, before, outcome)
        is_parked = operation.state is State.WAITING and not operation.is_in_flight
        if isinstance(abort, Closing) and (is_parked or self.bookmark):
            self._save_progress()
            return None
        if isinstance(abort, Overdue) and not self.was_sent and self.progress:
            reason += f". {self.progress}"  # What it was waiting for.
        if attempt and not isinstance(outcome, NotSent):
            if attempt.has_left:
                self.attempts = self.attempts.ended(AttemptResult.MAYBE_SENT)
            attempt.cancel(abort.reason, partial(self._record_late_answer, attempt, before))
            is_stuck = isinstance(abort, Overdue) and operation.is_write
            if is_stuck and self.route.policy.on_stuck == "restart":
                cause = f"it was ended, because operation {operation.id} was stuck in it"
                self.engine.helpers.start(attempt.link.close(cause, at_once=True))
        in_doubt = self.attempts.may_have_landed and operation.is_write
        transition = give_up(in_doubt, abort.code, reason, self.attempts.last)
        return errors.keeping(transition, self._error, self.call), None

    def _last_word(self, attempt: Attempt, before: Attempts, answer: Answer) -> Ending:
        """For an answer that comes when it is too late to resend or reconcile."""
        if not is_failure(answer):
            return self._answered(answer)
        call = self.call
        meaning = errors.judge(call, self.operation, before, answer, self._exchange, is_final=True)
        return errors.ending(meaning, answer, call)

    def _record_late_answer(self, attempt: Attempt, before: Attempts, answer: Answer) -> None:
        if self.operation.is_write:
            self.engine.helpers.start(self._store(*self._last_word(attempt, before, answer)))

    # What can happen to it from outside

    @property
    def was_sent(self) -> bool:
        return self.attempts.may_have_landed or self._attempt is not None

    def interrupt(self, abort: Abort) -> None:
        """Ends the call as soon as that is safe. A commit that admits or ends it is never cut."""
        if (exchange := self._exchange) and exchange.stop and exchange.outcome is None:
            # A function that still runs keeps its operation running, and so keeps its locks.
            exchange.on_end = lambda _: self.interrupt(abort)
            exchange.stop()
        elif self._abort is None:
            self._abort = abort.with_traceback(None)  # Its frames would keep the call in memory.
            if self._is_interruptible:
                self.task.cancel()
            elif self._waiter and not self.is_admitted:
                self._waiter.wake()

    def caller_left(self, waiter: Waiter) -> None:
        """Ends the call, unless someone still waits or a retry is likely to come for it."""
        if self._is_awaited:
            return
        verb = "stopped waiting" if waiter.has_timed_out else "cancelled it"
        abort = Abort(Code.CANCELLED, f"Its caller {verb}")
        if self.operation.is_write and self.route.policy.on_abandon == "finish":
            if waiter.has_timed_out and (self.was_sent or self.operation.state is State.WAITING):
                return
            if self.was_sent and self.engine.settings.outlives_client:
                self.engine.loop.call_later(EXIT_FOLLOWS_WITHIN, self._cancel_unless_exit, abort)
                return
        self.interrupt(abort)

    def _cancel_unless_exit(self, abort: Abort) -> None:
        """A client that exits may cancel its calls first. That is no wish to cut a write short."""
        if self.ending is None and not (self.engine.is_draining or self._is_awaited):
            self.interrupt(abort)

    @property
    def _is_awaited(self) -> bool:
        return self.is_task or any(not other.has_left for other in self.waiters)

    @property
    def has_permit(self) -> bool:
        return self.is_active or self._admitting is not None

    @property
    def awaits_admission(self) -> bool:
        """False once it is known to be a repeat, which only follows an earlier operation."""
        return not self.is_admitted and bool(self._waiter and self._waiter.on_wake)

    def reconsider(self) -> None:
        """After a reload. A call that is not sent yet hears at once if it is now refused, and
        moves to its server's new process if there is one."""
        self._move_to(self.call.backend)
        successor = self.engine.successor(self.call.backend)
        if self.is_active:
            self.follow_approvers()
        if self._admitting:
            self._was_reloaded = True  # Only the commit shows whether it waits, and so can move.
            self._end_if_refused()
        elif not self.is_admitted:
            if self.route.is_removed:
                self.interrupt(Removed(self.call.backend.name))
            else:
                self._move_to(successor)
        elif not self.is_active:  # The operation is another execution's now.
            return
        elif self._attempt and not (self._attempt.has_left or self.is_continuing):
            self._end_if_refused()  # It still waits for a connection, or for room in a pipe.
        elif not (self.was_sent or self.operation.state is RUNNING):
            self._end_if_refused()
            if successor is not self.call.backend and not self.permit.is_running:
                self.connection.executions -= 1
                self._move_to(successor)
                self.connection = self.call.connection
                self.connection.executions += 1

    def follow_approvers(self) -> None:
        """Whoever a new configuration drops can no longer decide a call that already waits."""
        is_known = self.call.parent or not self.operation.parent  # A step's own come with its run.
        if is_known and (approvers := self.call.approvers) != self.operation.approvers:
            self.operation = structs.replace(self.operation, approvers=approvers)
            self.defer(transitions.set_approvers, approvers)

    def _end_if_refused(self) -> None:
        try:
            steps.STILL_CONFIGURED.check(self)
            steps.PERMISSION.check(self)
        except Abort as abort:
            self.interrupt(abort)

    def _move_to(self, backend: Backend) -> None:
        if backend is not self.call.backend:
            self.call = structs.replace(self.call, backend=backend)
        self.route = backend.route(self.call.tool, self.call.origin.principal)

    def _wake(self) -> None:
        self.engine.loop.call_soon(self._look_at_time)

    def _look_at_time(self) -> None:
        """Ends the call at its deadline, and answers its waiter early if that is due.

        The sweep calls this when a time has come, and `_wake` when something else has changed.
        """
        now, waiter, due_at = self.ledger.world.monotonic(), self._waiter, self.deadline_at
        if self not in self.engine.executions:
            return
        if now >= due_at:
            self.interrupt(Overdue())
            due_at = math.inf
        if waiter is None or waiter.on_wake is None:  # It was answered, or follows the ledger.
            pass
        elif not self.is_admitted:
            self._was_woken = True
            # The waiter's own deadline, because a stop brings that one forward.
            admitting, give_up_at = self._admitting, waiter.deadline_at + GRACE
            if now >= give_up_at and admitting and not admitting.done():
                admitting.set_exception(LedgerError(TOO_LATE))
            due_at = min(due_at, max(give_up_at, now + 0.05))
        elif waiter.has_left:
            self._answer(None)
        elif outcome := waiter.interim(self.operation, self.question, replayed=False):
            self._answer(outcome)
        else:
            due_at = min(due_at, waiter.due_at(self.deadline_at))
        if due_at < math.inf:
            self.engine.sweep.add(self._look_at_time, due_at)

    def _signalled(self) -> None:
        """Another node or a person has changed the operation, perhaps to cancel it."""

        async def look() -> None:
            try:
                await self.refresh()
            except Abort as abort:
                # An attempt in flight goes on without its operation, since its answer still counts.
                is_moot = isinstance(abort, Disowned) and self._attempt and self._attempt.has_left
                if abort.code is not Code.LEDGER_UNAVAILABLE and not is_moot:
                    self.interrupt(abort)

        self.engine.helpers.start(look())

    # What the server says in mid-call

    @property
    def origin(self) -> Origin:
        return self.call.origin

    def notify(self, method: str, params: Fields) -> None:
        if method == mcp.PROGRESS:
            words = masked(_in_words(params), self.call.backend.settings.secrets)
            self._note_progress(one_line(words, 200))
        for waiter in self.waiters:
            waiter.notify(method, params)

    def say(self, message: str) -> None:
        """Tells what the call waits for, as progress so small that the server's can follow it."""
        if message != self.progress:
            self._restart_progress()
            self._note_progress(message)
            for waiter in self.waiters:
                waiter.notify(mcp.PROGRESS, {"progress": 0, "message": message})

    def note_bookmark(self, bookmark: Fields | None) -> None:
        if bookmark != self.bookmark:
            self.bookmark = bookmark
            self._save_progress()
            for waiter in self.waiters:
                waiter.wake()

    async def ask(self, method: str, params: Fields) -> Answer:
        if self._attempt is None:
            return jsonrpc.error(jsonrpc.INTERNAL_ERROR, "The call has ended")
        self._asker = self._asker or questions.Asker(self)
        return await self._asker.ask(method, params)

    async def ask_all(self, requests: Fields) -> Fields:
        self._asker = self._asker or questions.Asker(self)
        return await self._asker.ask_all(requests)

    def _close_questions(self) -> None:
        asker, self._asker = self._asker, None
        if asker:
            asker.close()

    def _restart_progress(self) -> None:
        self.progress = None
        for waiter in self.waiters:
            waiter.restart_progress()

    def _note_progress(self, words: str) -> None:
        self.progress = words
        if self._saving is None and self._is_interruptible:
            self._saving = self.engine.loop.call_later(SAVE_PROGRESS_AFTER, self._save_progress)

    def _save_progress(self) -> None:
        """Lets other nodes see the progress, and pick the attempt up."""
        if self._saving:
            self._saving.cancel()
            self._saving = None
        resume = encode(self.bookmark).decode() if self.bookmark else None
        self.defer(transitions.checkpoint, resume, self.progress)

    # Its record in the ledger. Each of these raises Abort if the operation is no longer ours.

    async def advance(self, transition: Transition) -> None:
        if self.write_behind:
            self.defer(transitions.advance, transition)
            self.operation = apply(self.operation, transition, self.ledger.now())
            return
        is_send = transition.state is RUNNING and self.operation.is_write
        await self.change(transitions.advance, transition, self.operation, durable=is_send)
        if is_send:
            self._recorded_at = self.ledger.world.monotonic()

    async def change(
        self,
        change: Callable[[Tx, str, str, *Args], Operation | None],
        *arguments: *Args,
        durable: bool = False,
    ) -> None:
        """Commits a change that takes the operation's id and our fencing token first."""
        known = self.operation
        owned = known.id, known.fencing_token or ""
        try:
            stored = await self.ledger.commit(change, *owned, *arguments, durable=durable)
        except LedgerError as fault:
            raise Abort(Code.LEDGER_UNAVAILABLE, str(fault)) from None
        self._accept(known, stored)

    def defer(self, change: Callable[[Tx, str, str, *Args], object], *arguments: *Args) -> None:
        self.ledger.defer(change, self.operation.id, self.operation.fencing_token or "", *arguments)

    async def read(self, query: Callable[[Tx, *Args], T], *arguments: *Args) -> T:
        try:
            return await self.ledger.read(query, *arguments)
        except LedgerError as fault:
            raise Abort(Code.LEDGER_UNAVAILABLE, str(fault)) from None

    async def refresh(self) -> None:
        """Learns what others have done to the operation."""
        known = self.operation
        stored = await self.read(records.get, known.id)
        # A sent write is put back at once, so that a retry finds it. An unsent one is given up.
        if known.is_write and known.state is RUNNING and losses.is_lost(known, stored):
            stored = await self._put_back(known)
        self._accept(known, stored)

    def _accept(self, known: Operation, stored: Operation | None) -> None:
        if stored is None or losses.is_lost(known, stored):
            raise Abort(Code.LEDGER_UNAVAILABLE, "The ledger has lost its record")
        if not stored.is_owned_by(known.fencing_token):
            raise Disowned
        if stored.version >= self.operation.version:
            self.operation = stored
        if stored.stopped_by:
            raise Abort(Code.CANCELLED, f"Cancelled by {stored.stopped_by}")

    async def _put_back(self, known: Operation) -> Operation | None:
        log.error(
            "The ledger has lost the record of operation %s (%s on %s), or its latest part, as a "
            "failover or a restore can. This node is putting it back. Other records of that time "
            "may be lost for good, and a retry of such a write would run it again",
            *(known.id, known.tool, known.server),
        )
        stored = await self.ledger.commit_with_retry(losses.put_back, known, durable=True)
        if stored and stored.key != known.key:
            log.error(
                "Operation %s may have run twice: another call took its key while its record was "
                "lost. It is now on record without a key",
                known.id,
            )
        return stored


def _in_words(progress: Fields) -> str:
    value, total = plain(progress.get("progress")), plain(progress.get("total"))
    count = str(value) if total is None else f"{value} of {total}"
    message = string(progress.get("message"))
    return f"{count}: {message}" if message else count


def _change_for(
    operation: Operation, transition: Transition, answer: Answer | None
) -> tuple[Callable[..., Operation | None], tuple[Any, ...]]:
    """The change that stores an ending, and its arguments."""
    owned = operation.id, operation.fencing_token, transition
    if answer is None:
        return transitions.advance, (*owned, operation)
    kind = "error" if answer.is_error else "result"
    return transitions.record_answer, (*owned, kind, encode(answer.body), operation)


def _expected(operation: Operation, transition: Transition, answer: Answer | None) -> Stored:
    """The operation as it will be once its ending is stored."""
    transition = as_it_ends(operation, transition)
    state, code, detail = transition.state, transition.code, transition.reason
    ended = structs.replace(operation, state=state, code=code, detail=detail)
    if transition.leaves_doubt:
        ended = structs.replace(ended, lost_at=operation.updated_at)
    return Stored(ended, answer or transition.answer)
