"""Rewrites a ledger's file, so that no deleted byte is left in it or in its log."""

import contextlib
import time
from pathlib import Path

import apsw

from onceward.ledger.database import LedgerError

WAIT = 10.0  # For other processes' locks and snapshots.
_PIECE = 1 << 20


def scrub(path: Path) -> None:
    """Raises LedgerError. Other nodes wait to write meanwhile."""
    try:
        with _connected(path) as writer:
            with _connected(path) as reader:
                # While this snapshot lasts, no checkpoint can make the file any shorter.
                reader.execute("BEGIN; SELECT count(*) FROM secrets").fetchall()
                _rewrite(writer)
            _empty_log(writer)
    except apsw.Error as fault:
        raise LedgerError(
            f"The erased text may still be in {path}: {fault}. Run this again"
        ) from None


def _connected(path: Path) -> contextlib.closing[apsw.Connection]:
    connection = apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)
    connection.set_busy_timeout(int(1000 * WAIT))
    connection.pragma("secure_delete", "ON")
    return contextlib.closing(connection)


def _rewrite(writer: apsw.Connection) -> None:
    """The file keeps its size, since a node takes one that shrinks to have been overwritten."""
    pages = writer.pragma("page_count")
    writer.execute("VACUUM")
    with writer:
        writer.execute("CREATE TABLE padding (zeros)")
        while (missing := (pages - writer.pragma("page_count")) * writer.pragma("page_size")) > 0:
            writer.execute("INSERT INTO padding VALUES (zeroblob(?))", [min(missing, _PIECE)])
        writer.execute("DROP TABLE padding")


def _empty_log(writer: apsw.Connection) -> None:
    give_up_at = time.monotonic() + WAIT
    while writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
        if time.monotonic() > give_up_at:
            raise apsw.BusyError("another process keeps reading its log")
        time.sleep(0.02)
