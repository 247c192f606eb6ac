"""What the index knows, and the decisions that are made from names alone.

Lines and columns count from 1. A column counts UTF-16 units, as language servers do.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from onceward.servers.code.languages import family_of

Kind = Literal[
    "class", "constant", "declaration", "enum", "field", "function", "interface",
    "macro", "method", "module", "struct", "type", "variable",
]  # fmt: skip

# The roles of a use, as bits.
CALL = 1
MEMBER = 2  # It follows a dot, or the like.
LABEL = 4  # It names an argument or a key.
DEFINITION = 8
ALIASED = 16  # It is imported under another name.
IMPORTED = 32  # It says what to import, so it must be spelled as it is where it comes from.

# In these families a member is never reached by its bare name from outside its class.
_MEMBERS_NEED_A_DOT = {"python", "js", "go"}
_MEMBERS = ("method", "field")


class Refused(Exception):
    """A request that cannot be met. The message tells the caller why."""


class Place(NamedTuple):
    path: str
    line: int
    column: int


class Use(NamedTuple):
    place: Place
    roles: int


class Symbol(NamedTuple):
    path: str
    name: str
    container: str
    kind: Kind
    line: int  # Of the name.
    column: int
    start_line: int  # Of the whole definition, with its decorators.
    end_line: int

    @property
    def place(self) -> Place:
        return Place(self.path, self.line, self.column)

    @property
    def qualified(self) -> str:
        return f"{self.container}.{self.name}" if self.container else self.name

    @property
    def identity(self) -> tuple[str, str]:
        """Overloads, a getter and its setter, and a stub and its source are one to a reader."""
        return re.sub(r"\.pyi$", ".py", self.path), self.qualified


def split_name(name: str) -> list[str]:
    parts = [part for part in re.split(r"\.|::|->|/", name.strip().removesuffix("()")) if part]
    if not parts:
        raise Refused(f"{name!r} is not a name.")
    return parts


def is_under(path: str, folder: str) -> bool:
    return folder in (".", path) or path.startswith(f"{folder}/")


def qualified_by(qualifiers: Sequence[str], symbols: Sequence[Symbol]) -> list[Symbol]:
    """Qualifiers are folders, the file and containers, in order.

    Some may be left out, since packages re-export, but a match that leaves out none wins.
    """
    whole, loose = [], []
    for symbol in symbols:
        steps = re.split("[./]", f"{symbol.path.rpartition('.')[0]}.{symbol.container}")
        steps = [step for step in steps if step not in ("", "__init__")]
        rest = iter(steps)
        if steps[len(steps) - len(qualifiers) :] == list(qualifiers):
            whole.append(symbol)
        elif all(qualifier in rest for qualifier in qualifiers):
            loose.append(symbol)
    return whole or loose


def distinct(symbols: Iterable[Symbol]) -> list[Symbol]:
    first: dict[tuple[str, str], Symbol] = {}
    for symbol in symbols:
        first.setdefault(symbol.identity, symbol)
    return list(first.values())


def relatives(targets: Sequence[Symbol], namesakes: Iterable[Symbol]) -> list[Symbol]:
    """The definitions that could override one of `targets`, or stand in for it."""
    identities = {target.identity for target in targets}
    families = {family_of(target.path) for target in targets if target.kind in _MEMBERS}
    return [
        each
        for each in namesakes
        if each.identity in identities
        or (each.kind in _MEMBERS and family_of(each.path) in families)
    ]


def enclosing(symbols: Iterable[Symbol], line: int) -> Symbol | None:
    around = [each for each in symbols if each.start_line <= line <= each.end_line]
    return max(reversed(around), key=lambda each: each.start_line, default=None)


def plausible(
    uses: Sequence[Use], targets: Sequence[Symbol], namesakes: Sequence[Symbol]
) -> list[Use]:
    """The uses of a name that could mean one of `targets`, among all that are so named."""
    if not targets:
        return list(uses)
    own = {target.place for target in targets}
    homes = {target.path for target in targets}
    families = {family_of(path) for path in homes}
    paths = {path for path in {use.place.path for use in uses} if family_of(path) in families}
    only_members = families <= _MEMBERS_NEED_A_DOT and all(
        target.kind in _MEMBERS for target in targets
    )
    shadowed = {each.path for each in namesakes if not each.container} - homes

    def could_mean(place: Place, roles: int) -> bool:
        if roles & DEFINITION:
            return place in own
        if roles & (MEMBER | LABEL):
            return True
        return place.path in homes or not (only_members or place.path in shadowed)

    return [use for use in uses if use.place.path in paths and could_mean(*use)]
