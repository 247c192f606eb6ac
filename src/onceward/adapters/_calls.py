"""What every adapter does with a model's call, once it is out of its framework's own types."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, structs

from onceward.core import conversations, hold_wording
from onceward.core.conversations import NOT_RUN_AGAIN, NOTICE, Message
from onceward.core.model_clients import ADAPTER
from onceward.core.operation import Effect, State
from onceward.core.text import timestamp
from onceward.engine import Call, Outcome
from onceward.ledger.operations import records
from onceward.library.client import LocalClient
from onceward.library.context import as_own_errors
from onceward.library.errors import UsageError
from onceward.library.functions import calling, running, settings, values
from onceward.library.functions.decorator import OwnTools, is_on_loop_of, on_loop_of
from onceward.library.functions.running import CallersThread, Run, Scope
from onceward.library.functions.server import Output
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.exchange import Origin

log = logging.getLogger(__name__)

ToolTables = Mapping[str, Mapping[str, Any]]

_CLIENT = mcp.Client(mcp.OLD, {}, {"name": ADAPTER})
_UNNAMED = (
    "This run names no conversation, so a write whose result is lost to a crash may be repeated. "
    "Give the run its framework's thread_id or group_id, or use `with gateway.conversation(NAME)`"
)
_RAN_BEFORE = (
    NOT_RUN_AGAIN + " An identical one ran at {}, and what follows is its "
    "result. If a second one is really needed, make the same call once more."
)


@dataclass
class ModelCall:
    """A call in a framework's history. `result` is the text that the model got for it."""

    id: str
    tool: str
    arguments: Any
    result: str | None = None
    is_error: bool = False


@dataclass(kw_only=True)
class Request:
    call: ModelCall
    turns: Sequence[Sequence[ModelCall]]  # Each of the model's messages so far, with its calls.
    conversation: str | None
    is_read: bool = False  # These two are the tool's own hints.
    is_idempotent: bool = False
    timeout: float | None = None
    scope: Scope | None = field(default_factory=running.scope.get)


@dataclass(frozen=True)
class Told:
    """What a model gets in place of a fresh result."""

    text: str
    is_error: bool
    stored: Fields | None = None  # The stored result, if the model can have it as it was.

    @property
    def value(self) -> Any:
        return plain(values.value_in(self.stored)) if self.stored else self.text


def output(value: Any, shown: Any, meta: Fields | None = None) -> Output:
    """A tool's output, of which the ledger stores what the model is `shown`."""

    def answer() -> Answer:
        try:
            body = values.as_answer(shown).body
        except values.Unstorable:  # Frameworks show a model such a value as text.
            body = values.as_answer(str(shown)).body
        return Answer(mcp.with_meta(body, meta) if meta else body)

    return Output(value, answer)


def in_turns(items: Iterable[ModelCall | None]) -> list[list[ModelCall]]:
    """None stands between one turn's calls and the next's."""
    turns: list[list[ModelCall]] = [[]]
    for item in items:
        turns[-1].append(item) if item else turns.append([])
    return [turn for turn in turns if turn]


def add_result(calls: Sequence[ModelCall | None], id: str, text: str, is_error: bool) -> None:
    """To the latest call of that id, since some providers use the same ids in every turn."""
    for call in reversed(calls):
        if call and call.id == id and call.result is None:
            call.result, call.is_error = text, is_error
            return


class Protector:
    """`function` runs the tool, given the arguments that Onceward fills in, and gives an `Output`.

    A call gives the tool's own output if it ran, and otherwise a `Told`. It raises the tool's own
    exception if that is the outcome, for the framework to treat as it always does.
    """

    def __init__(self, gateway: OwnTools, tools: ToolTables | None) -> None:
        if not isinstance(gateway, OwnTools):
            raise UsageError("An adapter takes an onceward.Gateway or a BlockingGateway")
        self._gateway, self._functions = gateway, gateway._functions
        self._has_warned = False
        for glob, table in (tools or {}).items():
            if glob in self._functions.decorated:
                raise UsageError(f"{glob} has its settings from @gateway.tool. Give them there")
            self._functions.configure(glob, settings.read(glob, table, None))

    async def call_async(
        self, request: Request, function: Callable[[Mapping[str, Any]], Any]
    ) -> Any:
        client, run = self._gateway._client, Run(function, is_async=True)
        return await on_loop_of(client, self._make(client, request, run))

    def call(self, request: Request, function: Callable[[Mapping[str, Any]], Any]) -> Any:
        client, thread = self._gateway._client, CallersThread()
        if is_on_loop_of(client):
            raise UsageError(
                "A blocking run would block the gateway. Use the framework's async one"
            )
        run = Run(function, is_async=False, thread=thread)
        return thread.wait(self._make(client, request, run), client.engine.loop)

    async def _make(self, client: LocalClient, request: Request, run: Run) -> Any:
        tool, engine = request.call.tool, client.engine
        effect = Effect.READ if request.is_read else request.is_idempotent and Effect.IDEMPOTENT
        self._functions.adapt(tool, {"effect": effect} if effect else {})
        client.take_functions()
        # Cancelling a framework's call would leave the thread of a blocking tool running.
        run.may_cancel, run.stands_for = request.is_read, tool
        decorated = self._functions.decorated.get(tool)
        defaults = decorated.signature.defaults if decorated else {}
        origin = Origin(client.session.origin.caller, _CLIENT, client.session.id)
        arguments = run.arguments = defaults | _arguments(request.call)
        call = calling.new_call(engine, origin, tool, arguments, run, request.scope)
        conversation = _conversation_of(request)
        call = structs.replace(call, conversation=conversation, source=_fit(request.call.id))
        if conversation and calling.takes_key(call.policy.effect):
            call = await _with_history(client, call, request, defaults)
        elif calling.takes_key(call.policy.effect) and not self._has_warned:
            self._has_warned = True
            log.warning(_UNNAMED)
        outcome = await calling.make(engine, call, request.timeout)
        ending, state = run.ending, outcome.operation.state
        if ending and not ending.error and state is State.SUCCEEDED:
            return ending.value.value if isinstance(ending.value, Output) else ending.value
        if ending and ending.error and outcome.answer and state is not State.SUCCEEDED:
            raise ending.error
        return _told(client, call, outcome)


def _conversation_of(request: Request) -> str | None:
    """A program's own word outranks a name that its framework may have made up."""
    if request.scope and request.scope.conversation:
        return request.scope.conversation
    return _fit(request.conversation) if request.conversation else None


def _fit(name: str) -> str:
    return name if len(name) <= 255 and name.isprintable() else ascii(name)[-255:]


def _arguments(call: ModelCall) -> Fields:
    try:
        return members(Raw(values.as_json(call.arguments)))
    except values.Unstorable as fault:
        raise UsageError(f"The arguments of {call.tool} cannot be stored: {fault}") from None


async def _with_history(
    client: LocalClient, call: Call, request: Request, defaults: Fields
) -> Call:
    own, conversation = request.call, call.conversation or ""
    turns = [[each for each in turn if each.tool == own.tool] for turn in request.turns]
    turns = [turn for turn in turns if turn]
    if not (turns and any(_is_same(each, own) for each in turns[-1])):
        turns.append([own])
    place = next(number for number, each in enumerate(turns[-1]) if _is_same(each, own))
    turns[-1][place] = own  # A person or a hook may have edited its arguments.

    def message(each: ModelCall) -> Message:
        try:
            arguments = _arguments(each)
            digest = calling.digest_of(call.backend, conversation, own.tool, arguments, defaults)
        except UsageError:  # It was never run, and equals no other call.
            digest = ""
        return Message(_fit(each.id), digest, each.result, each.is_error)

    messages = [[*map(message, turn)] for turn in turns]
    with as_own_errors():
        query = records.in_conversation
        writes = await client.ledger.read(query, conversation, call.origin.principal, own.tool)
    key, history = conversations.recount(messages, place, writes)
    return structs.replace(call, key=key, history=history)


def _is_same(listed: ModelCall, own: ModelCall) -> bool:
    return listed.id == own.id and listed.result is None


def _told(client: LocalClient, call: Call, outcome: Outcome) -> Told:
    operation, answer, results = outcome.operation, outcome.answer, client.front.results
    if answer is None:
        text = hold_wording.words_of(results.render(outcome, None))
        is_error = operation.state is not State.SUCCEEDED
        return Told(NOTICE + text if outcome.code else text, is_error)
    text, is_error = hold_wording.words_of(answer), operation.state is not State.SUCCEEDED
    # A resumed call, or one that was told to come again, expects the result as it is.
    is_expected = operation.source == call.source or not outcome.replayed
    if is_expected or (call.history and operation.id in call.history.notices):
        return Told(text, is_error, None if is_error else answer.body)
    return Told(f"{_RAN_BEFORE.format(timestamp(operation.created_at))}\n{text}", is_error)
