"""Chooses the writes to undo, says what would become of each, and makes a plan of that.

The plan's steps are the undos, the latest write's first. Each is named for the write that it takes
back, and the ledger admits only one undo of a write, so two runs can never undo it twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

from msgspec import Raw, Struct, structs

from onceward.core import undo
from onceward.core.expressions import ExpressionError
from onceward.core.operation import ACTIVE, PLAN_SERVER, PLAN_TOOL, Code, Lock, Operation, State
from onceward.core.text import one_line
from onceward.core.undo import CannotUndo, Compensation
from onceward.engine import Backend
from onceward.engine.decisions import Refused
from onceward.ledger import Ledger, nodes
from onceward.ledger.database import Tx
from onceward.ledger.operations import records, undos
from onceward.ledger.reports import reports
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import ENDED, Binding, PlanRun
from onceward.plans import queries
from onceward.plans.checker import MAX_STEPS
from onceward.plans.model import RunReport, StepState
from onceward.plans.schedule import Schedule
from onceward.protocol.rawjson import encode, plain

SINCE = "since"  # The input of an undo's run that marks when it last looked for later changes.


class Selection(Struct, frozen=True):
    names: Sequence[str] = ()  # Of operations, or of plans' runs.
    conversation: str | None = None
    since: float | None = None
    principal: str | None = None  # None is everyone.


class Verdict(StrEnum):
    UNDO = "will undo"
    UNDONE = "undone"
    NOTHING = "nothing to undo"
    CANNOT = "cannot undo"
    STOPS = "stops here"  # A later change would be overwritten.
    LEFT = "left"
    UNSETTLED = "unsettled"


class Entry(Struct, frozen=True):
    operation: Operation
    verdict: Verdict
    reason: str = ""
    call: Compensation | None = None  # If it is to be a step of the plan.
    binding: Binding | None = None
    locks: tuple[Lock, ...] = ()  # Those of the run that it was a step of.


Preview = Sequence[Entry]  # The latest write first.


async def select(ledger: Ledger, selection: Selection) -> list[Operation]:
    """The latest first. Raises Refused."""
    await nodes.reap(ledger)
    return await ledger.read(_select, selection)


def _select(tx: Tx, selection: Selection) -> list[Operation]:
    principal = selection.principal
    found = [each for name in selection.names for each in _named(tx, name, principal)]
    if not selection.names:
        conversation = selection.conversation
        wanted = reports.Wanted(conversation=conversation, principal=principal)
        condition, parameters = wanted.where()
        if conversation is not None and not records.select(tx, f"{condition} LIMIT 1", *parameters):
            raise Refused(f"No call is in the conversation {one_line(conversation, 60)!r}")
        wanted = structs.replace(wanted, since=selection.since)
        condition, parameters = wanted.where(*reports.bounds(tx, wanted))
        # The call to a plan may have failed while some of its steps stand.
        may_stand = f"(({undos.MAY_STAND}) OR server = '{PLAN_SERVER}')"
        span = f"position > ?1 AND position <= ?2 AND {may_stand} LIMIT {MAX_STEPS + 1}"
        found = records.select(tx, f"{condition} AND {span}", *parameters)
    writes = {each.id: each for call in found for each in _with_steps(tx, call)}
    if len(writes) > MAX_STEPS:
        raise Refused(f"That is more than {MAX_STEPS:,} writes. Undo the later ones first")
    return sorted(writes.values(), key=lambda each: undos.turn(tx, each.id), reverse=True)


def _named(tx: Tx, name: str, principal: str | None) -> list[Operation]:
    name, shown = name.encode(errors="replace").decode(), repr(one_line(name, 60))
    calls, runs = reports.find(tx, name, principal), plan_runs.find(tx, name, principal)
    if not (calls or runs):
        raise Refused(f"No operation and no plan's run has the id {shown}")
    if len(calls) == 1 and (not runs or runs[0].key == calls[0].id):
        return calls
    if calls or len(runs) > 1:
        ids = [call.id for call in calls] + [run.id for run in runs]
        raise Refused(f"Several match {shown}, such as {', '.join(ids)}")
    return _steps_of(tx, runs[0])


def _with_steps(tx: Tx, call: Operation) -> list[Operation]:
    """The call to a served plan stands for its run's steps."""
    if not call.is_plan_call:
        return [call]
    if run := plan_runs.by_key(tx, call.principal, call.id):
        return _steps_of(tx, run)
    asked = plain(records.payload(tx, call.id, "arguments")) if call.tool == PLAN_TOOL else None
    if not isinstance(asked, dict):  # Its run is forgotten, or never began.
        return [] if call.state in (State.ABORTED, State.FAILED) else [call]
    name = asked.get("run") if asked.get("action") == "run" else None
    runs = plan_runs.find(tx, name, call.principal) if isinstance(name, str) else []
    return _steps_of(tx, runs[0]) if len(runs) == 1 else []


def _steps_of(tx: Tx, run: PlanRun) -> list[Operation]:
    if run.state not in ENDED and not run.is_amendable:
        raise Refused(f"Plan run {run.id} has not ended. To stop it and undo it, cancel it")
    calls = (trace.call.operation for trace in plan_runs.traces(tx, run).values() if trace.call)
    return [each for each in calls if each.is_write and each.state is not State.ABORTED]


async def servers_of(ledger: Ledger, writes: Sequence[Operation]) -> set[str]:
    """The fingerprints of the servers that their undos may need."""
    runs = [await ledger.read(plan_runs.get, it) for it in {w.parent for w in writes} if it]
    planned = {binding.setup for run in runs if run for binding in run.tools.values()}
    return planned | {write.server_fingerprint for write in writes}


async def preview(
    ledger: Ledger, backends: Mapping[str, Backend], writes: Sequence[Operation]
) -> Preview:
    judge = _Judge(backends)
    entries = [await ledger.read(judge.entry, each) for each in writes]
    return await ledger.read(_up_to_a_later_change, entries)


class _Judge:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._backends = backends
        self._runs: dict[str, tuple[PlanRun, Schedule] | None] = {}

    def entry(self, tx: Tx, write: Operation) -> Entry:
        if write.undoes:
            return Entry(write, Verdict.CANNOT, "It is itself an undo")
        if write.is_write and write.state in (*ACTIVE, State.UNKNOWN):
            said = "It may or may not have happened" if write.state is State.UNKNOWN else ""
            return Entry(write, Verdict.UNSETTLED, said or f"It is still {write.state}")
        if write.state is State.FAILED and write.lost_at is not None:
            return Entry(write, Verdict.CANNOT, "It failed, but may have taken effect")
        if not write.is_write or write.state is not State.SUCCEEDED:
            return Entry(
                write, Verdict.NOTHING, f"It {write.state}" if write.is_write else "A read"
            )
        try:
            entry = self._with_call(tx, write)
        except CannotUndo as fault:
            entry = Entry(write, Verdict.CANNOT, str(fault))
        if (earlier := undos.of(tx, write.id)) is None:
            return entry
        if earlier.state is not State.SUCCEEDED:
            verdict = Verdict.UNDO if entry.call else Verdict.UNSETTLED
            reason = f"Its undo, operation {earlier.id}, is {earlier.state}"
            return structs.replace(entry, verdict=verdict, reason=reason)
        # With the steps that it has done, the plan is the same again, and so resumes its run.
        call = entry.call if plan_runs.is_open(tx, earlier.parent) else None
        reason = f"By operation {earlier.id}"
        return structs.replace(entry, verdict=Verdict.UNDONE, reason=reason, call=call)

    def _with_call(self, tx: Tx, write: Operation) -> Entry:
        run, schedule = self._run_of(tx, write) or (None, None)
        if run and run.state not in ENDED:
            raise CannotUndo(f"Its plan's run {run.id} has not ended. To undo it, cancel that")
        step = schedule.step(plan_runs.step_of(write)) if schedule else None
        if run and schedule and step and step.undo and step.undo.tool:
            binding = run.tools[step.undo.tool]
            self._backend(binding.server, binding.setup)
            try:
                call = schedule.compensation(step)
            except ExpressionError as fault:
                raise CannotUndo(f"Its step's undo cannot be evaluated: {fault}") from None
        else:
            backend = self._backend(write.server, write.server_fingerprint)
            call = undo.compensation(backend.policy(write.tool).undo, undos.write(tx, write))
            binding = Binding(backend.name, backend.fingerprint, call.tool if call else "")
        if call is None:
            return Entry(write, Verdict.NOTHING, "Its rule says so")
        return Entry(write, Verdict.UNDO, "", call, binding, run.locks if run else ())

    def _backend(self, name: str, fingerprint: str) -> Backend:
        backend = self._backends.get(name)
        if backend is None or backend.fingerprint != fingerprint:
            cause = "with the command, URL and folder that it had"
            raise CannotUndo(f"The server {name} is not configured here, {cause}")
        return backend

    def _run_of(self, tx: Tx, write: Operation) -> tuple[PlanRun, Schedule] | None:
        if write.parent and write.parent not in self._runs:
            loaded = plan_runs.load(tx, write.parent)
            self._runs[write.parent] = loaded and (loaded[0], queries.schedule_of(*loaded))
        return self._runs.get(write.parent or "")


def _up_to_a_later_change(tx: Tx, entries: list[Entry]) -> Preview:
    """Without `require`, only the ledger can show a later change: by a write with the same lock."""
    blind = [it for it in entries if _is_blind(it)]
    going = {it.operation.id for it in entries if it.verdict in (Verdict.UNDO, Verdict.NOTHING)}
    later = undos.last_holders(tx, [it.operation for it in blind], going)
    for entry in blind:
        if change := _later_change(tx, entry.operation, later):
            return list(_stopping_at(entries, entry.operation.id, change))
    return entries


def _later_change(
    tx: Tx, write: Operation, holders: Mapping[str, tuple[undos.Turn, Operation]]
) -> str | None:
    for lock in undos.locks_of(tx, write):
        if lock.name in holders:
            turn, holder = holders[lock.name]
            is_sibling = lock not in write.locks and holder.parent == write.parent
            if turn > undos.turn(tx, write.id) and not is_sibling:
                return undos.has_written(holder, lock)
        if change := undos.change_to_come(tx, lock):
            return change
    return None


def require_no_new_stop(tx: Tx, entries: Preview) -> undos.Mark:
    """A person may have looked at the preview for a long time. Raises Refused."""
    for now, then in zip(_up_to_a_later_change(tx, list(entries)), entries, strict=True):
        if now.verdict is Verdict.STOPS and then.verdict is not Verdict.STOPS:
            raise Refused(f"The preview no longer holds, so nothing was undone. {now.reason}")
    return undos.mark(tx)


def _is_blind(entry: Entry) -> bool:
    is_checked = entry.call is None or entry.call.require is not None
    return entry.verdict is Verdict.UNDO and not (is_checked or entry.reason)


def _stopping_at(entries: Preview, write: str, reason: str) -> Iterator[Entry]:
    has_stopped = False
    for entry in entries:
        if entry.operation.id == write:
            has_stopped = True
            yield Entry(entry.operation, Verdict.STOPS, reason)
        elif has_stopped and entry.verdict is Verdict.UNDO:
            yield Entry(entry.operation, Verdict.LEFT, "It comes after the stop")
        else:
            yield entry


def has_work(entries: Preview) -> bool:
    """Nothing is undone while a write is unsettled: it could still land after an undo."""
    verdicts = {entry.verdict for entry in entries}
    return any(entry.call for entry in entries) and Verdict.UNSETTLED not in verdicts


def as_plan(entries: Preview) -> tuple[dict[str, Any], dict[str, Any], dict[str, Binding]]:
    """The plan, its inputs and its tools. Users' text is in the inputs, which are no templates."""
    steps, inputs, tools = [], {}, {}
    for entry in entries:
        if entry.call and (binding := entry.binding):
            name, tool = entry.operation.id, f"{binding.server}/{binding.tool}"
            arguments = f"{{{{ inputs['{name}'].arguments }}}}"
            steps.append({"id": name, "tool": tool, "arguments": arguments})
            inputs[name], tools[tool] = plain(Raw(encode(entry.call))), binding
    return {"name": "undo", "inputs": {name: {} for name in inputs}, "steps": steps}, inputs, tools


def after(tx: Tx, entries: Preview, report: RunReport) -> Preview:
    """What has become of each, now that the run has ended or paused."""
    steps = {step.id: step for step in report.steps}

    def outcome(entry: Entry) -> Entry:
        step = steps[entry.operation.id]
        if step.state is StepState.SUCCEEDED:
            return Entry(entry.operation, Verdict.UNDONE, f"By operation {step.operation}")
        if step.state is StepState.PENDING:
            return Entry(entry.operation, Verdict.LEFT, "It comes after the stop")
        if step.state in (StepState.UNKNOWN, StepState.RUNNING):
            reason = f"Its undo, operation {step.operation}, is {step.state}"
            return Entry(entry.operation, Verdict.UNSETTLED, reason)
        refused = records.get(tx, step.operation or "")
        is_changed = refused and refused.code in (Code.PRECONDITION_FAILED, Code.RESOURCE_IN_DOUBT)
        return Entry(entry.operation, Verdict.STOPS if is_changed else Verdict.CANNOT, step.detail)

    return [outcome(entry) if entry.verdict is Verdict.UNDO else entry for entry in entries]


def as_fields(entry: Entry) -> dict[str, Any]:
    write, call = entry.operation, entry.call if entry.verdict is Verdict.UNDO else None
    return {
        "id": write.id,
        "server": write.server,
        "tool": write.tool,
        "verdict": entry.verdict,
        "reason": entry.reason,
        "undo": call and {"tool": call.tool, "arguments": call.arguments},
    }
