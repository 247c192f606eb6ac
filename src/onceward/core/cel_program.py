"""The only module that imports the CEL library. That takes a quarter of a second, so do it late.

The library raises Python's own errors, and their texts may quote values.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import cel

_SURROGATE = re.compile("[\ud800-\udfff]")
_TO_PRIVATE_USE = 0x10F000 - 0xD800
_NEAR_LARGEST_DOUBLE = 10**308
_TYPES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}
_LOOP_VARIABLE = re.compile(r"\.\s*(?:all|exists|exists_one|existsOne|filter|map)\s*\(\s*(\w+)")


def _replace_each(text: str, old: list[str], new: list[str]) -> str | None:
    """Replaces the first occurrence of each, in turn. None if one is not found."""
    for sought, replacement in zip(old, new, strict=True):
        if sought not in text:
            return None
        text = text.replace(sought, replacement, 1)
    return text


# Unlike the library's `size`, `length` counts characters. The next two are CEL's string extension.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "length": len,
    "replace": str.replace,
    "split": lambda text, separator: str.split(text, separator),
    "replaceEach": _replace_each,
}


class Program:
    def __init__(self, source: str) -> None:
        self._program = cel.compile(source)
        self._used = {name for name in self._program.variables() if name.isidentifier()}
        self._functions = {
            it: _FUNCTIONS[it] for it in self._program.functions() if it in _FUNCTIONS
        }
        self.names = frozenset(self._used - _TYPES - set(_LOOP_VARIABLE.findall(source)))

    def run(self, variables: Mapping[str, Any]) -> Any:
        used = {name: variables[name] for name in self._used if name in variables}
        stand_ins = _StandIns(used)
        context = cel.Context(stand_ins.put_in(used), self._functions)
        return stand_ins.take_out(self._program.execute(context))


class _StandIns:
    """Swaps what JSON can hold and CEL cannot for the nearest thing that CEL can, and back.

    A lone surrogate becomes a private-use character, and an integer beyond 64 bits a double.
    """

    def __init__(self, value: Any) -> None:
        self._characters: dict[int, int] = {}
        integers: set[int] = set()
        for leaf in _leaves(value):
            if type(leaf) is str and not leaf.isascii():
                for code in map(ord, _SURROGATE.findall(leaf)):
                    self._characters[code] = code + _TO_PRIVATE_USE
            elif type(leaf) is int and not -(2**63) <= leaf < 2**64:
                integers.add(leaf)
        # Each gets a double of its own, in order, so that two long ids never compare equal.
        self._numbers: dict[int, float] = {}
        last = -math.inf
        for integer in sorted(integers):
            nearest = float(max(-_NEAR_LARGEST_DOUBLE, min(integer, _NEAR_LARGEST_DOUBLE)))
            last = self._numbers[integer] = max(nearest, math.nextafter(last, math.inf))

    def put_in(self, value: Any) -> Any:
        return _swap(value, self._characters, self._numbers, int)

    def take_out(self, value: Any) -> Any:
        characters = {new: old for old, new in self._characters.items()}
        numbers = {new: old for old, new in self._numbers.items()}
        return _swap(value, characters, numbers, float)


def _leaves(value: Any) -> Iterator[Any]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            yield from item
            pending.extend(item.values())
        elif isinstance(item, list):
            pending.extend(item)
        else:
            yield item


def _swap(value: Any, characters: dict[int, int], numbers: Mapping[Any, Any], kind: type) -> Any:
    if not characters and not numbers:
        return value

    def swap(item: Any) -> Any:
        if isinstance(item, dict):
            return dict(zip(map(swap, item), map(swap, item.values()), strict=True))
        if isinstance(item, list):
            return list(map(swap, item))
        if isinstance(item, str):
            return item.translate(characters)
        return numbers.get(item, item) if type(item) is kind else item

    return swap(value)
