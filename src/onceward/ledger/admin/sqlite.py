"""A whole ledger in a SQLite file."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apsw

from onceward.ledger import schema
from onceward.ledger.admin import files
from onceward.ledger.admin.access import Access
from onceward.ledger.admin.tables import Table, latest_format
from onceward.ledger.database import LedgerError, NoLedger, Row
from onceward.ledger.sqlite import database as sqlite
from onceward.ledger.sqlite import open_files


class _File(Access):
    def __init__(self, path: Path, name: Path) -> None:
        self._path, self._name = path, name
        self.db = apsw.Connection(str(path), apsw.SQLITE_OPEN_READWRITE)
        self.db.set_busy_timeout(5000)

    def stream(self, sql: str, *parameters: Any) -> Iterator[Row]:
        with _explaining(self._name):  # Here, or the copy that reads these would get the blame.
            yield from self.db.execute(sql, parameters)

    def run(self, sql: str, *parameters: Any) -> None:
        self.rows(sql, *parameters)

    def migrate(self, version: int) -> None:
        for script in schema.migrations("sqlite")[self.format : version]:
            self.run(script)
        self.run(f"PRAGMA user_version = {version}")
        self.format = version

    def load(self, table: Table, rows: Iterator[Row]) -> None:
        names, places = ", ".join(table.names), ", ".join("?" * len(table.names))
        self.db.executemany(f"INSERT INTO {table.name} ({names}) VALUES ({places})", rows)

    def parts(self) -> set[str]:
        sql = """SELECT name FROM sqlite_schema WHERE type IN ('index', 'view') UNION
                 SELECT t.name || '.' || c.name FROM sqlite_schema t, pragma_table_info(t.name) c
                 WHERE t.type = 'table'"""
        return {name for (name,) in self.stream(sql)}

    def damage(self) -> Iterator[str]:
        try:
            for (found,) in self.db.execute("PRAGMA integrity_check"):
                lines = str(found).splitlines()
                yield from (line for line in lines if not line.startswith(("ok", "***")))
        except apsw.CorruptError as fault:
            yield str(fault)

    def exposed_files(self) -> list[str]:
        is_exposed = os.name == "posix" and self._path.stat().st_mode & 0o077
        return [str(self._path)] if is_exposed else []


@contextlib.contextmanager
def _explaining(name: Path) -> Iterator[None]:
    try:
        yield
    except apsw.Error as fault:
        raise LedgerError(str(sqlite.explain(name, fault))) from None
    except UnicodeDecodeError:
        raise LedgerError(f"Cannot use the ledger {name}: it holds text that is corrupt") from None


@contextlib.contextmanager
def _opened(path: Path, name: Path) -> Iterator[_File]:
    with _explaining(name):
        file = _File(path, name)
        with contextlib.closing(file.db):
            yield file


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[Access]:
    if not sqlite.holds_anything(path):
        raise NoLedger(path)
    try:
        sqlite.retry_while_busy(lambda: open_files.refuse_while_stale(path.resolve()))
    except (OSError, apsw.Error) as fault:
        raise sqlite.explain(path, fault) from None
    with _opened(path, path) as file:
        file.run("PRAGMA query_only = ON; BEGIN")
        file.format = sqlite.format_of(file.rows, path, latest_format())
        if not file.format:
            raise NoLedger(path)
        yield file


@contextlib.contextmanager
def creation(path: Path) -> Iterator[Access]:
    # SQLite would play an earlier ledger's log into the new one.
    for taken in (path, Path(f"{path}-wal")):
        files.refuse_existing(taken)
    with files.new_file(path) as draft, _opened(draft, path) as file:
        # A draft that fails is thrown away, so it needs no journal.
        file.run(f"PRAGMA page_size = {sqlite.PAGE_SIZE}; PRAGMA journal_mode = OFF")
        file.run(f"PRAGMA application_id = {sqlite.APPLICATION_ID}; PRAGMA cache_size = -32768")
        file.run("BEGIN")
        yield file
        file.run("COMMIT")
