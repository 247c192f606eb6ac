"""What the console asks of the ledger. A `principal` of None means everyone.

A query may share an event loop with a gateway's calls, so each looks at a bounded number of rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from onceward.core.matching import Words
from onceward.core.operation import PLAN_SERVER, Code, Effect, State
from onceward.ledger.database import Tx

STEP, TEXT_STEP = 5000, 250  # Operations to one step of a search.
SEARCHED_BYTES = 8192  # Of each payload.
SAMPLE = 2000

# Spelled out, so that the partial index is used.
_UNSETTLED = "state != 'succeeded' AND state IN ('queued', 'waiting', 'running', 'unknown')"


class Search(Struct, frozen=True):
    principal: str | None = None
    state: State | None = None
    server: str | None = None
    effect: Effect | None = None
    text: str = ""
    id: str | None = None


class Excerpt(Struct, frozen=True):
    """The start of a payload."""

    body: bytes
    size: int


class Sample(Struct, frozen=True):
    server: str
    tool: str
    state: State
    created_at: float
    latency: float | None  # Of the attempt that was answered.
    repeats: int
    was_unavailable: bool  # Its server was.


def _equal(first: int = 1, /, **columns: Any) -> tuple[str, list[Any]]:
    """A condition on the columns that are not None, with parameters numbered from `first`."""
    given = {name: value for name, value in columns.items() if value is not None}
    terms = [f"{name} = ?{number}" for number, name in enumerate(given, first)]
    return " AND ".join(terms) or "TRUE", list(given.values())


def _indexed(state: State | None) -> str:
    if state is None or state is State.SUCCEEDED:
        return "TRUE"
    return f"state != 'succeeded' AND state = '{State(state).value}'"


def extent(tx: Tx) -> tuple[int, int]:
    """The first position and the last."""
    first, last = tx.rows(
        "SELECT (SELECT min(position) FROM operations), (SELECT max(position) FROM operations)"
    )[0]
    return first or 0, last or 0


def search_step(tx: Tx, search: Search, before: int, limit: int) -> tuple[list[str], int | None]:
    """The ids that match, newest first, and where to go on. None once all has been searched."""
    scope = f"{_indexed(search.state)} AND operations.position < ?1"
    sql = f"SELECT position FROM operations WHERE {scope} ORDER BY position DESC LIMIT 1 OFFSET ?2"
    step = TEXT_STEP if search.text else STEP
    floor = None if search.id else next(iter(tx.column(sql, before, step)), None)
    wanted, values = _equal(
        3,
        id=search.id,
        principal=search.principal,
        state=search.state if search.state is State.SUCCEEDED else None,
        server=search.server,
        effect=search.effect,
    )
    condition = f"{scope} AND operations.position >= ?2 AND {wanted}"
    parameters = before, floor or 0, *values
    if search.text:
        found = _holding(tx, search.text, condition, parameters)[:limit]
    else:
        sql = f"SELECT position, id FROM operations WHERE {condition} ORDER BY position DESC"
        found = list(tx.rows(f"{sql} LIMIT {limit:d}", *parameters))
    return [row[1] for row in found], found[-1][0] if len(found) == limit else floor


def _holding(tx: Tx, text: str, condition: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Compared here, since the two databases fold case and read bytes as text differently."""
    rows = tx.rows(
        f"""SELECT operations.position, id,
                   id || ' ' || server || '/' || tool || ' ' || server || '__' || tool || ' '
                      || principal || ' ' || coalesce(key, '') || ' ' || coalesce(conversation, '')
                      || ' ' || coalesce(code, '') || ' ' || state || ' ' || detail
                      || CASE WHEN state = 'failed' OR code IS NOT NULL THEN ' error' ELSE '' END,
                   substr(body, 1, {SEARCHED_BYTES}), inline_arguments, inline_result
            FROM operations LEFT JOIN payloads ON operation = id AND part = 0 WHERE {condition}""",
        *parameters,
    )
    words, parts = Words(text), defaultdict[tuple[Any, ...], list[Any]](list)
    # Most steps of a long search hold no match, which one look at all of it shows sooner.
    bodies = b" ".join(body for row in rows for body in row[3:] if body)
    if not words.are_in(" ".join(row[2] for row in rows), bodies):
        return []
    for row in rows:
        parts[row[:2]] += row[2:]
    return sorted((found for found, its in parts.items() if words.are_in(*its)), reverse=True)


def excerpts(tx: Tx, operation_id: str, length: int) -> dict[str, Excerpt]:
    """By kind. `length` is at most the size of one part."""
    rows = tx.rows(
        f"""SELECT kind, CASE WHEN part = 0 THEN substr(body, 1, {length:d}) END, length(body)
            FROM all_payloads WHERE operation = ?1""",
        operation_id,
    )
    return {
        kind: Excerpt(bytes(start), sum(size for each, _, size in rows if each == kind))
        for kind, start, _ in sorted(rows, key=lambda row: row[0])
        if start is not None
    }


def unsettled(tx: Tx, principal: str | None) -> dict[str, int]:
    """How many operations are in each open state. Those that wait for `approval` stand apart."""
    mine, values = _equal(principal=principal)
    rows = tx.rows(
        f"""SELECT CASE WHEN pause = 'approval' THEN pause ELSE state END, count(*)
            FROM operations WHERE {_UNSETTLED} AND {mine}
            AND (state != 'unknown' OR server != '{PLAN_SERVER}') GROUP BY 1""",
        *values,
    )
    return dict.fromkeys(("queued", "waiting", "running", "unknown", "approval"), 0) | dict(rows)


def sample(tx: Tx, principal: str | None) -> list[Sample]:
    """A principal's share of the ledger's latest operations, oldest first."""
    mine, values = _equal(2, principal=principal)
    rows = tx.rows(
        f"""SELECT server, tool, state, created_at, coalesce(
                (SELECT max(at) FROM history WHERE operation = id AND ended = 'answered'),
                answered_at
            ) - coalesce(
                (SELECT max(at) FROM history WHERE operation = id AND began IS NOT NULL), sent_at
            ), repeats, code
            FROM operations WHERE position > ?1 AND {mine} ORDER BY position""",
        *(extent(tx)[1] - SAMPLE, *values),
    )
    return [
        Sample(
            *(server, tool, State(state), at, None if took is None or took < 0 else took, repeats),
            was_unavailable=code == Code.SERVER_UNAVAILABLE,
        )
        for server, tool, state, at, took, repeats, code in rows
    ]


def servers(tx: Tx, principal: str | None) -> list[str]:
    """Those that were called lately."""
    mine, values = _equal(2, principal=principal)
    sql = f"SELECT DISTINCT server FROM operations WHERE position > ?1 AND {mine}"
    return sorted(tx.column(sql, extent(tx)[1] - SAMPLE, *values))


def plan_run_ids(tx: Tx, principal: str | None, limit: int) -> list[str]:
    mine, values = _equal(principal=principal)
    sql = f"SELECT id FROM plan_runs WHERE {mine} ORDER BY position DESC LIMIT {limit:d}"
    return tx.column(sql, *values)


def agent_run_ids(tx: Tx, principal: str | None, limit: int) -> list[str]:
    """The latest. An id starts with its time, so the primary key gives the order."""
    mine, values = _equal(principal=principal)
    sql = f"SELECT id FROM agent_runs WHERE {mine} ORDER BY id DESC LIMIT {limit:d}"
    return tx.column(sql, *values)


def agent_spending(tx: Tx, run_id: str) -> tuple[int, int]:
    """A run's turns and tokens."""
    sql = "SELECT count(*), coalesce(sum(tokens), 0) FROM agent_turns WHERE run = ?1"
    turns, tokens = tx.rows(sql, run_id)[0]
    return int(turns), int(tokens)
