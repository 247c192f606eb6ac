"""Where each value stands in the text of a file that is known to parse."""

import json
import re
import tomllib
from dataclasses import dataclass, field
from typing import Any, Literal

from onceward.install.source import Source

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKENS = {
    "json": rf"(?:[\s\ufeff]|//[^\r\n]*|/\*.*?\*/)*+({_STRING}|[\w.+-]+|.|$)",
    "toml": (
        r"(?:[\s\ufeff\x1a]|#[^\r\n]*)*+"
        rf"""("{{3}}(?:\\.|[^\\])*?"{{3,5}}|'{{3}}.*?'{{3,5}}|{_STRING}|'[^']*'"""
        r"|\d{4}-\d\d-\d\d \d\d:[\w:.+-]+|[\w:+-]+(?:\.\d[\w+:-]*)?|.|$)"
    ),
}
_YAML_DEPTH = 8  # No entry lies deeper, and an alias may lead round in a circle.


@dataclass
class Node:
    """A value. `flow` has commas and brackets, `block` has lines, `section` has a TOML header."""

    start: int
    end: int
    style: Literal["scalar", "flow", "block", "section"] = "scalar"
    key_start: int = 0  # For an item of a list, its own start.
    children: dict[Any, "Node"] = field(default_factory=dict)


def lay_out(source: Source) -> Node:
    if source.syntax == "yaml":
        import yaml

        return _yaml(yaml.compose(source.text, yaml.SafeLoader), _YAML_DEPTH)
    scanner = _Scanner(source)
    return scanner.value() if source.syntax == "json" else scanner.statements()


class _Scanner:
    """JSON, and TOML, whose values differ from JSON's only in their tokens."""

    def __init__(self, source: Source) -> None:
        self._text, self._is_json = source.text, source.syntax == "json"
        self._tokens = re.finditer(_TOKENS[source.syntax], self._text, re.DOTALL)
        self._ahead = next(self._tokens)

    def value(self) -> Node:
        first = self._take()
        node = Node(*first.span(1), key_start=first.start(1))
        if first[1] not in ("[", "{"):
            return node
        node.style = "flow"
        while self._ahead[1] not in ("]", "}"):
            if self._ahead[1] == ",":
                self._take()
            elif first[1] == "[":
                node.children[len(node.children)] = self.value()
            else:
                self._member(node)
        node.end = self._take().end(1)
        return node

    def statements(self) -> Node:
        root = table = Node(0, 0, "section")
        while self._ahead[1]:
            if self._ahead[1] != "[":
                table.end = self._member(table).end
                continue
            start = self._take().start(1)
            is_list = self._ahead[1] == "[" and self._take()
            keys, _ = self._keys("]")
            if is_list:  # No client keeps a server's fields in a list of tables.
                self._take()
            table = Node(0, 0) if is_list else _descend(root, keys)
            table.start, table.key_start, table.end = start, start, self._ahead.start()
        return root

    def _member(self, table: Node) -> Node:
        keys, key_start = self._keys(":" if self._is_json else "=")
        node = _descend(table, keys[:-1]).children[keys[-1]] = self.value()
        node.key_start = key_start
        return node

    def _keys(self, stop: str) -> tuple[list[str], int]:
        """The parts of a dotted key, and where the last one starts."""
        first = last = self._take()
        while (token := self._take())[1] != stop:
            last = token
        text = self._text[first.start(1) : last.end(1)]
        if self._is_json:
            return [json.loads(text)], first.start(1)
        keys, data = [], tomllib.loads(f"{text} = 0")
        while data:
            key, data = data.popitem()
            keys.append(key)
        return keys, last.start(1)

    def _take(self) -> re.Match[str]:
        token, self._ahead = self._ahead, next(self._tokens, self._ahead)
        if not token[1]:
            raise ValueError("the text ends too early")
        return token


def _descend(table: Node, keys: list[str]) -> Node:
    for key in keys:
        table = table.children.setdefault(key, Node(0, 0, "section"))
    return table


def _yaml(given: Any, depth: int) -> Node:
    node = Node(given.start_mark.index, given.end_mark.index, key_start=given.start_mark.index)
    if given.id == "scalar" or not depth:
        return node
    node.style = "flow" if given.flow_style else "block"
    for position, child in enumerate(given.value):
        if given.id == "sequence":
            node.children[position] = _yaml(child, depth - 1)
        else:
            key, value = child
            node.children[key.value] = _yaml(value, depth - 1)
            node.children[key.value].key_start = key.start_mark.index
    if node.style == "block":  # Its own end lies past any comments that follow it.
        node.end = max(child.end for child in node.children.values())
    return node
