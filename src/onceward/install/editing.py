"""Changes values in a file's text, and leaves every other character as it is."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import takewhile
from typing import Any, Literal

from onceward.config.clients.source import Source, dig
from onceward.config.errors import ConfigError, Place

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
    """Where each value stands in the text of a file that is known to parse."""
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


Splice = tuple[int, int, str]  # The start and end of a span, and the text that replaces it.


class Uneditable(Exception):
    """The edited text would not hold exactly the data that was meant."""


def edit(source: Source, changes: Mapping[Place, Any], former: Source | None = None) -> Source:
    """Returns the source with these values changed.

    The result is parsed again and must hold exactly the intended data, or Uneditable is raised. A
    value that `former` has in the same place is spelt as it is there.
    """
    if not changes:
        return source
    editor, text, meant = _Editor(source, former), source.text, source.data
    try:
        splices = [s for place, value in changes.items() for s in editor.change(place, value)]
        for start, end, new in sorted(splices, reverse=True):
            text = text[:start] + new + text[end:]
        edited = source.with_text(text)
    except (LookupError, ValueError, ConfigError) as fault:
        raise Uneditable from fault
    for place, value in changes.items():
        meant = _replaced(meant, place, value)
    # Check with the real parser. This also catches a change to a YAML anchor that others share.
    if edited.data != meant:
        raise Uneditable
    return edited


def _replaced(data: Any, place: Place, value: Any) -> Any:
    if not place:
        return value
    copy = data.copy()
    copy[place[0]] = _replaced(data[place[0]], place[1:], value)
    return copy


def _find(node: Node, place: Place) -> Node:
    for key in place:
        node = node.children[key]
    return node


class _Editor:
    def __init__(self, source: Source, former: Source | None) -> None:
        self._source, self._former, self._text = source, former, source.text

    @cached_property
    def _root(self) -> Node:
        return lay_out(self._source)

    def change(self, place: Place, new: Any) -> Iterator[Splice]:
        old, node = dig(self._source.data, place), _find(self._root, place)
        if old == new:
            return
        if isinstance(old, dict) and isinstance(new, dict) and old and new:
            yield from self._change_table(place, old, new)
        elif isinstance(old, list) and isinstance(new, list) and old and old[-1:] == new[-1:]:
            yield from self._change_list(node, old, new)
        else:
            is_flow = _find(self._root, place[:-1]).style == "flow"
            if node.style in ("block", "section") or node.start == node.end:
                yield node.key_start, node.end, self._member(place, new, is_flow)
            else:
                yield node.start, node.end, self._value(place, new, is_flow)

    def _change_list(self, node: Node, old: list[Any], new: list[Any]) -> Iterator[Splice]:
        """Both end alike, so an item always follows those that come or go."""
        is_flow, pairs = node.style == "flow", zip(reversed(old), reversed(new), strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        before, after = ([repr(item) for item in items[:-kept]] for items in (old, new))
        for what, start, end, first, last in SequenceMatcher(None, before, after).get_opcodes():
            if what == "equal":
                continue
            words = [self._spell(word, is_flow) for word in new[first:last]]
            gap, item = self._gap(node.children[start], is_flow), node.children[start]
            if words and start < end:
                yield item.start, node.children[end - 1].end, gap.join(words)
            else:
                yield item.start, node.children[end].start, "".join(word + gap for word in words)

    def _change_table(
        self, place: Place, old: dict[str, Any], new: dict[str, Any]
    ) -> Iterator[Splice]:
        table = _find(self._root, place)
        is_flow = table.style == "flow"
        for key in old.keys() & new.keys():
            if old[key] != new[key]:
                yield from self.change((*place, key), new[key])
        removed = [key for key in old if key not in new]
        if added := [key for key in new if key not in old]:
            # They take the place of a member that goes, or else follow the one before them.
            before = list(new)[max(list(new).index(added[0]) - 1, 0)]
            anchor = table.children[removed[0] if removed else before]
            gap = self._gap(anchor, is_flow, is_member=True)
            text = gap.join(self._member((*place, key), new[key], is_flow) for key in added)
            if removed:
                del removed[0]
                yield anchor.key_start, anchor.end, text
            else:
                yield anchor.end, anchor.end, gap + text
        yield from self._remove(table, removed)

    def _remove(self, table: Node, keys: list[str]) -> Iterator[Splice]:
        """Removes members, each with its separator. Comments stay."""
        names, nodes = list(table.children), list(table.children.values())
        last_kept = max(position for position, name in enumerate(names) if name not in keys)
        for position in map(names.index, keys):
            node = nodes[position]
            yield node.key_start, node.end, ""
            if position < last_kept:
                start, end = node.end, nodes[position + 1].key_start
            else:
                start, end = nodes[position - 1].end, node.key_start
            between = self._text[start:end]  # In TOML, with the start of a dotted key.
            if re.fullmatch(r"[\s,]*", between) or between == self._gap(node, False):
                yield start, end, ""
            elif table.style == "flow":
                rest = r"(?s)(?:\s|/\*.*?\*/|(?://|#)[^\r\n]*)*+,"
                if comma := re.compile(rest).match(self._text, start, end):
                    yield comma.end() - 1, comma.end(), ""

    def _gap(self, node: Node, is_flow: bool, *, is_member: bool = False) -> str:
        """What stands between this item or member and a new one beside it."""
        at = node.key_start
        start = max(self._text.rfind("\n", 0, at), self._text.rfind("\r", 0, at)) + 1
        lead = self._text[start:at].lstrip("\ufeff")
        found = re.search(r"\r\n|\r|\n", self._text[max(start - 2, 0) :])
        newline = found[0] if found else "\n"
        if is_flow:
            return ", " if lead.strip() else f",{newline}{lead}"
        if is_member and self._source.syntax == "yaml":
            lead = lead.replace("-", " ")
        return newline + lead

    def _member(self, place: Place, value: Any, is_flow: bool) -> str:
        return self._key(str(place[-1])) + self._value(place, value, is_flow)

    def _value(self, place: Place, value: Any, is_flow: bool) -> str:
        if self._former and value is not None and dig(self._former.data, place) == value:
            node = _find(self._former_root, place)
            if node.style in ("scalar", "flow"):
                return self._former.text[node.start : node.end]
        return self._spell(value, is_flow)

    @cached_property
    def _former_root(self) -> Node:
        return lay_out(self._former or self._source)

    def _key(self, key: str) -> str:
        syntax = self._source.syntax
        is_bare = syntax != "json" and re.fullmatch(r"[A-Za-z][\w-]+", key, re.ASCII)
        return (key if is_bare else self._spell(key, True)) + (" = " if syntax == "toml" else ": ")

    def _spell(self, value: Any, is_flow: bool) -> str:
        """JSON's strings and lists are TOML's and YAML's too."""
        if isinstance(value, list):
            return f"[{', '.join(self._spell(item, True) for item in value)}]"
        if isinstance(value, dict):
            pairs = (self._key(key) + self._spell(item, True) for key, item in value.items())
            return f"{{ {', '.join(pairs)} }}" if value else "{}"
        if self._source.syntax == "yaml" and not is_flow and _is_plain_yaml(value):
            return str(value)
        return json.dumps(value, ensure_ascii=False)


def _is_plain_yaml(value: Any) -> bool:
    """Whether every release of YAML reads it as text without quotes."""
    if not isinstance(value, str) or re.fullmatch(r"(?i)y|n|yes|no|on|off|true|false|null", value):
        return False
    return bool(re.fullmatch(r"(--|/)?[A-Za-z][\w./@-]*", value))
