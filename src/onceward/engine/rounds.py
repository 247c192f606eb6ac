"""A call with `inputResponses` or `requestState` continues an operation. It is no repeat."""

from msgspec import structs

from onceward.core.operation import ACTIVE, Operation, Question
from onceward.engine import describe
from onceward.engine.call import Call
from onceward.engine.waits import TOKEN_PREFIX, state_digest
from onceward.ledger import Ledger
from onceward.ledger.operations import questions, records
from onceward.protocol.jsonrpc import INVALID_PARAMS, RpcError
from onceward.protocol.rawjson import Fields, as_object, plain

FIELDS = ("inputResponses", "requestState")


def is_further(params: Fields) -> bool:
    return "inputResponses" in params or "requestState" in params


def first_round(call: Call) -> Call:
    return structs.replace(call, params={n: v for n, v in call.params.items() if n not in FIELDS})


def read(params: Fields) -> tuple[str | None, Fields]:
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


async def find(
    ledger: Ledger, call: Call, *, server_is_new: bool
) -> tuple[Question, Operation] | None:
    """The question that `call` responds to. None if only the server can know."""
    state, _ = read(call.params)
    dedup_key = describe.digests(call)[1]
    question, is_waiting = await ledger.read(
        questions.by_server_state, dedup_key, call.key, state_digest(call, state)
    )
    is_ours = state is not None and state.startswith(TOKEN_PREFIX)
    if question is None and state is not None and is_ours and state.isascii():
        question = await ledger.read(questions.by_token, state)
    operation = await ledger.read(records.get, question.operation) if question else None
    if (
        question
        and operation
        and operation.dedup_key == dedup_key
        and call.key in (None, operation.key)
    ):
        if question.is_open and operation.state not in ACTIVE:
            raise forged()
        return question, operation
    if state is not None and (is_ours or is_waiting or not server_is_new):
        raise forged()
    return None
