"""A client's file in JSON, TOML or YAML: its exact text, and the data that it holds."""

import re
from functools import cached_property
from typing import Any, Literal

from onceward.config.document import Document, encoding_of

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


def dig(data: Any, keys: tuple[str | int, ...]) -> Any:
    """The value at this path, or None."""
    for key in keys:
        try:
            data = None if isinstance(data, str) else data[key]
        except (LookupError, TypeError):
            return None
    return data
