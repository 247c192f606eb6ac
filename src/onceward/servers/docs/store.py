"""The index on disk. Each thread has a `Store` of its own, and each change is one transaction."""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import apsw

from onceward.servers.docs.chunks import Chunk
from onceward.servers.docs.files import Skipped
from onceward.servers.docs.formats import Document
from onceward.servers.docs.words import spaced

FORMAT = 1
_BUSY_SECONDS = 30


class Store:
    def __init__(self, path: Path, *, durable: bool = False) -> None:
        """Only what cannot be read again from the files needs to be `durable`."""
        try:
            self.db = apsw.Connection(str(path))
            self.db.set_busy_timeout(_BUSY_SECONDS * 1000)
            self._share()
            self.db.pragma("synchronous", "full" if durable else "normal")
            self.db.pragma("foreign_keys", True)
            self.db.pragma("cache_size", -16_000)  # KB
            if not self.db.pragma("user_version"):
                with self._writing():
                    if not self.db.pragma("user_version"):
                        self.rows(Path(__file__).with_name("schema.sql").read_text())
            found = self.db.pragma("user_version")
        except apsw.Error as fault:
            raise ValueError(f"the index {path} cannot be opened: {fault}") from None
        if found != FORMAT:
            raise ValueError(f"the index {path} has format {found}: upgrade Onceward to use it")

    def rows(self, sql: str, *values: Any) -> list[Any]:
        return self.db.execute(sql, values).fetchall()

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        with self.db:
            yield

    def totals(self) -> tuple[int, int]:
        """How many chunks there are, and how many were ever removed."""
        ((chunks, removed),) = self.rows("SELECT chunks, removed FROM totals")
        return chunks, removed

    def stamps(self) -> dict[str, str]:
        return dict(self.rows("SELECT source, stamp FROM documents WHERE origin = 'file'"))

    def forget_unreadable(self) -> None:
        with self._writing():
            self.rows("DELETE FROM documents WHERE skipped = 'unreadable'")

    def has(self, source: str, origin: str) -> bool:
        sql = "SELECT 1 FROM documents WHERE source = ? AND origin = ?"
        return bool(self.rows(sql, source, origin))

    def put_file(self, source: str, stamp: str, found: Document | Skipped) -> None:
        document = found if isinstance(found, Document) else Document([])
        why = (found.reason, found.detail) if isinstance(found, Skipped) else (None, None)
        with self._writing():
            sql = "UPDATE documents SET stamp = ?, skipped = ?, detail = ? WHERE id = ?"
            self.rows(sql, stamp, *why, self._put(source, "file", document))

    def put_added(self, source: str, content: str, document: Document) -> None:
        with self._writing():
            sql = "UPDATE documents SET content = ? WHERE id = ?"
            self.rows(sql, content, self._put(source, "added", document))

    def remove(self, source: str, origin: str) -> bool:
        with self._writing():
            sql = "DELETE FROM documents WHERE source = ? AND origin = ? RETURNING id"
            return bool(self.rows(sql, source, origin))

    def documents(self, after: tuple[str, str], limit: int, skipped: bool) -> list[Any]:
        sql = """
            SELECT source, origin, metadata, skipped, detail,
                   (SELECT count(*) FROM chunks WHERE document = documents.id)
            FROM documents WHERE (source, origin) > (?, ?) AND (skipped IS NOT NULL) = ?
            ORDER BY source, origin LIMIT ?"""
        return self.rows(sql, *after, skipped, limit)

    def counts(self) -> dict[str | None, int]:
        """Documents by the reason they were skipped for, and under None those that were not."""
        return dict(self.rows("SELECT skipped, count(*) FROM documents GROUP BY skipped"))

    def passage(self, chunk: int) -> tuple[str, dict[str, Any]]:
        sql = """
            SELECT text, metadata, source, heading, page
            FROM chunks JOIN documents ON documents.id = document WHERE chunks.id = ?"""
        ((text, metadata, source, heading, page),) = self.rows(sql, chunk)
        place = {name: at for name, at in (("heading", heading), ("page", page)) if at}
        return text, {"source": source, **place, **json.loads(metadata)}

    def matching(self, filters: dict[str, Any]) -> list[int]:
        """The chunks that have one of the given values under every name."""
        tests, values = [], []
        for name, wanted in filters.items():
            tests.append(_FILTERS.get(name, _FIELD_FILTER))
            options = wanted if isinstance(wanted, list) else [wanted]
            if name in _FILTERS:
                values.append(json.dumps(options))
            else:
                values += [name, json.dumps([_field_value(option) for option in options])]
        sql = f"SELECT json_group_array(id) FROM chunks WHERE {' AND '.join(tests)}"
        return list(json.loads(self.rows(sql, *values)[0][0]))

    def unembedded(self, model: str, after: int) -> list[int]:
        sql = """
            SELECT id FROM chunks WHERE id > ?
            AND NOT EXISTS (SELECT 1 FROM vectors WHERE chunk = chunks.id AND model = ?)"""
        return [chunk for (chunk,) in self.rows(sql, after, model)]

    def newest(self) -> int:
        return int(self.rows("SELECT coalesce(max(id), 0) FROM chunks")[0][0])

    def to_embed(self, chunk: int, model: str) -> Chunk | None:
        """None if the chunk has gone, or another server has embedded it meanwhile."""
        sql = """
            SELECT text, heading, page FROM chunks WHERE id = ?
            AND NOT EXISTS (SELECT 1 FROM vectors WHERE chunk = chunks.id AND model = ?)"""
        return next((Chunk(*row) for row in self.rows(sql, chunk, model)), None)

    def put_vector(self, chunk: int, model: str, vector: bytes) -> None:
        sql = """
            INSERT OR IGNORE INTO vectors (chunk, model, vector)
            SELECT id, ?, ? FROM chunks WHERE id = ?"""
        with self._writing():
            self.rows(sql, model, vector, chunk)

    def _put(self, source: str, origin: str, document: Document) -> int:
        sql = """
            INSERT INTO documents (source, origin, metadata) VALUES (?, ?, ?)
            ON CONFLICT DO UPDATE SET metadata = excluded.metadata RETURNING id"""
        owner: int = self.rows(sql, source, origin, json.dumps(document.metadata))[0][0]
        self.rows("DELETE FROM fields WHERE document = ?", owner)
        for name, value in _fields(document.metadata):
            self.rows("INSERT OR IGNORE INTO fields VALUES (?, ?, ?)", name, value, owner)
        self._put_chunks(owner, document.chunks)
        return owner

    def _put_chunks(self, owner: int, chunks: list[Chunk]) -> None:
        """A chunk that an edit left alone keeps its row, and so its vector."""
        old = defaultdict(list)
        sql = "SELECT id, text, heading, page FROM chunks WHERE document = ?"
        for chunk_id, *columns in self.rows(sql, owner):
            old[Chunk(*columns)].append(chunk_id)
        new = []
        for chunk in chunks:
            if old[chunk]:
                old[chunk].pop()
            else:
                sql = "INSERT INTO chunks (document, text, heading, page) VALUES (?, ?, ?, ?)"
                self.rows(sql, owner, chunk.text, chunk.heading, chunk.page)
                new.append((self.db.last_insert_rowid(), chunk))
        gone = [(chunk_id,) for ids in old.values() for chunk_id in ids]
        self.db.executemany("DELETE FROM chunks WHERE id = ?", gone)
        words = ((chunk_id, spaced(chunk.searchable)) for chunk_id, chunk in new)
        self.db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", words)

    def _share(self) -> None:
        """SQLite does not wait for this switch when two servers make it at once."""
        for _ in range(_BUSY_SECONDS * 20):
            with contextlib.suppress(apsw.BusyError):
                self.db.pragma("journal_mode", "wal")
                return
            time.sleep(0.05)
        raise apsw.BusyError("another program has locked it")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self.rows("BEGIN IMMEDIATE")
        try:
            yield
            self.rows("COMMIT")
        finally:
            if self.db.in_transaction:
                self.rows("ROLLBACK")


_FIELD_FILTER = """document IN (
    SELECT document FROM fields WHERE name = ? AND value IN (SELECT value FROM json_each(?)))"""
_FILTERS = {
    "page": "page IN (SELECT value FROM json_each(?))",
    "heading": """EXISTS (
        SELECT 1 FROM json_each(?) WHERE instr(' > ' || heading || ' > ', ' > ' || value || ' > '))
    """,
    "source": """document IN (
        SELECT documents.id FROM json_each(?) CROSS JOIN documents ON source
        BETWEEN value AND iif(substr(value, -1) = '/', value || char(1114111), value))""",
}


def _fields(metadata: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in metadata.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                yield from _fields(item, f"{prefix}{name}.")
            else:
                yield prefix + name, _field_value(item)


def _field_value(value: Any) -> str:
    return json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value)
