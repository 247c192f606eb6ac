"""Notices when the files of an open SQLite ledger are deleted, moved, replaced or overwritten.

SQLite goes on with the files that it has open, whatever becomes of their names, and would commit
records that no other process can find.
"""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

import apsw

from onceward import system
from onceward.ledger.database import Busy

Identity = tuple[int, int] | None  # A device and an inode, or None where there is no file.


class Loss(NamedTuple):
    cause: str
    keeps_database: bool  # Only its side files are affected, so it is still the same ledger.
    keeps_log: bool
    may_checkpoint: bool  # Copying the log into the database would touch nothing of another's.


def status_of(path: Path | str) -> os.stat_result | None:
    """Raises OSError if it cannot look, which `Path.exists` would report as a missing file."""
    try:
        return os.stat(path)  # noqa: PTH116  # A string is quicker, and every commit comes here.
    except (FileNotFoundError, NotADirectoryError):
        return None


def _identity(status: os.stat_result | None) -> Identity:
    return (status.st_dev, status.st_ino) if status else None


def _claims(identities: list[Identity]) -> list[str]:
    """One for the files as a set, and then one for each."""
    return [str(identities), *(str(identity) for identity in identities if identity)]


def _side_files(path: Path) -> list[Path]:
    return [Path(f"{path}-wal"), Path(f"{path}-shm")]


def refuse_while_stale(path: Path) -> None:
    """Raises Busy while a process uses some of these files together with one that is gone.

    To open them now would mix two logs or two sets of locks, and corrupt the database.
    """
    identities = [_identity(status_of(file)) for file in (path, *_side_files(path))]
    whole, *parts = (system.is_claimed(path.parent, claim) for claim in _claims(identities))
    if (any(parts) and not whole) or (None in identities[1:] and _is_open_elsewhere(path)):
        raise Busy(
            f"Cannot use the ledger {path}: one of its files was removed or replaced, and a "
            "process still has the others open. Stop that process, or let it run if it is frozen"
        )


def _is_open_elsewhere(path: Path) -> bool:
    """This also finds a node of the first release, which makes no claims."""
    try:
        with contextlib.closing(apsw.Connection(str(path), apsw.SQLITE_OPEN_READWRITE)) as db:
            db.execute("PRAGMA locking_mode = EXCLUSIVE; PRAGMA user_version").fetchall()
    except apsw.BusyError:
        return True
    except (apsw.NotADBError, apsw.CorruptError, apsw.ReadOnlyError):
        pass  # Whoever goes on to open it reports that.
    except apsw.IOError:
        if os.access(path, os.W_OK):  # A read-only file cannot be locked, but can be read.
            raise
    return False


class OpenFiles:
    """The files that a connection has just opened."""

    def __init__(self, path: Path, name: Path, secret: bytes) -> None:
        """`name` is the path as it was given, which may lead through links that change."""
        self._path, self._secret = path, secret
        self._names = [str(each) for each in (name, *_side_files(path))]
        self._identities = [_identity(status_of(name)) for name in self._names]
        self.database = self._identities[0]
        self._size = self._changed_at = 0
        self._claims = system.Claims(path.parent, _claims(self._identities))

    def close(self) -> None:
        self._claims.close()

    def loss(self) -> Loss | None:
        """None while all is well. Raises OSError if it cannot look. Every commit calls it twice."""
        database, wal, shm = found = [*map(status_of, self._names)]
        identities = [(each.st_dev, each.st_ino) if each else None for each in found]
        if database and identities[0] == self.database and self._is_overwritten(database):
            cause = f"{self._names[0]} was overwritten, and its -wal and -shm no longer fit it"
            return Loss(cause, keeps_database=False, keeps_log=False, may_checkpoint=False)
        if identities == self._identities:
            return None
        kept = [now == then for now, then in zip(identities, self._identities, strict=True)]
        cause = ", and ".join(
            f"{name} was {'replaced' if status else 'deleted or moved'}"
            for name, status, is_kept in zip(self._names, found, kept, strict=True)
            if not is_kept
        )
        # A program that merely reads the ledger makes an empty log where there is none.
        has_other_log = wal and not kept[1] and not (kept[0] and wal.st_size == 0)
        has_other_index = shm and not kept[2]
        return Loss(cause, kept[0], kept[1], not (has_other_log or has_other_index))

    def _is_overwritten(self, status: os.stat_result) -> bool:
        """Checkpoints change the file too, but never shrink it or change its mode or secret."""
        if status.st_mtime_ns == self._changed_at and status.st_size == self._size:
            return False
        if status.st_size < self._size:
            return True
        # It may not open, or be read half way through a checkpoint. Then the next look tells.
        with contextlib.suppress(apsw.Error):
            if not self._is_in_wal_mode() or self._has_other_secret():
                return True
            self._size, self._changed_at = status.st_size, status.st_mtime_ns
        return False

    def _is_in_wal_mode(self) -> bool:
        # Through SQLite, since to close a descriptor of our own would drop its locks on the file.
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_MAIN_DB
        file = apsw.VFSFile("", str(self._path), [flags, 0])
        try:
            header = file.xRead(20, 0)
        finally:
            file.xClose()
        return header.startswith(b"SQLite format 3\0") and header[18:] == b"\2\2"

    def _has_other_secret(self) -> bool:
        """Reads the database file alone. A young ledger's tables are still only in the log."""
        flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
        with contextlib.closing(apsw.Connection(f"{self._path.as_uri()}?immutable=1", flags)) as db:
            if not db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'secrets'").fetchall():
                return False
            stored = db.execute("SELECT value FROM secrets WHERE name = 'digest'").fetchall()
        return any(str(value).lower() != self._secret.hex() for (value,) in stored)
