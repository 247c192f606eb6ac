"""A plan's source in YAML, JSON or a dict, and the line on which each fault stands."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from onceward.config.document import Document
from onceward.config.errors import ConfigError, Invalid, Place, dotted
from onceward.core.text import one_line


class PlanError(ConfigError):
    """A faulty plan or faulty inputs. Nothing was run."""

    def __init__(self, faults: Iterable[str]) -> None:
        self.faults = tuple(faults)  # One line each, with its place.
        super().__init__("\n".join(self.faults))


class PlanFile(Document):
    """Raises PlanError if it cannot be read. What it says is checked by `Plans`."""

    EXPECTED = "a plan, with a `name` and `steps`"

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any]) -> None:
        self._lines: dict[Place, int] = {}
        try:
            super().__init__(None if isinstance(source, Mapping) else Path(source))
        except ConfigError as fault:
            raise PlanError([str(fault)]) from None
        if isinstance(source, Mapping):
            self.data = dict(source)

    def places(self) -> Iterator[tuple[Place, int]]:
        return super().places() if self.is_json else iter(self._lines.items())

    def refusal(self, faults: Iterable[Invalid]) -> PlanError:
        lines = dict(self.places())
        for place, line in list(lines.items()):  # In JSON, a list's item begins at its first key.
            lines.setdefault(place[:-1], line)

        def line_of(fault: Invalid) -> int:
            outwards = (fault.place[:depth] for depth in range(len(fault.place), 0, -1))
            return next((lines[place] for place in outwards if place in lines), 0)

        def tell(fault: Invalid) -> str:
            text = one_line(": ".join(filter(None, (dotted(fault.place), fault.cause))), 1000)
            return str(self.error(text, line_of(fault))) if self.path else text

        return PlanError(map(tell, sorted(faults, key=line_of)))

    def _parse(self, suffix: str) -> dict[str, Any]:
        self.is_json = suffix in (".json", ".jsonc") or (
            suffix not in (".yaml", ".yml") and self._text.lstrip().startswith(("{", "//", "/*"))
        )
        if self.is_json:
            return self._parse_json()
        from onceward.config import plain_yaml

        try:
            data, self._lines = plain_yaml.load(self._text, "plan")
        except plain_yaml.Unreadable as fault:
            raise self.error(fault.cause, fault.line) from None
        if not isinstance(data, dict):
            raise self.error(f"expected {self.EXPECTED}", 1)
        return data
