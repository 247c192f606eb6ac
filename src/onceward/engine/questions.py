"""What an operation asks of its caller: approval, a further round, or input in mid-call.

A question is stored before it is asked, so its response can come later, and to any node.
"""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from msgspec import Raw, structs

from onceward.concurrency import Wakeup
from onceward.core.operation import (
    ACTIVE,
    AttemptResult,
    Operation,
    Pause,
    Question,
    State,
    Transition,
)
from onceward.core.text import printable
from onceward.engine import describe
from onceward.engine.call import Abort, Call, Outcome
from onceward.engine.waiter import REFUSAL, Waiter
from onceward.ledger import Ledger
from onceward.ledger.operations import questions, records, transitions
from onceward.protocol import jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.rawjson import Fields, as_object, encode, members, plain, string

if TYPE_CHECKING:
    from onceward.engine.engine import Engine
    from onceward.engine.execution import Execution

TOKEN_PREFIX = "onceward:"  # Of a `requestState` that is ours and not the server's.
ROUND_FIELDS = ("inputResponses", "requestState")
MAX_ROUNDS = 64
MAX_SHOWN = 16_000  # Longer arguments cannot be read in a dialog, so only a command approves them.

_BACK_TO_WORK = Transition(State.RUNNING, "The question is closed")
_REASONS = {
    Pause.APPROVAL: "It needs a person's approval",
    Pause.ROUND: "The server asked for input",
    Pause.INPUT: "The server asked for input, and holds the call open",
}


async def ask(execution: Execution, pause: Pause, body: Fields) -> None:
    """Stores a question, and makes the operation wait for it."""
    attempt = AttemptResult.ANSWERED if pause is Pause.ROUND else None
    transition = Transition(State.WAITING, _REASONS[pause], attempt=attempt, pause=pause)
    token = TOKEN_PREFIX + execution.ledger.world.token()
    state = _state_digest(execution.call, string(body.get("requestState")))
    execution.write_behind = False
    await execution.change(questions.ask, transition, token, encode(body), state)


async def until_answered(execution: Execution) -> Question:
    """Shows waiters the latest question, and gives it once it is closed or no longer waited for."""

    def show(question: Question | None) -> None:
        execution.question = question
        for waiter in execution.waiters:
            waiter.wake()

    operation_id, wakeup = execution.operation.id, Wakeup()
    try:
        with execution.ledger.signals.awaiting([records.run_topic(operation_id)], wakeup.wake):
            while True:
                await execution.refresh()
                question = await execution.read(questions.latest, operation_id)
                assert question is not None
                if not question.is_open or execution.operation.state is not State.WAITING:
                    return question
                show(question)
                await wakeup.wait()
    finally:
        show(None)


def _state_digest(call: Call, state: str | None) -> str | None:
    return None if state is None else call.backend.digest(encode(state))


# Approval


def approval_hint(operation: Operation) -> str:
    if operation.approvers:
        return f"Waiting for the approval of one of its approvers: operation {operation.id}"
    return f"Waiting for a person's approval: onceward approve {operation.id}"


async def ask_for_approval(execution: Execution) -> None:
    """Returns once a person has decided, or the client's dialog has been closed."""
    execution.follow_approvers()
    call, operation = execution.call, execution.operation
    if operation.pause is not Pause.APPROVAL:
        await ask(execution, Pause.APPROVAL, _dialog(call, operation))
    execution.say(approval_hint(operation))
    question = await until_answered(execution)
    verdict = _verdict(plain(members(Raw(question.responses)).get("approval")))
    is_callers = execution.operation.approvers is None  # A caller can answer without being asked.
    if execution.operation.pause is Pause.APPROVAL and verdict is not None and is_callers:
        actor = call.origin.caller.actor("the client's user")
        execution.ledger.defer(transitions.decide_approval, operation.id, verdict, actor, "")


def _dialog(call: Call, operation: Operation) -> Fields:
    arguments = printable(describe.arguments_to_store(call)[0].decode())
    message = f"Allow {operation.tool} on {operation.server}, with these arguments?\n{arguments}"
    params = {"message": message, "requestedSchema": {"type": "object", "properties": {}}}
    request = {"method": "elicitation/create", "params": params}
    is_shown = len(arguments) <= MAX_SHOWN and operation.approvers is None
    requests = {"approval": request} if is_shown else {}
    return {"resultType": "input_required", "inputRequests": requests}


def _verdict(response: object) -> bool | None:
    """A dismissed dialog decides nothing."""
    if not isinstance(response, dict) or response.get("action") not in ("accept", "decline"):
        return None
    content = response.get("content")
    says_no = isinstance(content, dict) and any(value is False for value in content.values())
    return response["action"] == "accept" and not says_no


# Rounds. A call with `inputResponses` or `requestState` continues an operation, and is no repeat.


def is_further_round(params: Fields) -> bool:
    return "inputResponses" in params or "requestState" in params


def first_round(call: Call) -> Call:
    params = {name: value for name, value in call.params.items() if name not in ROUND_FIELDS}
    return structs.replace(call, params=params)


def next_round(question: Question) -> Fields:
    """What the round that responds to a server's question adds to the call's params."""
    asked, responses = members(Raw(question.body)), members(Raw(question.responses))
    added = {"requestState": asked["requestState"]} if "requestState" in asked else {}
    return added | ({"inputResponses": responses} if responses or "inputRequests" in asked else {})


def read_round(params: Fields) -> tuple[str | None, Fields]:
    """A further round's state and responses."""
    state = plain(params.get("requestState"))
    responses = as_object(params.get("inputResponses", {}))
    if responses is None or any(as_object(response) is None for response in responses.values()):
        raise RpcError(INVALID_PARAMS, "inputResponses must be an object of objects")
    if not isinstance(state, str | None):
        raise RpcError(INVALID_PARAMS, "requestState must be a string")
    return state, responses


def forged() -> RpcError:
    return RpcError(INVALID_PARAMS, "This requestState is not one of this call's, or has expired")


async def find_round(
    ledger: Ledger, call: Call, *, server_is_new: bool
) -> tuple[Question, Operation] | None:
    """The question that `call` responds to. None if only the server can know."""
    state, _ = read_round(call.params)
    dedup_key = describe.describe(call, call.route).dedup_key
    question, is_waiting = await ledger.read(
        questions.by_server_state, dedup_key, call.key, _state_digest(call, state)
    )
    is_ours = state is not None and state.startswith(TOKEN_PREFIX)
    if question is None and state is not None and is_ours and state.isascii():
        question = await ledger.read(questions.by_token, state)
    operation = await ledger.read(records.get, question.operation) if question else None
    is_same = operation and operation.dedup_key == dedup_key and call.key in (None, operation.key)
    if question and operation and is_same:
        if question.is_open and operation.state not in ACTIVE:
            raise forged()
        return question, operation
    if state is not None and (is_ours or is_waiting or not server_is_new):
        raise forged()
    return None


async def respond(
    engine: Engine, waiter: Waiter, call: Call, question: Question, operation: Operation
) -> Outcome | None:
    """Stores the responses that a further round brings, and waits for what comes of them."""
    responses, call = read_round(call.params)[1], first_round(call)
    if (owner := engine.by_id.get(operation.id)) and operation.state is State.WAITING:
        # The next round carries this request's `_meta`, but always the first one's arguments.
        params = {**call.params, "arguments": owner.call.arguments}
        owner.call = structs.replace(owner.call, params=params, origin=call.origin)
    async with waiter.in_time():
        await waiter.respond(question.token, responses)
    return await engine.follow(waiter, operation, call)


# In mid-call


class Asker:
    """Carries the questions of one attempt to a caller, while the server holds the call open."""

    def __init__(self, execution: Execution) -> None:
        self._execution, self._one_at_a_time = execution, asyncio.Lock()
        self._asking: list[asyncio.Task[Any]] = []
        self._is_closed = False

    async def ask(self, method: str, params: Fields) -> Answer:
        task = asyncio.current_task()
        assert task is not None
        self._asking.append(task)
        try:
            return await self._ask(method, params)
        except Abort as abort:
            return jsonrpc.error(jsonrpc.INTERNAL_ERROR, abort.reason)
        finally:
            self._asking.remove(task)

    async def _ask(self, method: str, params: Fields) -> Answer:
        origin = self._execution.call.origin
        for waiter in list(self._execution.waiters):
            is_the_caller = waiter.can_be_asked and waiter.caller.origin.session == origin.session
            if is_the_caller and (answer := await waiter.ask(method, params)):
                return answer
        if (key := mcp.INPUT_METHODS.get(method)) is None or key not in origin.client.capabilities:
            return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"The client cannot be asked {method}")
        responses = await self.ask_all({key: translate.input_request(method, params)})
        response = members(responses[key])
        return Answer(members(response[REFUSAL]), True) if REFUSAL in response else Answer(response)

    async def ask_all(self, requests: Fields) -> Fields:
        execution = self._execution
        responses: Fields = {}
        async with self._one_at_a_time:
            while missing := {key: it for key, it in requests.items() if key not in responses}:
                body = {"resultType": "input_required", "inputRequests": missing}
                try:
                    await ask(execution, Pause.INPUT, body)
                    given = members(Raw((await until_answered(execution)).responses))
                except asyncio.CancelledError:
                    self._withdraw()
                    raise
                responses |= {key: given[key] for key in missing if key in given}
                await execution.advance(_BACK_TO_WORK)
        return responses

    def close(self) -> None:
        """Questions end with their attempt."""
        if self._one_at_a_time.locked():
            self._withdraw()
        self._is_closed = True
        for task in self._asking:
            task.cancel()

    def _withdraw(self) -> None:
        if not self._is_closed:
            self._execution.defer(transitions.advance, _BACK_TO_WORK)
