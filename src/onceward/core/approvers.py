"""Who may see a call, and who may decide about it.

An operation carries its approvers, so that any node judges alike, with or without a configuration.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from onceward.core.callers import Caller
from onceward.core.operation import Operation


class Approver(Struct, frozen=True, omit_defaults=True):
    principal: str = "*"  # A glob.
    scope: str | None = None


Approvers = tuple[Approver, ...]


def as_stored(*lists: Approvers | None) -> str | None:
    """A decider must be on every list, so a plan's step cannot widen its tool's."""
    given = [each for each in lists if each is not None]
    return msgspec.json.encode(given).decode() if given else None


def lists_of(operation: Operation) -> Sequence[Approvers]:
    return msgspec.json.decode(operation.approvers or "[]", type=list[Approvers])


def renewed(operation: Operation, configured: Approvers | None) -> str | None:
    """What an undecided call is to store, under its tool's new settings.

    A node without approvers must not open a call to its own caller. And only its run knows which
    list of a plan's step is the step's own, so a step keeps them all.
    """
    if configured is None:
        return operation.approvers
    kept = lists_of(operation) if operation.parent else ()
    return as_stored(*dict.fromkeys([configured, *kept]))


def is_approver(caller: Caller, operation: Operation) -> bool:
    return operation.approvers is not None and all(
        any(caller.matches(each.principal, each.scope) for each in listed)
        for listed in lists_of(operation)
    )


def may_see(caller: Caller, operation: Operation) -> bool:
    return caller.sees(operation.principal) or is_approver(caller, operation)


def refusal(caller: Caller, operation: Operation) -> str | None:
    """Why a caller who sees a call may not approve, deny or settle it. None if they may."""
    if caller.has_ledger or operation.approvers is None:
        return None
    if caller.principal == operation.principal:
        return "This tool has approvers, so nobody decides their own call to it"
    if caller.is_operator or is_approver(caller, operation):
        return None
    return "Only this tool's approvers decide its calls"
