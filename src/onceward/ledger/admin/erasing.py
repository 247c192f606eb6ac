"""Removes a person's data from settled work, and keeps the keys, so that nothing runs again.

Each table is gone through in short changes, while gateways go on. If any part of a call matches,
all its payloads go, since the rest of them is about the same person.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, structs

from onceward.core.matching import Phrase
from onceward.core.operation import ACTIVE, ANSWERED, State, Transition
from onceward.ledger.database import Row, Tx
from onceward.ledger.ledger import Ledger
from onceward.ledger.nodes import IS_OPEN_RUN
from onceward.ledger.operations import records
from onceward.ledger.runs import plan_runs
from onceward.ledger.streams import streams
from onceward.protocol.rawjson import encode, plain

ERASED = "(erased)"
STEP = 200  # Rows to a change.

_TEXTS = "detail", "progress", "conversation", "source", "stopped_by", "resume", "locks"
_IS_NEEDED = f"""EXISTS (SELECT 1 FROM plan_runs WHERE {IS_OPEN_RUN}
                         AND (id = operations.parent OR key = operations.id))
    OR EXISTS (SELECT 1 FROM agent_runs WHERE state != 'finished'
               AND id = substr(operations.key, 7, 36))"""  # After "agent/".


class Order(Struct, frozen=True):
    phrase: Phrase
    actor: str
    is_dry_run: bool


class Found(Struct):
    """What was erased, by kind, and what was left because it is not settled."""

    counts: Counter[str]
    left: list[tuple[str, str]]  # Its kind and its id.


# A step is given the place to go on from, and gives the next, or None at the end.
Step = Callable[[Tx, Order, Any, Found], Any]


async def erase(ledger: Ledger, order: Order) -> Found:
    total = Found(Counter(), [])
    steps: list[tuple[Step, Any]] = [
        (_operations, 0),
        (_plan_runs, 0),
        (_agent_runs, ""),
        (_stream_events, ""),
        (_alerts, 0),
        (_budgets, ""),
        (_mail, 0),
    ]
    for step, place in steps:
        while place is not None:
            # Most steps find nothing, and a look takes no lock.
            look = structs.replace(order, is_dry_run=True)
            following, found = await ledger.read(_take, step, look, place)
            if found.counts and not order.is_dry_run:
                following, found = await ledger.commit(_take, step, order, place)
                await asyncio.sleep(0.003)  # Other nodes need the write lock too.
            place, total = following, Found(total.counts + found.counts, total.left + found.left)
    if not order.is_dry_run:
        await ledger.commit(_record, order.actor, total.counts, durable=True)
    return total


def _take(tx: Tx, step: Step, order: Order, place: Any) -> tuple[Any, Found]:
    found = Found(Counter(), [])
    return step(tx, order, place, found), found


def _record(tx: Tx, actor: str, counts: Counter[str]) -> None:
    tx.run("INSERT INTO erasures VALUES (?1, ?2, ?3)", tx.now, actor, encode(dict(counts)).decode())


def erasures(tx: Tx) -> list[Row]:
    """When, by whom, and how much of each kind."""
    return list(tx.rows("SELECT at, actor, counts FROM erasures ORDER BY at"))


def _operations(tx: Tx, order: Order, position: int, found: Found) -> int | None:
    rows = tx.rows(
        f"""SELECT position, id, key, inline_arguments, inline_result, {", ".join(_TEXTS)}
            FROM operations WHERE position > ?1 ORDER BY position LIMIT {STEP}""",
        position,
    )
    if not rows:
        return None
    within = "operation IN (SELECT id FROM operations WHERE position > ?1 AND position <= ?2)"
    bounds, phrase = (position, rows[-1][0]), order.phrase
    sql = f"SELECT DISTINCT operation, kind FROM payloads WHERE {within}"
    whole = {
        it
        for it, kind in tx.rows(sql, *bounds)
        if phrase.is_in(bytes(records.payload(tx, it, kind) or b""))
    }
    sql = f"SELECT operation, body, responses FROM questions WHERE {within}"
    whole |= {it for it, *bodies in tx.rows(sql, *bounds) if phrase.is_in(*bodies)}
    noted = defaultdict[str, list[int]](list)
    sql = f"SELECT operation, version, reason FROM history WHERE {within}"
    for operation_id, version, reason in tx.rows(sql, *bounds):
        noted[operation_id] += [version] if phrase.is_in(reason) else []
    for _, operation_id, key, arguments, result, *texts in rows:
        found.counts.update({"keys": 1} if phrase.is_in(key) else {})
        is_whole = operation_id in whole or phrase.is_in(arguments, result)
        if not (is_whole or noted[operation_id] or phrase.is_in(*texts)):
            continue
        sql = f"SELECT state, {_IS_NEEDED} FROM operations WHERE id = ?1"
        state, is_needed = tx.rows(sql, operation_id)[0]
        if is_needed or state in (*ACTIVE, State.UNKNOWN):
            found.left.append(("operation", operation_id))
            continue
        found.counts.update(operations=1)
        if not order.is_dry_run:
            _erase_operation(tx, order, operation_id, noted[operation_id], is_whole=is_whole)
    return int(rows[-1][0])


def _erase_operation(
    tx: Tx, order: Order, operation_id: str, entries: list[int], *, is_whole: bool
) -> None:
    """Without `is_whole`, only a note or a label has matched, and the payloads stay."""
    operation, phrase = records.get(tx, operation_id), order.phrase
    assert operation is not None
    changes: dict[str, Any] = {
        name: None if name in ("progress", "resume") else ERASED
        for name in _TEXTS[:-1]
        if phrase.is_in(getattr(operation, name))
    }
    if "conversation" in changes:
        changes["listener"] = None
        tx.run("DELETE FROM notices WHERE listener = ?1", operation.listener)
    if is_whole or any(phrase.is_in(lock.label) for lock in operation.locks):
        changes["locks"] = tuple(structs.replace(it, label=ERASED) for it in operation.locks)
    if is_whole:
        # A hold quotes arguments, and so may an error.
        changes |= {"detail": ERASED, "progress": None, "answered": operation.state in ANSWERED}
        entries = tx.column("SELECT version FROM history WHERE operation = ?1", operation_id)
        for table in ("payloads", "questions"):
            tx.run(f"DELETE FROM {table} WHERE operation = ?1", operation_id)
        sql = "UPDATE operations SET inline_arguments = NULL, inline_result = NULL WHERE id = ?1"
        tx.run(sql, operation_id)
        sql = """SELECT stream, kind, number, length(body) FROM events
                 WHERE stream IN (SELECT id FROM streams WHERE operation = ?1)"""
        for event in tx.rows(sql, operation_id):
            streams.drop(tx, *event)
    for version in entries:
        sql = "UPDATE history SET reason = ?3 WHERE operation = ?1 AND version = ?2"
        tx.run(sql, operation_id, version, ERASED)
    erased = structs.replace(operation, version=operation.version + 1, **changes)
    records.redescribe(tx, erased)
    records.update(tx, erased)
    tx.run("UPDATE operations SET source = ?2 WHERE id = ?1", operation_id, erased.source)
    records.add_history(
        tx, erased, Transition(erased.state, f"Erased by {order.actor}"), order.actor
    )


def _plan_runs(tx: Tx, order: Order, position: int, found: Found) -> int | None:
    sql = f"SELECT position, id FROM plan_runs WHERE position > ?1 ORDER BY position LIMIT {STEP}"
    rows, phrase = tx.rows(sql, position), order.phrase
    for run in filter(None, (plan_runs.get(tx, run_id) for _, run_id in rows)):
        found.counts.update({"keys": 1} if phrase.is_in(run.key) else {})
        texts = run.name, run.inputs, run.plan, run.summary, run.cause, run.pause, encode(run.locks)
        if not phrase.is_in(*texts):
            continue
        if run.state not in plan_runs.ENDED:
            found.left.append(("plan run", run.id))
            continue
        found.counts.update(plan_runs=1)
        if not order.is_dry_run:
            steps = [step | {"detail": ""} for step in plain(Raw(run.summary or "[]"))]
            changes = {"inputs": "{}", "plan": "{}", "summary": encode(steps).decode(), "locks": ()}
            name = ERASED if phrase.is_in(run.name) else run.name
            plan_runs.change(tx, run, name=name, cause=run.cause and ERASED, pause="", **changes)
    return int(rows[-1][0]) if rows else None


def _agent_runs(tx: Tx, order: Order, last_id: str, found: Found) -> str | None:
    sql = "SELECT id, key, state, goal, detail FROM agent_runs WHERE id > ?1 ORDER BY id LIMIT 20"
    rows = tx.rows(sql, last_id)
    for run_id, key, state, *texts in rows:
        found.counts.update({"keys": 1} if order.phrase.is_in(key) else {})
        said = tx.rows(
            """SELECT text, memo FROM agent_turns WHERE run = ?1
               UNION ALL SELECT arguments, result FROM agent_calls WHERE run = ?1""",
            run_id,
        )
        if not order.phrase.is_in(*texts, *(text for row in said for text in row)):
            continue
        if state != "finished":
            found.left.append(("agent run", run_id))
            continue
        found.counts.update(agent_runs=1)
        if not order.is_dry_run:
            for change in (
                "agent_runs SET goal = ?2, detail = '' WHERE id",
                "agent_turns SET text = ?2, memo = '' WHERE run",
                "agent_calls SET arguments = '{}', result = ?2 WHERE run",
            ):
                tx.run(f"UPDATE {change} = ?1", run_id, ERASED)
    return str(rows[-1][0]) if rows else None


def _stream_events(tx: Tx, order: Order, last_id: str, found: Found) -> str | None:
    ids = tx.column("SELECT id FROM streams WHERE id > ?1 ORDER BY id LIMIT 20", last_id)
    for stream in ids:
        sql = "SELECT kind, number, body FROM events WHERE stream = ?1"
        for kind, number, body in tx.rows(sql, stream):
            if order.phrase.is_in(body):
                found.counts.update(stream_events=1)
                if not order.is_dry_run:
                    streams.drop(tx, stream, kind, number, len(body))
    return str(ids[-1]) if ids else None


def _alerts(tx: Tx, order: Order, position: int, found: Found) -> int | None:
    """The event is still delivered, with only its subject's id."""
    sql = "SELECT position, subject, data FROM alerts WHERE position > ?1 ORDER BY position"
    rows = tx.rows(f"{sql} LIMIT {STEP}", position)
    for at, subject, data in rows:
        if order.phrase.is_in(data):
            found.counts.update(notifications=1)
            if not order.is_dry_run:
                tx.run(
                    "UPDATE alerts SET data = ?2 WHERE position = ?1", at, encode({"id": subject})
                )
    return int(rows[-1][0]) if rows else None


def _budgets(tx: Tx, order: Order, last_id: str, found: Found) -> str | None:
    """What was spent still counts, under the digest of its `by`."""
    rows = tx.rows(
        f"SELECT id, account FROM budgets WHERE id > ?1 ORDER BY id LIMIT {STEP}", last_id
    )
    for account_id, stored in rows:
        if order.phrase.is_in((account := plain(Raw(stored)))["by"]):
            found.counts.update(budgets=1)
            if not order.is_dry_run:
                erased = encode(account | {"by": ERASED}).decode()
                tx.run("UPDATE budgets SET account = ?2 WHERE id = ?1", account_id, erased)
    return str(rows[-1][0]) if rows else None


def _mail(tx: Tx, order: Order, _: int, found: Found) -> None:
    """A client's response on its way to another node."""
    for session, body in tx.rows("SELECT session, body FROM mail"):
        if order.phrase.is_in(body):
            found.counts.update(stream_events=1)
            if not order.is_dry_run:
                tx.run("DELETE FROM mail WHERE session = ?1 AND body = ?2", session, body)
