"""Asks a ledger directly, whichever database it is in."""

import contextlib

import apsw
import postgres


def is_postgres(ledger):
    return str(ledger).startswith("postgresql://")


def rows(ledger, sql):
    if is_postgres(ledger):
        return postgres.query(f"{ledger}?options=-csearch_path%3Donceward", sql)
    with contextlib.closing(apsw.Connection(str(ledger), apsw.SQLITE_OPEN_READWRITE)) as database:
        database.set_busy_timeout(10_000)
        return database.execute(sql).fetchall()
