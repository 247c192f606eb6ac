"""HTTP sessions, so that one outlives the node that began it."""

from collections.abc import Sequence

from onceward.ledger.database import Row, Tx
from onceward.ledger.streams import streams

MAIL_KEPT = 60.0


def save(tx: Tx, session_id: str, principal: str, endpoint: str, profile: bytes) -> None:
    sql = "INSERT INTO sessions VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO NOTHING"
    tx.run(sql, session_id, principal, endpoint, profile, tx.now)


def update(tx: Tx, session_id: str, profile: bytes) -> None:
    tx.run("UPDATE sessions SET profile = ?2 WHERE id = ?1", session_id, profile)
    tx.signal(session_id)


def touch(tx: Tx, session_id: str, seen_at: float) -> None:
    tx.run("UPDATE sessions SET seen_at = ?2 WHERE id = ?1 AND seen_at < ?2", session_id, seen_at)


def load(tx: Tx, session_id: str, principal: str, endpoint: str, since: float) -> bytes | None:
    """The profile of a session that was in use after `since`."""
    sql = """SELECT profile FROM sessions
             WHERE id = ?1 AND principal = ?2 AND endpoint = ?3 AND seen_at >= ?4"""
    return next(iter(tx.column(sql, session_id, principal, endpoint, since)), None)


def post(tx: Tx, session_id: str, body: bytes) -> None:
    # A reader asks for mail later than the last it saw, so times must grow even if a clock steps.
    at = max(tx.now, latest_mail(tx, session_id) + 1e-6)
    tx.run("DELETE FROM mail WHERE session = ?1 AND at < ?2", session_id, at - MAIL_KEPT)
    tx.run("INSERT INTO mail VALUES (?1, ?2, ?3, ?4)", session_id, tx.node, at, body)
    tx.signal(session_id)


def latest_mail(tx: Tx, session_id: str) -> float:
    return tx.column("SELECT max(at) FROM mail WHERE session = ?1", session_id)[0] or 0


def mail(tx: Tx, session_id: str, since: float) -> Sequence[Row]:
    """The time and the body of what other nodes have posted."""
    sql = "SELECT at, body FROM mail WHERE session = ?1 AND at > ?2 AND node != ?3 ORDER BY at"
    return tx.rows(sql, session_id, since, tx.node)


def delete(tx: Tx, session_id: str) -> None:
    tx.run("DELETE FROM sessions WHERE id = ?1", session_id)
    tx.run("DELETE FROM mail WHERE session = ?1", session_id)
    for stream in tx.column("SELECT id FROM streams WHERE session = ?1", session_id):
        streams.delete(tx, stream)
    tx.signal(session_id)


def expire(tx: Tx, endpoint: str, before: float) -> None:
    sql = "SELECT id FROM sessions WHERE endpoint = ?1 AND seen_at < ?2 LIMIT 100"
    for session_id in tx.column(sql, endpoint, before):
        delete(tx, session_id)
