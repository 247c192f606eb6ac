"""Reads a ledger as it was at one moment, and makes a new one of that."""

import time
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec import Struct, structs

from onceward import system
from onceward.core.operation import AttemptResult, Code, Moment, give_up
from onceward.ledger import is_on_postgres, nodes
from onceward.ledger.admin import sqlite, tables
from onceward.ledger.admin.access import Access
from onceward.ledger.admin.tables import Contents
from onceward.ledger.database import Tx
from onceward.ledger.operations import records, transitions

_REASON = "The ledger was copied while this call was open, and the copy cannot know how it ended"
_PAUSE = "The ledger was copied while it ran. Resume it only if it went no further in the original"


class Summary(Struct):
    """What a copy holds."""

    operations: int
    keys: int
    unknown: int
    plan_runs: int
    agent_runs: int
    live_nodes: int  # At work on the original, which they may have changed since.


def snapshot(location: str) -> AbstractContextManager[Access]:
    """It holds up no writer, and changes nothing."""
    if not is_on_postgres(location):
        return sqlite.snapshot(Path(location))
    from onceward.ledger.admin import postgres

    return postgres.snapshot(location)


def _creation(location: str) -> AbstractContextManager[Access]:
    if not is_on_postgres(location):
        return sqlite.creation(Path(location))
    from onceward.ledger.admin import postgres

    return postgres.creation(location)


def contents(source: Access) -> Contents:
    found = ((table, source.stream(table.select_all)) for table in tables.lasting(source.format))
    return Contents(source.format, found)


def summarise(ledger: Access) -> Summary:
    sql = "SELECT count(*), count(key), count(*) FILTER (WHERE state = 'unknown') FROM operations"
    return Summary(*ledger.rows(sql)[0], *map(ledger.count, ("plan_runs", "agent_runs", "nodes")))


def create(location: str, original: Contents) -> Summary:
    """All or nothing, and only where there is no ledger."""
    with _creation(location) as copy:
        copy.migrate(original.format)
        for table, rows in original.tables:
            copy.load(table, rows)
        copy.migrate(tables.latest_format())
        live_nodes = copy.count("nodes")
        if live_nodes:
            _end_open_work(Tx(copy, "copy", Moment(time.time(), "copy", 0)))
        return structs.replace(summarise(copy), live_nodes=live_nodes)


def _end_open_work(tx: Tx) -> None:
    """The original's nodes went on after the snapshot, and the copy cannot know how far.

    So a write that was only queued may have been sent since, and a plan may have taken steps.
    """
    for operation in records.select(tx, f"{nodes.IS_ACTIVE} ORDER BY position DESC"):
        processes = f"{operation.processes} {system.REMOTE}".strip()
        adrift = structs.replace(operation, fencing_token=None, resume=None, processes=processes)
        attempt = AttemptResult.MAYBE_SENT if operation.is_in_flight else None
        change = give_up(operation.is_write, Code.SERVER_UNAVAILABLE, _REASON, attempt)
        transitions.step(tx, adrift, change, "the copy")
    sql = "UPDATE plan_runs SET state = 'paused', pause = ?1 WHERE state IN ('running', 'undoing')"
    tx.run(sql, _PAUSE)
    for node in nodes.everyone(tx):
        nodes.take_over(tx, node, _REASON)
