"""A client's file in JSON, TOML or YAML: its exact text, and the data that it holds."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from onceward.config.document import Document, encoding_of
from onceward.config.errors import Place

Syntax = Literal["json", "toml", "yaml"]


class Source(Document):
    """Raises ConfigError, with the line and the cause, if the file does not parse."""

    EXPECTED = "a table of settings"
    syntax: Syntax

    @cached_property
    def text(self) -> str:
        """With its byte order mark and its own line ends."""
        return self.raw.decode(encoding_of(self.raw), "surrogateescape")

    def with_text(self, text: str) -> "Source":
        return Source(self.path, text.encode(encoding_of(self.raw), "surrogateescape"))

    def places(self) -> Iterator[tuple[Place, int]]:
        if self.syntax != "yaml":
            return super().places()
        import yaml

        return _yaml_places(yaml.compose(self._text, yaml.SafeLoader), ())

    def _parse(self, suffix: str) -> dict[str, Any]:
        if suffix in (".yaml", ".yml"):
            self.syntax = "yaml"
            return self._parse_yaml()
        is_blank = re.fullmatch(r"(?s)(?:\s|//[^\n]*|/\*.*?\*/)*+", self._text)
        data = {} if is_blank else super()._parse(suffix)
        self.syntax = "json" if self.is_json else "toml"
        return data

    def _parse_yaml(self) -> dict[str, Any]:
        import yaml

        try:
            data = yaml.safe_load(self._text)
        except yaml.MarkedYAMLError as fault:
            line = fault.problem_mark.line + 1 if fault.problem_mark else None
            raise self.error(f"not valid YAML: {fault.problem}", line) from None
        except yaml.reader.ReaderError as fault:
            line = self._text.count("\n", 0, fault.position) + 1
            raise self.error("not valid YAML: a character is not allowed here", line) from None
        if not isinstance(data, dict | None):
            raise self.error(f"expected {self.EXPECTED}", 1)
        return data or {}


def _yaml_places(node: Any, place: Place) -> Iterator[tuple[Place, int]]:
    # No entry's field lies deeper, and an alias may lead round in a circle.
    if node is None or node.id == "scalar" or len(place) > 3:
        return
    for position, child in enumerate(node.value):
        is_list = node.id == "sequence"
        first, value = (child, child) if is_list else child
        inner = (*place, position if is_list else first.value)
        yield inner, first.start_mark.line + 1
        yield from _yaml_places(value, inner)


def dig(data: Any, keys: tuple[str | int, ...]) -> Any:
    """The value at this path, or None."""
    for key in keys:
        try:
            data = None if isinstance(data, str) else data[key]
        except (LookupError, TypeError):
            return None
    return data
