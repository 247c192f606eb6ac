"""Stores agent runs. Every change but `begin` and `claim` needs this node to own the run."""

import re
from collections import defaultdict
from collections.abc import Container
from typing import Any

import msgspec
from msgspec import structs

from onceward.core.agent_run import AT_WORK, NEXT_STATES, AgentRun, AgentState, Due, ToolCall, Turn
from onceward.core.needs import Need
from onceward.ledger import alerts, retention
from onceward.ledger.database import Tx
from onceward.ledger.nodes import IS_AGENT_AT_WORK

_FIELDS = AgentRun.__struct_fields__
_PLACES = ", ".join(f"?{number}" for number, _ in enumerate(_FIELDS, 1))


class Conflict(Exception):
    """The run is not as the change needs it. The text says why."""


def _select(tx: Tx, condition: str, *parameters: Any) -> list[AgentRun]:
    rows = tx.rows(f"SELECT {', '.join(_FIELDS)} FROM agent_runs WHERE {condition}", *parameters)
    runs = (msgspec.convert(dict(zip(_FIELDS, row, strict=True)), AgentRun) for row in rows)
    return [run if _is_tended(tx, run) else _left(run) for run in runs]


def _is_tended(tx: Tx, run: AgentRun) -> bool:
    return run.owner is not None and (run.owner == tx.node or tx.is_alive(run.owner))


def _left(run: AgentRun) -> AgentRun:
    state = AgentState.IDLE if run.state in AT_WORK else run.state
    return structs.replace(run, owner=None, state=state)


def _update(tx: Tx, run: AgentRun) -> AgentRun:
    tx.run(
        """UPDATE agent_runs SET state = ?2, updated_at = ?3, detail = ?4, owner = ?5, seconds = ?6,
           options = ?7 WHERE id = ?1""",
        *(run.id, run.state, run.updated_at, run.detail, run.owner, run.seconds, run.options),
    )
    return run


def get(tx: Tx, run_id: str) -> AgentRun:
    if found := _select(tx, "id = ?1", run_id):
        return found[0]
    raise Conflict(f"Run {run_id} has passed its retention")


def find(tx: Tx, principal: str, name: str) -> list[AgentRun]:
    """The run with this key, or else a few whose id starts or ends with it."""
    if (keyed := by_key(tx, principal, name)) or not re.fullmatch(r"[0-9a-f-]{1,36}", name):
        return [keyed] if keyed else []
    condition = "principal = ?1 AND (id LIKE ?2 OR id LIKE ?3) LIMIT 5"
    return _select(tx, condition, principal, f"{name}%", f"%{name}")


def by_key(tx: Tx, principal: str, key: str | None) -> AgentRun | None:
    return next(iter(_select(tx, "principal = ?1 AND key = ?2", principal, key)), None)


def latest(tx: Tx, principal: str, limit: int) -> list[AgentRun]:
    return _select(tx, "principal = ?1 ORDER BY created_at DESC LIMIT ?2", principal, limit)[::-1]


def stopped(tx: Tx, limit: int) -> list[AgentRun]:
    """The unfinished runs that no node is at work on, unless a person stopped them."""
    condition = "state != 'finished' AND state != 'idle' ORDER BY updated_at DESC LIMIT ?1"
    return [run for run in _select(tx, condition, limit) if run.state not in AT_WORK]


def is_orphaned(tx: Tx, run_id: str) -> bool:
    """Its node died at work on it. A node that merely stops leaves it idle."""
    row = tx.row(f"SELECT owner FROM agent_runs WHERE id = ?1 AND {IS_AGENT_AT_WORK}", run_id)
    return row is not None and row[0] != tx.node and not tx.is_alive(row[0] or "")


def turns(tx: Tx, run_id: str) -> list[Turn]:
    calls = defaultdict(list)
    for turn, call_id, tool, arguments, result, is_error in tx.rows(
        """SELECT turn, id, tool, arguments, result, is_error FROM agent_calls
           WHERE run = ?1 ORDER BY turn, number""",
        run_id,
    ):
        calls[turn].append(ToolCall(call_id, tool, arguments, result, bool(is_error)))
    sql = "SELECT turn, text, tokens, memo FROM agent_turns WHERE run = ?1 ORDER BY turn"
    return [
        Turn(text, tuple(calls[turn]), tokens, memo)
        for turn, text, tokens, memo in tx.rows(sql, run_id)
    ]


def due(tx: Tx, run_id: str) -> list[Due]:
    rows = tx.rows(
        """SELECT turn, number, tool, arguments, redacted, at
           FROM agent_calls JOIN agent_turns USING (run, turn)
           WHERE run = ?1 AND result IS NULL ORDER BY turn, number""",
        run_id,
    )
    return [Due(*row) for row in rows]


def begin(tx: Tx, run: AgentRun) -> AgentRun:
    """Stores a new run, or gives the one that has its key."""
    if earlier := by_key(tx, run.principal, run.key):
        if earlier.goal != run.goal:
            raise Conflict(f"That key belongs to run {earlier.id}, which has another goal")
        return earlier
    _forget_old(tx)
    sql = f"INSERT INTO agent_runs ({', '.join(_FIELDS)}) VALUES ({_PLACES}) ON CONFLICT DO NOTHING"
    tx.run(sql, *structs.astuple(run))
    return run


def _forget_old(tx: Tx) -> None:
    """Each new run clears away a few old ones, so they cannot pile up."""
    is_old = f"updated_at + keep_for < ?1 AND NOT {retention.has_calls('agent')}"
    for run in _select(tx, f"state = 'finished' AND {is_old} LIMIT 10", tx.now):
        delete(tx, run.id)


def delete(tx: Tx, run_id: str) -> None:
    tx.run("DELETE FROM agent_calls WHERE run = ?1", run_id)
    tx.run("DELETE FROM agent_turns WHERE run = ?1", run_id)
    tx.run("DELETE FROM agent_runs WHERE id = ?1", run_id)


def claim(tx: Tx, run_id: str, options: str | None) -> AgentRun:
    run = get(tx, run_id)
    if run.state is AgentState.FINISHED:
        return run
    if run.owner not in (None, tx.node):
        raise Conflict(f"Node {run.owner} is at work on run {run.id}")
    options = options or run.options
    return _update(tx, structs.replace(run, owner=tx.node, updated_at=tx.now, options=options))


def release(tx: Tx, run_id: str) -> None:
    for run in _select(tx, "id = ?1 AND owner = ?2", run_id, tx.node):
        _update(tx, _left(_clocked(tx, run)))


def _clocked(tx: Tx, run: AgentRun) -> AgentRun:
    seconds = run.seconds + max(tx.now - run.updated_at, 0)
    return structs.replace(run, updated_at=tx.now, seconds=seconds)


def enter(tx: Tx, run_id: str, state: AgentState, detail: str) -> None:
    run = get(tx, run_id)
    if state not in NEXT_STATES[run.state]:
        raise Conflict(f"Run {run.id} is {run.state}, and cannot become {state}")
    if run.owner != tx.node:
        raise Conflict(f"Run {run.id} is not open here")
    _update(tx, structs.replace(_clocked(tx, run), state=state, detail=detail))
    if state is AgentState.PAUSED and (run.state, run.detail) != (state, detail):
        alerts.add_for_agent(tx, Need.AGENT_PAUSED, run.id)


def add_turn(tx: Tx, run_id: str, number: int, turn: Turn, redacted: Container[int]) -> None:
    if tx.row("SELECT 1 FROM agent_turns WHERE run = ?1 AND turn = ?2", run_id, number):
        raise Conflict(f"Run {run_id} already has a turn for that prompt")
    enter(tx, run_id, AgentState.WAITING if turn.calls else AgentState.FINISHED, "")
    tx.run(
        "INSERT INTO agent_turns VALUES (?1, ?2, ?3, ?4, ?5, ?6)",
        *(run_id, number, tx.now, turn.text, turn.tokens, turn.memo),
    )
    for place, call in enumerate(turn.calls, 1):
        tx.run(
            "INSERT INTO agent_calls VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)",
            *(run_id, number, place, call.id, call.tool, call.arguments, place in redacted),
            *(call.result, call.is_error),
        )


def add_result(tx: Tx, run_id: str, call: Due, result: str, is_error: bool) -> None:
    enter(tx, run_id, AgentState.WAITING, "")
    tx.run(
        """UPDATE agent_calls SET result = ?4, is_error = ?5
           WHERE run = ?1 AND turn = ?2 AND number = ?3 AND result IS NULL""",
        *(run_id, call.turn, call.number, result, is_error),
    )
