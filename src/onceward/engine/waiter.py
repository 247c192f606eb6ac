"""One request's view of an operation: what it hears, how long it waits, and what it is owed."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

from onceward.concurrency import LATER, Wakeup
from onceward.core.model_clients import AnswerWithin, Patience, receipt_before
from onceward.core.operation import (
    ACTIVE,
    ANSWERED,
    READ,
    Code,
    Delivery,
    Operation,
    Pause,
    Question,
    State,
)
from onceward.engine.call import Abort, Outcome, outcome_of
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.database import Tx
from onceward.ledger.operations import delivery, notices, questions, records, transitions
from onceward.ledger.operations.records import Stored
from onceward.protocol import mcp, translate
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, as_object, members, plain
from onceward.upstream.exchange import Listener

if TYPE_CHECKING:
    from onceward.engine.execution import Execution

# A request is answered within half a second of its deadline, whatever the ledger does.
GRACE = 0.27  # For the ledger to admit a call, and for its execution to say how it ended.
LAST_LOOK = 0.3  # For any other use of the ledger.
TOO_LATE = "The ledger did not answer before the call's deadline"
REFUSAL = "onceward/error"  # Marks a response that is the client's error rather than its result.
_UNKNOWN_PATIENCE = Patience()


@contextlib.asynccontextmanager
async def ledger_within(seconds: float) -> AsyncIterator[None]:
    """Ends the block with a LedgerError. Changes that it has handed in may still be stored."""
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            yield
    except TimeoutError:
        raise LedgerError(TOO_LATE) from None


class Waiter(Struct, eq=False):
    """The waiter of a new call is passive: its execution answers it, and it has no task or timer.

    One that comes for an earlier operation runs `follow`. Times are by the monotonic clock.
    """

    _ledger: Ledger
    caller: Listener
    _progress_token: Any = None

    client: mcp.Client = LATER
    arrived_at: float = 0.0

    # Set by the way in.
    deadline_at: float = math.inf
    receipt_at: float = math.inf
    admit_by: float = math.inf  # After this it stops waiting for its server's hints.
    takes_task: bool = False
    wants_task: bool = False
    may_be_asked: bool = False
    on_operation: Callable[[str], None] | None = None
    listener: str | None = None  # Set if it is to go on record that this caller was told.

    operation_id: str | None = None
    execution: Execution | None = None  # Of its operation, if that is on this node.
    on_wake: Callable[[], None] | None = None
    owes: bool = False  # The ledger is waiting to learn whether this caller got the answer.
    notice: tuple[str, float] | None = None  # The carrier of one that is going out, and since when.
    is_held: bool = False  # That notice is a hold.
    has_left: bool = False
    has_timed_out: bool = False
    is_away: bool = False
    _is_abandoned: bool = False
    _seen: Operation | None = None  # Set while its leaving may end that operation.
    _wakeup: Wakeup | None = None
    _patience: Patience = _UNKNOWN_PATIENCE
    _extension: float | None = None  # How long a receipt is put off by each sign of progress.

    _refusal: Answer | None = None  # The client's error, when it was asked for input.
    _answered: str | None = None  # The token of the last question that it responded to.
    _relay: tuple[str, asyncio.Task[None]] | None = None
    _asks: tuple[asyncio.Task[Answer], ...] = ()
    _paused_at: float = 0.0
    _latest_progress: float | None = None
    _progress_floor: float | None = None

    def __post_init__(self) -> None:
        self.client, self.arrived_at = self.caller.origin.client, self._ledger.world.monotonic()
        self.may_be_asked = self.client.revision < mcp.NEW

    # Its operation

    def attach(self, execution: Execution, operation: Operation) -> None:
        """For the request that brought a call, once that is admitted."""
        self.execution, self._seen, self.operation_id = execution, operation, operation.id
        self.owes = operation.effect is not READ
        if self.on_operation:
            self.on_operation(operation.id)
        if self.is_away:
            self.missed()
        if self.has_left:
            self._tell_owner()

    def detach(self) -> None:
        if self.execution:
            self.execution.waiters.remove(self)
        self.execution = self._seen = None
        if self._relay:
            self._relay_question(None)

    def follows(self, operation_id: str) -> None:
        if operation_id != self.operation_id:
            self.operation_id = operation_id
            if self.on_operation:
                self.on_operation(operation_id)

    async def follow(
        self,
        operation: Operation,
        executions: Mapping[str, Execution],
        adopt: Callable[[Operation], Awaitable[None]],
        *,
        replayed: bool,
        may_stop: bool,
    ) -> Outcome | None:
        """Waits for an operation, on this node or another, until there is something to say.

        None if the caller left. `adopt` is offered the operation whenever it has no owner.
        `may_stop` is whether this caller's leaving may end it, which a mere wait may not.
        """
        stored, question, is_listening = Stored(operation), None, False
        self.follows(operation.id)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.detach)
            while True:
                self._join_locally(executions.get(operation.id))
                self._seen = stored.operation if may_stop else None
                if self.has_left:
                    self._tell_owner()
                    return None
                if self.execution is None:
                    if is_first := not is_listening:
                        listening = self._ledger.signals.awaiting([operation.id], self.wake)
                        is_listening = cleanup.enter_context(listening) is None
                    stored, question = await self._read(stored, adopt, is_first=is_first)
                    if stored.operation.state in ACTIVE:
                        self._join_locally(executions.get(operation.id))
                if execution := self.execution:
                    stored = execution.ending or Stored(execution.operation)
                    question = execution.question
                self._seen = stored.operation if may_stop else None
                if stored.operation.state not in ACTIVE:
                    await self._claim(stored.operation)
                    return outcome_of(stored, replayed=replayed)
                if outcome := self.interim(stored.operation, question, replayed=replayed):
                    return outcome
                await self.sleep(self.due_at(self._deadline_of(stored.operation)))
                if self.has_left:
                    return None

    def _join_locally(self, execution: Execution | None) -> None:
        if self.execution and not self.execution.is_active and self.execution.ending is None:
            self.detach()  # It has left the operation to others.
        if self.execution is None and execution:
            self.execution = execution
            execution.waiters.append(self)
            self.restart_progress()
            if execution.progress and not execution.was_sent:  # What it waits for.
                self.notify(mcp.PROGRESS, {"progress": 0, "message": execution.progress})

    async def _read(
        self, known: Stored, adopt: Callable[[Operation], Awaitable[None]], *, is_first: bool
    ) -> tuple[Stored, Question | None]:
        try:
            async with self.in_time():
                if is_first:
                    await nodes.reap(self._ledger)
                stored, question = await self._ledger.read(_load, known.operation.id)
                known = stored or known
                if known.operation.owner is None and known.operation.state in ACTIVE:
                    await adopt(known.operation)
                return known, question
        except LedgerError:
            asyncio.get_running_loop().call_later(0.1, self.wake)
            return known, None

    def interim(
        self, operation: Operation, question: Question | None, *, replayed: bool
    ) -> Outcome | None:
        """What to answer although the operation goes on: a question, a receipt, or nothing yet."""
        outcome = self._judge(operation, question, replayed)
        if outcome:
            self.missed()
        return outcome

    def _judge(
        self, operation: Operation, question: Question | None, replayed: bool
    ) -> Outcome | None:
        execution = self.execution
        question = question if question and self.can_answer(question) else None
        if self._refusal:
            if execution and not operation.is_write:
                reason = "The client could not give the input asked for"
                execution.interrupt(Abort(Code.CANCELLED, reason))
            return Outcome(operation, self._refusal, replayed=replayed)
        server_has_task = execution is not None and "task" in (execution.bookmark or ())
        gets_task = self.wants_task or (server_has_task and self.takes_task)
        if question and not self.can_be_asked and not gets_task:
            return Outcome(operation, question=question, replayed=replayed)
        if self.can_be_asked:
            self._relay_question(question)
        now, deadline_at = self._ledger.world.monotonic(), self._deadline_of(operation)
        if now < self.due_at(deadline_at) and not gets_task:
            return None
        if now >= deadline_at and operation.may_have_landed:
            detail = "Its deadline passed, and no outcome is on record"
            return Outcome(operation, code=Code.OUTCOME_UNKNOWN, detail=detail, replayed=replayed)
        progress = execution.progress if execution else operation.progress
        return Outcome(operation, code=Code.STILL_RUNNING, detail=progress or "", replayed=replayed)

    def _deadline_of(self, operation: Operation) -> float:
        return self.execution.deadline_at if self.execution else self._ledger.deadline_of(operation)

    # Its caller

    def leave(self, *, timed_out: bool) -> None:
        """The caller wants no answer. One that timed out, unlike one that cancels, may retry."""
        if not self.has_left:
            self.has_left, self.has_timed_out = True, timed_out
            self.go_away()
            self.wake()
            for asking in self._asks:
                asking.cancel()
            self._tell_owner()

    def abandon(self) -> None:
        """Nobody will take the answer. Unlike `leave`, this ends no call that is on record."""
        self._is_abandoned = True
        self.leave(timed_out=True)

    def _tell_owner(self) -> None:
        if self._seen is None or self._is_abandoned:
            return
        if self.execution:
            self.execution.caller_left(self)
        elif not self.has_timed_out and self._seen.delivery is Delivery.MISSED:
            actor = self.caller.origin.caller.actor("its caller")  # Nobody else waits for it.
            self._ledger.defer(transitions.request_stop, self._seen.id, actor)

    def go_away(self) -> None:
        """The caller's connection is gone, though it may come back for the answer."""
        self.is_away = True
        self.missed()

    # Whether it got a write's answer. The guard for calls without a key turns on this.

    def owe(self) -> None:
        self.owes = True
        if self.is_away:
            self.missed()

    def will_tell(self, outcome: Outcome) -> None:
        """For an answer that is about to go out, and may be news of a write that was lost."""
        operation = outcome.operation
        is_news = self.listener is not None and outcome.code is Code.OUTCOME_UNKNOWN
        if is_news or outcome.code is Code.POSSIBLE_REPEAT:
            self.will_tell_of(operation)

    def will_tell_of(self, operation: Operation) -> None:
        self.is_held = operation.state is State.ABORTED
        if not self.is_held:  # A hold's notices were stored with it.
            self._ledger.defer(notices.add_own, operation, self.listener or "")
        self.notice = operation.id, self._ledger.now().uptime
        if self.is_away:
            self.missed()

    def delivered(self) -> None:
        if self.notice:
            (carrier, ready_at), self.notice = self.notice, None
            self._ledger.defer(notices.delivered, carrier, self.listener or "", ready_at)
        if self.owes and self.operation_id:
            self.owes = False
            self._ledger.defer(delivery.delivered, self.operation_id)

    def missed(self) -> None:
        if self.notice:
            (carrier, _), self.notice = self.notice, None
            self._ledger.defer(notices.missed, carrier, self.listener or "")
        if self.owes and self.operation_id:
            self.owes = False
            self._ledger.defer(delivery.missed, self.operation_id)

    async def _claim(self, operation: Operation) -> None:
        """Takes over the delivery of an answer that an earlier caller has not received."""
        if operation.state not in ANSWERED:
            self.owes = False
        elif not self.owes and operation.delivery is not Delivery.DONE:
            with contextlib.suppress(LedgerError):
                async with self.in_time():
                    await self._ledger.commit(delivery.claim, operation)
            self.owe()

    # Time

    def answer_within(self, seconds: AnswerWithin, patience: Patience = _UNKNOWN_PATIENCE) -> None:
        self._patience = patience
        if seconds == "auto":
            habits = self.caller.origin.habits
            seconds = receipt_before(patience.timeout(habits))
            self._extension = seconds if habits and habits.progress_extends else None
        if seconds is not None:
            self.admit_by = self.receipt_at = self.arrived_at + seconds

    @property
    def is_past_client_timeout(self) -> bool:
        """Its client's clock started a little before the request arrived."""
        timeout = self._patience.timeout(self.caller.origin.habits)
        return self._ledger.world.monotonic() - self.arrived_at >= 0.95 * timeout

    def hurry(self) -> None:
        """This node is stopping, so the caller is answered now with whatever is known."""
        self.receipt_at = self.deadline_at = 0
        self.wake()

    @property
    def answer_by(self) -> float:
        """Time spent waiting for the caller's own input does not count towards a receipt."""
        return self.deadline_at if self._asks else min(self.deadline_at, self.receipt_at)

    def due_at(self, operation_deadline: float) -> float:
        """When it must be answered. At an operation's deadline, its owner gets to speak first."""
        by = self.answer_by
        return operation_deadline + GRACE if by >= operation_deadline else by

    def patience(self, grace: float = LAST_LOOK) -> float:
        """How much longer it may wait for the ledger."""
        if self.deadline_at == 0:  # It was hurried.
            return grace
        return max(self.deadline_at + grace - self._ledger.world.monotonic(), 0.02)

    def in_time(self) -> contextlib.AbstractAsyncContextManager[None]:
        """For a use of the ledger that the answer waits for."""
        return ledger_within(self.patience())

    def wake(self, _cause: object = None) -> None:
        self._wakeup = self._wakeup or Wakeup()
        self._wakeup.wake()
        if self.on_wake:
            self.on_wake()

    async def sleep(self, until: float) -> None:
        timeout = None if until == math.inf else until - self._ledger.world.monotonic()
        self._wakeup = self._wakeup or Wakeup()
        await self._wakeup.wait(timeout)

    async def until(
        self,
        future: asyncio.Future[Any],
        by: float = math.inf,
        unless: Callable[[], object] = lambda: False,
    ) -> bool:
        """False if the caller left, or `by` or its deadline passed, before `future` was done."""
        future.add_done_callback(self.wake)
        while not (future.done() or self.has_left or unless()):
            if self._ledger.world.monotonic() >= (limit := min(by, self.deadline_at)):
                break
            await self.sleep(limit)
        future.remove_done_callback(self.wake)
        return future.done()

    # Progress and questions

    def notify(self, method: str, params: Fields) -> None:
        if self.has_left:
            return
        if method != mcp.PROGRESS:
            self.caller.notify(method, params)
        elif (token := self._progress_token) is not None:
            self.caller.notify(method, {**self._rising(params), "progressToken": token})
            if self._extension and self.receipt_at:  # That is 0 once it was hurried.
                later = self._ledger.world.monotonic() + self._extension
                self.receipt_at = max(self.receipt_at, later)

    def restart_progress(self) -> None:
        """A new attempt counts from the start again, but a request's progress must keep rising."""
        self._progress_floor = self._latest_progress

    def _rising(self, params: Fields) -> Fields:
        value, floor = plain(params.get("progress")), self._progress_floor
        if type(value) not in (int, float) or abs(value) > 1e15:
            return params
        if floor is not None and value <= floor:
            value = self._progress_floor = max(floor + 1e-6, math.nextafter(floor, math.inf))
            params = {**params, "progress": value}
        self._latest_progress = value
        return params

    @property
    def can_be_asked(self) -> bool:
        return self.may_be_asked and not self.has_left

    def can_answer(self, question: Question) -> bool:
        """Any caller may answer a server's question. Only one with a dialog may approve."""
        if question.token == self._answered:  # Its execution has yet to notice.
            return False
        if question.pause is not Pause.APPROVAL:
            return True
        modes = as_object(self.client.capabilities.get("elicitation"))
        has_dialog = modes is not None and ("form" in modes or "url" not in modes)
        return has_dialog and bool(members(members(Raw(question.body)).get("inputRequests")))

    async def ask(self, method: str, params: Fields) -> Answer | None:
        """None if the caller leaves without answering."""
        now = self._ledger.world.monotonic
        self._paused_at = self._paused_at if self._asks else now()
        asking = asyncio.create_task(self.caller.ask(method, params))
        self._asks += (asking,)
        try:
            await asyncio.wait([asking])
            return None if asking.cancelled() else asking.result()
        finally:
            asking.cancel()
            self._asks = tuple(other for other in self._asks if other is not asking)
            if not self._asks:
                self.receipt_at += now() - self._paused_at
                self.wake()

    def respond(self, token: str, responses: Fields) -> asyncio.Future[None]:
        self._answered = token
        return self._ledger.commit(questions.respond, token, responses, True)

    def _relay_question(self, question: Question | None) -> None:
        """Puts a question to an old-era client, and takes back one that is no longer open."""
        if self._relay and (question is None or question.token != self._relay[0]):
            self._relay[1].cancel()
            self._relay = None
        if question and self._relay is None:
            self._relay = question.token, asyncio.create_task(self._put(question))

    async def _put(self, question: Question) -> None:
        responses: Fields = {}
        for key, entry in members(members(Raw(question.body)).get("inputRequests")).items():
            name = f"{question.operation}-{question.round}-{key}"
            answer = await self.ask(*translate.server_request(entry, name))
            if answer is None:
                return None
            if answer.is_error and question.pause is Pause.ROUND:
                self._refusal = answer  # The new era has no way to pass an error on.
                return self.wake()
            responses[key] = {REFUSAL: answer.body} if answer.is_error else answer.body
        self._answered = token = question.token
        return await self._ledger.commit_with_retry(questions.respond, token, responses, True)


def _load(tx: Tx, operation_id: str) -> tuple[Stored | None, Question | None]:
    stored = records.load(tx, operation_id)
    if stored is None or stored.operation.state is not State.WAITING:
        return stored, None
    question = questions.latest(tx, operation_id)
    is_current = question and question.is_open and question.pause is stored.operation.pause
    return stored, question if is_current else None
