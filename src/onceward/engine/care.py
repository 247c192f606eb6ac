"""What the engine adds to a call under the careful guard, or with `repeats = "confirm"`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Raw, structs

from onceward.core import holds
from onceward.core.operation import Operation
from onceward.core.policy import Policy
from onceward.core.text import masked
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


def take_call(call: Call, waiter: Waiter, policy: Policy) -> Call:
    """Drops a `key_argument`. A model may reuse a value, and the server would skip the write."""
    waiter.listener = call.listener
    arguments = members(call.arguments) if policy.key_argument else {}
    if arguments.pop(policy.key_argument or "", None) is None:
        return call
    return structs.replace(call, params={**call.params, "arguments": Raw(encode(arguments))})


def with_listener(operation: Operation, call: Call) -> Operation:
    """Marks a write as one under the careful guard."""
    listener, tool_use = call.listener, None
    meta = members(call.params.get("_meta"))
    for name in _TOOL_USE_IDS:
        if call.key is None and (given := string(meta.get(name))):
            place = call.origin.session, listener
            tool_use = call.backend.digest(encode([*place, given, operation.digest]))
    return structs.replace(operation, listener=listener, tool_use=tool_use)


def note_telling(engine: Engine, call: Call, waiter: Waiter, outcome: Outcome) -> None:
    """For an answer of Onceward's own, which may be news of a lost write or of a restart."""
    waiter.will_tell(outcome)
    if not waiter.has_left:
        engine.restarts.heard(call, outcome, engine.ledger.world.monotonic())


class CallCare:
    """Compares one call with earlier ones, for ledger/operations/holding.py."""

    def __init__(self, call: Call, route: Route, tool: Tool | None) -> None:
        self._call, self._policy = call, route.policy
        self._required = tool.required if tool else frozenset()
        self._arguments = members(call.arguments)
        self.confirms_repeats = route.policy.repeats == "confirm"
        names = (*self._arguments, *(tool.arguments if tool else ()))
        has_nonce = self._policy.key_argument is not None or any(map(self._is_nonce, names))
        self.may_vary = has_nonce or call.key is not None

    def _is_nonce(self, name: str) -> bool:
        if name == self._policy.key_argument:
            return True
        return name not in self._required and holds.is_nonce(name)

    def is_same(self, earlier: Operation, arguments: Raw | None) -> bool:
        """By its digest, since its stored arguments may be redacted."""
        own = self._arguments
        if arguments is not None:
            own = {name: it for name, it in own.items() if not self._is_nonce(name)}
            own |= {name: it for name, it in members(arguments).items() if self._is_nonce(name)}
        if (identity := self._policy.identity) is not None:
            own = {name: it for name, it in own.items() if name in identity}
        return describe.digest_on(earlier.server_fingerprint, self._call, own) == earlier.dedup_key

    def mask_arguments(self, arguments: Raw) -> Fields:
        """By today's settings too, which may redact more than when they were stored."""
        as_earlier = structs.replace(self._call, params={"arguments": arguments})
        return members(Raw(describe.arguments_to_store(as_earlier)[0]))

    def mask_text(self, text: str) -> str:
        """A server's answer may repeat an argument that is redacted."""
        hidden = sorted(self._redacted(self._arguments, False), key=len, reverse=True)
        return masked(text, [*self._call.backend.settings.secrets, *filter(None, hidden)])

    def _redacted(self, value: Any, is_hidden: bool) -> Iterator[str]:
        if (fields := as_object(value)) is not None:
            for name, inner in fields.items():
                yield from self._redacted(inner, is_hidden or name in self._policy.redact)
        elif elements := items(value):
            for inner in elements:
                yield from self._redacted(inner, is_hidden)
        elif is_hidden:
            yield string(value) or encode(value).decode()
