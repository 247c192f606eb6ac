"""Follows an operation for one watch, on this node or another, until there is something to say."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping

from onceward.core.operation import ACTIVE, ANSWERED, Code, Delivery, Operation, Question, State
from onceward.engine.call import Abort, Outcome
from onceward.engine.run import Run
from onceward.engine.watch import GRACE, Waiter
from onceward.ledger import Ledger, LedgerError, nodes
from onceward.ledger.database import Tx
from onceward.ledger.operations import delivery, questions, records, transitions
from onceward.ledger.operations.records import Stored
from onceward.protocol import mcp


def outcome_of(stored: Stored, *, replayed: bool) -> Outcome:
    operation, answer = stored.operation, stored.answer
    if operation.code is None and operation.answered and answer is None:
        detail = "Its answer was dropped to keep the ledger small"
        return Outcome(operation, code=Code.RESULT_EXPIRED, detail=detail, replayed=replayed)
    answer = None if operation.code else answer
    return Outcome(
        operation, answer, code=operation.code, detail=operation.detail, replayed=replayed
    )


def _load(tx: Tx, operation_id: str) -> tuple[Stored | None, Question | None]:
    stored = records.load(tx, operation_id)
    is_waiting = stored is not None and stored.operation.state is State.WAITING
    question = questions.latest(tx, operation_id) if is_waiting else None
    is_current = (
        stored and question and question.is_open and question.pause is stored.operation.pause
    )
    return stored, question if is_current else None


class Following:
    """`may_stop` is whether this caller's leaving may end the operation. A mere wait may not."""

    def __init__(
        self,
        ledger: Ledger,
        runs: Mapping[str, Run],
        waiter: Waiter,
        operation: Operation,
        *,
        replayed: bool,
        may_stop: bool,
    ) -> None:
        self._ledger, self._runs, self._waiter = ledger, runs, waiter
        self._stored, self._replayed, self._may_stop = Stored(operation), replayed, may_stop
        self._run: Run | None = None
        self._signals: contextlib.ExitStack | None = None

    async def outcome(self, adopt: Callable[[Operation], Awaitable[None]]) -> Outcome | None:
        """None if the caller left. `adopt` is offered the operation whenever it has no owner."""
        waiter = self._waiter
        waiter.follows(self._stored.operation.id)
        waiter.on_leave = self._caller_left
        try:
            self._attach()
            if waiter.has_left:
                self._caller_left()
            while not waiter.has_left:
                question = await self._look(adopt)
                if self._stored.operation.state not in ACTIVE:
                    return await self._ended()
                if outcome := self._interim(question):
                    waiter.missed()
                    return outcome
                await waiter.sleep(self._answer_by())
            return None
        finally:
            waiter.on_leave = None
            waiter.relay(None)
            self._detach()
            if self._signals:
                self._signals.close()

    def _attach(self) -> None:
        if self._run and self._run.is_over and self._run.ending is None:
            self._detach()
        if self._run is None and (run := self._runs.get(self._stored.operation.id)):
            self._run = run
            run.onlookers.watchers.append(self._waiter)
            self._waiter.restart_progress()
            if run.onlookers.progress and not run.was_sent:  # What it waits for.
                self._waiter.notify(
                    mcp.PROGRESS, {"progress": 0, "message": run.onlookers.progress}
                )

    def _detach(self) -> None:
        if self._run:
            self._run.onlookers.watchers.remove(self._waiter)
            self._run = None

    async def _look(self, adopt: Callable[[Operation], Awaitable[None]]) -> Question | None:
        self._attach()
        if run := self._run:
            self._stored = run.ending or Stored(run.stint.operation)
            return run.waits.question
        try:
            async with self._waiter.in_time():
                return await self._look_in_ledger(adopt)
        except LedgerError:
            asyncio.get_running_loop().call_later(0.1, self._waiter.wake)
            return None

    async def _look_in_ledger(
        self, adopt: Callable[[Operation], Awaitable[None]]
    ) -> Question | None:
        ledger, operation_id = self._ledger, self._stored.operation.id
        if self._signals is None:
            self._signals = contextlib.ExitStack()
            self._signals.enter_context(ledger.signals.awaiting([operation_id], self._waiter.wake))
            await nodes.reap(ledger)
        stored, question = await ledger.read(_load, operation_id)
        self._stored = stored or self._stored
        if self._stored.operation.owner is None and self._stored.operation.state in ACTIVE:
            await adopt(self._stored.operation)
            self._attach()
        return question

    def _deadline_at(self) -> float:
        run = self._run
        return run.stint.deadline_at if run else self._ledger.deadline_of(self._stored.operation)

    def _answer_by(self) -> float:
        by, deadline_at = self._waiter.answer_by, self._deadline_at()
        return deadline_at + GRACE if by >= deadline_at else by

    def _interim(self, question: Question | None) -> Outcome | None:
        """What to answer although the operation goes on, if anything."""
        waiter, run, operation = self._waiter, self._run, self._stored.operation
        question = question if question and waiter.can_answer(question) else None
        if waiter.refusal:
            if run and not operation.is_write:
                run.interrupt(
                    Abort(Code.CANCELLED, "The client could not give the input asked for")
                )
            return Outcome(operation, waiter.refusal, replayed=self._replayed)
        has_task = run is not None and "task" in (run.onlookers.bookmark or ())
        gets_task = waiter.wants_task or (has_task and waiter.takes_task)
        if question and not waiter.can_be_asked and not gets_task:
            return Outcome(operation, question=question, replayed=self._replayed)
        if waiter.can_be_asked:
            waiter.relay(question)
        now = self._ledger.world.monotonic()
        if now < self._answer_by() and not gets_task:
            return None
        if now >= self._deadline_at() and operation.may_have_landed:
            detail = "Its deadline passed, and no outcome is on record"
            return Outcome(
                operation, code=Code.OUTCOME_UNKNOWN, detail=detail, replayed=self._replayed
            )
        progress = run.onlookers.progress if run else operation.progress
        return Outcome(
            operation, code=Code.STILL_RUNNING, detail=progress or "", replayed=self._replayed
        )

    async def _ended(self) -> Outcome:
        waiter, operation = self._waiter, self._stored.operation
        if operation.state not in ANSWERED:
            waiter.owes = False
        elif not waiter.owes and operation.delivery is not Delivery.DONE:
            with contextlib.suppress(LedgerError):
                async with waiter.in_time():
                    await self._ledger.commit(delivery.claim, operation)
            waiter.owe()
        return outcome_of(self._stored, replayed=self._replayed)

    def _caller_left(self) -> None:
        waiter, run, operation = self._waiter, self._run, self._stored.operation
        waiter.missed()
        if not self._may_stop:
            return
        if run is None:
            if not waiter.has_timed_out and operation.delivery is Delivery.MISSED:
                actor = waiter.caller.origin.caller.actor("its caller")
                self._ledger.defer(transitions.request_stop, operation.id, actor)
            return
        if run.onlookers.is_task or any(not other.has_left for other in run.onlookers.watchers):
            return
        # What a retry could find is left to finish: a write that was sent, or a pending approval.
        is_parked = run.stint.operation.state is State.WAITING
        is_worth_finishing = operation.is_write and (run.was_sent or is_parked)
        if waiter.has_timed_out and is_worth_finishing and run.call.policy.on_abandon == "finish":
            return
        verb = "stopped waiting" if waiter.has_timed_out else "cancelled it"
        run.interrupt(Abort(Code.CANCELLED, f"Its caller {verb}"))
