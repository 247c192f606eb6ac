"""A model's work towards one goal: its states, and its turns with each call beside its result."""

from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct


class AgentState(StrEnum):
    IDLE = "idle"  # No node is at work on it, and nothing is wrong.
    RUNNING = "running"  # The model is being asked.
    WAITING = "waiting"  # For a call's result.
    PAUSED = "paused"  # On an error, a limit or an unknown outcome.
    FINISHED = "finished"


AT_WORK = frozenset({AgentState.RUNNING, AgentState.WAITING})
NEXT_STATES = {
    AgentState.IDLE: {*AT_WORK, AgentState.PAUSED},
    AgentState.RUNNING: set(AgentState),
    AgentState.WAITING: set(AgentState) - {AgentState.FINISHED},
    AgentState.PAUSED: {*AT_WORK, AgentState.PAUSED},
    AgentState.FINISHED: set(),
}


@dataclass(frozen=True)
class ToolCall:
    """A call as a model made it. One that is recorded with a `result` is never sent."""

    id: str
    tool: str
    arguments: str  # JSON text.
    result: str | None = None
    is_error: bool = False


@dataclass(frozen=True)
class Turn:
    """What a model said. A turn without calls is its final answer."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    tokens: int = 0  # Of the request and the response together.
    memo: str = ""  # Kept as it is, for what a provider wants back, such as signed reasoning.


class AgentRun(Struct, frozen=True):
    id: str
    principal: str
    key: str | None
    goal: str
    created_at: float
    keep_for: float
    state: AgentState
    updated_at: float
    detail: str = ""  # Why it is paused.
    owner: str | None = None
    seconds: float = 0.0  # At work, over all its resumptions.
    options: str | None = None  # The model and the limits. None if a program has its own loop.


class Due(Struct, frozen=True):
    """A stored call that has no result yet. Turns and calls count from 1."""

    turn: int
    number: int
    tool: str
    arguments: str
    redacted: bool  # The stored arguments are not all that the model gave.
    stored_at: float


def reference(turn: int, number: int) -> str:
    return f"{turn}.{number}"


def call_key(run_id: str, turn: int, number: int) -> str:
    """A call's idempotency key, made from its position, since a model's own ids may repeat."""
    return f"agent/{run_id}/{reference(turn, number)}"
