"""The ledger in one SQLite file, shared by any number of processes on one machine.

Statements run on the event loop, where they take microseconds and never wait for a lock. Only
COMMIT, which waits for the disk, runs on a thread. Running statements there too would be slower:
each would have to win the interpreter back from the loop.
"""

import asyncio
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import apsw

from onceward import system
from onceward.ledger import schema
from onceward.ledger.database import Busy, Connection, LedgerError, Lookup, NoLedger, Row, T

APPLICATION_ID = 0x4F4E4345  # "ONCE"
OPEN_PATIENCE = 15.0
# A commit writes a page of each table and index that it touches, and most rows are small.
PAGE_SIZE = 2048

_CAUSES: dict[type[Exception], str] = {
    apsw.FullError: "the disk is full",
    apsw.ReadOnlyError: "it is read-only",
    apsw.CantOpenError: "it cannot be opened",
    apsw.NotADBError: "it is corrupt, or not a database",
    apsw.CorruptError: "it is corrupt",
    apsw.IOError: "the disk failed or is full",
}


def explain(path: Path, fault: Exception) -> Exception:
    if isinstance(fault, apsw.ConstraintError | apsw.TooBigError):
        return fault  # The fault of one change, not of the ledger.
    if isinstance(fault, apsw.BusyError):
        return Busy(f"Another process holds the write lock of the ledger {path}")
    cause = _CAUSES.get(type(fault)) or getattr(fault, "strerror", None) or fault
    return LedgerError(f"Cannot use the ledger {path}: {cause}")


def _nodes_folder(path: Path) -> Path:
    return path.with_name(f"{path.name}-nodes")


def holds_anything(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def format_of(rows: Callable[[str], Sequence[Row]], path: Path, latest: int) -> int:
    """0 for an empty database. Raises for one that this release must not touch."""
    version, application, tables = rows(
        """SELECT user_version, application_id, (SELECT count(*) FROM sqlite_schema)
           FROM pragma_user_version, pragma_application_id"""
    )[0]
    schema.refuse_newer(path, version, latest)
    if tables and application != APPLICATION_ID:
        raise LedgerError(f"The ledger {path} is some other program's database")
    return int(version)


class _Connection:
    was_evicted = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self.db = apsw.Connection(str(path), statementcachesize=200)
        self._cursor = self.db.cursor()

    def run(self, sql: str, *parameters: Any) -> None:
        try:
            self._cursor.execute(sql, parameters)
        except apsw.Error as fault:
            raise explain(self._path, fault) from None

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]:
        try:
            return self._cursor.execute(sql, parameters).fetchall()
        except apsw.Error as fault:
            raise explain(self._path, fault) from None

    def expect(self, lookup: Lookup, rows: Sequence[Row]) -> None:
        pass

    def is_alive(self, node: str) -> bool:
        return system.is_held(_nodes_folder(self._path) / node)

    is_present = is_alive

    def evict(self, node: str) -> bool:
        return not self.is_alive(node)

    def roll_back(self) -> None:
        if self.db.in_transaction:
            self.run("ROLLBACK")


class Sqlite:
    death_is_certain, lease_time, brings_news = True, 0.0, False

    def __init__(self, path: Path, *, may_create: bool = True) -> None:
        self.on_news: Callable[[], None] = lambda: None
        self.path = path.expanduser().resolve()  # Every node must find the same lock files.
        self._nodes = _nodes_folder(self.path)
        self._held: tuple[Path, int] | None = None
        try:
            if not (may_create or holds_anything(self.path)):
                raise NoLedger(self.path)
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.path.exists():
                self.path.touch(mode=0o600)  # SQLite gives its side files the same mode.
            self._writer = _Connection(self.path)
            try:
                self.secret = _patiently(self._prepare)
            except BaseException:
                self._writer.db.close()
                raise
            self._reader = _Connection(self.path)
        except (OSError, apsw.Error) as fault:
            raise explain(self.path, fault) from None
        # A reader waits only while SQLite rebuilds its index after a crash.
        self._reader.db.set_busy_timeout(200)
        self._syncs = True
        self._commits: queue.SimpleQueue[asyncio.Future[None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._commit_for_ever, name="commit", daemon=True).start()

    def _prepare(self) -> bytes:
        writer = self._writer
        writer.roll_back()
        scripts = schema.migrations("sqlite")
        version = self._version(len(scripts))  # Before anything changes a file that is not ours.
        writer.run(f"PRAGMA page_size = {PAGE_SIZE}")
        writer.rows("PRAGMA journal_mode = WAL")
        writer.rows("PRAGMA wal_autocheckpoint = 4000")
        writer.rows("PRAGMA journal_size_limit = 16777216")
        writer.run("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        if version < len(scripts):
            writer.run("BEGIN IMMEDIATE")
            for script in scripts[self._version(len(scripts)) :]:
                writer.run(script)
            writer.run("INSERT OR IGNORE INTO secrets VALUES ('digest', ?1)", secrets.token_hex())
            writer.run(f"PRAGMA application_id = {APPLICATION_ID}")
            writer.run(f"PRAGMA user_version = {len(scripts)}; COMMIT")
        return bytes.fromhex(writer.rows("SELECT value FROM secrets WHERE name = 'digest'")[0][0])

    def _version(self, latest: int) -> int:
        return format_of(self._writer.rows, self.path, latest)

    async def write(
        self, work: Callable[[Connection], T], *, sync: bool, lookups: Iterable[Lookup] = ()
    ) -> T:
        writer = self._writer
        if sync != self._syncs:
            writer.run(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncs = sync
        try:
            writer.run("BEGIN IMMEDIATE")
            result = work(writer)
            await self._commit()
        except Exception:
            writer.roll_back()
            raise
        return result

    def _commit(self) -> asyncio.Future[None]:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._commits.put(done)
        return done

    def _commit_for_ever(self) -> None:
        while (done := self._commits.get()) is not None:
            try:
                self._writer.run("COMMIT")
            except Exception as fault:
                done.get_loop().call_soon_threadsafe(done.set_exception, fault)
            else:
                done.get_loop().call_soon_threadsafe(done.set_result, None)

    async def read(self, work: Callable[[Connection], T]) -> T:
        try:
            self._reader.run("BEGIN")
            return work(self._reader)
        finally:
            self._reader.roll_back()

    async def size(self) -> int:
        sql = """SELECT (page_count - freelist_count) * page_size
                 FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int(await self.read(lambda connection: connection.rows(sql)[0][0]))

    def clock(self) -> tuple[str, float]:
        return system.boot_name(), time.monotonic()

    def hold(self, node: str) -> None:
        try:
            self._nodes.mkdir(mode=0o700, exist_ok=True)
            if self._held is None or not self._held[0].exists():
                self._held = self._nodes / node, system.hold_file(self._nodes / node)
        except OSError as fault:
            raise explain(self.path, fault) from None

    def has_held(self, since: float) -> bool:
        return True

    async def close(self) -> None:
        self._commits.put(None)
        self._reader.db.close()
        self._writer.db.close()
        if self._held:
            self._held[0].unlink(missing_ok=True)
            os.close(self._held[1])


def _patiently(prepare: Callable[[], T]) -> T:
    """SQLite's own busy timeout does not cover nodes that race to create one ledger."""
    give_up_at = time.monotonic() + OPEN_PATIENCE
    while time.monotonic() < give_up_at:
        try:
            return prepare()
        except Busy:
            time.sleep(0.01)
    return prepare()
