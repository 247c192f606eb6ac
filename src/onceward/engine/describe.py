"""Turns a call into the operation that records it: its digests, its locks and its arguments."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct, structs

from onceward.core import budgets
from onceward.core.budgets import Claim
from onceward.core.expressions import ExpressionError
from onceward.core.operation import (
    AWAITED,
    QUEUED,
    READ,
    SESSION,
    Code,
    Delivery,
    Effect,
    Lock,
    Operation,
)
from onceward.core.text import MASK, one_line
from onceward.engine import paths
from onceward.engine.call import NO_ARGUMENTS, Abort, Call
from onceward.ledger import Ledger
from onceward.protocol.rawjson import (
    Abridged,
    Fields,
    as_object,
    canonical,
    encode,
    items,
    members,
    string,
)
from onceward.upstream.catalog import Tool

if TYPE_CHECKING:
    from onceward.engine.servers import Route

ABRIDGED = "e-"  # Starts the digest of a form in which long runs of zeros are not spelt out.


class Description(Struct, frozen=True):
    """All that the ledger is told of a call's arguments."""

    digest: str  # Of the principal, the server, the tool and all the arguments.
    dedup_key: str  # The same, of only the arguments that `identity` names.
    is_abridged: bool
    arguments: bytes
    redacted: bool
    locks: tuple[Lock, ...] = ()
    fault: Abort | None = None  # Why its locks cannot be named. To run without would break order.


def describe(call: Call, route: Route, *, in_full: bool = False) -> Description:
    """`in_full` spells out every number for the digests, as format 1 did. That can be slow."""
    policy, arguments = route.policy, call.params.get("arguments", NO_ARGUMENTS)
    form = canonical(arguments)
    digest = dedup_key = _digest(route.hasher, form, in_full)
    if policy.identity is not None:
        named = {name: it for name, it in members(arguments).items() if name in policy.identity}
        dedup_key = _digest(route.hasher, canonical(named), in_full)
    if policy.redact or type(arguments) is not Raw:
        stored, redacted = arguments_to_store(call)
    else:
        stored, redacted = bytes(arguments), False
    locks: tuple[Lock, ...] = ()
    fault = None
    if call.locks or policy.locks or (policy.locks is None and paths.MENTION.search(form)):
        try:
            locks = _locks_of(call, route, redacted=redacted)
        except Abort as abort:
            fault = Abort(abort.code, abort.reason)  # A traceback would keep the call in memory.
    return Description(digest, dedup_key, type(form) is Abridged, stored, redacted, locks, fault)


def digest_on(fingerprint: str, call: Call, arguments: Fields) -> str:
    """The digest that a call with these arguments would have on the server of that fingerprint."""
    hasher = call.backend.call_hasher(call.origin.principal, fingerprint, call.tool)
    return _digest(hasher, canonical(arguments), False)


def _digest(start: hashlib.blake2b, form: bytes, in_full: bool) -> str:
    hasher = start.copy()
    if type(form) is Abridged and in_full:
        for piece in form.in_full():
            hasher.update(piece)
        return hasher.hexdigest()
    hasher.update(form)
    return ABRIDGED + hasher.hexdigest() if type(form) is Abridged else hasher.hexdigest()


def new_operation(
    call: Call,
    route: Route,
    description: Description,
    tool: Tool | None,
    ledger: Ledger,
    time_left: float,
    keep_for: float,
) -> Operation:
    """Queued, and not yet in the ledger."""
    effect = route.policy.effect or (
        tool.hint if tool and route.settings.trust_hints else Effect.WRITE
    )
    operation_id, now = ledger.world.uuid(), ledger.now()
    caller, backend = call.origin.caller, call.backend
    created_at = updated_at = now.wall
    deadline_at, definition = created_at + time_left, tool.definition if tool else None
    operation = Operation(  # By position where that is clear, since so many keywords are slow.
        operation_id,
        caller.principal,
        backend.name,
        backend.fingerprint,
        route.printable_tool,
        call.key,
        call.source,
        description.digest,
        description.dedup_key,
        description.redacted,
        created_at,
        keep_for,
        effect,
        route.policy.key_argument,
        definition,
        description.locks,
        call.after,
        deadline_at,
        QUEUED,
        updated_at,
        owner=ledger.node,
        fencing_token=operation_id[-12:],
        delivery=Delivery.DONE if effect is READ else AWAITED,
        delivery_node=ledger.node,
        parent=call.parent.id if call.parent else None,
        scopes=caller.scope_text if caller.scopes else "",
        clock=now.clock,
        clock_offset=now.wall - now.uptime,
        conversation=call.conversation,
        credentials=backend.credentials,
    )
    if route.policy.approvers is not None or call.parent:
        undoes = call.parent.undoes if call.parent else None
        operation = structs.replace(operation, approvers=call.approvers, undoes=undoes)
    if effect is SESSION:
        return structs.replace(operation, effect=Effect.WRITE, is_session=True)
    return operation


def claims_of(call: Call, operation: Operation) -> tuple[Claim, ...]:
    """What a call would spend. A read counts only if the budget names it. Raises Abort."""
    claims: dict[str, Claim] = {}
    variables = {**call.variables, "principal": operation.principal}
    for budget in call.policy.budget:
        if not (operation.is_write or budget.tools == call.tool):
            continue
        try:
            amount = budgets.amount_of(budget, variables)
            by = budget.by.evaluate(variables) if budget.by else None
        except (ValueError, ExpressionError) as fault:
            raise Abort(Code.INVALID_ARGUMENTS, f"Its budget cannot be charged: {fault}") from None
        # Not its limit, so that a new one applies to what is already spent.
        sources = [getattr(each, "source", None) for each in (budget.amount, budget.by)]
        named = encode([operation.server, budget.tools, budget.per, *sources])
        label = None
        if budget.by:
            whose = string(by) or canonical(by).decode()  # A model may write an id as 7 or as "7".
            named += encode(whose)
            label = MASK if operation.redacted else one_line(whose, 200)
        account = call.backend.digest(named)
        if account not in claims or budget.limit < claims[account].budget.limit:
            claims[account] = Claim(account, budget, label, amount)
    return tuple(claims.values())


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


def _locks_of(call: Call, route: Route, *, redacted: bool) -> tuple[Lock, ...]:
    policy = route.policy
    wanted = [(f"lock {name}", name, True) for name in call.locks]
    if policy.locks is None:
        for argument, name, path in paths.inferred(call.backend, members(call.arguments)):
            wanted.append((name, MASK if argument in policy.redact else path, False))
    for template in policy.locks or ():
        try:
            rendered = template.render(call.variables)
        except ExpressionError as fault:
            reason = f"Its lock {template.source!r} cannot be named: {fault}"
            raise Abort(Code.INVALID_ARGUMENTS, reason) from None
        for part in rendered if isinstance(rendered, list) else [rendered]:
            name = part if isinstance(part, str) else canonical(part).decode()
            wanted.append((f"lock {name}", template.source if redacted else name, True))
    locks = {}
    for name, label, is_declared in wanted:
        digest = call.backend.digest(encode(name))
        if (holder := call.parent or call.enclosing) and digest in holder.locks:
            digest += f"/{holder.id}"  # That one holds the lock, so its own calls queue apart.
        locks[digest] = Lock(digest, one_line(label, 200), is_declared)
    return tuple(locks.values())
