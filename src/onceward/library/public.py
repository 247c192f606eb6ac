"""Everything that `onceward` exports of the library."""

from onceward.core.agent_run import ToolCall, Turn
from onceward.library.blocking import BlockingContext, BlockingGateway
from onceward.library.context import Context
from onceward.library.errors import (
    NotDone,
    NotRun,
    OncewardError,
    OutcomeUnknown,
    ResultLost,
    ToolError,
    UsageError,
)
from onceward.library.functions.running import CurrentOperation, current_operation
from onceward.library.gateway import Gateway, PlanFailed, PlanResult, UndoResult
from onceward.library.prompt import Prompt
from onceward.library.results import Result, Tool

__all__ = [
    "BlockingContext",
    "BlockingGateway",
    "Context",
    "CurrentOperation",
    "Gateway",
    "NotDone",
    "NotRun",
    "OncewardError",
    "OutcomeUnknown",
    "PlanFailed",
    "PlanResult",
    "Prompt",
    "Result",
    "ResultLost",
    "Tool",
    "ToolCall",
    "ToolError",
    "Turn",
    "UndoResult",
    "UsageError",
    "current_operation",
]
