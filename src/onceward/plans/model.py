"""A checked plan, and the reports on a run of it. Times are in seconds."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from msgspec import UNSET, Struct

from onceward.core.approvers import Approvers
from onceward.core.expressions import Condition, Template, fields_read
from onceward.ledger.runs.plan_runs import RunState

Expression = Condition | Template

NO_ARGUMENTS = Template({})


class Input(Struct, frozen=True):
    type: str | None = None
    description: str = ""
    default: Any = UNSET
    enum: tuple[Any, ...] | None = None
    secret: bool = False


class Undo(Struct, frozen=True):
    tool: str = ""
    arguments: Template = NO_ARGUMENTS
    when: Condition | None = None


class Step(Struct, frozen=True):
    id: str = ""
    tool: str = ""
    description: str = ""
    arguments: Template = NO_ARGUMENTS
    needs: tuple[str, ...] = ()
    when: Condition | None = None
    expect: Condition | None = None
    undo: Undo | None = None
    deadline: float | None = None
    approve: Condition | bool = False
    approvers: Approvers | None = None
    until: Condition | None = None
    every: float = 5.0

    def expressions(self) -> Iterator[tuple[tuple[str, ...], Expression]]:
        """Each with its place in the step."""
        for name in ("arguments", "when", "approve", "expect", "until"):
            if isinstance(value := getattr(self, name), Expression):
                yield (name,), value
        for name in ("arguments", "when") if self.undo else ():
            if value := getattr(self.undo, name):
                yield ("undo", name), value


class Plan(Struct, frozen=True):
    name: str = ""
    description: str = ""
    inputs: dict[str, Input] = {}
    locks: tuple[Template, ...] = ()
    steps: tuple[Step, ...] = ()


def fields(expression: Expression, variable: str) -> list[str | None]:
    """The fields of a variable that an expression reads, each once."""
    sources = expression.expressions if variable in expression.names else ()
    return list(dict.fromkeys(name for source in sources for name in fields_read(source, variable)))


class StepState(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    SKIPPED = "skipped"
    FAILED = "failed"
    ABORTED = "aborted"  # It had no effect.
    UNKNOWN = "unknown"
    UNDOING = "undoing"
    UNDONE = "undone"
    NOT_UNDONE = "not undone"


class StepReport(Struct, frozen=True):
    id: str
    tool: str
    needs: tuple[str, ...]
    state: StepState = StepState.PENDING
    detail: str = ""
    operation: str | None = None
    result: Any = None  # The tool's result, as plain data. None if none came or it has aged out.


class RunReport(Struct, frozen=True):
    id: str
    key: str | None
    name: str
    state: RunState
    detail: str  # Why it failed, and what it needs if it is paused.
    revision: int
    blocker: str | None  # The unknown operation that it is paused on.
    stuck: str | None  # The step whose failed undo it is paused on.
    created_at: float
    updated_at: float
    steps: tuple[StepReport, ...]
