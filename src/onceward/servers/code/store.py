"""The index on disk. It is only a cache: a damaged one is thrown away."""

import threading
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import apsw

from onceward.servers.code.parsing import Parsed
from onceward.servers.code.symbols import Place, Symbol, Use

FORMAT = 1
DAMAGE = (apsw.CorruptError, apsw.NotADBError)

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON;
PRAGMA cache_size = -32000;
PRAGMA journal_size_limit = 8000000;
PRAGMA wal_autocheckpoint = 8000;
CREATE TABLE IF NOT EXISTS files (
    id INTEGER PRIMARY KEY, path TEXT NOT NULL UNIQUE, stamp TEXT NOT NULL,
    skipped TEXT, is_plain INTEGER NOT NULL, has_errors INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS symbols (
    file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE, folded TEXT NOT NULL,
    name TEXT NOT NULL, container TEXT NOT NULL, kind TEXT NOT NULL,
    line INTEGER NOT NULL, col INTEGER NOT NULL,
    start_line INTEGER NOT NULL, end_line INTEGER NOT NULL
);
CREATE INDEX IF NOT EXISTS symbols_by_name ON symbols (name);
CREATE INDEX IF NOT EXISTS symbols_by_file ON symbols (file);
CREATE TABLE IF NOT EXISTS uses (
    file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE,
    name TEXT NOT NULL, places BLOB NOT NULL, PRIMARY KEY (file, name)
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS uses_by_name ON uses (name);
"""
_SYMBOL = "path, name, container, kind, line, col, start_line, end_line"
_SYMBOLS = "symbols JOIN files ON id = file"
_USES = "uses JOIN files ON id = file"


class Entry(NamedTuple):
    path: str
    stamp: str
    parsed: Parsed | None = None
    skipped: str | None = None  # Why it was not parsed.
    is_plain: bool = True


class Store:
    """Safe for several threads, and for several servers on one root."""

    def __init__(self, folder: Path, fingerprint: int) -> None:
        self._path = folder / f"index-{FORMAT}-{fingerprint:08x}.db"
        self._lock = threading.Lock()
        try:
            self._open()
        except DAMAGE:
            self.reset()

    def _open(self) -> None:
        self._db = apsw.Connection(str(self._path))
        self._db.set_busy_timeout(30_000)
        self._db.transaction_mode = "IMMEDIATE"
        for _ in range(100):
            try:
                self._db.execute(_SCHEMA).fetchall()
                return
            except apsw.BusyError as busy:  # The switch to WAL does not wait for a rival.
                fault = busy
                apsw.sleep(20)
        raise fault

    def reset(self) -> None:
        with self._lock:
            self._db.close(force=True)
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._open()

    def write(self, entries: Sequence[Entry], removed: Iterable[str] = ()) -> None:
        with self._lock, self._db as db:
            stale = [*removed, *(entry.path for entry in entries)]
            db.executemany("DELETE FROM files WHERE path = ?", [(path,) for path in stale])
            for path, stamp, parsed, skipped, is_plain in entries:
                row = path, stamp, skipped, is_plain, bool(parsed and parsed.has_errors)
                db.execute("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?)", row)
                if parsed:
                    file = db.last_insert_rowid()
                    db.executemany(
                        "INSERT INTO symbols VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                        [(file, each.qualified.lower(), *each[1:]) for each in parsed.symbols],
                    )
                    db.executemany(
                        "INSERT INTO uses VALUES (?, ?, ?)",
                        [(file, name, at.tobytes()) for name, at in sorted(parsed.uses.items())],
                    )

    def _rows(self, query: str, *values: str | int) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    def stamps(self) -> dict[str, str]:
        return dict(self._rows("SELECT path, stamp FROM files"))

    def skipped(self) -> dict[str, str]:
        return dict(self._rows("SELECT path, skipped FROM files WHERE skipped IS NOT NULL"))

    def has_errors(self, path: str) -> bool:
        return bool(self._rows("SELECT 1 FROM files WHERE path = ? AND has_errors", path))

    def named(self, name: str) -> list[Symbol]:
        order = "kind = 'declaration', path, line, col"
        query = f"SELECT {_SYMBOL} FROM {_SYMBOLS} WHERE name = ? ORDER BY {order}"
        return list(map(Symbol._make, self._rows(query, name)))

    def defined_in(self, path: str) -> list[Symbol]:
        query = f"SELECT {_SYMBOL} FROM {_SYMBOLS} WHERE path = ? ORDER BY line, col"
        return list(map(Symbol._make, self._rows(query, path)))

    def search(
        self, words: Sequence[str], kind: str | None, folder: str, offset: int, limit: int
    ) -> tuple[list[Symbol], int]:
        """A page of the symbols whose qualified name holds every word, and how many do."""
        tests = ["instr(folded, ?)"] * len(words)
        values = [word.lower() for word in words]
        if kind:
            tests.append("kind = ?")
            values.append(kind)
        if folder != ".":
            tests.append("instr(path || '/', ?) = 1")
            values.append(f"{folder}/")
        matching = f"FROM {_SYMBOLS} WHERE {' AND '.join(tests)}"
        best_first = """name != ?, instr(lower(name), ?) = 0, length(name),
                        kind IN ('declaration', 'field', 'variable'), path, line, col"""
        query = f"""SELECT count(*) OVER (), {_SYMBOL} {matching}
                    ORDER BY {best_first} LIMIT ? OFFSET ?"""
        rows = self._rows(query, *values, words[-1], words[-1].lower(), limit, offset)
        total = rows[0][0] if rows else 0
        if offset and not rows:
            ((total,),) = self._rows(f"SELECT count(*) {matching}", *values)
        return [Symbol._make(row[1:]) for row in rows], total

    def uses(self, name: str) -> list[Use]:
        rows = self._rows(f"SELECT path, places FROM {_USES} WHERE name = ?", name)
        return sorted(use for row in rows for use in _unpack(*row))

    def uses_in(self, path: str, name: str) -> list[Use]:
        query = f"SELECT path, places FROM {_USES} WHERE path = ? AND name = ?"
        return [use for row in self._rows(query, path, name) for use in _unpack(*row)]

    def not_plain(self, name: str) -> list[str]:
        """The files that use the name and are not plain UTF-8."""
        query = f"SELECT path FROM {_USES} WHERE name = ? AND NOT is_plain"
        return [path for (path,) in self._rows(query, name)]


def _unpack(path: str, packed: bytes) -> list[Use]:
    numbers = array("I", packed)
    triples = zip(numbers[::3], numbers[1::3], numbers[2::3], strict=True)
    return [Use(Place(path, line, column), roles) for line, column, roles in triples]
