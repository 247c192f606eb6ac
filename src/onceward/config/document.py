"""A TOML or JSON file as people save it, and the line on which each of its values stands."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onceward.config.errors import ConfigError, Invalid, Place, dotted

_MAX_SIZE = 64 * 1024 * 1024
_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_JSON_COMMENT = r"//[^\n]*|/\*[\s\S]*?\*/"
_TOML_TEXT = (
    r"""(?s)"{3}(?:\\.|[^\\])*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*'|#[^\n]*"""
)
_BACKSLASH_HINT = "; write each backslash of a Windows path twice, or use /"


class Document:
    """A parsed file, empty with no path. If `raw` is given, it is parsed in the file's place."""

    EXPECTED = "a JSON object with an `mcpServers` table"

    def __init__(self, path: Path | None, raw: bytes | None = None) -> None:
        self.path = path
        self.raw = b""
        self.is_json = False
        self.data: dict[str, Any] = {}
        self._text = ""
        if path is None:
            return
        self.raw = self._read(path) if raw is None else raw
        self._text = self._decode()
        if self._text.startswith("```"):
            raise self.error("remove the ``` lines that were copied with the text", 1)
        try:
            self.data = self._parse(path.suffix.lower())
        except RecursionError:
            raise self.error("it is nested too deeply") from None
        except ValueError:
            raise self.error("a number in it is too long") from None

    def error(self, cause: str, line: int | None = None) -> ConfigError:
        message = f"{self.path}:{line}: {cause}" if line else f"{self.path}: {cause}"
        return ConfigError("".join(c if c.isprintable() else ascii(c)[1:-1] for c in message))

    def explain(self, fault: Invalid) -> ConfigError:
        depth, line = 0, None
        for place, start in self.places():
            if len(place) > depth and fault.place[: len(place)] == place:
                depth, line = len(place), start
        return self.error(f"{dotted(fault.place)}: {fault.cause}", line)

    def places(self) -> Iterator[tuple[Place, int]]:
        return _json_places(self._text) if self.is_json else _toml_places(self._text)

    def _parse(self, suffix: str) -> dict[str, Any]:
        self.is_json = suffix in (".json", ".jsonc") or bool(
            re.match(r"\s*(\{|//|/\*)", self._text)
        )
        return self._parse_json() if self.is_json else self._parse_toml()

    def _read(self, path: Path) -> bytes:
        try:
            with path.open("rb") as file:
                raw = file.read(_MAX_SIZE + 1)
        except OSError as error:
            raise self.error(f"cannot be read: {error.strerror}") from None
        if len(raw) > _MAX_SIZE:
            raise self.error("it is too large to be a configuration")
        return raw

    def _decode(self) -> str:
        try:
            # Stray bytes do no harm in a comment. In a value they are refused later.
            text = self.raw.decode(encoding_of(self.raw), "surrogateescape")
        except UnicodeDecodeError:
            raise self.error("it is not text; save it as UTF-8") from None
        return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff").rstrip("\x1a"))

    def _parse_toml(self) -> dict[str, Any]:
        import tomllib

        if "\u00a0" in self._text:  # Text copied from a web page has no-break spaces.
            self._text = re.sub(
                _TOML_TEXT + "|(\u00a0)", lambda found: " " if found[1] else found[0], self._text
            )
        try:
            return tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            found = re.fullmatch(r"(?s)(.*) \(at (?:line (\d+), .*|end of document)\)", str(error))
            cause = found[1] if found else str(error)
            line = int(found[2]) if found and found[2] else self._text.rstrip().count("\n") + 1
            if re.search("hex value|Unescaped|scalar value", cause):
                cause += _BACKSLASH_HINT
            elif cause.startswith(("Invalid value", "Expected newline")):
                cause += '; text needs straight quotes, as in "30s"'
            raise self.error(f"not valid TOML: {cause}", line) from None

    def _parse_json(self) -> dict[str, Any]:
        def blank(found: re.Match[str]) -> str:
            return found[1] or re.sub(r"[^\n]", " ", found[0])  # Lines keep their numbers.

        for extra in (rf"{_JSON_COMMENT}|\u00a0", r",(?=\s*[\]}])"):
            self._text = re.sub(f"({_JSON_STRING})|{extra}", blank, self._text)
        if not self._text.strip():
            raise self.error(f"it is empty; expected {self.EXPECTED}")
        try:
            data = json.loads(self._text, object_pairs_hook=self._json_object)
        except json.JSONDecodeError as error:
            hint = _BACKSLASH_HINT if "escape" in error.msg else ""
            cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}{hint}"
            raise self.error(cause, error.lineno) from None
        if not isinstance(data, dict):
            raise self.error(f"expected {self.EXPECTED}", 1)
        return data

    def _json_object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """JSON parsers let the last of two equal keys win, which would drop a server or a rule."""
        fields = dict(pairs)
        if any(fields[key] is not value and fields[key] != value for key, value in pairs):
            seen = set()
            for place, line in _json_places(self._text):
                if place in seen:
                    raise self.error(f"{dotted(place)}: it is given twice", line)
                seen.add(place)
        return fields


def encoding_of(raw: bytes) -> str:
    """An encoding that keeps any byte order mark, so that the text encodes back to `raw`."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if raw.startswith("\ufeff".encode(encoding)):
            return encoding
    if b"\0" in raw[:2]:
        return "utf-16-le" if raw[0] else "utf-16-be"
    return "utf-8"


def _json_places(text: str) -> Iterator[tuple[Place, int]]:
    path: list[str | int] = []
    line = 1
    for token in re.finditer(rf"({_JSON_STRING})(?=\s*:)|{_JSON_STRING}|[\[\]{{}},\n]", text):
        if token[0] == "\n":
            line += 1
        elif token[0] in ("{", "["):
            path.append("" if token[0] == "{" else 0)
        elif token[0] in ("}", "]"):
            path.pop()
        elif token[1]:
            path[-1] = json.loads(token[1])
            yield tuple(path), line
        elif token[0] == "," and isinstance(path[-1], int):
            path[-1] += 1


def _toml_places(text: str) -> Iterator[tuple[Place, int]]:
    """tomllib keeps no positions, so each statement is parsed again by itself."""
    import tomllib

    header: Place = ()
    statement, start = "", 1
    for number, line in enumerate(text.split("\n"), 1):
        statement += line + "\n"
        try:
            places = list(_key_paths(tomllib.loads(statement)))
        except tomllib.TOMLDecodeError:
            continue  # It goes on in the next line.
        if statement.lstrip().startswith("["):
            header = places[-1]
        else:
            places = [header + place for place in places]
        yield from ((place, start) for place in places)
        statement, start = "", number + 1


def _key_paths(data: dict[str, Any]) -> Iterator[Place]:
    pending: list[tuple[Place, dict[str, Any]]] = [((), data)]
    while pending:
        place, table = pending.pop()
        for key, value in table.items():
            yield (*place, key)
            if isinstance(value, dict):
                pending.append(((*place, key), value))
