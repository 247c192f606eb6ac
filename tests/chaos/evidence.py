"""What a run leaves to be judged: the server's record, the ledger, and what callers were told."""

import dataclasses
import json
from typing import NamedTuple

from ledger_sql import is_postgres, rows


class Effect(NamedTuple):
    ref: str
    operation: str
    at: float
    state: str  # What the server then answered, or meant to.
    serial: str


class Told(NamedTuple):
    ref: str
    operation: str
    asked_at: float
    state: str
    code: str | None
    serial: str | None  # Only in the server's own answer.


class Entry(NamedTuple):
    """An operation in the ledger."""

    operation: str
    tool: str
    state: str
    serial: str | None
    # When its first attempt began, not counting those that the ledger has since called aborted.
    sent_at: float | None


@dataclasses.dataclass
class Evidence:
    effects: list[Effect]
    told: list[Told]
    entries: dict[str, Entry]  # By the write's ref.
    leftovers: list[str]
    log: list[str]
    unended: list[str]
    crashes: list[str]
    may_be_unknown: bool = True  # Not if every stop was an orderly one.


OPEN = "SELECT id, state FROM operations WHERE state IN ('queued', 'waiting', 'running')"
UNRECONCILED = "SELECT id FROM operations WHERE state = 'unknown' AND tool = 'pay'"
NODES = "SELECT id, pid FROM nodes"
RUNNING = "SELECT pid FROM operations JOIN nodes ON owner = nodes.id WHERE state = 'running'"
LAPSED = "SELECT DISTINCT operation FROM history WHERE reason ~ 'The lease of its node'"
QUEUED = "SELECT name, operation FROM locks"
LEFTOVERS = {
    "an open operation": OPEN,
    "a queue entry": QUEUED,
    "a lock that no unknown write holds": """SELECT name, operation FROM fences
        WHERE operation NOT IN (SELECT id FROM operations WHERE state = 'unknown')""",
    "a node": NODES,
}
ON_SQLITE = {"damage": "SELECT * FROM pragma_integrity_check WHERE integrity_check != 'ok'"}
ON_POSTGRES = {"a lease": "SELECT node FROM leases"}
# Without a key, each try of a write may be an operation. The last that was not aborted stands.
ENTRIES = """
    SELECT (SELECT body FROM payloads WHERE operation = id AND kind = 'arguments'), id, tool, state,
        (SELECT body FROM payloads WHERE operation = id AND kind = 'result'),
        (SELECT min(at) FROM history WHERE operation = id AND state = 'running' AND version > (
            SELECT coalesce(max(version), 0) FROM history WHERE operation = id AND state = 'aborted'
        ))
    FROM operations WHERE tool != 'receipt' ORDER BY state != 'aborted', position"""


def read_effects(record):
    """A line that a kill cut short is no effect, here or for the server's `receipt`."""
    lines = (line.split() for line in record.read_text().split("\n") if line.endswith(" ."))
    return [Effect(ref, op, float(at), state, serial) for ref, op, at, state, serial, _ in lines]


def read_entries(ledger):
    return {
        json.loads(arguments)["ref"]: Entry(operation, tool, state, _serial(result), sent_at)
        for arguments, operation, tool, state, result, sent_at in rows(ledger, ENTRIES)
    }


def _serial(result):
    return result and json.loads(result)["content"][0]["text"]


def read_leftovers(ledger):
    queries = LEFTOVERS | (ON_POSTGRES if is_postgres(ledger) else ON_SQLITE)
    return [f"{what}: {row}" for what, sql in queries.items() for row in rows(ledger, sql)]
