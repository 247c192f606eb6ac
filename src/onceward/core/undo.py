"""Works out the call that takes a write back, from its tool's rules and what the ledger kept.

It never guesses: if anything that a rule reads is missing, the write cannot be undone.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

from onceward.core.expressions import Expression, ExpressionError, Template, fields_read
from onceward.core.operation import Operation
from onceward.core.policy import Check, Read, UndoRule, operation_fields
from onceward.core.text import MASK
from onceward.protocol.rawjson import encode


class CannotUndo(Exception):
    """The text says why."""


class Write(Struct, frozen=True):
    """One that succeeded. A part that the ledger does not have is None."""

    operation: Operation
    args: Mapping[str, Any] | None
    result: Any
    before: Mapping[str, Any] | None  # The result of each read, by the read's name.


class Requirement(Struct, frozen=True):
    """A rule's `require` with all that it reads, so that any node can check it."""

    tool: str
    arguments: Any  # A template's source.
    done: str
    variables: dict[str, Any]


class Compensation(Struct, frozen=True):
    tool: str  # On the write's own server.
    arguments: dict[str, Any]
    require: Requirement | None = None


def compensation(rules: Sequence[UndoRule], write: Write) -> Compensation | None:
    """None if the rule says that there is nothing to undo. Raises CannotUndo."""
    if not rules:
        raise CannotUndo("Its tool has no `undo` rule")
    if write.args is None:
        raise CannotUndo("Its arguments are no longer stored: they were dropped or erased")
    first_read = next((rule.before for rule in rules if rule.before), None)
    try:
        for rule in rules:
            seen = _variables(rule, rule.before or first_read, write)
            if rule.when is None or rule.when.holds(seen):
                return _render(rule, seen)
    except ExpressionError as fault:
        lost = "Its result is not stored, and its" if write.result is None else "Its"
        raise CannotUndo(f"{lost} `undo` rule cannot be evaluated: {fault}") from None
    raise CannotUndo("No `when` of its `undo` rule holds")


def _variables(rule: UndoRule, read: Read | None, write: Write) -> dict[str, Any]:
    facts = operation_fields(write.operation)
    seen = {"args": write.args, "result": write.result, "operation": facts}
    parts = list(rule.expressions())
    if write.operation.redacted and (name := next(_masked(parts, write.args or {}), None)):
        raise CannotUndo(f"Its `undo` rule reads {name}, which was redacted")
    if read and any("before" in part.names for part in parts):
        seen["before"] = before = (write.before or {}).get(read.name)
        if before is None:
            raise CannotUndo(
                "What `before` read is not stored. The rule may be newer than the call"
            )
        if before["isError"] and rule.when is None:  # An error's text would pass for the content.
            raise CannotUndo("Its `before` read failed, and its `undo` rule has no `when`")
    return seen


def _masked(parts: Sequence[Expression | Template], args: Mapping[str, Any]) -> Iterator[str]:
    for source in (source for part in parts for source in part.expressions):
        for name in fields_read(source, "args"):
            if name is None or MASK.encode() in encode(args.get(name)):
                yield f"`args.{name}`" if name else "`args`"


def _render(rule: UndoRule, seen: dict[str, Any]) -> Compensation | None:
    if rule.tool is None:
        return None
    if not isinstance(arguments := rule.arguments.render(seen), dict):
        raise ExpressionError("its arguments must come out as a mapping")
    require = _requirement(rule.require, {**seen, "undo": arguments}) if rule.require else None
    return Compensation(rule.tool, arguments, require)


def _requirement(check: Check, seen: dict[str, Any]) -> Requirement:
    check.arguments.render(seen)  # So that a fault shows before anything is undone.
    # In `done`, `result` is the read's own.
    names = check.arguments.names | (check.done.names - {"result"})
    variables = {name: seen[name] for name in sorted(names) if name in seen}
    return Requirement(check.tool, check.arguments.source, check.done.source, variables)
