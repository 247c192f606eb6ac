"""The ledger in one SQLite file, shared by any number of processes on one machine.

Statements run on the event loop, where they take microseconds and never wait for a lock. Only
COMMIT, which waits for the disk, runs on a thread. Running statements there too would be slower:
each would have to win the interpreter back from the loop.

The files are checked before each commit, after each synced one, and whenever `hold` is called. If
only `-wal` or `-shm` is gone, the records are saved and the ledger is reopened. If the database
itself is, everything is refused from then on: another one has other keys and another secret.
"""

import asyncio
import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import apsw

from onceward import system
from onceward.ledger import schema
from onceward.ledger.database import (
    Busy,
    Connection,
    LedgerError,
    NoLedger,
    Row,
    T,
    Unstored,
)
from onceward.ledger.operations import batch
from onceward.ledger.sqlite import open_files, presence, scrubbing

log = logging.getLogger(__name__)

APPLICATION_ID = 0x4F4E4345  # "ONCE"
OPEN_TIMEOUT = 15.0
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
    if isinstance(fault, apsw.NoMemError):
        return MemoryError()
    if isinstance(fault, apsw.BusyError):
        return Busy(f"Another process holds the write lock of the ledger {path}")
    cause = _CAUSES.get(type(fault)) or getattr(fault, "strerror", None) or fault
    return LedgerError(f"Cannot use the ledger {path}: {cause}")


def holds_anything(path: Path) -> bool:
    try:
        status = open_files.status_of(path)
    except OSError as fault:
        raise explain(path, fault) from None
    return status is not None and status.st_size > 0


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
    batch_sql = batch.SQLITE
    is_evicted = False

    def __init__(self, path: Path) -> None:
        self._path = path
        self.db = apsw.Connection(str(path), apsw.SQLITE_OPEN_READWRITE, statementcachesize=200)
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

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        try:
            self._cursor.executemany(sql, rows)
        except apsw.Error as fault:
            raise explain(self._path, fault) from None

    def was_evicted(self) -> bool:
        return self.is_evicted

    def is_alive(self, node: str) -> bool:
        return presence.is_alive(self._path, node, self.rows)

    def is_present(self, node: str) -> bool:
        return presence.is_present(self._path, node, self.rows)

    def evict(self, node: str) -> bool:
        if self.is_alive(node):
            return False
        presence.remove(self._path, node)
        return True

    def roll_back(self) -> None:
        if self.db.in_transaction:
            self.run("ROLLBACK")


class Sqlite:
    death_is_certain, lease_time, notifies = True, 0.0, False

    def __init__(self, path: Path, *, may_create: bool = True) -> None:
        self.on_notification: Callable[[], None] = lambda: None
        self.path = path.expanduser().resolve()  # Every node must find the same lock files.
        self._name = self.path if ".." in path.parts else path.expanduser().absolute()
        self._presence: presence.Presence | None = None
        self._files: open_files.OpenFiles | None = None  # None while no connection is open.
        self._refusal: str | None = None  # Why every write is refused until a restart.
        self._is_writing = False
        self._must_enrol = False  # Its lock file was gone, so others may have taken it for dead.
        self._is_forgotten = False  # They did, and have deleted its row in `nodes`.
        try:
            if not (may_create or holds_anything(self.path)):
                raise NoLedger(self.path)
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            if open_files.status_of(self.path) is None:
                self.path.touch(mode=0o600)  # SQLite gives its side files the same mode.
            self._database = self.path.stat()
            self.secret = retry_while_busy(self._open)
        except (OSError, apsw.Error) as fault:
            raise explain(self.path, fault) from None
        self._commits: queue.SimpleQueue[asyncio.Future[None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._commit_for_ever, name="commit", daemon=True).start()

    def _open(self) -> bytes:
        """Gives the ledger's secret."""
        open_files.refuse_while_stale(self.path)
        with contextlib.ExitStack() as undo:
            self._writer = _Connection(self.path)
            undo.callback(self._writer.db.close)
            secret = self._prepare()
            self._reader = _Connection(self.path)
            undo.callback(self._reader.db.close)
            # A reader waits only while SQLite rebuilds its index after a crash.
            self._reader.db.set_busy_timeout(200)
            self._reader.rows("PRAGMA user_version")  # Opens this log before it can be replaced.
            files = open_files.OpenFiles(self.path, self._name, secret)
            undo.callback(files.close)
            if files.database != (self._database.st_dev, self._database.st_ino):
                raise LedgerError(f"The ledger {self.path} was replaced while it was being opened")
            undo.pop_all()
        self._files, self._syncs = files, True
        return secret

    def _prepare(self) -> bytes:
        writer = self._writer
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

    async def write(self, work: Callable[[Connection], T], *, sync: bool) -> T:
        """The check before the commit lets a node reopen its files and lose no call. The check
        after it keeps a write from being sent on the strength of a record that nobody can find."""
        self._require_files()
        writer = self._writer
        if sync != self._syncs:
            writer.run(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            self._syncs = sync
        self._is_writing = True
        try:
            writer.run("BEGIN IMMEDIATE")
            self._keep_presence()  # Under the write lock, so that no eviction can follow unseen.
            writer.is_evicted = self._must_enrol
            result = work(writer)
            await self._commit()
        except Exception:
            writer.roll_back()
            raise
        finally:
            self._is_writing = False
        self._must_enrol = self._is_forgotten = False
        if sync and (cause := self._check_files()):
            raise LedgerError(cause)
        return result

    def _require_files(self) -> None:
        """Raises Unstored unless the connections are open, on the files that others would find."""
        cause = self._check_files()
        if self._files is None:
            self._reopen()
        elif cause:
            raise Unstored(cause)

    def _check_files(self) -> str | None:
        """If the files have changed, saves what it can, closes them and gives the reason."""
        try:
            loss = self._files.loss() if self._files else None
        except OSError as fault:
            return str(explain(self.path, fault))
        if loss is None:
            return None
        is_saved = loss.keeps_database and loss.keeps_log
        if not is_saved and loss.may_checkpoint:
            is_saved = self._checkpoint()
        self._disconnect(may_checkpoint=False)
        if loss.keeps_database and is_saved:
            log.error("%s. Its records are safe, and the ledger is being reopened", loss.cause)
        else:
            self._refuse(f"{loss.cause}{'' if is_saved else '. Its latest records may be lost'}")
        return f"Cannot use the ledger: {loss.cause}"

    def _refuse(self, cause: str) -> None:
        self._refusal = f"Cannot use the ledger: {cause}. Restart this node"
        log.error("%s. Until then it sends no write", self._refusal)

    def _checkpoint(self) -> bool:
        """Moves every record into the database file, and empties the log. False if it cannot."""
        with contextlib.suppress(LedgerError):
            self._writer.db.set_busy_timeout(500)
            for _ in range(100):  # SQLite does not wait for another node that is doing the same.
                _, frames, copied = self._writer.rows("PRAGMA wal_checkpoint(TRUNCATE)")[0]
                if frames >= 0:
                    return bool(frames == copied)
                time.sleep(0.01)
        return False

    def _disconnect(self, *, may_checkpoint: bool) -> None:
        """By default the last connection checkpoints, and deletes `-wal` and `-shm` by name."""
        if self._files:
            for connection in (self._reader, self._writer):
                connection.db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(not may_checkpoint))
                connection.db.close()
            self._files.close()
            self._files = None

    def _reopen(self) -> None:
        """Raises Busy until the other nodes have let go too."""
        try:
            if not self._refusal:
                status = open_files.status_of(self._name)
                is_same = status and os.path.samestat(status, self._database)
                if is_same and self._open() == self.secret:
                    log.warning("The ledger %s is open again", self.path)
                    return
                self._disconnect(may_checkpoint=False)
                self._refuse(f"{self._name} was deleted, moved or replaced")
        except (OSError, apsw.Error) as fault:
            raise Unstored(str(explain(self.path, fault))) from None
        raise Unstored(self._refusal)

    def _keep_presence(self) -> None:
        if self._presence and self._presence.restore():
            self._must_enrol = True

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
        if self._files is None:
            self._reopen()
        try:
            self._reader.run("BEGIN")
            return work(self._reader)
        finally:
            self._reader.roll_back()

    async def size(self) -> int:
        sql = """SELECT (page_count - freelist_count) * page_size
                 FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int(await self.read(lambda connection: connection.rows(sql)[0][0]))

    async def scrub(self) -> bool:
        await asyncio.to_thread(scrubbing.scrub, self.path)
        return True

    def clock(self) -> tuple[str, float]:
        return system.boot_name(), time.monotonic()

    def hold(self, node: str) -> None:
        """Call it several times a second: that is how an idle node notices what has changed."""
        if self._is_writing and self._presence:
            return  # That write makes the same checks.
        if not self._is_writing:
            self._require_files()
        if self._presence is None:
            try:
                self._presence = presence.Presence(self.path, node, self._read_rows)
            except OSError as fault:
                raise explain(self.path, fault) from None
            return
        self._keep_presence()
        if not self._read_rows("SELECT 1 FROM nodes WHERE id = ?1", node):
            self._must_enrol = self._is_forgotten = True

    def _read_rows(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return self._reader.rows(sql, *parameters)

    def has_held(self, since: float) -> bool:
        return not (self._refusal or self._is_forgotten)

    async def close(self) -> None:
        self._commits.put(None)
        self._disconnect(may_checkpoint=self._check_files() is None)
        self._refusal = self._refusal or f"The ledger {self.path} is closed"
        if self._presence:
            self._presence.close()
            self._presence = None


def retry_while_busy(prepare: Callable[[], T]) -> T:
    """SQLite's own busy timeout does not cover nodes that race to create one ledger."""
    give_up_at = time.monotonic() + OPEN_TIMEOUT
    while time.monotonic() < give_up_at:
        try:
            return prepare()
        except Busy:
            time.sleep(0.01)
    return prepare()
