"""Turns a call into the operation that records it."""

from collections.abc import Collection
from typing import Any

from onceward.core.expressions import ExpressionError
from onceward.core.operation import Code, Delivery, Effect, Lock, Operation, State
from onceward.core.text import MASK, one_line, printable
from onceward.engine import paths
from onceward.engine.call import Abort, Call
from onceward.ledger import Ledger
from onceward.protocol.rawjson import Abridged, as_object, canonical, encode, items, members
from onceward.upstream.catalog import Tool

ABRIDGED = "e-"  # Starts the digest of an abridged form.


def digests(call: Call, *, in_full: bool = False) -> tuple[str, str]:
    """Of the whole call, and of the part that makes two calls the same."""
    scope = encode([call.origin.principal, call.backend.fingerprint, call.tool])
    whole = _digest(call, scope, canonical(call.arguments), in_full)
    if (identity := call.policy.identity) is None:
        return whole, whole
    part = {name: value for name, value in members(call.arguments).items() if name in identity}
    return whole, _digest(call, scope, canonical(part), in_full)


def _digest(call: Call, scope: bytes, form: bytes, in_full: bool) -> str:
    if type(form) is not Abridged:
        return call.backend.digest(scope + form)
    if in_full:
        return call.backend.digest(scope, form.in_full())
    return ABRIDGED + call.backend.digest(scope + form)


def describe(
    call: Call,
    tool: Tool | None,
    locks: tuple[Lock, ...],
    ledger: Ledger,
    *,
    redacted: bool,
    time_left: float,
    keep_for: float,
    known_digests: tuple[str, str] | None = None,
) -> Operation:
    digest, dedup_key = known_digests or digests(call)
    effect = call.backend.effect(call.tool, tool)
    operation_id, now = ledger.world.uuid(), ledger.now()
    return Operation(
        id=operation_id,
        principal=call.origin.principal,
        server=call.backend.name,
        server_fingerprint=call.backend.fingerprint,
        tool=printable(call.tool),
        key=call.key,
        source=call.source,
        digest=digest,
        dedup_key=dedup_key,
        redacted=redacted,
        created_at=now.wall,
        keep_for=keep_for,
        effect=effect,
        scopes=call.origin.caller.scope_text,
        key_argument=call.policy.key_argument,
        definition=tool.definition if tool else None,
        locks=locks,
        after=call.after,
        deadline_at=now.wall + time_left,
        state=State.QUEUED,
        updated_at=now.wall,
        owner=ledger.node,
        fencing_token=operation_id[-12:],
        delivery=Delivery.DONE if effect is Effect.READ else Delivery.AWAITED,
        delivery_node=ledger.node,
        parent=call.parent.id if call.parent else None,
        clock=now.clock,
        clock_offset=now.wall - now.uptime,
    )


def arguments_to_store(call: Call) -> tuple[bytes, bool]:
    """The arguments as the ledger may hold them, and whether any was redacted."""
    hidden: set[str] = set()
    stored = _redact(call.arguments, call.policy.redact, hidden) if call.policy.redact else None
    return encode(stored if hidden else call.arguments), bool(hidden)


def _redact(value: Any, names: Collection[str], hidden: set[str]) -> Any:
    """Adds to `hidden` each of `names` that it finds."""
    if (fields := as_object(value)) is not None:
        hidden.update(fields.keys() & names)
        return {n: MASK if n in names else _redact(v, names, hidden) for n, v in fields.items()}
    return [_redact(item, names, hidden) for item in items(value)] or value


def locks_of(call: Call, *, redacted: bool) -> tuple[Lock, ...]:
    """Raises Stop if a lock cannot be named: running without it would break the order."""
    policy, locks = call.policy, {}

    def add(name: str, label: str, *, declared: bool) -> None:
        digest = call.backend.digest(encode(name))
        if call.parent and digest in call.parent.locks:
            digest += f"/{call.parent.id}"  # Its run holds the lock, so its steps queue apart.
        locks[digest] = Lock(digest, one_line(label, 200), declared)

    for name in call.locks:
        add(f"lock {name}", name, declared=True)
    if policy.locks is None:
        for argument, name, path in paths.inferred(call.backend, members(call.arguments)):
            add(name, MASK if argument in policy.redact else path, declared=False)
    for template in policy.locks or ():
        try:
            rendered = template.render(call.variables)
        except ExpressionError as fault:
            reason = f"Its lock {template.source!r} cannot be named: {fault}"
            raise Abort(Code.INVALID_ARGUMENTS, reason) from None
        for part in rendered if isinstance(rendered, list) else [rendered]:
            name = part if isinstance(part, str) else canonical(part).decode()
            add(f"lock {name}", template.source if redacted else name, declared=True)
    return tuple(locks.values())
