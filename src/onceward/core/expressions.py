"""CEL expressions, and templates that hold them between `{{` and `}}`."""

from collections.abc import Mapping
from typing import Any

Variables = Mapping[str, Any]


class ExpressionError(Exception):
    """An expression that does not compile, or cannot be evaluated. The text names the cause."""


class Condition:
    """A CEL expression that must give true or false. Compiling it may raise ExpressionError."""

    def __init__(self, source: str) -> None:
        self.source = source

    def holds(self, variables: Variables) -> bool:
        """Raises ExpressionError if it cannot be evaluated, or gives anything but a boolean."""
        raise NotImplementedError


class Template:
    """A JSON value whose strings may hold `{{ … }}`. Compiling it may raise ExpressionError."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def render(self, variables: Variables) -> Any:
        """A string that is one expression keeps the value's JSON type. Raises ExpressionError."""
        raise NotImplementedError
