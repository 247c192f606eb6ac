"""What a format consists of. Its migrations say so, and no second list can fall behind them."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import apsw

from onceward.ledger import schema
from onceward.ledger.database import Row

_FLEETING = {"signals", "mail"}  # Messages between live nodes, which mean nothing to a copy.


class Column(NamedTuple):
    name: str
    type: str
    is_optional: bool


class Table(NamedTuple):
    name: str
    columns: tuple[Column, ...]
    key: tuple[str, ...]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def select_all(self) -> str:
        order = f" ORDER BY {', '.join(self.key)}" if self.key else ""
        return f"SELECT {', '.join(self.names)} FROM {self.name}{order}"


class Contents(NamedTuple):
    """A ledger on its way from one place to another. It can be gone through once."""

    format: int
    tables: Iterable[tuple[Table, Iterator[Row]]]


def latest_format() -> int:
    return len(schema.migrations("shared"))


def lasting(version: int) -> list[Table]:
    return [table for table in describe(version)[0] if table.name not in _FLEETING]


@functools.cache
def describe(version: int) -> tuple[list[Table], list[str]]:
    """The tables that both databases have in this format, and their indexes and views by name."""
    with contextlib.closing(apsw.Connection(":memory:")) as model:
        for script in schema.migrations("shared")[:version]:
            model.execute(script).fetchall()
        sql = "SELECT name FROM sqlite_schema WHERE type = ? AND sql IS NOT NULL ORDER BY name"
        tables = [_table(model, str(name)) for (name,) in model.execute(sql, ["table"]).fetchall()]
        others = model.executemany(sql, [["index"], ["view"]])
        return tables, [str(name) for (name,) in others]


def _table(model: apsw.Connection, name: str) -> Table:
    sql = 'SELECT name, type, NOT ("notnull" OR pk) FROM pragma_table_info(?) ORDER BY cid'
    columns = (Column(str(a), str(b), bool(c)) for a, b, c in model.execute(sql, [name]))
    sql = "SELECT name FROM pragma_table_info(?) WHERE pk ORDER BY pk"
    return Table(name, tuple(columns), tuple(str(key) for (key,) in model.execute(sql, [name])))
