"""Turns a file's text into its definitions and the uses of each name."""

import re
import time
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from tree_sitter import Node, Parser, QueryCursor, Tree

from onceward.servers.code.languages import Language, grammar
from onceward.servers.code.symbols import (
    ALIASED,
    CALL,
    DEFINITION,
    IMPORTED,
    LABEL,
    MEMBER,
    Kind,
    Symbol,
)

# Text is parsed as UTF-16, so that half of a byte offset is a column.
_UTF16 = "utf-16-le"
_CHUNK = 8192
_CPU_SECONDS = 5
# A query's time grows with the square of each of these.
_DEEPEST = 400
_MOST_STRAY_TOKENS = 10_000
_MOST_NAME_CHARACTERS = 16_000_000  # Each definition repeats the names of its containers.
_ROLES = {"aliased": ALIASED, "call": CALL, "imported": IMPORTED, "label": LABEL, "member": MEMBER}
_HELPERS = {"name", "owner", "receiver"}
_TYPES = {"class", "enum", "extension", "interface", "struct", "type"}
_BODIES = {"block", "function", "method"}
_DATA = {"constant", "declaration", "field", "variable"}
_WRAPPERS = {"decorated_definition", "export_statement", "template_declaration"}
_MACRO_TOKEN = re.compile(
    r"""/\*.*?(?:\*/|$)|//.*|"(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|\b([^\W\d]\w*)(\s*\()?""",
    re.DOTALL,
)


class TooCostly(ValueError):
    """The file would take too much time or memory."""


@dataclass(frozen=True, slots=True)
class Parsed:
    symbols: list[Symbol]
    uses: "dict[str, array[int]]"  # Line, column and roles, for each use in turn.
    has_errors: bool


class _Found(NamedTuple):
    kind: str
    node: Node
    name: Node
    owners: list[Node]  # As in `Owner::name`, or a method's receiver in Go.
    on_self: bool


class _Scope(NamedTuple):
    end: int
    kind: str
    names: list[str]
    statement: tuple[str, int] | None = None


def parse(path: str, text: str, language: Language) -> Parsed:
    source = re.sub("\r(?!\n)", "\n", text).encode(_UTF16)
    rules = grammar(language)
    tree = _tree(Parser(rules.language), source)
    cursors = QueryCursor(rules.definitions), QueryCursor(rules.uses)
    for cursor in cursors:
        cursor.set_max_start_depth(_DEEPEST)
    found = _definitions(cursors[0].matches(tree.root_node), source)
    symbols = dict(_nest(path, found, source))
    uses = _uses(cursors[1].captures(tree.root_node), set(symbols), source)
    return Parsed(sorted(symbols.values(), key=lambda s: s.place), uses, tree.root_node.has_error)


def _tree(parser: Parser, source: bytes) -> Tree:
    deadline = time.thread_time() + _CPU_SECONDS

    def read(offset: int, _: object) -> bytes:
        chunk = source[offset : offset + _CHUNK] if time.thread_time() < deadline else b""
        ends_in_half_a_pair = chunk and 0xD8 <= chunk[-1] <= 0xDB
        return chunk[:-2] if ends_in_half_a_pair else chunk

    tree = parser.parse(read, encoding="utf16le")
    if time.thread_time() >= deadline or _is_rubble(tree.root_node):
        raise TooCostly
    return tree


def _is_rubble(top: Node) -> bool:
    faulty = [top]
    while faulty:
        node = faulty.pop()
        if node.is_error and node.child_count - node.named_child_count > _MOST_STRAY_TOKENS:
            return True
        faulty += [child for child in node.children if child.has_error] if node.has_error else []
    return False


def _text(node: Node, source: bytes) -> str:
    return source[node.start_byte : node.end_byte].decode(_UTF16, "replace")


def _unwrap(node: Node) -> tuple[Node, list[Node], bool]:
    """The name in a declarator or a type, what qualifies it, and whether it names a function."""
    owners, is_function = [], False
    while node.named_child_count and node.type not in ("destructor_name", "operator_name"):
        if node.type.endswith("_declarator") and node.type != "parenthesized_declarator":
            is_function = node.type == "function_declarator"
        if scope := node.child_by_field_name("scope"):
            owners.append(scope.child_by_field_name("name") or scope)
        inner = (node.child_by_field_name(field) for field in ("declarator", "name", "type"))
        node = next(filter(None, inner), None) or node.named_children[-1]
    return node, owners, is_function


def _definitions(matches: list[tuple[int, dict[str, list[Node]]]], source: bytes) -> list[_Found]:
    """Outer ones come first. Of two patterns that find one name, the earlier wins."""
    found: dict[tuple[int, bool], _Found] = {}
    for _, captures in sorted(matches, key=lambda match: match[0]):
        (kind,) = captures.keys() - _HELPERS
        node, receiver = captures[kind][0], captures.get("receiver")
        if receiver and _text(receiver[0], source) not in ("self", "this"):
            continue
        name, owners, is_function = (
            _unwrap(captures["name"][0]) if "name" in captures else (node, [], False)
        )
        owners += [_unwrap(owner)[0] for owner in captures.get("owner", [])]
        if is_function and kind in _DATA:
            kind = "declaration"
        if name.end_byte > name.start_byte:  # The parser makes up names that are missing.
            key = name.start_byte, kind == "block"
            found.setdefault(key, _Found(kind, node, name, owners, bool(receiver)))
    return sorted(found.values(), key=lambda f: (f.node.start_byte, -f.node.end_byte))


def _nest(path: str, found: list[_Found], source: bytes) -> Iterator[tuple[int, Symbol]]:
    """Gives each definition its container, and leaves out local variables."""
    scopes = [_Scope(len(source) + 1, "module", [])]
    fields: set[tuple[str, ...]] = set()
    characters = 0
    for kind, node, name_node, owners, on_self in found:
        # In `a, b = ...` and in `a = b = ...`, neither name holds the other.
        while scopes[-1].end <= node.start_byte or scopes[-1].statement == (
            node.type,
            node.end_byte,
        ):
            scopes.pop()
        outer = scopes[-1]
        if on_self:
            outer = next((scope for scope in reversed(scopes) if scope.kind == "class"), outer)
        if kind == "block":
            scopes.append(_Scope(node.end_byte, kind, outer.names))
        if kind == "block" or (kind in _DATA and outer.kind in _BODIES):
            continue
        names = [*outer.names, *(_text(each, source) for each in (*owners, name_node))]
        if (characters := characters + sum(map(len, names))) > _MOST_NAME_CHARACTERS:
            raise TooCostly
        if on_self and tuple(names) in fields:
            continue
        if outer.kind in _TYPES or owners:
            kind = {"function": "method", "variable": "field"}.get(kind, kind)
        fields.add(tuple(names))
        statement = (node.type, node.end_byte) if kind in _DATA or kind == "type" else None
        scopes.append(_Scope(node.end_byte, kind, names, statement))
        if kind != "extension":
            row, offset = name_node.start_point
            where = row + 1, offset // 2 + 1, *_extent(node)
            symbol = Symbol(path, names[-1], ".".join(names[:-1]), cast(Kind, kind), *where)
            yield name_node.start_byte, symbol


def _extent(node: Node) -> tuple[int, int]:
    last_row, last_offset = node.end_point
    while (parent := node.parent) and parent.type in _WRAPPERS:
        node = parent
    return node.start_point[0] + 1, last_row + bool(last_offset)


def _uses(
    captures: dict[str, list[Node]], defined: set[int], source: bytes
) -> "dict[str, array[int]]":
    roles = defaultdict(int, dict.fromkeys(defined, DEFINITION))
    captures.setdefault("call", []).extend(_unwrap(n)[0] for n in captures.get("callee", []))
    for capture, role in _ROLES.items():
        for node in captures.get(capture, []):
            roles[node.start_byte] |= role
    uses: defaultdict[bytes, array[int]] = defaultdict(lambda: array("I"))
    for node in captures.get("word", []):
        start, end = node.byte_range
        row, offset = node.start_point
        uses[source[start:end]].extend((row + 1, offset // 2 + 1, roles.get(start, 0)))
    for node in captures.get("unparsed", []):
        for name, *use in _macro_uses(_text(node, source), *node.start_point):
            uses[name.encode(_UTF16)].extend(use)
    return {name.decode(_UTF16, "replace"): found for name, found in uses.items() if name}


def _macro_uses(body: str, row: int, offset: int) -> Iterator[tuple[str, int, int, int]]:
    """The grammar of C leaves the body of a `#define` as one piece of text."""
    line, column, seen = row + 1, offset // 2 + 1, 0
    for token in _MACRO_TOKEN.finditer(body):
        if token[1]:
            *above, before = body[seen : token.start()].split("\n")
            line, seen = line + len(above), token.start()
            column = (1 if above else column) + len(before.encode(_UTF16)) // 2
            yield token[1], line, column, CALL if token[2] else 0
