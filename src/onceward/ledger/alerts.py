"""The events that people are notified of, and how far each hook has got with them.

An event is stored by the change that causes it, in any process, whether or not that has a hook.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from onceward.core.needs import Need
from onceward.core.text import timestamp
from onceward.ledger.database import Tx
from onceward.protocol.rawjson import Fields, encode

TOPIC = "alerts"
DAY = 24 * 3600.0
MAX_KEPT = 100_000  # Past this, a hook that is behind gets only a count of the oldest.
FORGET_HOOK_AFTER = 7 * DAY  # Since a node last had it in its configuration.
NEW_HOOK_GETS = 900.0  # The events of this long before it was first seen.
LEASE = 45.0  # Longer than one delivery may take.

_HOOK = "id, label, types, cursor, dropped, failures, error, next_at, owner, leased_until, seen_at"


class Event(Struct, frozen=True):
    position: int
    id: str
    type: str
    subject: str
    at: float
    data: bytes  # JSON.


class Hook(Struct, frozen=True):
    id: str  # A keyed digest of its URL or its command.
    label: str
    types: str  # With spaces between.
    cursor: int  # All up to this position is delivered.
    dropped: int
    failures: int  # In a row.
    error: str
    next_at: float
    owner: str | None
    leased_until: float
    seen_at: float


def add(tx: Tx, need: Need, subject: str, data: Fields) -> None:
    event_id = hashlib.sha256(encode([tx.node, tx.now, need, subject, data])).hexdigest()[:32]
    sql = "INSERT INTO alerts (id, type, subject, at, data) VALUES (?1, ?2, ?3, ?4, ?5)"
    tx.run(sql, event_id, need, subject, tx.now, encode(data))
    tx.signal(TOPIC)


def add_for_plan(tx: Tx, need: Need, run_id: str) -> None:
    names = "id", "key", "name", "state", "revision", "blocker", "stuck", "cause", "pause"
    data = _run(tx, "plan_runs", run_id, names)
    said = (part.removesuffix(".") for part in (data.pop("cause"), data.pop("pause")) if part)
    add(tx, need, run_id, data | {"detail": ". ".join(said)})


def add_for_agent(tx: Tx, need: Need, run_id: str) -> None:
    add(tx, need, run_id, _run(tx, "agent_runs", run_id, ("id", "key", "state", "detail")))


def _run(tx: Tx, table: str, run_id: str, names: Sequence[str]) -> dict[str, Any]:
    sql = f"SELECT created_at, updated_at, principal, {', '.join(names)} FROM {table} WHERE id = ?1"
    created_at, updated_at, principal, *values = tx.rows(sql, run_id)[0]
    times = {"created_at": timestamp(created_at), "updated_at": timestamp(updated_at)}
    return {**dict(zip(names, values, strict=True)), "principal": principal, **times}


def add_for_server(tx: Tx, server: str, health: str, down_since: float) -> None:
    """Each replica notices the same outage, and it is reported once."""
    sql = "SELECT 1 FROM alerts WHERE type = ?1 AND subject = ?2 AND at >= ?3"
    if not tx.row(sql, Need.SERVER_DOWN, server, down_since):
        data = {"server": server, "health": health, "node": tx.node, "since": timestamp(down_since)}
        add(tx, Need.SERVER_DOWN, server, data)


def hooks(tx: Tx, hook_id: str | None = None) -> list[Hook]:
    sql = f"SELECT {_HOOK} FROM hooks WHERE coalesce(id = ?1, TRUE) ORDER BY label, id"
    return [Hook(*row) for row in tx.rows(sql, hook_id)]


def register(tx: Tx, hook_id: str, label: str, types: Sequence[str]) -> None:
    """A new hook may be the correction of one that failed, so it starts no later than that."""
    sql = "SELECT coalesce(max(position), 0) FROM alerts WHERE at < ?1"
    behind = [each.cursor for each in hooks(tx) if each.failures]
    cursor = min([*tx.column(sql, tx.now - NEW_HOOK_GETS), *behind])
    tx.run(
        f"""INSERT INTO hooks ({_HOOK}) VALUES (?1, ?2, ?3, ?4, 0, 0, '', 0, NULL, 0, ?5)
            ON CONFLICT (id) DO UPDATE SET label = ?2, types = ?3, seen_at = ?5""",
        *(hook_id, label, " ".join(types), cursor, tx.now),
    )


def _is_for(hook: Hook) -> str:
    types = ", ".join(repr(need.value) for need in Need if need in hook.types.split())
    return f"position > {hook.cursor:d} AND type IN ({types or 'NULL'})"


def backlog(tx: Tx, hook: Hook) -> int:
    return int(tx.column(f"SELECT count(*) FROM alerts WHERE {_is_for(hook)}")[0]) + hook.dropped


def due_in(tx: Tx, hook_id: str) -> float | None:
    """How long until this node should try to deliver. None if there is nothing to deliver."""
    for hook in hooks(tx, hook_id):
        if hook.dropped or tx.row(f"SELECT 1 FROM alerts WHERE {_is_for(hook)} LIMIT 1"):
            is_taken = hook.owner not in (None, tx.node) and tx.is_present(hook.owner or "")
            wait = max(hook.next_at, hook.leased_until if is_taken else 0) - tx.now
            return 0 if wait > LEASE + DAY / 24 else max(wait, 0)  # The clock has stepped back.
    return None


def claim(tx: Tx, hook_id: str, most: int) -> tuple[Hook, list[Event]] | None:
    """Makes this node the only one that delivers to the hook, until it says how that went."""
    if due_in(tx, hook_id) != 0:
        return None
    sql = "UPDATE hooks SET owner = ?2, leased_until = ?3 WHERE id = ?1"
    tx.run(sql, hook_id, tx.node, tx.now + LEASE)
    (hook,) = hooks(tx, hook_id)
    rows = tx.rows(
        f"""SELECT position, id, type, subject, at, data FROM alerts WHERE {_is_for(hook)}
            ORDER BY position LIMIT {most:d}"""
    )
    return hook, [Event(*row) for row in rows]


def delivered(tx: Tx, hook: Hook, position: int, dropped: int) -> None:
    tx.run(
        """UPDATE hooks SET cursor = CASE WHEN cursor < ?2 THEN ?2 ELSE cursor END,
           dropped = dropped - ?3, failures = 0, error = '', next_at = 0, owner = NULL
           WHERE id = ?1 AND owner = ?4""",
        *(hook.id, position, dropped, tx.node),
    )


def failed(tx: Tx, hook: Hook, error: str, pause: float) -> None:
    sql = """UPDATE hooks SET failures = ?2, error = ?3, next_at = ?4, owner = NULL
             WHERE id = ?1 AND owner = ?5"""
    tx.run(sql, hook.id, hook.failures + bool(error), error or hook.error, tx.now + pause, tx.node)


def expire(tx: Tx, before: float, position: int) -> int | None:
    """A retention step: forgets old events that every hook has had, and any past `MAX_KEPT`."""
    tx.run("DELETE FROM hooks WHERE seen_at < ?1", tx.now - FORGET_HOOK_AFTER)
    known, last = hooks(tx), tx.column("SELECT coalesce(max(position), 0) FROM alerts")[0]
    # The newest is kept without its text, or SQLite would use its position again.
    sql = f"UPDATE alerts SET data = ?3 WHERE position = ?1 AND at < ?2 AND NOT ({_owed(known)})"
    tx.run(sql, last, before, b"{}")
    rows = tx.rows(
        f"""SELECT position, type FROM alerts WHERE position < ?1
            AND (position <= ?2 OR (at < ?3 AND NOT ({_owed(known)})))
            ORDER BY position LIMIT 500""",
        *(last, last - MAX_KEPT, before),
    )
    for hook in known:
        if lost := sum(at > hook.cursor and kind in hook.types.split() for at, kind in rows):
            tx.run("UPDATE hooks SET dropped = dropped + ?2 WHERE id = ?1", hook.id, lost)
    if rows:
        tx.run(f"DELETE FROM alerts WHERE position IN ({', '.join(str(row[0]) for row in rows)})")
    return position if rows else None


def _owed(known: Sequence[Hook]) -> str:
    return " OR ".join(f"({_is_for(hook)})" for hook in known) or "FALSE"
