"""The rules that govern one tool. Times are in seconds."""

import json
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from onceward.core.approvers import Approvers
from onceward.core.budgets import Budget
from onceward.core.expressions import Condition, Expression, Template
from onceward.core.operation import Effect, Operation
from onceward.core.text import timestamp

OPERATION_FIELDS = ("id", "key", "created_at")  # What a rule sees of `operation`.


def operation_fields(operation: Operation) -> dict[str, str | None]:
    facts = operation.id, operation.key, timestamp(operation.created_at)
    return dict(zip(OPERATION_FIELDS, facts, strict=True))


class Check(Struct, frozen=True):
    """A read tool and a condition on its result: a reconcile rule or a precondition."""

    tool: str
    arguments: Template
    done: Condition
    settle: float | None = None
    result: Expression | None = None  # Gives the lost write's result.


class Read(Struct, frozen=True):
    tool: str
    arguments: Template = Template({})

    @property
    def name(self) -> str:
        """Its result is stored under this, so that a changed rule cannot take it for its own."""
        return f"{self.tool} {json.dumps(self.arguments.source, sort_keys=True)}"


class UndoRule(Struct, frozen=True):
    tool: str | None = None  # None says that there is nothing to undo.
    arguments: Template = Template({})
    when: Condition | None = None
    before: Read | None = None
    require: Check | None = None

    def __post_init__(self) -> None:
        if self.tool is None and (self.when is None or self.arguments.source or self.require):
            raise ValueError("`tool` is missing")

    def expressions(self) -> Iterator[Expression | Template]:
        check = (self.require.arguments, self.require.done) if self.require else ()
        return filter(None, (self.when, self.arguments, *check))


class Rule(Struct, frozen=True):
    """Picks out calls for `allow` or `deny`. Every part that is given must match."""

    tool: str = "*"
    effect: Effect | None = None
    when: Condition | None = None
    principal: str = "*"
    scope: str | None = None


class Rate(Struct, frozen=True):
    calls: int
    per: float


class CallerRate(Struct, frozen=True):
    """A rate limit that applies to each matching principal separately."""

    rate: Rate
    principal: str = "*"
    scope: str | None = None


class Limits(Struct, frozen=True):
    max_running: int | None = None
    max_queued: int | None = None
    rate: Rate | None = None
    caller_rate: tuple[CallerRate, ...] | None = None  # The first that matches applies.


class Policy(Struct, frozen=True):
    effect: Effect | None = None  # None leaves it to the tool's hints.
    retries: int = 2
    deadline: float = 3600.0
    on_abandon: Literal["finish", "cancel"] = "finish"
    on_stuck: Literal["leave", "restart"] = "leave"
    identity: tuple[str, ...] | None = None
    guard: Literal["auto", "exact", "careful"] = "auto"
    repeats: Literal["run", "confirm"] = "run"
    require_key: bool = False
    key_argument: str | None = None
    knows_operations: bool = False  # The server deduplicates by the operation's id.
    not_done_when: Condition | None = None
    unknown_when: Condition | None = None
    validate: bool = False
    redact: tuple[str, ...] = ()
    locks: tuple[Template, ...] | None = None  # None infers them from path arguments.
    reconcile: Check | None = None
    require: Check | None = None
    undo: tuple[UndoRule, ...] = ()  # The first whose `when` holds applies.
    approve: Condition | bool = False
    approvers: Approvers | None = None
    budget: tuple[Budget, ...] = ()
    allow: tuple[tuple[Rule, ...], ...] = ()  # A call must match a rule of every list.
    deny: tuple[Rule, ...] = ()  # One match refuses it.
    limits: Limits = Limits()  # This tool's own, beside its server's.

    @property
    def reads_before(self) -> list[Read]:
        return list({rule.before.name: rule.before for rule in self.undo if rule.before}.values())

    def deduplicates(self, write: Operation) -> bool:
        """Whether the server takes a second attempt for the first. Both must name one argument."""
        has_key = self.key_argument is not None and self.key_argument == write.key_argument
        return (has_key or self.knows_operations) and not write.is_session
