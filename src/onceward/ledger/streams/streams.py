"""The event store: numbered events on streams, bounded by count, size and age."""

from collections.abc import Sequence
from enum import StrEnum

from msgspec import Struct

from onceward.ledger.database import Row, Tx

_TOTALS = "SELECT id, last, events, size FROM streams WHERE NOT finished AND id"
_IDS_TO_A_QUERY = 32  # Always as many, so that it is one prepared statement.
_TOTALS_OF_MANY = f"{_TOTALS} IN ({', '.join(f'?{n + 1}' for n in range(_IDS_TO_A_QUERY))})"
_CREATE = """INSERT INTO streams (id, session, owner, request, operation, updated_at)
       VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT (id) DO UPDATE SET owner = ?3"""
_LINK = "UPDATE streams SET operation = ?2 WHERE id = ?1"
_GROW = """UPDATE streams SET last = ?2, events = ?3, size = ?4, finished = ?5, updated_at = ?6
       WHERE id = ?1"""


class Kind(StrEnum):
    PROGRESS = "progress"  # A later one makes it worthless, so it is the first to go.
    MESSAGE = "message"
    ANSWER = "answer"  # Ends the stream, and is never dropped to make room.


class Bounds(Struct, frozen=True):
    events: int
    size: int


class Stream(Struct, frozen=True):
    id: str
    session: str
    owner: str | None
    request: bytes | None
    operation: str | None
    last: int
    lost: int
    finished: bool


def create(
    tx: Tx, stream_id: str, session: str, request: bytes | None, operation_id: str | None
) -> None:
    tx.run(_CREATE, stream_id, session, tx.node, request, operation_id, tx.now)


def link(tx: Tx, stream_id: str, operation_id: str | None) -> None:
    """With this, any node can finish the stream if its owner dies."""
    tx.run(_LINK, stream_id, operation_id)


def adopt(tx: Tx, stream_id: str) -> bool:
    sql = "UPDATE streams SET owner = ?2 WHERE id = ?1 AND owner IS NULL RETURNING 1"
    return bool(tx.rows(sql, stream_id, tx.node))


def get(tx: Tx, stream_id: str) -> Stream | None:
    sql = (
        "SELECT session, owner, request, operation, last, lost, finished FROM streams WHERE id = ?1"
    )
    if row := tx.row(sql, stream_id):
        session, owner, request, operation, last, lost, finished = row
        return Stream(stream_id, session, owner, request, operation, last, lost, bool(finished))
    return None


def totals_of(tx: Tx, stream_ids: list[str]) -> dict[str, Row]:
    """Reads ahead what `append` needs, which saves PostgreSQL a round trip for each stream."""
    totals: dict[str, Row] = {}
    for start in range(0, len(stream_ids), _IDS_TO_A_QUERY) if len(stream_ids) > 1 else ():
        ids = (stream_ids[start:] + [""] * _IDS_TO_A_QUERY)[:_IDS_TO_A_QUERY]
        totals |= {row[0]: row for row in tx.rows(_TOTALS_OF_MANY, *ids)}
    return totals


def append(
    tx: Tx,
    stream_id: str,
    events: Sequence[tuple[Kind, bytes]],
    bounds: Bounds,
    totals: Row | None = None,
) -> int:
    """Gives the number of the last event, or 0 if the stream has ended or is gone."""
    change = None if tx.change_number is None else f"{tx.node} {tx.change_number}"
    sql = "SELECT max(number) FROM events WHERE stream = ?1 AND change = ?2"
    if change and tx.is_retry and (stored := tx.column(sql, stream_id, change)[0]):
        return int(stored)
    if (totals := totals or tx.row(f"{_TOTALS} = ?1", stream_id)) is None:
        return 0
    last, count = totals[1] + len(events), totals[2] + len(events)
    size = totals[3] + sum(len(body) for kind, body in events if kind is not Kind.ANSWER)
    tx.run(_GROW, stream_id, last, count, size, events[-1][0] is Kind.ANSWER, tx.now)
    for number, (kind, body) in enumerate(events, last - len(events) + 1):
        sql = "INSERT INTO events VALUES (?1, ?2, ?3, ?4, ?5, ?6)"
        tx.run(sql, stream_id, number, kind, tx.now, body, change)
    if count > bounds.events or size > bounds.size:
        _trim(tx, stream_id, last, count - bounds.events, size - bounds.size)
    tx.signal(stream_id)
    return int(last)


def note(tx: Tx, stream_id: str, operation_id: str | None, body: bytes, bounds: Bounds) -> None:
    """Adds to a stream that has no owner and no end. It lasts as long as its operation is open."""
    tx.run(
        """INSERT INTO streams (id, session, operation, updated_at) VALUES (?1, '', ?2, ?3)
           ON CONFLICT (id) DO NOTHING""",
        *(stream_id, operation_id, tx.now),
    )
    append(tx, stream_id, [(Kind.MESSAGE, body)], bounds)


def _trim(tx: Tx, stream_id: str, last: int, extra_events: int, extra_size: int) -> None:
    for kind in (Kind.PROGRESS, Kind.MESSAGE):
        sql = """SELECT number, length(body) FROM events
                 WHERE stream = ?1 AND kind = ?2 AND number < ?3 ORDER BY number LIMIT 1"""
        while (extra_events > 0 or extra_size > 0) and (row := tx.row(sql, stream_id, kind, last)):
            drop(tx, stream_id, kind, *row)
            extra_events, extra_size = extra_events - 1, extra_size - row[1]


def drop(tx: Tx, stream_id: str, kind: str, number: int, size: int) -> None:
    tx.run("DELETE FROM events WHERE stream = ?1 AND number = ?2", stream_id, number)
    tx.run(
        """UPDATE streams SET events = events - 1, size = size - ?2,
           lost = CASE WHEN lost < ?3 THEN ?3 ELSE lost END WHERE id = ?1""",
        *(stream_id, size, 0 if kind == Kind.PROGRESS else number),
    )


def read(tx: Tx, stream_id: str, after: int) -> tuple[Stream | None, list[tuple[int, bytes]]]:
    """The stream and some of its events after a number: about a mebibyte, or one large event."""
    sql = """SELECT number, length(body) FROM events WHERE stream = ?1 AND number > ?2
             ORDER BY number LIMIT 200"""
    through, size = after, 0
    for number, length in tx.rows(sql, stream_id, after):
        if size < 2**20:
            through, size = number, size + length
    sql = """SELECT number, body FROM events WHERE stream = ?1 AND number > ?2 AND number <= ?3
             ORDER BY number"""
    events = [(number, body) for number, body in tx.rows(sql, stream_id, after, through)]
    return get(tx, stream_id), events


def delete(tx: Tx, stream_id: str) -> None:
    tx.run("DELETE FROM events WHERE stream = ?1", stream_id)
    tx.run("DELETE FROM streams WHERE id = ?1", stream_id)
    tx.signal(stream_id)


def expire(tx: Tx, before: float, position: int) -> int | None:
    """A retention step: forgets streams that ended before `before`, and others' old events."""
    sql = """SELECT id FROM streams WHERE updated_at < ?1 AND (finished OR owner IS NULL)
             AND NOT EXISTS (
                 SELECT 1 FROM operations WHERE id = streams.operation AND updated_at >= ?1
                 OR id = streams.operation AND state IN ('queued', 'waiting', 'running')
             ) LIMIT 100"""
    ended = tx.column(sql, before)
    for stream_id in ended:
        delete(tx, stream_id)
    old = tx.rows(
        """SELECT stream, kind, number, length(body) FROM events WHERE at < ?1
           AND stream IN (SELECT id FROM streams WHERE NOT finished) LIMIT 100""",
        before,
    )
    for event in old:
        drop(tx, *event)
    return position if ended or old else None
