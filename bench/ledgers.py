"""Makes large ledgers quickly, by copying the rows of one real write."""

import contextlib
import os
import shutil

import apsw

from bench.checks import check
from bench.clients import Stdio
from bench.rig import new_rig

# In order of time, as real ids are, and all older than any real one.
_ID = "printf('0190%04x-%04x-7000-8000-%s', n >> 16, n & 65535, lower(hex(randomblob(6))))"
_DIGEST = "substr(lower(hex(randomblob(32))), 1, length(digest))"
_CHANGES = {
    "operations": {"position": "NULL", "id": "copy", "digest": _DIGEST, "likeness": _DIGEST},
    "history": {"operation": "copy"},
    "payloads": {"position": "NULL", "operation": "copy"},
}


def count(path):
    with contextlib.closing(apsw.Connection(str(path))) as db:
        db.set_busy_timeout(5000)
        return db.execute("SELECT count(*) FROM operations").get


def fill(path, operations):
    with new_rig() as rig:
        gateway = rig.stdio()
        Stdio(gateway).call("write", 0)
        gateway.process.stdin.close()
        gateway.process.wait(30)
        with contextlib.closing(apsw.Connection(str(rig.ledger))) as db:
            db.execute("VACUUM INTO ?", [str(path)])
    with contextlib.closing(apsw.Connection(str(path))) as db:
        db.execute("PRAGMA journal_mode = OFF; PRAGMA cache_size = -500000").fetchall()
        db.execute(
            f"""CREATE TEMP TABLE copies AS WITH RECURSIVE numbers (n) AS (
                    SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {operations}
                ) SELECT {_ID} AS copy FROM numbers"""
        )
        for table, changes in _CHANGES.items():
            columns = db.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
            values = ", ".join(changes.get(name, f'"{name}"') for (name,) in columns)
            db.execute(f"CREATE TEMP TABLE real_{table} AS SELECT * FROM {table}")
            db.execute(f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN real_{table}")
        db.execute("PRAGMA journal_mode = WAL").fetchall()
    check(count(path) == operations, "the ledger was not filled")
    _flush(path)


def copy(source, target):
    shutil.copyfile(source, target)
    _flush(target)


def _flush(path):
    """Or the gateway's first syncs would pay for writing all of it."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
