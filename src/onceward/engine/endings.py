"""Stores how a run ended, and decides when its callers may hear of it."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct, structs

from onceward.concurrency import Background
from onceward.core.operation import (
    ANSWERED,
    AttemptResult,
    Code,
    Operation,
    State,
    Transition,
    give_up,
)
from onceward.engine.stint import Stint
from onceward.ledger.operations import transitions
from onceward.ledger.operations.records import Stored
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import encode, plain

STORE_TIMEOUT = 0.25  # For the ledger to store an ending that is safe to tell without it.


class Ending(Struct, frozen=True):
    change: Transition
    answer: Answer | None = None


def answered(answer: Answer, faults: list[str] | None = None) -> Ending:
    if is_failure(answer):
        change = Transition(State.FAILED, "The server answered with an error")
    elif faults:
        reason = f"Its result is invalid: {'; '.join(faults)}"
        change = Transition(State.SUCCEEDED, reason, Code.INVALID_RESULT)
    else:
        return Ending(_SUCCEEDED, answer)
    return Ending(structs.replace(change, attempt=AttemptResult.ANSWERED), answer)


def is_failure(answer: Answer) -> bool:
    return answer.is_error or plain(answer.body.get("isError")) is True


_SUCCEEDED = Transition(State.SUCCEEDED, "The server answered", attempt=AttemptResult.ANSWERED)


async def record(
    stint: Stint, ending: Ending, publish: Callable[[Stored], None], tasks: Background
) -> None:
    try:
        return await _record(stint, ending, publish, tasks)
    except MemoryError:
        if ending.answer is None:
            raise
    reason = "The server's answer does not fit in the gateway's memory"
    lost = give_up(stint.operation.is_write, Code.INVALID_RESULT, reason, AttemptResult.MAYBE_SENT)
    return await _record(stint, Ending(lost), publish, tasks)


async def _record(
    stint: Stint, ending: Ending, publish: Callable[[Stored], None], tasks: Background
) -> None:
    ledger, operation = stint.ledger, stint.operation
    if stint.write_behind:
        publish(_expected(operation, ending))
        return ledger.defer(*_change(stint, ending))
    if operation.is_write and ending.change.state in ANSWERED:
        stored = await store(stint, ending)  # P2: on disk before anyone hears of it.
    else:
        storing = tasks.start(store(stint, ending))
        is_kept = operation.is_write or operation.key is not None
        await asyncio.wait([storing], timeout=STORE_TIMEOUT if is_kept else 0)
        if not storing.done():
            publish(_expected(operation, ending))
        stored = await storing
    if stored is None:
        publish(_expected(operation, ending))
    elif stored.fencing_token == stint.run and stored.answered == (ending.answer is not None):
        publish(Stored(stored, ending.answer))
    return None  # Otherwise someone else ended it, and its watchers read how.


async def store(stint: Stint, ending: Ending) -> Operation | None:
    """Retries the ledger, never the tool."""
    ledger = stint.ledger
    known = stint.operation
    change: tuple[Any, ...] = (*_change(stint, ending), known)
    stored: Operation | None = await ledger.commit_with_retry(*change, durable=known.is_write)
    while stored is None and known.is_write:
        await stint.put_back(known)
        stored = await ledger.commit_with_retry(*change, durable=known.is_write)
    return stored


def _change(stint: Stint, ending: Ending) -> tuple[Any, ...]:
    if (answer := ending.answer) is None:
        return transitions.advance, stint.id, stint.run, ending.change
    kind = "error" if answer.is_error else "result"
    return transitions.record_answer, stint.id, stint.run, ending.change, kind, encode(answer.body)


def _expected(operation: Operation, ending: Ending) -> Stored:
    change = ending.change
    expected = structs.replace(
        operation, state=change.state, code=change.code, detail=change.reason
    )
    return Stored(expected, ending.answer)
