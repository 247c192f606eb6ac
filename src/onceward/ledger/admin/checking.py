"""Whether a ledger is sound: as a database, and by the rules that every change keeps."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct

from onceward.ledger.admin import tables
from onceward.ledger.admin.access import Access
from onceward.ledger.database import LedgerError, Row
from onceward.ledger.nodes import IS_ACTIVE, IS_OPEN_RUN
from onceward.ledger.operations import records
from onceward.ledger.runs import plan_runs
from onceward.protocol import rawjson

EXAMPLES = 5

# What follows FROM in a query for the rows that break a rule. `repairing` mends the same rows.
UNOWNED_WORK = f"""(SELECT id, owner FROM operations WHERE {IS_ACTIVE} UNION ALL
                    SELECT id, owner FROM plan_runs WHERE {IS_OPEN_RUN}) AS work
                   WHERE owner IS NOT NULL AND owner NOT IN (SELECT id FROM nodes)"""
STALE_LOCKS = f"""locks WHERE operation NOT IN (SELECT id FROM operations WHERE {IS_ACTIVE})
                  AND operation NOT IN (SELECT id FROM plan_runs WHERE {IS_OPEN_RUN})"""
STALE_FENCES = """fences WHERE NOT EXISTS (
                      SELECT 1 FROM operations
                      WHERE id = operation AND lost_at IS NOT NULL AND state != 'failed')"""
# Not by the view `all_history`, which a database would copy whole to answer this.
_BROKEN_HISTORIES = """operations AS o
    WHERE version != (SELECT count(*) FROM history WHERE operation = id)
        + CASE WHEN sent_at IS NULL THEN 0 ELSE 1 END
        + CASE WHEN answered_at IS NULL THEN 0 ELSE 1 END
    OR state != coalesce(
        (SELECT state FROM history WHERE operation = id AND version = o.version),
        CASE WHEN version = 1 AND sent_at IS NOT NULL THEN 'running'
             WHEN version = 2 AND answered_at IS NOT NULL THEN 'succeeded' ELSE '' END)"""


class Problem(Struct):
    rule: str
    message: str
    count: int
    examples: list[str]


Finder = Callable[[Access], Iterable[str]]


def _where(source: str, subject: str = "id") -> Finder:
    return lambda ledger: (
        str(found) for (found,) in ledger.stream(f"SELECT {subject} FROM {source}")
    )


def _missing_parts(ledger: Access) -> list[str]:
    wanted, indexes = tables.describe(ledger.format)
    columns = {f"{table.name}.{name}" for table in wanted for name in table.names}
    return sorted(columns.union(indexes) - ledger.parts())


def _missing_secret(ledger: Access) -> list[str]:
    rows = ledger.rows("SELECT value FROM secrets WHERE name = 'digest'")
    return [] if rows and _reads(bytes.fromhex, rows[0][0]) else ["secrets.digest"]


def _reads(read: Callable[[Any], object], value: object) -> bool:
    try:
        read(value)
    except RecursionError:  # It is valid, only too deep to parse here.
        return True
    except (ValueError, TypeError):
        return False
    return True


def _unreadable(source: str, columns: str, read: Callable[[Row], object]) -> Finder:
    sql = f"SELECT {columns} FROM {source}"
    return lambda ledger: (str(row[0]) for row in ledger.stream(sql) if not _reads(read, row))


def _broken_payloads(ledger: Access) -> Iterator[str]:
    sql = "SELECT operation, kind, part, body FROM payloads ORDER BY operation, kind, part"
    for (operation, kind), rows in itertools.groupby(ledger.stream(sql), lambda row: row[:2]):
        if not _reads(_read_payload, list(rows)):
            yield f"{operation} ({kind})"
    sql = "SELECT id, inline_arguments, inline_result FROM operations"
    for operation, *bodies in ledger.stream(sql):
        for kind, body in zip(("arguments", "result"), bodies, strict=True):
            if body is not None and not _reads(_read_payload, [(operation, kind, 0, body)]):
                yield f"{operation} ({kind})"


def _read_payload(parts: list[Row]) -> None:
    if [part[2] for part in parts] != list(range(len(parts))):
        raise ValueError("A part is missing")
    rawjson.split(b"".join(part[3] for part in parts))


def unfenced(rows: Callable[[str], Iterable[Row]]) -> Iterator[str]:
    sql = f"""SELECT {records.COLUMNS}, (SELECT count(*) FROM fences WHERE operation = id)
              FROM operations WHERE state != 'succeeded' AND state = 'unknown'"""
    for *row, fences in rows(sql):
        if _reads(records.from_row, row):
            operation = records.from_row(tuple(row))
            if fences < len({lock.name for lock in operation.locks if lock.declared}):
                yield operation.id


def _orphans(ledger: Access) -> Iterator[str]:
    for table, column, parent in [
        ("history", "operation", "operations"),
        ("payloads", "operation", "operations"),
        ("questions", "operation", "operations"),
        ("notices", "operation", "operations"),
        ("plan_steps", "run", "plan_runs"),
        ("agent_turns", "run", "agent_runs"),
        ("agent_calls", "run", "agent_runs"),
        ("events", "stream", "streams"),
    ]:
        sql = f"""SELECT DISTINCT {column} FROM {table}
                  WHERE NOT EXISTS (SELECT 1 FROM {parent} WHERE id = {table}.{column})"""
        yield from (f"{found} ({table})" for (found,) in ledger.stream(sql))


# Until these hold, the queries of the other rules cannot be trusted, or even run.
_FOUNDATIONS: list[tuple[str, str, Finder]] = [
    ("schema", "Columns or indexes are missing", _missing_parts),
    ("database", "The database is damaged", lambda ledger: ledger.damage()),
]
_RULES: list[tuple[str, str, Finder]] = [
    ("permissions", "Others than its owner may use the file", lambda file: file.exposed_files()),
    ("secret", "The secret that calls are compared by is lost", _missing_secret),
    (
        "operations",
        "Operations cannot be read",
        _unreadable("operations", records.COLUMNS, records.from_row),
    ),
    (
        "plan_runs",
        "Runs of plans cannot be read",
        _unreadable("plan_runs", plan_runs.COLUMNS, plan_runs.from_row),
    ),
    ("payloads", "Stored arguments or answers are not whole JSON", _broken_payloads),
    (
        "history",
        "Operations have a history with gaps, or that ends in another state",
        _where(_BROKEN_HISTORIES),
    ),
    (
        "doubt",
        "Writes are in doubt but settled, or unknown but not in doubt",
        _where(
            f"""operations WHERE effect != 'read' AND NOT ({IS_ACTIVE}) AND state != 'failed'
                AND (state = 'unknown') = (lost_at IS NULL)"""
        ),
    ),
    (
        "owners",
        "Open work belongs to a node that is not on record, so nobody will take it over",
        _where(UNOWNED_WORK),
    ),
    (
        "locks",
        "Locks are held for work that has ended or is gone",
        _where(STALE_LOCKS, "DISTINCT operation"),
    ),
    (
        "stale_fences",
        "Resources are kept in doubt by writes that are settled or gone",
        _where(STALE_FENCES, "DISTINCT operation"),
    ),
    (
        "missing_fences",
        "Unknown writes no longer keep their declared locks",
        lambda ledger: unfenced(ledger.stream),
    ),
    ("orphans", "Rows belong to an operation, run or stream that is gone", _orphans),
]


def problems(ledger: Access) -> list[Problem]:
    if ledger.format < tables.latest_format():
        raise LedgerError(
            f"The ledger has format {ledger.format}, whose rules are an earlier release's. "
            "`onceward status` brings it up to date"
        )
    for rule in _FOUNDATIONS:
        if found := _apply(ledger, *rule):
            return [found]
    return [found for rule in _RULES if (found := _apply(ledger, *rule))]


def _apply(ledger: Access, rule: str, message: str, find: Finder) -> Problem | None:
    found = iter(find(ledger))
    examples = list(itertools.islice(found, EXAMPLES))
    count = len(examples) + sum(1 for _ in found)
    return Problem(rule, message, count, examples) if count else None
