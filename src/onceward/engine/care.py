"""What the engine adds to a call under the careful guard, or with `repeats = "confirm"`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

from msgspec import Raw, structs

from onceward.core import holds
from onceward.core.operation import Code, Operation
from onceward.core.policy import Policy
from onceward.core.repeats import PARALLEL_BATCH
from onceward.core.text import MASK, masked
from onceward.engine import describe
from onceward.engine.call import Call, Outcome
from onceward.engine.waiter import Waiter
from onceward.protocol.rawjson import Fields, as_object, encode, items, members, string
from onceward.upstream.catalog import Tool

if TYPE_CHECKING:
    from onceward.engine.engine import Engine
    from onceward.engine.servers import Route

# Where clients put the id that the model gave a call: Claude Code's name, and Codex's.
_TOOL_USE_IDS = ("claudecode/toolUseId", "callId")


def take_call(engine: Engine, call: Call, waiter: Waiter, policy: Policy) -> Call:
    """Drops a `key_argument`. A model may reuse a value, and the server would skip the write."""
    waiter.listener = call.listener
    if (habits := call.origin.habits) and habits.stops_in_silence:
        _note_silent_stops(engine, waiter)
    arguments = members(call.arguments) if policy.key_argument else {}
    if arguments.pop(policy.key_argument or "", None) is None:
        return call
    return structs.replace(call, params={**call.params, "arguments": Raw(encode(arguments))})


def _note_silent_stops(engine: Engine, newcomer: Waiter) -> None:
    """A model waits for all the calls of one turn. So a later call shows that it was stopped, and
    will not hear the answers that are still open. They are written out all the same."""
    session = newcomer.caller.origin.session
    for other in engine.waiters if session else ():
        is_earlier = other.arrived_at < newcomer.arrived_at - PARALLEL_BATCH
        if is_earlier and other.caller.origin.session == session:
            other.go_away()


def note_telling(engine: Engine, call: Call, waiter: Waiter, outcome: Outcome) -> None:
    """For an answer of Onceward's own, which may be news of a lost write or of a restart."""
    waiter.will_tell(outcome)
    if waiter.has_left:
        return
    now, operation = engine.ledger.world.monotonic(), outcome.operation
    engine.restarts.heard(call, outcome, now)
    is_receipt = outcome.code is Code.STILL_RUNNING and not waiter.takes_task
    if is_receipt and waiter.listener and not operation.is_write and call.key is None:
        engine.slow_reads.remember(waiter.listener, operation, now + engine.settings.repeat_window)


class CallCare:
    """Compares one call with earlier ones, for ledger/operations/holding.py."""

    def __init__(self, call: Call, route: Route, tool: Tool | None) -> None:
        self._call, self._policy = call, route.policy
        self.confirms_repeats, self.history = route.policy.repeats == "confirm", call.history
        arguments, identity = members(call.arguments), route.policy.identity
        if identity is None:
            # One that the tool requires is part of what the call means, whatever its name.
            nonces = set(filter(holds.is_nonce, arguments)) - (tool.required if tool else set())
            self._bare = {name: it for name, it in arguments.items() if name not in nonces}
        else:
            self._bare = {name: it for name, it in arguments.items() if name in identity}
        self._has_nonce = identity is None and len(self._bare) < len(arguments)

    def under_guard(self, operation: Operation) -> Operation:
        """The call's operation, with what only the careful guard records."""
        call, tool_use, bare_key = self._call, None, None
        meta = members(call.params.get("_meta"))
        for name in _TOOL_USE_IDS:
            if call.key is None and (given := string(meta.get(name))):
                place = call.origin.session, call.listener
                tool_use = call.backend.digest(encode([*place, given, operation.digest]))
        if self._has_nonce:
            bare_key = describe.digest_on(operation.server_fingerprint, call, self._bare)
        return structs.replace(
            operation, listener=call.listener, tool_use=tool_use, bare_key=bare_key
        )

    def is_like(self, earlier: Operation) -> bool:
        """By its digest, since its stored arguments may be redacted."""
        digest = describe.digest_on(earlier.server_fingerprint, self._call, self._bare)
        return digest == holds.bare_key(earlier)

    def mask_arguments(self, arguments: Raw) -> Fields:
        """By today's settings too, which may redact more than when they were stored."""
        as_earlier = structs.replace(self._call, params={"arguments": arguments})
        return members(Raw(describe.arguments_to_store(as_earlier)[0]))

    def mask_answer(self, text: str, earlier: Operation, arguments: Raw | None) -> str | None:
        """A server's answer may repeat an argument that is redacted.

        The ledger does not have those values. They are known only if this call has the same ones,
        which the earlier call's digest shows.
        """
        hidden: list[str] = []
        if earlier.redacted or self._policy.redact:
            whole = members(self._unmasked(arguments, self._call.arguments, hidden))
            if describe.digest_on(earlier.server_fingerprint, self._call, whole) != earlier.digest:
                return None
        return _masked(text, self._call, hidden)

    def _unmasked(self, stored: Any, own: Any, hidden: list[str]) -> Any:
        """Fills the masks in `stored` from `own`, and adds each redacted value to `hidden`."""
        if own is not None and string(stored) == MASK:
            hidden.extend(_texts_in(own))
            return own
        if (fields := as_object(stored)) is not None:
            for name in fields.keys() & self._policy.redact:  # The setting may be a newer one.
                hidden.extend(text for text in _texts_in(fields[name]) if text != MASK)
            others = members(own)
            return {n: self._unmasked(it, others.get(n), hidden) for n, it in fields.items()}
        pairs = zip(items(stored), chain(items(own), repeat(None)), strict=False)
        return [self._unmasked(it, other, hidden) for it, other in pairs] or stored


def without_secrets(text: str, call: Call) -> str | None:
    """A server's words may repeat a redacted argument. None if this node does not have those."""
    if not call.is_whole:
        return None
    hidden = _redacted_in(call.arguments, call.policy.redact) if call.policy.redact else ()
    return _masked(text, call, hidden)


def _masked(text: str, call: Call, hidden: Iterable[str]) -> str:
    secrets = sorted({*call.backend.settings.secrets, *hidden} - {""}, key=len)
    return masked(text, reversed(secrets))


def _redacted_in(value: Any, names: tuple[str, ...]) -> Iterator[str]:
    for name, inner in members(value).items():
        yield from _texts_in(inner) if name in names else _redacted_in(inner, names)
    for item in items(value):
        yield from _redacted_in(item, names)


def _texts_in(value: Any) -> Iterator[str]:
    """Each string or number in it, as a server might repeat it: plainly, or inside JSON."""
    if inner := list(members(value).values()) or items(value):
        yield from chain.from_iterable(map(_texts_in, inner))
    elif (text := string(value)) is not None:
        yield from (text, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1])
    else:
        yield encode(value).decode()
