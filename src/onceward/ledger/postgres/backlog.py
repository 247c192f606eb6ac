"""Statements that have yet to be sent. Those of one text are merged, to cost less."""

import functools
import re
from typing import NamedTuple

from onceward.ledger.postgres.wire import Statement

_INSERT = re.compile(
    r"(?P<head>INSERT INTO (?P<table>\w+)(?P<id>\s+\(id,)?[\w\s(),]* VALUES )"
    r"\((?P<row>[?\d,\s]+)\)(?P<tail>\s+ON CONFLICT DO NOTHING)?"
)
_UPDATE = re.compile(
    r"UPDATE (?P<table>\w+) SET (?P<settings>(\w+ = \?\d+(, )?)+)"
    r" WHERE (?P<conditions>id = \?1( AND \w+ = \?\d+)*)"
)
_PAIR = re.compile(r"(\w+) = \?(\d+)")
MAX_MERGED = 16  # Each count up to this is a statement to prepare.


class _Shape(NamedTuple):
    table: str
    slot: str  # All inserts share one, since their order gives rows their positions.
    is_by_id: bool  # It concerns only the row whose id is its first parameter.


@functools.lru_cache(1000)
def _shape(sql: str) -> _Shape | None:
    if found := _INSERT.fullmatch(sql):
        is_by_id = bool(found["id"]) and found["row"].startswith("?1,") and not found["tail"]
        return _Shape(found["table"], "INSERT", is_by_id)
    if found := _UPDATE.fullmatch(sql):
        return _Shape(found["table"], sql, True)
    return None


@functools.lru_cache(1000)
def _words(sql: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", sql))


def _rows(numbers: list[int], width: int, times: int) -> str:
    rows = (", ".join(f"?{row * width + number}" for number in numbers) for row in range(times))
    return f"({'), ('.join(rows)})"


@functools.lru_cache(1000)
def _repeated(sql: str, width: int, times: int) -> str:
    if times == 1:
        return sql
    if found := _INSERT.fullmatch(sql):
        numbers = [int(number) for number in re.findall(r"\d+", found["row"])]
        return found["head"] + _rows(numbers, width, times) + (found["tail"] or "")
    found = _UPDATE.fullmatch(sql)
    assert found is not None
    table, columns = found["table"], {int(n): name for name, n in _PAIR.findall(sql)}
    # A first row of nulls gives the parameters their types.
    types = ", ".join(f"(NULL::{table}).{name}" for name in columns.values())
    names = ", ".join(f"p{number}" for number in columns)
    settings, conditions = (
        _PAIR.sub(r"\1 = given.p\2", found[part]) for part in ("settings", "conditions")
    )
    # Naming the ids again keeps any plan to the index, even one made while the table was small.
    ids = ", ".join(f"?{row * width + 1}" for row in range(times))
    return f"""UPDATE {table} SET {settings}
        FROM (VALUES ({types}), {_rows(list(columns), width, times)}) AS given ({names})
        WHERE {conditions} AND id IN ({ids})"""


def _merged(statements: list[Statement]) -> Statement:
    sql, first, _ = statements[0]
    values: list[bytes | None] = []
    formats: list[int] = []
    for each in statements:
        values += each[1]
        formats += each[2]
    return _repeated(sql, len(first), len(statements)), values, formats


class _Stretch:
    """Writes to one table that come out the same if those of one text are run together."""

    def __init__(self) -> None:
        self.groups: dict[str, list[Statement]] = {}  # By slot.
        self.ids: set[bytes | None] = set()

    def takes(self, sql: str, slot: str, row_id: bytes | None) -> bool:
        group = self.groups.get(slot)
        if group and group[0][0] != sql:
            return False
        if row_id is None:  # It could be any row, so it may pass nothing.
            return group is not None and len(self.groups) == 1
        return row_id not in self.ids


class Backlog:
    """A write moves forward to join its like, but never past one that may concern its row."""

    def __init__(self) -> None:
        self.size = 0
        self._groups: list[list[Statement]] = []
        self._open: dict[str, _Stretch] = {}  # By table.

    def add(self, statement: Statement) -> None:
        self.size += 1
        sql, values, _ = statement
        if (shape := _shape(sql)) is None:
            self._groups.append([statement])
            for named in _words(sql).intersection(self._open):
                del self._open[named]
            return
        row_id = values[0] if shape.is_by_id else None
        stretch = self._open.get(shape.table)
        if stretch is None or not stretch.takes(sql, shape.slot, row_id):
            stretch = self._open[shape.table] = _Stretch()
        if (group := stretch.groups.get(shape.slot)) is None:
            group = stretch.groups[shape.slot] = []
            self._groups.append(group)
        group.append(statement)
        stretch.ids.add(row_id)

    def take(self) -> list[Statement]:
        statements = [
            _merged(group[start : start + MAX_MERGED])
            for group in self._groups
            for start in range(0, len(group), MAX_MERGED)
        ]
        self.size, self._groups, self._open = 0, [], {}
        return statements
