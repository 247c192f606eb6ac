"""What a run leaves to be judged: the server's record, the ledger, and what callers were told."""

import collections
import dataclasses
import itertools
import json
from typing import NamedTuple

from ledger_sql import is_postgres, rows

ANSWERED = ("succeeded", "failed")
BUDGET = 10  # For each account.


class Write(NamedTuple):
    """What a caller asked for."""

    has_key: bool
    locks: frozenset[str] = frozenset()
    http_broke_at: float = 0  # When an HTTP connection last broke while it awaited this answer.
    account: int | None = None  # The budget that it spends one of.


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
    """An operation in the ledger. Without a key, each try of a write may be one."""

    ref: str
    tool: str
    state: str
    serial: str | None
    # When its first attempt began, not counting those that the ledger has since called aborted.
    sent_at: float | None
    admitted_at: float
    attempts_at: tuple[float, ...]  # When each of its attempts began.
    was_delivered: bool


@dataclasses.dataclass
class Evidence:
    writes: dict[str, Write]  # By ref.
    effects: list[Effect]
    told: list[Told]
    last_told: list[Told]  # The outcome of each key, once the faults had stopped.
    entries: dict[str, Entry]  # By the operation's id.
    leftovers: list[str]
    log: list[str]
    unended: list[str]
    crashes: list[str]
    ever_unknown: frozenset[str] = frozenset()  # Operations.
    reported: frozenset[str] = frozenset()  # Those that the receiver heard were unknown.
    is_orderly: bool = False  # Nothing was killed, so nothing may be unknown or repeated.


OPEN = "SELECT id, state FROM operations WHERE state IN ('queued', 'waiting', 'running')"
UNRECONCILED = "SELECT id FROM operations WHERE state = 'unknown' AND tool = 'pay'"
NODES = "SELECT id, pid FROM nodes"
RUNNING = "SELECT pid FROM operations JOIN nodes ON owner = nodes.id WHERE state = 'running'"
LAPSED = "SELECT DISTINCT operation FROM history WHERE reason ~ 'cut off from its ledger'"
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
ARGUMENTS = "(SELECT body FROM all_payloads WHERE operation = id AND kind = 'arguments')"
ENTRIES = f"""
    SELECT {ARGUMENTS}, id, tool, state,
        (SELECT body FROM all_payloads WHERE operation = id AND kind = 'result'), delivery = 'done'
    FROM operations WHERE tool != 'receipt'"""
HISTORY = "SELECT operation, state, at FROM all_history ORDER BY operation, version"
# Only a person could settle these, since `send` has no reconcile rule.
IN_DOUBT = f"SELECT {ARGUMENTS} FROM operations WHERE state = 'unknown' AND tool = 'send'"


def read_effects(record):
    """A line that a kill cut short is no effect, here or for the server's `receipt`."""
    lines = (line.split() for line in record.read_text().split("\n") if line.endswith(" ."))
    return [Effect(ref, op, float(at), state, serial) for ref, op, at, state, serial, _ in lines]


def read_entries(ledger):
    histories, entries = collections.defaultdict(list), {}
    for operation, *step in rows(ledger, HISTORY):
        histories[operation].append(step)
    for arguments, operation, tool, state, result, was_delivered in rows(ledger, ENTRIES):
        if arguments is None:  # Put back after it was lost, so its effect counts as unrecorded.
            continue
        history = histories[operation]
        entries[operation] = Entry(
            json.loads(arguments)["ref"],
            tool,
            state,
            _serial(result),
            sent_at=_sent_at(history),
            admitted_at=history[0][1],
            attempts_at=tuple(at for step, at in history if step == "running"),
            was_delivered=bool(was_delivered),
        )
    return entries


def _sent_at(history):
    since_last_abort = itertools.takewhile(lambda step: step[0] != "aborted", reversed(history))
    return min((at for state, at in since_last_abort if state == "running"), default=None)


def read_ever_unknown(ledger):
    sql = "SELECT operation FROM all_history WHERE state = 'unknown'"
    return frozenset(operation for (operation,) in rows(ledger, sql))


def read_refs_in_doubt(ledger):
    return {json.loads(arguments)["ref"] for (arguments,) in rows(ledger, IN_DOUBT) if arguments}


def _serial(result):
    return result and json.loads(result)["content"][0]["text"]


def read_leftovers(ledger):
    queries = LEFTOVERS | (ON_POSTGRES if is_postgres(ledger) else ON_SQLITE)
    return [f"{what}: {row}" for what, sql in queries.items() for row in rows(ledger, sql)]
