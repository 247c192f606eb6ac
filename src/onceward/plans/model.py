"""A plan that has been checked. Times are in seconds."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET, Struct

from onceward.core.expressions import Condition, Template, fields_read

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
