"""Takes a call to a function to the engine, as a way in of its own."""

import asyncio
import logging
from collections.abc import Mapping
from typing import Any, Self

from msgspec import Raw, structs

from onceward.config.loading import FUNCTION_SERVER
from onceward.core import conversations
from onceward.core.operation import Code, Effect, Operation, State
from onceward.engine import Backend, Call, Engine, Outcome, Waiter
from onceward.library.errors import NotRun, OutcomeUnknown, UsageError
from onceward.library.functions.running import Run, Scope
from onceward.library.functions.server import RUN
from onceward.protocol import jsonrpc
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, canonical, encode, string
from onceward.upstream.exchange import Origin

log = logging.getLogger(__name__)


class _Caller:
    """A program has no dialog. It would wait for an approval in silence, so that is logged."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin

    def notify(self, method: str, params: Fields) -> None:
        if "approval" in (message := string(params.get("message")) or ""):
            log.warning("%s", message)

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "This client cannot be asked")


def new_call(
    engine: Engine, origin: Origin, tool: str, arguments: Fields, run: Run, scope: Scope | None
) -> Call:
    data, limit = encode(arguments), engine.settings.max_message
    if len(data) > limit:
        raise UsageError(f"The call is larger than {limit} bytes (max_message)")
    params = {"name": tool, "arguments": Raw(data), RUN: run}
    call = Call(engine.backends[FUNCTION_SERVER], tool, params, origin)
    if scope is None:
        return call
    return structs.replace(call, conversation=scope.conversation, enclosing=scope.enclosing)


def takes_key(effect: Effect | None) -> bool:
    """A read is made afresh, and what a session once answered is never replayed."""
    return effect not in (Effect.READ, Effect.SESSION)


def digest_of(
    backend: Backend, scope: str, tool: str, arguments: Fields, defaults: Mapping[str, Any]
) -> str:
    """An argument at its default is left out, so that a new parameter changes no key."""
    policy = backend.policy(tool)
    named = {
        name: value
        for name, value in arguments.items()
        if name in (policy.identity or arguments)
        and name != policy.key_argument
        and not (name in defaults and canonical(value) == canonical(defaults[name]))
    }
    return backend.digest(encode([scope, backend.name, tool]) + canonical(named))


class CountedKey:
    """The next key of a conversation. It is given back unless its caller gets an answer."""

    def __init__(self, scope: Scope, digest: str) -> None:
        self.key, self._taken = conversations.free_key(digest, scope.taken), scope.taken
        self.outcome: Outcome | None = None

    def __enter__(self) -> Self:
        self._taken.add(self.key)
        return self

    def __exit__(self, *_: object) -> None:
        if self.outcome is None or not conversations.keeps_key(self.outcome.operation):
            self._taken.discard(self.key)


async def make_counted(
    engine: Engine, call: Call, arguments: Fields, defaults: Mapping[str, Any], scope: Scope | None
) -> Outcome:
    if scope is None or scope.name is None or not takes_key(call.policy.effect):
        return await make(engine, call)
    digest = digest_of(call.backend, scope.name, call.tool, arguments, defaults)
    with CountedKey(scope, digest) as counted:
        outcome = counted.outcome = await make(engine, structs.replace(call, key=counted.key))
    return outcome


async def make(engine: Engine, call: Call, timeout: float | None = None) -> Outcome:
    """Cancelling counts as a timeout. `timeout` brings a receipt once the function has run for
    that long, so that time spent waiting for a person or a lock does not count."""
    outcome = await _wait(engine, call, None, timeout)
    while timeout and outcome.code is Code.STILL_RUNNING and not engine.is_draining:
        operation = outcome.operation
        has_run_for = operation.time_at(engine.ledger.now()) - operation.updated_at
        left = timeout - has_run_for if operation.state is State.RUNNING else timeout
        if left <= 0 or operation.time_left(engine.ledger.now()) <= 0:
            break
        outcome = await _wait(engine, call, operation, left)
    return outcome


async def _wait(
    engine: Engine, call: Call, earlier: Operation | None, timeout: float | None
) -> Outcome:
    waiter = Waiter(engine.ledger, _Caller(call.origin), 0)
    waiter.answer_within(timeout)
    done: asyncio.Future[Outcome | Exception | None] = engine.loop.create_future()
    try:
        if earlier:
            outcome: Outcome | Exception | None = await engine.attend(earlier, waiter)
        else:
            engine.submit(call, waiter, lambda it: None if done.done() else done.set_result(it))
            outcome = await done
    except asyncio.CancelledError:
        waiter.leave(timed_out=True)
        raise
    if isinstance(outcome, Exception):
        raise outcome
    if outcome is None:
        kind = OutcomeUnknown if waiter.operation_id else NotRun
        raise kind("The gateway was closed before the answer came", operation=waiter.operation_id)
    if outcome.code is Code.INVALID_RESULT:
        waiter.missed()  # So that an equal call without a key is taken for its retry.
    waiter.delivered()
    return outcome
