"""YAML read as JSON values. Only what JSON would take for a number, a boolean or null is one."""

import json
import re
from typing import Any

import yaml

from onceward.config.errors import Place

MAX_DEPTH = 100
MAX_VALUES = 1_000_000  # Nested aliases can expand a small file into billions of values.

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "-?(?:0|[1-9][0-9]*)",
    "float": r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+)?",
    "merge": "<<",
}
_IN_QUOTES = "put the text in quotes"
_PASTED = ":\u00a0"  # As in text copied from a web page. To YAML it ends no key.

# It constructs nothing, so no tag can run code. The C parser is ten times as fast.
_Loader: Any = type("_Loader", (getattr(yaml, "CBaseLoader", yaml.BaseLoader),), {})
for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


class Unreadable(Exception):
    def __init__(self, cause: str, line: int | None) -> None:
        self.cause, self.line = cause, line


def load(text: str, subject: str) -> tuple[Any, dict[Place, int]]:
    """The value, and the line on which each of its parts stands."""
    text = re.sub(r"(?m)^[ \u00a0]+", lambda found: " " * len(found[0]), text)
    if found := re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ud800-\udfff]", text):
        cause = "it has a control character, or is not UTF-8; save it as UTF-8"
        raise Unreadable(cause, text.count("\n", 0, found.start()) + 1)
    try:
        _check_depth(text)
        documents = [node for node in yaml.compose_all(text, _Loader) if node.value != ""]
    except yaml.MarkedYAMLError as fault:
        line = fault.problem_mark.line + 1 if fault.problem_mark else None
        raise Unreadable(f"not valid YAML: {fault.problem}{_hint(text, line)}", line) from None
    except yaml.YAMLError as fault:
        raise Unreadable(f"not valid YAML: {str(fault).splitlines()[0]}", None) from None
    if len(documents) > 1:
        raise _at(documents[1], f"a file holds one {subject}, but a second document begins here")
    reader = _Reader(subject)
    return reader.read(documents[0], ()) if documents else None, reader.lines


def _hint(text: str, line: int | None) -> str:
    source = "".join(text.split("\n")[line - 1 : line]) if line else ""
    if "\t" in source[: len(source) - len(source.lstrip())]:
        return "; indent with spaces, not tabs"
    if (at := text.find(_PASTED)) >= 0:
        number = text.count("\n", 0, at) + 1
        return f"; line {number} has a no-break space after a colon"
    return f"; {_IN_QUOTES}" if re.search(r": .*(: |\{\{)|: +[!*&@`%]", source) else ""


def _check_depth(text: str) -> None:
    """The C library composes by recursion, and would overflow the stack."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise _at(event, f"it is nested deeper than {MAX_DEPTH} levels")


def _at(part: Any, cause: str) -> Unreadable:
    return Unreadable(cause, part.start_mark.line + 1)


class _Reader:
    def __init__(self, subject: str) -> None:
        self._subject = subject
        self.lines: dict[Place, int] = {}
        self._values = 0

    def read(self, node: yaml.Node, place: Place) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(place) > MAX_DEPTH:
            raise _at(node, "with its aliases it is too large")
        self.lines.setdefault(place, node.start_mark.line + 1)
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, place)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            return [self.read(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode) and kind in ("str", "merge"):
            return node.value
        if isinstance(node.value, str) and re.fullmatch(_SCALARS.get(kind, "(?!)"), node.value):
            return None if kind == "null" else json.loads(node.value.lower())
        cause = f"YAML takes a leading `!` for a tag, and a {self._subject} has none"
        raise _at(node, f"{cause}; {_IN_QUOTES}")

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _at(key, f"YAML takes a leading `{{{{` for a mapping; {_IN_QUOTES}")
            if _PASTED in key.value:
                raise _at(key, "a key has a no-break space after its colon")
            if key.tag == _TAG + "merge":
                for part in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(fields := self.read(part, (*place, "<<")), dict):
                        raise _at(key, "only a mapping can be merged")
                    merged = fields | merged
            elif key.value in own:
                raise _at(key, f"`{key.value}` is given twice")
            else:
                self.lines[(*place, key.value)] = key.start_mark.line + 1
                own[key.value] = self.read(value, (*place, key.value))
        return merged | own
