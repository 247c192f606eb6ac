"""Where a run and its steps stand."""

from enum import StrEnum
from typing import Any

from msgspec import Struct

from onceward.ledger.runs.plan_runs import RunState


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
