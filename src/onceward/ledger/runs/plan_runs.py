"""The runs of plans: what each was asked to do, and what its operations cannot show."""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import Struct, structs

from onceward.core.callers import Caller
from onceward.core.needs import Need
from onceward.core.operation import ACTIVE, Lock, Operation
from onceward.ledger import alerts, nodes
from onceward.ledger.database import Row, Tx
from onceward.ledger.nodes import IS_OPEN_RUN
from onceward.ledger.operations import locks, records, transitions
from onceward.ledger.operations.records import Stored
from onceward.protocol.rawjson import encode


class RunState(StrEnum):
    STORED = "stored"  # Not started, and no node will start it unasked.
    RUNNING = "running"
    UNDOING = "undoing"
    PAUSED = "paused"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({RunState.SUCCEEDED, RunState.FAILED, RunState.CANCELLED})


class Binding(Struct, frozen=True, array_like=True):
    """What a tool's name meant when the plan was checked."""

    server: str
    setup: str
    tool: str


class PlanRun(Struct, frozen=True, kw_only=True):
    id: str
    principal: str
    scopes: str = ""  # Those of the token that stored it. Its steps are judged by them.
    key: str | None
    name: str
    digest: str  # Of the plan and the inputs that it was first given.
    is_whole: bool  # False if it has secret inputs, which are not stored.
    is_amendable: bool
    created_at: float
    updated_at: float
    keep_for: float
    state: RunState = RunState.STORED
    revision: int = 1
    owner: str | None = None  # The node at work on it.
    has_locks: bool = False  # It has had its turn, and keeps its locks until it ends.
    cause: str | None = None  # Why it stopped going forward.
    culprit: str | None = None  # The step that failed.
    is_cancelled: bool = False
    pause: str = ""  # What a paused run needs.
    blocker: str | None = None  # The unknown operation that it waits to see settled.
    stuck: str | None = None  # The step whose undo failed.
    locks: tuple[Lock, ...]
    tools: dict[str, Binding]
    inputs: str  # JSON, as are the next two.
    plan: str
    summary: str | None = None  # How each step ended. It outlives their operations.
    is_undo: bool = False  # Each step takes back the operation whose id it has.
    sleeps: dict[str, float | None] = {}  # When each step that sleeps wakes. None once it has.

    @property
    def caller(self) -> Caller:
        return Caller.recalled(self.principal, self.scopes)

    @property
    def is_write(self) -> bool:
        return True

    @property
    def topic(self) -> str:
        return records.run_topic(self.id)


class Trace(Struct):
    """What is on record of one step."""

    call: Stored | None = None  # Its call, or the latest if it polls.
    polls: int = 0
    began_at: float = 0.0
    undo: Stored | None = None  # The call of its current try at undoing.
    undo_retries: int = 0
    undo_skipped: bool = False
    wakes_at: float | None = None
    has_slept: bool = False


_FIELDS = PlanRun.__struct_fields__
COLUMNS = ", ".join(_FIELDS)
_NESTED = ("locks", "tools", "sleeps")


def step_key(run_id: str, step: str, polls: int = 0) -> str:
    return f"plan/{run_id}/{step}" + (f"/poll/{polls}" if polls else "")


def undo_key(run_id: str, step: str, retries: int) -> str:
    return f"plan/{run_id}/{step}/undo/{retries}"


def step_of(operation: Operation) -> str:
    return (operation.key or "").split("/")[2]


def from_row(row: Row) -> PlanRun:
    fields = dict(zip(_FIELDS, row, strict=True))
    fields |= {name: msgspec.json.decode(fields[name]) for name in _NESTED}
    return msgspec.convert(fields, PlanRun, strict=False)


def select(tx: Tx, condition: str, *parameters: Any) -> list[PlanRun]:
    sql = f"SELECT {COLUMNS} FROM plan_runs WHERE {condition}"
    return [from_row(row) for row in tx.rows(sql, *parameters)]


def get(tx: Tx, run_id: str) -> PlanRun | None:
    return next(iter(select(tx, "id = ?1", run_id)), None)


def by_key(tx: Tx, principal: str, key: str | None) -> PlanRun | None:
    return next(iter(select(tx, "principal = ?1 AND key = ?2", principal, key)), None)


def find(tx: Tx, name: str, principal: str | None) -> list[PlanRun]:
    """The runs with this key or id, or else those whose id starts or ends with it."""
    mine = "coalesce(principal = ?2, TRUE)"
    return select(tx, f"(key = ?1 OR id = ?1) AND {mine} LIMIT 5", name, principal) or select(
        tx,
        f"?1 != '' AND ?1 IN (substr(id, 1, length(?1)), substr(id, 1 + length(id) - length(?1))) "
        f"AND {mine} LIMIT 5",
        name,
        principal,
    )


def latest(tx: Tx, principal: str | None, limit: int) -> list[PlanRun]:
    """Oldest first. An open run is never left out."""
    mine = "coalesce(principal = ?1, TRUE)"
    recent = f"SELECT position FROM plan_runs WHERE {mine} ORDER BY position DESC LIMIT ?2"
    is_shown = f"{IS_OPEN_RUN} OR position IN ({recent})"
    return select(tx, f"{mine} AND ({is_shown}) ORDER BY position", principal, limit)


def is_open(tx: Tx, run_id: str | None) -> bool:
    return tx.row(f"SELECT 1 FROM plan_runs WHERE id = ?1 AND {IS_OPEN_RUN}", run_id) is not None


def is_held_up(tx: Tx, run_id: str) -> bool:
    """Whether it is paused, and what it needs has yet to happen."""
    sql = """SELECT 1 FROM plan_runs WHERE id = ?1 AND state = 'paused' AND NOT EXISTS (
                 SELECT 1 FROM operations WHERE id = blocker AND state != 'unknown')"""
    return tx.row(sql, run_id) is not None


def held_up_call(tx: Tx, principal: str, key: str) -> PlanRun | None:
    """The run of the served plan that was called with this key, if it is held up."""
    call = records.by_key(tx, principal, key)
    run = by_key(tx, principal, call.id) if call else None
    return run if run and is_held_up(tx, run.id) else None


def unattended(tx: Tx) -> list[PlanRun]:
    """The open runs that no node is at work on: paused, or cut short."""
    return select(tx, f"{nodes.IS_OPEN_RUN} AND owner IS NULL ORDER BY position")


def operations(tx: Tx, run: PlanRun) -> list[Operation]:
    return records.select(
        tx,
        "principal = ?1 AND key > ?2 AND key < ?3 AND parent = ?4 ORDER BY position",
        *(run.principal, f"plan/{run.id}/", f"plan/{run.id}0", run.id),  # "0" follows "/".
    )


def traces(tx: Tx, run: PlanRun) -> dict[str, Trace]:
    """By step, in the order that they were admitted."""
    sql = "SELECT step, undo_retries, undo_skipped FROM plan_steps WHERE run = ?1"
    noted = {
        step: Trace(undo_retries=retries, undo_skipped=bool(skipped))
        for step, retries, skipped in tx.rows(sql, run.id)
    }
    found: dict[str, Trace] = {}
    for operation in operations(tx, run):
        _, _, step, *rest = (operation.key or "").split("/")
        trace = found.setdefault(step, noted.pop(step, Trace()))
        if rest[:1] != ["undo"]:
            trace.call, trace.polls = Stored(operation), int(rest[1]) if rest else 0
            trace.began_at = trace.began_at or operation.created_at
        elif int(rest[1]) == trace.undo_retries:
            trace.undo = records.with_answer(tx, operation)
    for trace in found.values():
        trace.call = trace.call and records.with_answer(tx, trace.call.operation)
    for step, wakes_at in run.sleeps.items():
        noted[step] = Trace(wakes_at=wakes_at, has_slept=wakes_at is None)
    return found | noted


def undos(tx: Tx, run: PlanRun) -> list[Operation]:
    """Every try at undoing a step, by this run or by another."""
    steps = "SELECT id FROM operations WHERE principal = ?1 AND key > ?2 AND key < ?3"
    bounds = f"plan/{run.id}/", f"plan/{run.id}0"
    return records.select(tx, f"undoes IN ({steps}) ORDER BY position", run.principal, *bounds)


def load(tx: Tx, run_id: str) -> tuple[PlanRun, dict[str, Trace]] | None:
    run = get(tx, run_id)
    return (run, traces(tx, run)) if run else None


def _column(name: str, value: Any) -> Any:
    return encode(value).decode() if name in _NESTED else value


def _interrupted_duplicate(tx: Tx, run: PlanRun) -> PlanRun | None:
    """Without a key, asking again for what a crash or a pause left open is a retry."""
    condition = f"""{IS_OPEN_RUN} AND owner IS NULL AND key IS NULL
                   AND principal = ?1 AND digest = ?2 ORDER BY position"""
    duplicates = select(tx, condition, run.principal, run.digest) if run.key is None else ()
    return next((duplicate for duplicate in duplicates if duplicate.tools == run.tools), None)


def create(tx: Tx, run: PlanRun) -> PlanRun:
    """Gives the run that this one would repeat, if there is one."""
    if earlier := by_key(tx, run.principal, run.key) or _interrupted_duplicate(tx, run):
        return earlier
    marks = ", ".join(f"?{number}" for number, _ in enumerate(_FIELDS, 1))
    row = [_column(name, getattr(run, name)) for name in _FIELDS]
    tx.run(f"INSERT INTO plan_runs ({COLUMNS}) VALUES ({marks})", *row)
    return run


def change(tx: Tx, run: PlanRun, **changes: Any) -> PlanRun:
    changes["updated_at"] = tx.now
    columns = ", ".join(f"{name} = ?{number}" for number, name in enumerate(changes, 2))
    row = [_column(name, value) for name, value in changes.items()]
    tx.run(f"UPDATE plan_runs SET {columns} WHERE id = ?1", run.id, *row)
    tx.signal(run.topic)
    return structs.replace(run, **changes)


def _going(tx: Tx, run: PlanRun, **changes: Any) -> PlanRun:
    state = RunState.UNDOING if changes.get("cause", run.cause) else RunState.RUNNING
    return change(tx, run, state=state, pause="", blocker=None, stuck=None, **changes)


def take(tx: Tx, run_id: str) -> bool:
    """Makes this node the owner, unless the run has ended or has another."""
    run = get(tx, run_id)
    if run is None or run.state in ENDED or run.owner not in (None, tx.node):
        return False
    _going(tx, run, owner=tx.node)
    return True


def note_start(tx: Tx, seen: PlanRun, step: str) -> bool:
    """From now on the step cannot be amended. False if the plan was amended first."""
    if not tx.row(
        "SELECT 1 FROM plan_runs WHERE id = ?1 AND revision = ?2", seen.id, seen.revision
    ):
        return False
    tx.run(
        "INSERT INTO plan_steps (run, step) VALUES (?1, ?2) ON CONFLICT DO NOTHING", seen.id, step
    )
    return True


def note_sleep(tx: Tx, run_id: str, step: str, seconds: float | None) -> float | None:
    """Starts a step's sleep, unless it has begun, or with None ends it. Gives when it wakes."""
    run = get(tx, run_id)
    if run is None or run.owner != tx.node:
        return None
    wakes_at = None if seconds is None else run.sleeps.get(step, tx.now + seconds)
    change(tx, run, sleeps=run.sleeps | {step: wakes_at})
    return wakes_at


def stop(tx: Tx, run_id: str, cause: str, culprit: str | None, is_cancel: bool) -> None:
    """Turns a run to undoing. The first cause stands."""
    run = get(tx, run_id)
    if run and run.state not in ENDED and run.cause is None:
        _going(tx, run, cause=cause, culprit=culprit, is_cancelled=is_cancel)
        withdraw_steps(tx, run)
    tx.signal(records.run_topic(run_id))  # An earlier try may have been stored, and woken nobody.


def fail(tx: Tx, seen: PlanRun, cause: str, culprit: str) -> None:
    """Does nothing if the run was taken over, or amended, perhaps to mend this very step."""
    run = get(tx, seen.id)
    if run and (run.owner, run.revision) == (tx.node, seen.revision):
        stop(tx, seen.id, cause, culprit, False)


def withdraw_steps(tx: Tx, run: PlanRun) -> None:
    for operation in operations(tx, run):
        if operation.state in ACTIVE and "/undo/" not in (operation.key or "").split("/", 2)[2]:
            withdraw(tx, operation.id)


def withdraw(tx: Tx, operation_id: str) -> None:
    """A write that was sent is left to finish: to cancel it would leave its outcome unknown."""
    operation = records.get(tx, operation_id)
    if operation and not operation.may_have_landed:
        transitions.request_stop(tx, operation_id, "its plan's run")


def _unchanged(tx: Tx, seen: PlanRun) -> PlanRun | None:
    """The run, if it is still this node's and was neither stopped nor amended since."""
    run = get(tx, seen.id)
    is_same = run and (run.owner, run.cause, run.revision) == (tx.node, seen.cause, seen.revision)
    return run if is_same else None


def pause(tx: Tx, seen: PlanRun, reason: str, blocker: str | None, stuck: str | None) -> None:
    if run := _unchanged(tx, seen):
        paused = RunState.PAUSED
        change(tx, run, state=paused, owner=None, pause=reason, blocker=blocker, stuck=stuck)
        alerts.add_for_plan(tx, Need.PLAN_PAUSED, run.id)
        if not run.has_locks:
            locks.leave(tx, run.id)


def finish(tx: Tx, seen: PlanRun, state: RunState, summary: str) -> None:
    if run := _unchanged(tx, seen):
        change(tx, run, state=state, owner=None, summary=summary)
        locks.leave(tx, run.id)


def decide_undo(tx: Tx, run_id: str, skip: bool) -> bool:
    """Tries a failed undo again under a new key, or passes over it. False if none has failed."""
    run = get(tx, run_id)
    if run is None or run.stuck is None:
        return False
    tx.run(
        """INSERT INTO plan_steps VALUES (?1, ?2, ?3, ?4) ON CONFLICT (run, step)
           DO UPDATE SET undo_retries = plan_steps.undo_retries + ?3, undo_skipped = ?4""",
        *(run.id, run.stuck, int(not skip), skip),
    )
    _going(tx, run)
    return True
