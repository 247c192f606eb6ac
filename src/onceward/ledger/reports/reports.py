"""What people ask of the ledger. Each query is bounded, so none holds a snapshot for long."""

import re
from collections.abc import Sequence

import msgspec
from msgspec import Raw, Struct, structs

from onceward.core.callers import Caller
from onceward.core.matching import Phrase
from onceward.core.operation import AttemptResult, Operation, Pause, State
from onceward.ledger import signals
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks, records, undos

PAGE = 200
PAGE_BYTES = 4 * 2**20
MOST_COUNTED = 10_000


class Entry(Struct, frozen=True):
    """One line of an operation's history."""

    at: float
    state: State
    actor: str
    reason: str
    conflict: bool  # A late answer that contradicts a decision.


class Attempt(Struct):
    number: int
    began_at: float
    ended_at: float | None = None
    result: AttemptResult | None = None


class Report(Struct, frozen=True):
    position: int
    operation: Operation
    payloads: dict[str, Raw]  # By kind, such as arguments, result, error or late result.
    undo: Operation | None = None  # Only `with_undo` looks for it.


class Node(Struct, frozen=True):
    id: str
    pid: int
    role: str
    started_at: float
    servers: dict[str, str]


def find(
    tx: Tx,
    part: str,
    principal: str | None = None,
    server: str | None = None,
    fingerprints: Sequence[str] | None = None,
) -> list[Operation]:
    """The operations, five at most, whose id starts or ends with `part`."""
    part = part.strip().lower()
    if not re.fullmatch(r"[0-9a-f-]{1,36}", part):
        return []
    within = "coalesce(principal = ?1, TRUE) AND coalesce(server = ?2, TRUE)"
    if len(part) == 36:
        is_meant, given = "id = ?3", [principal, server, part]
    else:
        is_meant = "id IN (SELECT id FROM operations WHERE id LIKE ?3 OR id LIKE ?4)"
        given = [principal, server, f"{part}%", f"%{part}"]
    if fingerprints is not None:
        places = (f"?{number}" for number, _ in enumerate(fingerprints, len(given) + 1))
        within += f" AND setup IN ({', '.join(places) or 'NULL'})"
    return records.select(tx, f"{is_meant} AND {within} LIMIT 5", *given, *fingerprints or ())


def report(tx: Tx, operation_id: str) -> Report | None:
    operation = records.get(tx, operation_id)
    if operation is None:
        return None
    position = tx.column("SELECT position FROM operations WHERE id = ?1", operation_id)[0]
    parts: dict[str, list[bytes]] = {}
    sql = "SELECT kind, part, body FROM all_payloads WHERE operation = ?1"
    for kind, _, body in sorted(tx.rows(sql, operation_id)):
        parts.setdefault(kind, []).append(body)
    payloads = {kind: Raw(b"".join(bodies)) for kind, bodies in parts.items()}
    return Report(position, operation, payloads)


def with_undo(tx: Tx, operation_id: str) -> Report | None:
    found = report(tx, operation_id)
    return found and structs.replace(found, undo=undos.of(tx, operation_id))


def _in_states(states: Sequence[State]) -> str:
    if not states:
        return "TRUE"
    condition = f"state IN ({', '.join(repr(State(state).value) for state in states)})"
    # Spelled out, so that the partial index is used.
    return condition if State.SUCCEEDED in states else f"{condition} AND state != 'succeeded'"


class Wanted(Struct, frozen=True):
    """Which operations a listing is of. What is left out narrows nothing."""

    states: Sequence[State] = ()
    key_prefix: str = ""
    source: str | None = None
    conversation: str | None = None
    server: str | None = None
    tool: str | None = None
    key: str | None = None
    principal: str | None = None
    since: float | None = None
    until: float | None = None
    phrase: Phrase | None = None  # No query can look for it, so `where` leaves it out.

    def where(self, *earlier: object) -> tuple[str, list[object]]:
        """The condition, and its parameters after those that the query has already."""
        conditions, parameters = [_in_states(self.states)], list(earlier)
        for test, value in [
            (f"substr(key, 1, {len(self.key_prefix)}) =", self.key_prefix or None),
            *((f"{column} =", getattr(self, column)) for column in _EQUAL),
            ("created_at >=", self.since),
            ("created_at <", self.until),
        ]:
            if value is not None:
                parameters.append(value)
                conditions.append(f"{test} ?{len(parameters)}")
        return " AND ".join(conditions), parameters


_EQUAL = "source", "conversation", "server", "tool", "key", "principal"
# The index of keys begins with the principal, so this hops from each principal to the next.
_WITH_KEY = """WITH RECURSIVE callers (name) AS (
        SELECT min(principal) FROM operations WHERE key IS NOT NULL
        UNION ALL
        SELECT (SELECT min(principal) FROM operations WHERE key IS NOT NULL AND principal > name)
        FROM callers WHERE name IS NOT NULL)
    SELECT (SELECT position FROM operations WHERE principal = name AND key = ?1) FROM callers"""


def bounds(tx: Tx, wanted: Wanted) -> tuple[int, int]:
    """Two positions: every match comes after the first, and up to the second."""
    if wanted.key is not None:
        found = list(filter(None, tx.column(_WITH_KEY, wanted.key)))
        return min(found, default=1) - 1, max(found, default=0)
    if wanted.conversation is not None or (wanted.since is None and wanted.until is None):
        return 0, last_position(tx)
    # An id begins with its time, to within a second, so its index finds a span of time.
    times = (wanted.since or 1) - 1, (2**47 / 1000 if wanted.until is None else wanted.until) + 1
    stamps = [f"{int(max(time, 0) * 1000):012x}" for time in times]
    sql = "SELECT min(position + 0), max(position + 0) FROM operations WHERE id >= ?1 AND id < ?2"
    first, last = tx.rows(sql, *(f"{stamp[:8]}-{stamp[8:]}" for stamp in stamps))[0]
    return (first or 1) - 1, last or 0


def last_position(tx: Tx) -> int:
    return int(tx.column("SELECT coalesce(max(position), 0) FROM operations")[0])


def start_of_last(tx: Tx, wanted: Wanted, after: int, end: int, limit: int) -> int | None:
    """The position after which the last `limit` matches come. None if there are no others."""
    condition, parameters = wanted.where(limit, after, end)
    sql = f"""SELECT position FROM operations WHERE {condition} AND position > ?2 AND position <= ?3
              ORDER BY position DESC LIMIT 1 OFFSET ?1"""
    return next(iter(tx.column(sql, *parameters)), None)


def page(
    tx: Tx, wanted: Wanted, after: int, end: int, changed_since: float = 0
) -> tuple[list[Report], int]:
    """The next matches, and the position to go on from. Large payloads make for a short page."""
    found: list[Report] = []
    size, (condition, parameters) = 0, wanted.where(after, end, changed_since)
    texts = f", {_SEARCHED}" if wanted.phrase else ""
    rows = tx.rows(
        f"""SELECT position, id{texts} FROM operations WHERE {condition} AND position > ?1
            AND position <= ?2 AND updated_at >= ?3 ORDER BY position LIMIT {PAGE}""",
        *parameters,
    )
    for position, operation_id, *searched in rows:
        # Most operations have no payload but in their row.
        if wanted.phrase and not (searched[0] or wanted.phrase.is_in(*searched[1:])):
            continue
        one = report(tx, operation_id)
        assert one is not None
        stored = map(bytes, one.payloads.values())
        if wanted.phrase is None or wanted.phrase.is_in(*searched[1:], *stored):
            found.append(one)
        if (size := size + sum(map(len, one.payloads.values()))) >= PAGE_BYTES:
            return found, position
    return found, rows[-1][0] if len(rows) == PAGE else end


_SEARCHED = """EXISTS (SELECT 1 FROM payloads WHERE operation = id),
    inline_arguments, inline_result, detail, key, conversation"""


def last_signal(tx: Tx) -> int:
    return int(tx.column("SELECT coalesce(max(position), 0) FROM signals")[0])


def touched(tx: Tx, since: int) -> tuple[int, list[str] | None]:
    """The last signal, and the operations named after `since`. None if some may be forgotten."""
    last = last_signal(tx)
    if last - since >= signals.KEPT:
        return last, None
    topics = tx.column("SELECT topics FROM signals WHERE position > ?1 ORDER BY position", since)
    names = dict.fromkeys(" ".join(topics).split())
    return last, [name for name in names if len(name) == 36]


def for_principal(
    tx: Tx, principal: str, fingerprints: Sequence[str], limit: int
) -> list[Operation]:
    """A caller's operations on some servers: the unsettled ones, then the latest."""
    if not fingerprints:
        return []
    mine = (
        f"principal = ?1 AND setup IN ({', '.join(f'?{n + 2}' for n in range(len(fingerprints)))})"
    )
    newest = f"ORDER BY position DESC LIMIT {limit:d}"
    unsettled = "state != 'succeeded' AND state IN ('queued', 'waiting', 'running', 'unknown')"
    recent = "position > (SELECT max(position) FROM operations) - 1000"
    found = [
        *records.select(tx, f"{unsettled} AND {mine} {newest}", principal, *fingerprints),
        *records.select(tx, f"{recent} AND {mine} {newest}", principal, *fingerprints),
    ]
    return list({operation.id: operation for operation in found}.values())[:limit]


def tasks(tx: Tx, caller: Caller, before: str | None, limit: int) -> list[Operation]:
    start = f"coalesce((SELECT position FROM operations WHERE id = ?2), {2**62})"
    theirs = "is_task AND principal = ?1 AND coalesce(server = ?4, TRUE)"
    condition = f"{theirs} AND position < {start} ORDER BY position DESC LIMIT ?3"
    return records.select(tx, condition, caller.principal, before, limit, caller.server)


def history(tx: Tx, operation_id: str) -> tuple[list[Entry], list[Attempt]]:
    entries: list[Entry] = []
    attempts: list[Attempt] = []
    for at, state, actor, reason, conflict, began, ended in tx.rows(
        """SELECT at, state, actor, reason, conflict, began, ended FROM all_history
           WHERE operation = ?1 ORDER BY version""",
        operation_id,
    ):
        entries.append(Entry(at, State(state), actor, reason, bool(conflict)))
        if ended is not None and attempts:
            attempts[-1].ended_at, attempts[-1].result = at, AttemptResult(ended)
        if began is not None:
            attempts.append(Attempt(began, at))
    return entries, attempts


def all_nodes(tx: Tx) -> list[Node]:
    rows = tx.rows("SELECT id, pid, role, started_at, servers FROM nodes ORDER BY started_at")
    return [
        Node(node, pid, role, started_at, msgspec.json.decode(servers))
        for node, pid, role, started_at, servers in rows
    ]


def oldest(tx: Tx, state: State, limit: int) -> list[Operation]:
    return records.select(tx, f"{_in_states([state])} ORDER BY position LIMIT ?1", limit)


def counts(tx: Tx) -> dict[State, int]:
    """How many operations are in each unsettled state."""
    rows = tx.rows(
        """SELECT state, count(*) FROM operations WHERE state != 'succeeded'
           AND state IN ('queued', 'waiting', 'running', 'unknown') GROUP BY state"""
    )
    return {State(state): count for state, count in rows}


def waits_for(tx: Tx, operation: Operation) -> str | None:
    if operation.pause is Pause.APPROVAL:
        return "Waiting for a person's approval"
    if operation.state is State.WAITING:
        return "Waiting for the caller's input"
    if operation.owner is None:
        return "Waiting for a node that has its server"
    if operation.state is State.RUNNING:
        return None
    obstacle = locks.predecessor_obstacle(tx, operation) or locks.obstacle(tx, operation)
    return obstacle.reason if obstacle else operation.progress or "Waiting for its server"


class Unsettled(Struct, frozen=True):
    counts: dict[State, int]
    oldest_unknown_age: float  # 0 if there is none.


def unsettled(tx: Tx) -> Unsettled:
    """For the metrics, which ask often. Each count stops at `MOST_COUNTED`."""

    def first(limit: int, state: State) -> str:
        return f"FROM operations WHERE {_in_states([state])} ORDER BY position LIMIT {limit}"

    counts = {
        state: tx.column(f"SELECT count(*) FROM (SELECT 1 {first(MOST_COUNTED, state)}) AS found")[
            0
        ]
        for state in (State.QUEUED, State.WAITING, State.RUNNING, State.UNKNOWN)
    }
    oldest = tx.row(f"SELECT created_at {first(1, State.UNKNOWN)}")
    return Unsettled(counts, max(tx.now - oldest[0], 0) if oldest else 0)
