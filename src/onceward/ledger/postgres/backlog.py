"""Statements that have yet to be sent. Inserts into one table are merged, to cost less."""

import functools
import re

from onceward.ledger.postgres.wire import Statement

_PLAIN_INSERT = re.compile(
    r"(INSERT INTO (\w+)[\w\s(),]* VALUES )(\([?\d,\s]+\))(\s+ON CONFLICT DO NOTHING)?"
)
_SIZES = 16, 8, 4, 2, 1  # Each is a statement to prepare, so there are few.


@functools.lru_cache(1000)
def _table_inserted_into(sql: str) -> str | None:
    found = _PLAIN_INSERT.fullmatch(sql)
    return found[2] if found else None


@functools.lru_cache(1000)
def _words(sql: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", sql))


@functools.lru_cache(1000)
def _repeated(sql: str, width: int, times: int) -> str:
    found = _PLAIN_INSERT.fullmatch(sql)
    assert found is not None
    numbers = [int(number) for number in re.findall(r"\d+", found[3])]
    rows = (", ".join(f"?{row * width + number}" for number in numbers) for row in range(times))
    return f"{found[1]}({'), ('.join(rows)}){found[4] or ''}"


class Backlog:
    """An insert moves forward to join its like, but never past a statement that names its table."""

    def __init__(self) -> None:
        self.size = 0
        self._groups: list[list[Statement]] = []
        self._open: dict[str, list[Statement]] = {}  # By table.

    def add(self, statement: Statement) -> None:
        self.size += 1
        sql = statement[0]
        table = _table_inserted_into(sql)
        if table and (group := self._open.get(table)) and group[0][0] == sql:
            return group.append(statement)
        self._groups.append([statement])
        for named in _words(sql).intersection(self._open):
            del self._open[named]
        if table:
            self._open[table] = self._groups[-1]
        return None

    def take(self) -> list[Statement]:
        statements: list[Statement] = []
        for group in self._groups:
            while len(group) > 1:
                size = next(size for size in _SIZES if size <= len(group))
                sql = _repeated(group[0][0], len(group[0][1]), size)
                values = [value for each in group[:size] for value in each[1]]
                statements.append(
                    (sql, values, [form for each in group[:size] for form in each[2]])
                )
                del group[:size]
            statements += group
        self.size, self._groups, self._open = 0, [], {}
        return statements
