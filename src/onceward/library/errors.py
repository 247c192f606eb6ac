"""Why there is no result. The class says whether anything may have happened."""

from typing import Any

from onceward.library.results import Result


class OncewardError(Exception):
    """`code` is Onceward's own, such as "DENIED". `operation` is the id of the call, if any."""

    def __init__(
        self, message: str, *, code: str | None = None, operation: str | None = None
    ) -> None:
        super().__init__(message)
        self.code, self.operation = code, operation


class UsageError(OncewardError):
    """The configuration or the request is wrong. Nothing was sent."""


class NotRun(OncewardError):
    """It certainly had no effect. The same key may be used to try again."""


class NotDone(NotRun):
    """For a tool's function to raise: it certainly had no effect, so the call may be made again."""


class ToolError(OncewardError):
    """The server answered with an error. The call may have had an effect all the same."""

    result: Result | None = None  # If it was a result with `isError`.
    error: dict[str, Any] | None = None  # If it was a JSON-RPC error.


class ResultLost(OncewardError):
    """The server answered, but its answer was invalid or is no longer stored."""


class OutcomeUnknown(OncewardError):
    """The write may or may not have happened."""
