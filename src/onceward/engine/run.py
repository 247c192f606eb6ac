"""Carries one operation from admission to its end. Requests only watch it.

`_work` is the whole path of a call. Whatever ends it early, a deadline, a cancel or a stop,
cancels it at the `await` where it stands, and `_give_up` then says truthfully what is known.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from msgspec import Raw, structs

from onceward.concurrency import Background
from onceward.core import recovery
from onceward.core.limits import Permit
from onceward.core.operation import AttemptResult, Code, Pause, State, Transition, give_up
from onceward.core.recovery import Failure
from onceward.core.text import masked, one_line
from onceward.engine import endings, rules
from onceward.engine.call import Abort, Call, Closing, Overdue, Overloaded, Removed
from onceward.engine.endings import Ending
from onceward.engine.follower import Follower
from onceward.engine.onlookers import Onlookers
from onceward.engine.stint import Disowned, Stint
from onceward.engine.target import Backend
from onceward.engine.turn import Turn
from onceward.engine.waits import Waits
from onceward.ledger.operations import records
from onceward.ledger.operations.records import Stored
from onceward.protocol import mcp, translate
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.attempt import Attempt
from onceward.upstream.catalog import Tool
from onceward.upstream.exchange import OPERATION_ID, MaybeSent, NotSent, Outcome, Unavailable
from onceward.upstream.link import Link

log = logging.getLogger(__name__)

MAX_ROUNDS = 64


class Run:
    def __init__(self, call: Call, stint: Stint, permit: Permit, tasks: Background) -> None:
        self.call, self.stint = call, stint
        self.connection = call.connection  # It counts this run, and so stays open for it.
        self.onlookers = Onlookers(stint, call.backend.settings.secrets)
        self.waits = Waits(stint, self.onlookers)
        self.turn = Turn(stint, permit, self.onlookers, self.waits)
        self.ending: Stored | None = None  # Set once callers may hear it.
        self.is_over = False
        self._tasks, self._world = tasks, stint.ledger.world
        self._task: asyncio.Task[None] | None = None
        self._stop: Abort | None = None
        self._tool: Tool | None = None
        self._round: Fields | None = None  # What a further round adds to the call's params.
        self._attempt: Attempt | None = None  # The one in flight.
        self._last = AttemptResult.NOT_SENT  # How the attempt on record ended.
        self._in_doubt = stint.operation.lost_at is not None  # About earlier attempts and rounds.
        self._is_resend = self._in_doubt
        self._definition = stint.operation.definition
        self._failures = 0
        permit.on_evicted = lambda: self.interrupt(Overloaded(permit))

    @property
    def was_sent(self) -> bool:
        return self._in_doubt or self._attempt is not None

    def interrupt(self, stop: Abort) -> None:
        if self._stop is None:
            self._stop = stop
            if self._task:
                self._task.cancel()

    def reconsider(self, successor: Backend) -> None:
        """A call that is not sent yet hears at once if it is now refused, or moves to a restart."""
        call = self.call
        if self.was_sent or self.stint.operation.state is State.RUNNING:
            return
        try:
            if call.backend.is_removed:
                raise Removed(call.backend)
            if self.connection.current_catalog:  # Or else its effect is known only at its turn.
                rules.vet(call, call.listed(self.connection))
        except Abort as stop:
            self.interrupt(stop)
        if successor is not call.backend and not self.turn.permit.is_running:
            self.connection.runs -= 1
            self.call = structs.replace(call, backend=successor)
            self.connection = self.call.connection
            self.connection.runs += 1

    async def main(self, link: Link | None, tool: Tool | None, on_end: Callable[[], None]) -> None:
        """`link` is given if admission has already recorded the first attempt on it."""
        stint, loop = self.stint, asyncio.get_running_loop()
        signals, topic = stint.ledger.signals, records.run_topic(stint.id)
        remaining = stint.deadline_at - self._world.monotonic()
        deadline = loop.call_later(remaining, lambda: self.interrupt(Overdue()))
        signals.listen(topic, self._signalled)
        try:
            ending = await self._until_ended(link, tool)
            self.turn.permit.leave()
            self.turn.permit.on_evicted = None
            self.onlookers.forget()
            if ending:
                await endings.record(stint, ending, self._publish, self._tasks)
        finally:
            deadline.cancel()
            signals.unlisten(topic, self._signalled)
            self.is_over = True
            on_end()
            self.onlookers.wake()

    def _publish(self, ending: Stored) -> None:
        self.ending = ending
        self.onlookers.wake()

    def _signalled(self) -> None:
        async def look() -> None:
            try:
                await self.stint.refresh()
            except Abort as stop:
                # An attempt in flight goes on without its operation: its answer still counts.
                is_moot = isinstance(stop, Disowned) and self._attempt and self._attempt.has_left
                if stop.code is not Code.LEDGER_UNAVAILABLE and not is_moot:
                    self.interrupt(stop)

        self._tasks.start(look())

    async def _until_ended(self, link: Link | None, tool: Tool | None) -> Ending | None:
        self._task = task = asyncio.current_task()
        try:
            return await self._work(link, tool)
        except asyncio.CancelledError:
            if self._stop is None or task is None or task.uncancel():
                raise
            return self._give_up(self._stop)
        except Abort as stop:
            return self._give_up(stop)
        except Exception as fault:
            log.exception("Internal error in operation %s", self.stint.id)
            return self._give_up(Abort(Code.SERVER_UNAVAILABLE, f"Internal error: {type(fault)}"))
        finally:
            self._task = None

    async def _work(self, link: Link | None, tool: Tool | None) -> Ending:
        outcome = await self._send(link, tool) if link else await self._pick_up()
        while True:
            if isinstance(outcome, Answer):
                if mcp.result_type(outcome) != "input_required":
                    return self._answered(outcome)
                await self._ask_for_round(outcome)
            elif outcome and (settled := await self._recover(outcome)):
                return Ending(settled)
            link, tool = await self.turn.take(lambda: self.call, is_fresh=self._round is None)
            self._refuse_if_changed(tool)
            await self.stint.advance(Transition(State.RUNNING, "Sent", process=link.transport.mark))
            outcome = await self._send(link, tool)

    async def _send(self, link: Link, tool: Tool | None) -> Outcome:
        """The one place where a call leaves. Its attempt is already on disk."""
        call = self.call
        if self._stop:
            raise self._stop
        if self._world.monotonic() >= self.stint.deadline_at:
            raise Overdue
        if call.backend.is_removed and self._round is None:  # A further round goes on.
            raise Removed(call.backend)
        self.stint.check_lease()
        self._tool, self._definition = tool, tool.definition if tool else None
        params = mcp.with_meta(call.params, {OPERATION_ID: self.stint.id})
        if self._round and link.is_new:
            params |= self._round
        if name := self.stint.operation.key_argument:
            arguments = members(call.arguments)
            if plain(arguments.get(name)) is None:
                params["arguments"] = {**arguments, name: self.stint.id}
        return await self._follow(
            link, lambda new: new.send(params, tool, call.headers or {}, call.as_task)
        )

    async def _follow(self, link: Link, start: Callable[[Attempt], Awaitable[Outcome]]) -> Outcome:
        follower = Follower(self.call, self.stint, self.onlookers, self.waits)
        self.onlookers.restart_progress()
        self._attempt = Attempt(link, follower)
        try:
            outcome = await start(self._attempt)
        finally:
            follower.finish()
        self._attempt = None
        if isinstance(outcome, Answer) and self.call.origin.client.is_new:
            return translate.url_elicitations_as_input(outcome)
        return outcome

    def _answered(self, answer: Answer) -> Ending:
        return endings.answered(answer, rules.result_faults(self.call, self._tool, answer))

    def _refuse_if_changed(self, tool: Tool | None) -> None:
        has_changed = self._definition != (tool.definition if tool else None)
        if not self.call.is_whole:
            raise Abort(Code.SERVER_UNAVAILABLE, "Its arguments are not all in the ledger")
        if self._is_resend and has_changed and self.stint.operation.is_write:
            raise Abort(
                Code.SERVER_UNAVAILABLE, "The tool's definition changed, so it was not resent"
            )

    async def _pick_up(self) -> Outcome | None:
        """Goes on from where the record stands, which is usually the start."""
        operation = self.stint.operation
        if operation.state is State.RUNNING:
            self._in_doubt, self._last = True, AttemptResult.MAYBE_SENT
        elif operation.pause is Pause.ROUND:
            self._in_doubt = True
        if self._stop:
            raise self._stop
        if operation.state is State.RUNNING:
            return await self._resume(members(Raw(operation.resume or "{}")))
        if operation.pause is Pause.ROUND:
            await self._await_round()
        return None

    async def _resume(self, bookmark: Fields) -> Outcome:
        self.onlookers.bookmark = bookmark
        try:
            async with self.call.connection.rejoined(bookmark) as link:
                outcome = await self._follow(link, lambda attempt: attempt.resume(bookmark))
        except Unavailable as fault:
            return MaybeSent(str(fault))
        if isinstance(outcome, Answer) and outcome.is_error and "task" not in bookmark:
            # Its last node may have cancelled it, and died before it could record that.
            return MaybeSent(f"its error may only confirm a cancel: {outcome.error_message}")
        return outcome

    async def _ask_for_round(self, answer: Answer) -> None:
        self._in_doubt, self._last = True, AttemptResult.ANSWERED
        self.onlookers.note_bookmark(None)
        if self.stint.operation.attempts >= MAX_ROUNDS:
            raise Abort(Code.SERVER_UNAVAILABLE, f"The server asked for input {MAX_ROUNDS} times")
        await self.waits.ask(self.call, Pause.ROUND, answer.body)
        self._last = AttemptResult.NOT_SENT
        await self._await_round()

    async def _await_round(self) -> None:
        self.turn.permit.leave()  # It keeps its locks, but a slot is for work at the server.
        question = await self.waits.for_responses()
        asked, responses = members(Raw(question.body)), members(Raw(question.responses))
        self._round = {"requestState": asked["requestState"]} if "requestState" in asked else {}
        if responses or "inputRequests" in asked:
            self._round["inputResponses"] = responses
        await self.stint.advance(
            Transition(State.QUEUED, "The caller responded", pause=Pause.ROUND)
        )

    async def _recover(self, failure: NotSent | MaybeSent) -> Transition | None:
        """After an attempt without an answer. Returns None if another attempt is allowed."""
        call, operation = self.call, self.stint.operation
        reason = f"Server {call.backend.name} gave no answer: {failure.reason}"
        reason = one_line(masked(reason, call.backend.settings.secrets), 2000)
        self.onlookers.note_bookmark(None)
        self._failures += 1
        if isinstance(failure, MaybeSent):
            self._last, self._in_doubt, self._is_resend = AttemptResult.MAYBE_SENT, True, True
        if failure.kind is Failure.STALE or (self._is_resend and operation.is_write):
            call.connection.forget_tools()  # The server may have been replaced.
        is_safe = rules.is_safe_to_repeat(call, operation)
        change = Transition(State.QUEUED, reason, attempt=self._last)
        if not recovery.may_resend(failure.kind, self._failures, call.policy.retries, is_safe):
            settled = structs.replace(await self._reconcile(failure, reason), attempt=self._last)
            is_awaited = self.onlookers.watchers or self.onlookers.is_task
            may_renew = is_awaited and recovery.may_renew(self._failures, call.policy.retries)
            if settled.state is State.SUCCEEDED or not may_renew:
                return settled
            self._in_doubt, self._round = False, None
            change = structs.replace(settled, state=State.QUEUED, code=None)
        pause = None if self._round is None else Pause.ROUND
        await self.stint.advance(structs.replace(change, pause=pause))
        self._last = AttemptResult.NOT_SENT
        await asyncio.sleep(self._world.jitter(recovery.backoff(self._failures)))
        return None

    async def _reconcile(self, failure: NotSent | MaybeSent, reason: str) -> Transition:
        """Raises Stop unless the server's own state shows what became of a lost write."""
        operation, world = self.stint.operation, self._world
        if operation.is_write and isinstance(failure, MaybeSent):
            settled = await rules.reconcile(self.call, 0, operation.processes, world)
            if settled:
                return settled
        is_unreadable = failure.kind is Failure.UNREADABLE
        raise Abort(Code.INVALID_RESULT if is_unreadable else Code.SERVER_UNAVAILABLE, reason)

    def _give_up(self, stop: Abort) -> Ending | None:
        """None leaves the operation as it stands, for another node to pick up."""
        operation, attempt = self.stint.operation, self._attempt
        outcome = attempt.outcome if attempt else None
        if isinstance(outcome, Answer):
            return self._answered(outcome)
        is_parked = operation.state is State.WAITING and not operation.is_in_flight
        if isinstance(stop, Closing) and (is_parked or self.onlookers.bookmark):
            self.onlookers.save()
            return None
        if attempt and not isinstance(outcome, NotSent):
            if attempt.has_left:
                self._last, self._in_doubt = AttemptResult.MAYBE_SENT, True
            attempt.cancel(stop.reason, self._record_late)
            is_stuck = isinstance(stop, Overdue) and operation.is_write
            if is_stuck and self.call.policy.on_stuck == "restart":
                cause = f"it was ended, because operation {operation.id} was stuck in it"
                self._tasks.start(attempt.link.close(cause, at_once=True))
        in_doubt = self._in_doubt and operation.is_write
        reason = stop.reason
        if isinstance(stop, Overdue) and not self.was_sent and self.onlookers.progress:
            reason += f". {self.onlookers.progress}"  # What it was waiting for.
        return Ending(give_up(in_doubt, stop.code, reason, self._last))

    def _record_late(self, answer: Answer) -> None:
        if self.stint.operation.is_write:
            self._tasks.start(endings.store(self.stint, self._answered(answer)))
