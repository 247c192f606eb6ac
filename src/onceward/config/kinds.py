"""The shapes that a setting can have, and the reader that checks a document against them."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from onceward.config.errors import Invalid, Place, nearest
from onceward.core.expressions import Computed, ExpressionError

_VARIABLE = r"\$(\$?)\{(?:(env|input|file):(?!-))?([A-Za-z_][\w]*|(?<=:)[^}]+)(?::-([^}]*))?\}"


class Value(Struct, frozen=True):
    """`parse` raises ValueError, with the cause or with no text if `expected` says it all."""

    expected: str
    json_schema: Mapping[str, Any]
    parse: Callable[[Any], Any]
    # Set where a program may give a function for an expression. It makes the setting of that.
    computed: Callable[[Computed], Any] | None = None


class ListOf(Struct, frozen=True):
    item: "Kind"
    or_one: bool = False  # One item may stand for a list of one.


class MapOf(Struct, frozen=True):
    key: Value
    value: "Kind"


class Setting(Struct, frozen=True):
    kind: "Kind"
    about: str
    required: bool = False


class Table(Struct, frozen=True):
    settings: Mapping[str, Setting]
    build: Callable[..., Any] = dict


class Either(Struct, frozen=True):
    """`nested` reads a list or a table, and `plain` anything else."""

    plain: Value
    nested: ListOf | Table


Kind = Value | ListOf | MapOf | Table | Either


class Reader:
    """Turns plain data into typed values. Raises Invalid."""

    def __init__(self) -> None:
        self.substituted: set[str] = set()  # What it took from the environment.

    def read(self, kind: Kind, value: Any, place: Place) -> Any:
        match kind:
            case Value():
                return parse(kind, self._expand(value, place), place)
            case Either():
                chosen = kind.nested if isinstance(value, list | dict) else kind.plain
                return self.read(chosen, value, place)
            case ListOf():
                if isinstance(value, list):
                    return tuple(self.read(kind.item, v, (*place, i)) for i, v in enumerate(value))
                if kind.or_one:
                    return (self.read(kind.item, value, place),)
                raise Invalid(place, 'expected a list, such as ["a", "b"]')
            case MapOf():
                return {
                    parse(kind.key, key, (*place, key)): self.read(kind.value, item, (*place, key))
                    for key, item in table(value, place).items()
                }
            case Table():
                return self._read_table(kind, table(value, place), place)

    def _read_table(self, kind: Table, given: dict[str, Any], place: Place) -> Any:
        fields = {}
        for name, value in given.items():
            if name not in kind.settings:
                hint = f"the nearest valid name here is `{nearest(name, kind.settings)}`"
                raise Invalid((*place, name), f"unknown setting; {hint}")
            fields[name] = self.read(kind.settings[name].kind, value, (*place, name))
        for name, setting in kind.settings.items():
            if setting.required and name not in given:
                raise Invalid(place, f"`{name}` is missing")
        try:
            return kind.build(**fields)
        except ValueError as error:  # The settings do not go together.
            raise Invalid(place, str(error)) from None

    def _expand(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._expand(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expand(item, (*place, i)) for i, item in enumerate(value)]
        if isinstance(value, str) and "${" in value:
            return re.sub(_VARIABLE, lambda found: self._substitute(found, place), value)
        return value

    def _substitute(self, found: re.Match[str], place: Place) -> str:
        escaped, source, name, default = found.groups()
        if escaped:
            return found[0][1:]
        if source not in (None, "env") or not name.isidentifier():
            raise Invalid(place, f"only its own client can fill in ${{{source}:…}}; use ${{VAR}}")
        value = os.environ.get(name)
        if not value and default is not None:
            return default
        if value is None:
            raise Invalid(place, f"the environment variable {name} is not set")
        self.substituted.add(value)
        return value


def parse(kind: Value, value: Any, place: Place) -> Any:
    try:
        if kind.computed and isinstance(value, Computed):
            return kind.computed(value)
        return kind.parse(value)
    except (ValueError, ExpressionError) as error:
        raise Invalid(place, str(error) or f"expected {kind.expected}") from None


def table(value: Any, place: Place) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Invalid(place, "expected a table" + (", not a list" if type(value) is list else ""))
    return value
