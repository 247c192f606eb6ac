"""A checked plan, and the reports on a run of it. Times are in seconds."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from msgspec import UNSET, Struct

from onceward.core.approvers import Approvers
from onceward.core.expressions import Condition, Template, fields_read
from onceward.ledger.reports.attention import Item
from onceward.ledger.runs.plan_runs import RunState

Expression = Condition | Template

ITEM_NAMES = ("item", "index")  # What a step with `for_each` also sees.

NO_ARGUMENTS = Template({})


class Input(Struct, frozen=True):
    type: str | None = None
    description: str = ""
    default: Any = UNSET
    enum: tuple[Any, ...] | None = None
    secret: bool = False


class Undo(Struct, frozen=True):
    """Without a tool, it stands for the `undo` rule of the step's own tool."""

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
    for_each: Template | None = None
    sleep: float | None = None
    # A run makes a step of each item. Its id is that of its group, a dot and its index.
    group: str | None = None
    index: int = 0
    item: list[Any] = []  # The item alone, or nothing if it is not known.

    def expressions(self) -> Iterator[tuple[tuple[str, ...], Expression]]:
        """Each with its place in the step."""
        for name in ("arguments", "when", "approve", "expect", "until", "for_each"):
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

    @property
    def needs_format_2(self) -> bool:
        own_rule = Undo()
        return any(it.for_each or it.sleep or it.undo == own_rule for it in self.steps)


def group_of(step_id: str) -> str:
    return step_id.partition(".")[0]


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
    UNDO_UNKNOWN = "undo unknown"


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
    culprit: str | None = None  # The step whose failure stopped it.
    is_stopped: bool = False
    need: Item | None = None  # What it needs of a person now.

    @property
    def standing(self) -> str:
        """Its state as a person is told it, by the console and the commands alike."""
        return self.need.need.standing if self.need else self.state

    def standing_of(self, step: StepReport) -> str:
        return "not run" if self.is_stopped and step.state is StepState.PENDING else step.state
