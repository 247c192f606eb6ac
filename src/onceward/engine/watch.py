"""One request's view of an operation: what it hears, how long it waits, and what it is owed."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable
from typing import Any

from msgspec import Raw

from onceward.concurrency import Wakeup
from onceward.core.operation import Pause, Question
from onceward.engine.follower import REFUSAL
from onceward.ledger import Ledger, LedgerError
from onceward.ledger.operations import delivery, questions
from onceward.protocol import mcp, translate
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, as_object, members, plain
from onceward.upstream.exchange import Listener

# A request is answered within half a second of its deadline, whatever the ledger does.
GRACE = 0.35  # For the ledger to admit a call, and for its run to say how it ended.
LAST_LOOK = 0.4  # For any other use of the ledger.
TOO_LATE = "The ledger did not answer before the call's deadline"


@contextlib.asynccontextmanager
async def ledger_within(seconds: float) -> AsyncIterator[None]:
    """Ends the block with a LedgerError. Changes that it has handed in may still be stored."""
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            yield
    except TimeoutError:
        raise LedgerError(TOO_LATE) from None


class Waiter:
    """Its times are by the monotonic clock."""

    def __init__(self, ledger: Ledger, caller: Listener, progress_token: Any = None) -> None:
        self.caller, self.client = caller, caller.origin.client
        self.arrived_at = ledger.world.monotonic()
        self.deadline_at = self.receipt_at = math.inf
        self.admit_by = math.inf  # After this it stops waiting for its server's hints.
        self.takes_task = self.wants_task = False
        self.may_be_asked = not self.client.is_new
        self.operation_id: str | None = None
        self.on_operation: Callable[[str], None] | None = None
        self.on_leave: Callable[[], None] | None = None
        self.owes = False  # The ledger is waiting to learn whether this caller got the answer.
        self.has_left = self.has_timed_out = self.is_away = False
        self.refusal: Answer | None = None  # The client's error, when it was asked for input.
        self.wakeup = Wakeup()
        self._ledger, self._token = ledger, progress_token
        self._answered: str | None = None
        self._latest: float | None = None
        self._floor: float | None = None
        self._asks: list[asyncio.Task[Answer]] = []
        self._paused_at = 0.0
        self._relay: tuple[str, asyncio.Task[None]] | None = None

    def wake(self, _cause: object = None) -> None:
        self.wakeup.wake()

    def leave(self, *, timed_out: bool) -> None:
        """The caller wants no answer. One that timed out, unlike one that cancels, may retry."""
        if not self.has_left:
            self.has_left, self.has_timed_out = True, timed_out
            self.go_away()
            self.wake()
            for asking in self._asks:
                asking.cancel()
            if self.on_leave:
                self.on_leave()

    def go_away(self) -> None:
        """The caller's connection is gone, though it may come back for the answer."""
        self.is_away = True
        self.missed()

    def owe(self) -> None:
        """The ledger now waits to learn whether this caller gets the answer."""
        self.owes = True
        if self.is_away:
            self.missed()

    def answer_within(self, patience: float | None) -> None:
        if patience is not None:
            self.admit_by = self.receipt_at = self.arrived_at + patience

    def hurry(self) -> None:
        """This node is stopping, so the caller is answered now with whatever is known."""
        self.receipt_at = self.deadline_at = 0
        self.wake()

    def delivered(self) -> None:
        if self.owes and self.operation_id:
            self.owes = False
            self._ledger.defer(delivery.delivered, self.operation_id)

    def missed(self) -> None:
        if self.owes and self.operation_id:
            self.owes = False
            self._ledger.defer(delivery.missed, self.operation_id)

    def follows(self, operation_id: str) -> None:
        if operation_id != self.operation_id:
            self.operation_id = operation_id
            if self.on_operation:
                self.on_operation(operation_id)

    @property
    def answer_by(self) -> float:
        """Time spent waiting for the caller's own input does not count towards a receipt."""
        return self.deadline_at if self._asks else min(self.deadline_at, self.receipt_at)

    def patience(self, grace: float = LAST_LOOK) -> float:
        """How much longer it may wait for the ledger."""
        if self.deadline_at == 0:  # It was hurried.
            return grace
        return max(self.deadline_at + grace - self._ledger.world.monotonic(), 0.02)

    def in_time(self) -> contextlib.AbstractAsyncContextManager[None]:
        """For a use of the ledger that the answer waits for."""
        return ledger_within(self.patience())

    async def sleep(self, until: float) -> None:
        await self.wakeup.wait(
            None if until == math.inf else until - self._ledger.world.monotonic()
        )

    async def until(self, future: asyncio.Future[Any], by: float = math.inf) -> bool:
        """False if the caller left, or `by` or its deadline passed, before `future` was done."""
        future.add_done_callback(self.wake)
        while not (future.done() or self.has_left):
            if self._ledger.world.monotonic() >= (limit := min(by, self.deadline_at)):
                break
            await self.sleep(limit)
        future.remove_done_callback(self.wake)
        return future.done()

    def notify(self, method: str, params: Fields) -> None:
        if self.has_left:
            return
        if method != mcp.PROGRESS:
            self.caller.notify(method, params)
        elif self._token is not None:
            self.caller.notify(method, {**self._rising(params), "progressToken": self._token})

    def restart_progress(self) -> None:
        """A new attempt counts from the start again, but a request's progress must keep rising."""
        self._floor = self._latest

    def _rising(self, params: Fields) -> Fields:
        value = plain(params.get("progress"))
        if type(value) not in (int, float) or abs(value) > 1e15:
            return params
        if self._floor is not None and value <= self._floor:
            value = self._floor = max(self._floor + 1e-6, math.nextafter(self._floor, math.inf))
            params = {**params, "progress": value}
        self._latest = value
        return params

    @property
    def session(self) -> str | None:
        return self.caller.origin.session

    @property
    def can_be_asked(self) -> bool:
        return self.may_be_asked and not self.has_left

    async def ask(self, method: str, params: Fields) -> Answer | None:
        """None if the caller leaves without answering."""
        now = self._ledger.world.monotonic
        self._paused_at = self._paused_at if self._asks else now()
        self._asks.append(asking := asyncio.create_task(self.caller.ask(method, params)))
        try:
            await asyncio.wait([asking])
            return None if asking.cancelled() else asking.result()
        finally:
            asking.cancel()
            self._asks.remove(asking)
            if not self._asks:
                self.receipt_at += now() - self._paused_at
                self.wake()

    def can_answer(self, question: Question) -> bool:
        """Any caller may answer a server's question. Only one with a dialog may approve."""
        if question.token == self._answered:  # Its run has yet to notice.
            return False
        if question.pause is not Pause.APPROVAL:
            return True
        modes = as_object(self.client.capabilities.get("elicitation"))
        has_dialog = modes is not None and ("form" in modes or "url" not in modes)
        return has_dialog and bool(members(members(Raw(question.body)).get("inputRequests")))

    def relay(self, question: Question | None) -> None:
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
                self.refusal = answer  # The new era has no way to pass an error on.
                return self.wake()
            responses[key] = {REFUSAL: answer.body} if answer.is_error else answer.body
        self._answered = question.token
        return await self._ledger.commit_with_retry(
            questions.respond, question.token, responses, True
        )

    def respond(self, token: str, responses: Fields) -> asyncio.Future[None]:
        self._answered = token
        return self._ledger.commit(questions.respond, token, responses, True)
