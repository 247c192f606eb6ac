"""An MCP server, whatever the transport: takes in a client's messages, and answers its requests.

    Intake                 Sorts one line or body into requests, and starts each.
      McpServer.advance    Runs one step of a request. The steps of a tool call are:
        _dispatch          Tells its era, and checks its name and arguments.
        _submit            Hands it to the engine.
        _render            Turns the engine's outcome into an answer.
    Intake._answered       Serializes the answer, and gives it to the transport.

These are plain functions. A request gets a task here only if it has something else to wait for.
"""

import asyncio
import enum
import logging
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Raw, structs

from onceward.concurrency import Background
from onceward.core.operation import Code
from onceward.core.text import one_line
from onceward.engine import Backend, Call, Engine, Outcome, Waiter
from onceward.engine.arrivals import ArrivalOrder, Ticket
from onceward.engine.results import Results
from onceward.front.mcp import conversations
from onceward.front.mcp.listeners import Listeners
from onceward.front.mcp.merged import Merged
from onceward.front.mcp.methods import Methods
from onceward.front.mcp.operation_tool import OperationTool
from onceward.front.mcp.outbox import Channel, OutboundMessage
from onceward.front.mcp.router import Router
from onceward.front.mcp.session import Phase, RequestContext, Session
from onceward.front.mcp.tasks import Tasks
from onceward.ledger import LedgerError
from onceward.ledger.streams.streams import Kind
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    Answer,
    Incoming,
    Malformed,
    Notification,
    Request,
    Response,
    RpcError,
)
from onceward.protocol.rawjson import Fields, as_object, plain, string
from onceward.upstream.exchange import Origin, Unavailable

log = logging.getLogger(__name__)

BATCHES = "2025-03-26"  # The one revision that has them.
MAX_NAMES = 1000  # Locks or predecessors on one call.
_OPENING_BRACE = ord("{")


class _Handed(enum.Enum):
    TO_ENGINE = enum.auto()


# What a step leaves: an answer, None if the caller has gone, a call that the engine will call back
# about, or work to be awaited, which gives one of the other three.
Done = Answer | _Handed | None
Progress = Done | Coroutine[Any, Any, Done]


class Intake:
    """One line or one body from a client: a message, or a batch of them.

    Notifications and responses take effect at once. If `expects_reply`, the transport calls
    `start`, and its channel then gets exactly one `reply`, perhaps before `start` returns.
    """

    def __init__(
        self,
        mcp_server: "McpServer",
        session: Session,
        channel: Channel,
        parsed: Incoming | list[Incoming],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(parsed, list) and session.origin.client.revision != BATCHES:
            parsed = Malformed(jsonrpc.INVALID_REQUEST, f"Only revision {BATCHES} has batches")
        self._mcp_server, self._channel = mcp_server, channel
        self.is_batch = isinstance(parsed, list)
        self.requests: list[RequestContext] = []
        self.responses: list[Response] = []
        for message in parsed if isinstance(parsed, list) else (parsed,):
            if isinstance(message, Request):
                self.requests.append(RequestContext(message, session, channel, headers))
            elif isinstance(message, Notification):
                mcp_server.notified(session, message)
            elif isinstance(message, Response):
                session.take(message)
            else:
                self.responses.append(message.refusal())
                if message.is_response:  # The server that asked must not wait for ever.
                    session.take(Response(message.id, message.refusal().answer))
        self._unanswered = len(self.requests)
        self.expects_reply = bool(self.requests or self.responses)

    def start(self, arrivals: ArrivalOrder | None = None) -> None:
        if not self.requests:
            self._answered()
        for context in self.requests:
            context.on_answer, context.arrivals = self._answered, arrivals
            self._mcp_server.advance(context)

    def _answered(self) -> None:
        """Replies once every request has ended. The reply is None if all were cancelled."""
        self._unanswered -= 1
        if self._unanswered > 0:
            return
        responses, message = self.responses, None
        for context in self.requests:
            if context.answer:
                responses.append(Response(context.id, context.answer))
        if responses:
            is_batch = self.is_batch
            try:
                body = _as_batch(responses) if is_batch else jsonrpc.serialize(responses[0])
            except MemoryError:
                self._written(False)  # So that a retry gets the stored answer, and is not run.
                responses[:] = [Response(each.id, jsonrpc.OUT_OF_MEMORY) for each in responses]
                body = _as_batch(responses) if is_batch else jsonrpc.serialize(responses[0])
            on_written = self.requests[0].written if len(self.requests) == 1 else self._written
            message = OutboundMessage(Kind.ANSWER, body, None, on_written)
        self._channel.reply(message)

    def _written(self, has_arrived: bool) -> None:
        for context in self.requests:
            context.written(has_arrived)


def _as_batch(responses: list[Response]) -> bytes:
    return b"[%b]" % b",".join(map(jsonrpc.serialize, responses))


class McpServer:
    """`merges` is true for `serve`, which prefixes names. Otherwise it stands in for one server."""

    def __init__(self, engine: Engine, backends: Sequence[Backend], *, merges: bool) -> None:
        self.engine, self.helpers, self.merges = engine, Background(), merges
        router = self.router = Merged(backends, self.helpers) if merges else Router(backends)
        self.stopping = asyncio.Event()
        self.results = Results(engine.settings)
        self.listeners, self._tasks = Listeners(router), Tasks(engine, self.results)
        self._operation_tool = OperationTool(engine, router, self.results)
        self._methods = Methods(engine, router, self.listeners, self._tasks, self.stopping)
        self._waiting: dict[asyncio.Task[Done], RequestContext] = {}
        self._offer = self._describe_offer(backends)

    # The path of a request

    def advance(
        self,
        context: RequestContext,
        step: Callable[[RequestContext, Any], Progress] | None = None,
        given: Any = None,
    ) -> None:
        """Takes a request one step further: its first, or `step` with what that has waited for.

        Every request ends here, exactly once, whatever a step raises. A cancel can cross an
        outcome that is on its way. The request then gets no answer, and the ledger hears that its
        caller missed it, so that a retry is given the stored answer and is not run again.
        """
        try:
            if isinstance(given, Exception):
                raise given
            result = step(context, given) if step else self._dispatch(context)
            if isinstance(result, Answer):
                client = context.origin.client
                info = self.router.info(context.origin) if client.is_new else None
                result = translate.answer_for(client, context.method, result, info)
        except Exception as fault:
            error = _error_for(context, fault)
            result = translate.answer_for(context.origin.client, context.method, error, None)
        if result is _Handed.TO_ENGINE:
            return
        if result is not None and not isinstance(result, Answer):
            task = context.task = asyncio.get_running_loop().create_task(result)
            self._waiting[task] = context
            task.add_done_callback(self._resume)
            return
        if result is None or context.is_cancelled:
            context.written(False)
        else:
            context.answer = result
        context.finish()

    def _resume(self, task: asyncio.Task[Done]) -> None:
        result = None if task.cancelled() else task.exception() or task.result()
        self.advance(self._waiting.pop(task), lambda _, done: done, result)

    async def answer(self, context: RequestContext) -> Answer | None:
        """For a client that has a task to wait in. None if the request was cancelled."""
        is_answered = asyncio.Event()
        context.on_answer = is_answered.set
        self.advance(context)
        try:
            await is_answered.wait()
        except asyncio.CancelledError:
            context.cancel(timed_out=True)
            raise
        return context.answer

    def _dispatch(self, context: RequestContext) -> Progress:
        session, method = context.session, context.method
        if context.is_cancelled:
            return None
        if session.phase is not Phase.READY or mcp.PROTOCOL_VERSION in context.meta:
            _identify(context)
        if method != "tools/call":
            return self._methods.begin(context)
        name, arguments = string(context.params.get("name")), context.params.get("arguments")
        if name is None:
            raise RpcError(INVALID_PARAMS, 'tools/call needs a "name" that is a string')
        if type(arguments) is not Raw or memoryview(arguments)[0] != _OPENING_BRACE:
            _check_arguments(context)
        settings, waiter = self.engine.settings, context.watching(self.engine.ledger)
        waiter.answer_within(settings.answer_within, settings.patience)
        if name == self.results.tool_name:
            waiter.deadline_at = waiter.arrived_at + deadline_in(context.meta)
            return self._operation_tool.call(context, waiter)
        if found := self.router.known_tool(name, context.origin):
            return self._submit(context, waiter, *found)
        return self._find_tool(context, waiter, name)

    def _submit(
        self,
        context: RequestContext,
        waiter: Waiter,
        backend: Backend,
        tool: str,
        ticket: Ticket | None = None,
    ) -> Done:
        """Takes what is meant for Onceward out of the request. The rest goes to the server."""
        params, meta, origin = {**context.params, "name": tool}, context.meta, context.origin
        given, client = context.headers, origin.client
        is_named = meta or (given and conversations.HEADER in given)
        conversation = conversations.conversation_in(meta, given) if is_named else None
        ours = _take_ours(meta) if meta else {}
        if not meta:
            params.pop("_meta", None)
        task = params.pop("task", None)
        as_task = task is not None and client.revision == mcp.OLD and as_object(task) is not None
        key, mirrors = given.get("idempotency-key") if given else None, None
        if given is not None and client.is_new:
            mirrors = {name: given[name] for name in given if name.startswith(headers.PARAM)}
        if key is not None or "onceward/key" in ours:
            key = _key(ours.pop("onceward/key", None), key)
        deadline, locks, after = _options(ours) if ours else (None, (), ())
        call = Call(backend, tool, params, origin, key, deadline, locks, after, mirrors, as_task)
        if conversation:
            call = structs.replace(call, conversation=conversation)
        waiter.takes_task = as_task or client.takes_tasks
        if as_task:
            waiter.wants_task, waiter.may_be_asked = True, False
        elif key is not None and not waiter.takes_task and not call.has_careful_guard:
            waiter.receipt_at = math.inf  # A program with a key can safely time out and ask again.
        if context.arrivals and not ticket:
            ticket = context.arrivals.ticket((backend.name,))
        context.call = call
        self.engine.submit(call, waiter, partial(self.advance, context, self._render), ticket)
        return _Handed.TO_ENGINE

    def _render(self, context: RequestContext, outcome: Outcome | None) -> Progress:
        call, waiter = context.call, context.waiter
        if outcome is None or waiter is None:
            return None
        if call.as_task or (waiter.takes_task and outcome.code is Code.STILL_RUNNING):
            return self._tasks.hand_out(context, waiter, outcome)
        catalog = call.connection.catalog if outcome.replayed or outcome.answer is None else None
        tool = catalog.tools.get(call.tool) if catalog else None
        if outcome.answer is None and outcome.code is Code.STILL_RUNNING:
            return self.results.receipt(outcome, call, tool)
        return self.results.render(outcome, tool, with_notice=outcome.replayed and call.key is None)

    def _find_tool(self, context: RequestContext, waiter: Waiter, name: str) -> Progress:
        """For a tool that no server has listed yet. Its call keeps its place among the arrivals."""
        backends = self.router.may_have(name)
        guesses = [(backend, name.removeprefix(backend.settings.prefix)) for backend in backends]
        longest = max((each.policy(tool).deadline for each, tool in guesses), default=math.inf)
        by = min(waiter.admit_by, waiter.arrived_at + min(deadline_in(context.meta), longest))
        servers = [backend.name for backend in backends]
        ticket = context.arrivals.ticket(servers) if context.arrivals else None

        async def find() -> Done:
            finding = asyncio.ensure_future(self.router.find_tool(name, context.origin))
            try:
                if await waiter.until(finding, by):
                    return self._submit(context, waiter, *finding.result(), ticket)
                if len(guesses) == 1:  # The call can wait in the ledger.
                    return self._submit(context, waiter, *guesses[0], ticket)
                raise Unavailable(f"No server has listed {name} yet. Nothing was sent")
            except BaseException:
                if ticket:
                    ticket.pass_through()
                raise
            finally:
                finding.cancel()

        return find()

    # Sessions and settings

    def notified(self, session: Session, notification: Notification) -> None:
        if notification.method == mcp.CANCELLED:
            session.take(notification)
        elif notification.method == "notifications/initialized":
            session.initialized()
        elif session.phase is Phase.READY:
            is_old_era_only = notification.method.startswith("notifications/roots/")
            for connection in self.router.connections(session.origin):
                if (link := connection.link) and not (link.is_new and is_old_era_only):
                    link.tell(notification.method, notification.params)

    def end(self, session: Session) -> None:
        if session.phase is not Phase.CLOSED:
            session.close()
            self.listeners.forget(session)
            for backend in self.router.backends:
                backend.server.end_session(session)

    async def cancel_tasks(self) -> None:
        for task in self._waiting:
            task.cancel()
        await self.helpers.cancel()

    def _describe_offer(self, backends: Sequence[Backend]) -> object:
        """All that decides which tools are listed, apart from the servers' own lists."""
        settings = self.engine.settings
        servers = [(backend, backend.settings) for backend in backends]
        return servers, settings.operation_tool, settings.model_may_resolve

    def reconfigure(self, backends: Sequence[Backend]) -> None:
        """Follows the engine to its new settings, and tells clients which lists to read again."""
        self.results.configure(self.engine.settings)
        before, self._offer = self._offer, self._describe_offer(backends)
        if before != self._offer:
            self.listeners.announce_changes()
        has_others = list(backends) != list(self.router.backends)
        self.router.retarget(backends)
        for subscriber in self.listeners.rejoin() if has_others else ():
            self.helpers.start(self.listeners.resubscribe(subscriber))


def _identify(context: RequestContext) -> None:
    """For a request outside an open old-era session: reads who sent it, or refuses it."""
    session, meta, method = context.session, context.meta, context.method
    if session.phase in (Phase.CLOSING, Phase.CLOSED):
        raise RpcError(jsonrpc.INVALID_REQUEST, f"The session is {session.phase}")
    if mcp.PROTOCOL_VERSION not in meta and session.id and method in ("initialize", "ping"):
        return
    revision = string(meta.get(mcp.PROTOCOL_VERSION))
    if context.headers is not None and revision is not None:
        headers.check(context.headers, method, context.params, revision)
    context.origin = Origin(context.origin.caller, mcp.take_client(meta), session.id)
    if not meta:
        del context.params["_meta"]


def _error_for(context: RequestContext, fault: Exception) -> Answer:
    if isinstance(fault, RpcError):
        return fault.answer
    if isinstance(fault, Unavailable | LedgerError):
        return jsonrpc.error(INTERNAL_ERROR, str(fault))
    if isinstance(fault, MemoryError):
        context.written(False)
        return jsonrpc.OUT_OF_MEMORY
    log.error("Internal error in %s", one_line(context.method), exc_info=fault)
    return jsonrpc.INTERNAL


def _check_arguments(context: RequestContext) -> None:
    arguments = context.params.get("arguments")
    if arguments is not None and as_object(arguments) is None:
        if plain(arguments) is not None:
            raise RpcError(INVALID_PARAMS, '"arguments" must be an object')
        context.params = {n: value for n, value in context.params.items() if n != "arguments"}


def _take_ours(meta: Fields) -> Fields:
    return {name: plain(meta.pop(name)) for name in list(meta) if name.startswith("onceward/")}


def _options(ours: Fields) -> tuple[float | None, tuple[str, ...], tuple[str, ...]]:
    deadline = _deadline(ours.get("onceward/deadlineMs"))
    locks, after = (_names(name, ours.get(name)) for name in ("onceward/locks", "onceward/after"))
    return deadline, locks, after


def _is_name(value: Any) -> bool:
    return (
        type(value) is str
        and 0 < len(value) <= 255
        and value.encode(errors="replace").decode() == value
        and "\0" not in value
    )


def _key(in_meta: Any, in_header: str | None) -> str | None:
    if in_header is not None and len(in_header) > 1 and in_header[0] == in_header[-1] == '"':
        in_header = in_header[1:-1]  # The header's draft standard quotes it.
    if in_meta is not None and in_header not in (None, in_meta):
        raise RpcError(INVALID_PARAMS, "onceward/key and the Idempotency-Key header differ")
    key = in_header if in_meta is None else in_meta
    if key is not None and not _is_name(key):
        raise RpcError(INVALID_PARAMS, "onceward/key must be a string of 1 to 255 characters")
    return key


def deadline_in(meta: Fields) -> float:
    """The seconds that a call's `_meta` allows it."""
    return _deadline(plain(meta.get("onceward/deadlineMs"))) or math.inf


def _deadline(milliseconds: Any) -> float | None:
    if milliseconds is None:
        return None
    if type(milliseconds) not in (int, float) or not milliseconds > 0:
        raise RpcError(INVALID_PARAMS, "onceward/deadlineMs must be a number above 0")
    return float(min(milliseconds, 1e15)) / 1000


def _names(setting: str, names: Any) -> tuple[str, ...]:
    if names is None:
        return ()
    if type(names) is not list or len(names) > MAX_NAMES or not all(map(_is_name, names)):
        cause = f"must be a list of at most {MAX_NAMES} strings, each of 1 to 255 characters"
        raise RpcError(INVALID_PARAMS, f"{setting} {cause}")
    return tuple(dict.fromkeys(names))
