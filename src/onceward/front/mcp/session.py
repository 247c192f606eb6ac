"""One client's session: its state, its open requests, and the questions put to it."""

import asyncio
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping
from enum import StrEnum

from onceward.core import trace_context
from onceward.core.callers import Caller
from onceward.engine import Call, Waiter
from onceward.engine.arrivals import ArrivalOrder
from onceward.front.mcp.outbox import Channel
from onceward.ledger import Ledger
from onceward.ledger.operations import delivery
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer, Notification, Request, RequestId, Response, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, members, plain, string
from onceward.upstream.exchange import POLLING, Origin

REMEMBERED = 256  # How many answered writes are kept, in case a cancel crosses the answer.
_TIMEOUT = re.compile("timed out|timeout", re.IGNORECASE)
_TRACED = ("tools/call", "prompts/get", "resources/read")
_STRANGER = Client(mcp.OLD, {})


class Phase(StrEnum):
    NEW = "new"
    READY = "ready"
    CLOSING = "closing"  # It takes no requests, but those that are open may still be answered.
    CLOSED = "closed"


_NEXT_PHASES = {
    Phase.NEW: {Phase.READY, Phase.CLOSING},
    Phase.READY: {Phase.CLOSING},
    Phase.CLOSING: {Phase.CLOSED},
    Phase.CLOSED: set(),
}


class RequestContext:
    """A request that is being answered. To the server's side it is the listener."""

    call: Call  # Set once a tool call has gone to the engine.
    waiter: Waiter | None = None
    task: asyncio.Task[object] | None = None
    arrivals: ArrivalOrder | None = None  # Of its connection, if that keeps calls in order.
    answer: Answer | None = None
    on_answer: Callable[[], None] | None = None  # Called when it ends, with or without an answer.
    is_cancelled = False
    related_task: str | None = None

    def __init__(
        self,
        request: Request,
        session: "Session",
        channel: Channel,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.id, self.method = request.id, request.method
        self.meta = members(request.params["_meta"]) if "_meta" in request.params else {}
        if headers and trace_context.PARENT in headers and self.method in _TRACED:
            self.meta = trace_context.continued(self.meta, headers)
        self.params = {**request.params, "_meta": self.meta} if self.meta else request.params
        self.session, self.channel, self.headers = session, channel, headers
        self.origin = session.origin
        session.requests.setdefault(self.id, []).append(self)

    def watching(self, ledger: Ledger) -> Waiter:
        self.waiter = Waiter(ledger, self, self.meta.get("progressToken"))
        if self.channel.wants_operation:
            self.waiter.on_operation = self.channel.follows
        return self.waiter

    def notify(self, method: str, params: Fields) -> None:
        if method == POLLING:
            self.channel.server_polls()
        elif not self.is_cancelled and (method != mcp.LOG or self.origin.client.wants_log(params)):
            self.channel.send(Notification(method, params))

    async def ask(self, method: str, params: Fields) -> Answer:
        params = mcp.without_meta(params, mcp.RELATED_TASK)
        if self.related_task:
            params = mcp.with_meta(params, {mcp.RELATED_TASK: {"taskId": self.related_task}})
        return await self.session.ask(method, params, self.channel)

    def cancel(self, *, timed_out: bool) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            if self.waiter:
                self.waiter.leave(timed_out=timed_out)
            elif self.task:
                self.task.cancel()

    def finish(self) -> None:
        """Closes the request. A write's operation is noted, for a cancel that comes too late."""
        requests, answered, waiter = self.session.requests, self.session.answered, self.waiter
        requests[self.id].remove(self)
        if not requests[self.id]:
            del requests[self.id]
        answered.pop(self.id, None)
        if waiter and (waiter.owes or waiter.notice) and waiter.operation_id:
            answered[self.id] = waiter.operation_id, waiter.is_held, self.origin
            if len(answered) > REMEMBERED:
                answered.popitem(last=False)
        on_answer, self.on_answer, self.task = self.on_answer, None, None
        if on_answer:
            on_answer()

    def written(self, has_arrived: bool) -> None:
        """Tells the ledger whether the answer was written out. Only the first report counts."""
        waiter, self.waiter = self.waiter, None
        if waiter and has_arrived:
            waiter.delivered()
        elif waiter:
            waiter.missed()


class Session:
    """A connection that stays `new` can still carry the requests of the new era."""

    def __init__(
        self, session_id: str | None, caller: Caller, ledger: Ledger, channel: Channel
    ) -> None:
        self.id, self.channel = session_id, channel
        self.phase = Phase.NEW
        self.origin = Origin(caller, _STRANGER, session_id)
        self.requests: dict[RequestId, list[RequestContext]] = {}
        # Each write's operation, and who asked for it.
        self.answered: OrderedDict[RequestId, tuple[str, bool, Origin]] = OrderedDict()
        self.uris: set[str] = set()
        self.is_greeted = False  # No notification may come before the answer to `initialize`.
        self.on_change: Callable[[], Awaitable[None]] | None = None
        self.on_stray: Callable[[Notification | Response], None] | None = None
        self._ledger = ledger
        self._questions: dict[RequestId | None, asyncio.Future[Answer]] = {}
        self._initialized: asyncio.Event | None = None

    def enter(self, phase: Phase) -> None:
        if phase not in _NEXT_PHASES[self.phase]:
            raise RpcError(jsonrpc.INVALID_REQUEST, f"The session is already {self.phase}")
        self.phase = phase

    def begin(self, client: Client) -> None:
        self.enter(Phase.READY)
        self._initialized = asyncio.Event()
        self.describe(client)

    def describe(self, client: Client) -> None:
        self.origin = Origin(self.origin.caller, client, self.id)

    def set_caller(self, caller: Caller) -> None:
        """Each request brings its own token, which may grant the principal more or less."""
        if caller is not self.origin.caller:
            self.origin = Origin(caller, self.origin.client, self.id)

    def initialized(self) -> None:
        if self._initialized:
            self._initialized.set()

    async def changed(self) -> None:
        if self.on_change:
            await self.on_change()

    def close(self) -> None:
        """What is queued is aborted, and sent writes finish into the ledger."""
        if self.phase is not Phase.CLOSING:
            self.enter(Phase.CLOSING)
        self.refuse_questions()
        for context in self.open_requests():
            context.cancel(timed_out=True)
        self.enter(Phase.CLOSED)

    def open_requests(self) -> list[RequestContext]:
        return [context for same_id in self.requests.values() for context in same_id]

    def refuse_questions(self) -> None:
        for question in self._questions.values():
            if not question.done():
                question.set_result(jsonrpc.error(jsonrpc.INTERNAL_ERROR, "The client has gone"))

    def take(self, message: Notification | Response) -> None:
        """A cancel or a response. One that fits no request here is passed on to other nodes."""
        if not self.apply(message) and self.on_stray:
            self.on_stray(message)

    def apply(self, message: Notification | Response) -> bool:
        if isinstance(message, Notification):
            return self._cancel(message.params)
        if (question := self._questions.get(message.id)) and not question.done():
            question.set_result(message.answer)
        return question is not None

    def _cancel(self, params: Fields) -> bool:
        request_id = plain(params.get("requestId"))
        if type(request_id) not in (int, str):
            return True
        timed_out = bool(_TIMEOUT.search(string(params.get("reason")) or ""))
        open_requests = self.requests.get(request_id, [])
        is_known = bool(open_requests) or request_id in self.answered
        if len(open_requests) == 1 and open_requests[0].method != "initialize":
            request, waiter = open_requests[0], open_requests[0].waiter
            is_due = waiter is not None and waiter.is_past_client_timeout
            request.cancel(timed_out=timed_out or (is_due and _hides_timeouts(request.origin)))
        elif not open_requests and is_known:
            operation_id, was_hold, origin = self.answered[request_id]
            if timed_out or _hides_timeouts(origin):
                del self.answered[request_id]
                self._ledger.defer(delivery.crossed, operation_id, was_hold)
        return is_known

    def notify(self, method: str, params: Fields) -> None:
        if self.is_greeted and (method != mcp.LOG or self.origin.client.wants_log(params)):
            self.channel.send(Notification(method, params))

    async def ask(self, method: str, params: Fields, channel: Channel | None = None) -> Answer:
        client, needs = self.origin.client, mcp.INPUT_METHODS.get(method)
        if self.phase is not Phase.READY or (needs and needs not in client.capabilities):
            return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"The client cannot be asked {method}")
        if channel is None and self._initialized:
            await self._initialized.wait()
        channel = channel or self.channel
        request_id = f"onceward-{self._ledger.world.token(6)}"  # Unique across restarts too.
        question: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._questions[request_id] = question
        channel.send(Request(request_id, method, params))
        try:
            return await question
        except asyncio.CancelledError:
            channel.send(Notification(mcp.CANCELLED, {"requestId": request_id}))
            raise
        finally:
            del self._questions[request_id]


def _hides_timeouts(origin: Origin) -> bool:
    """Asked of a request's origin, since in the new era a session does not know its client."""
    return origin.habits is not None and origin.habits.hides_timeouts
