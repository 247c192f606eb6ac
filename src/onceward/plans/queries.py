"""Reads a run's report out of the ledger. It needs no server and no configuration."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw, structs

from onceward.core.operation import ACTIVE, State
from onceward.core.text import one_line
from onceward.engine.decisions import Refused
from onceward.ledger import Ledger, nodes
from onceward.ledger.database import Tx
from onceward.ledger.reports import attention
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun, Trace
from onceward.plans.checker import compile_plan
from onceward.plans.model import Plan, RunReport, StepReport, StepState, group_of
from onceward.plans.schedule import Schedule, result_of
from onceward.protocol.rawjson import encode, plain


def plan_of(run: PlanRun) -> Plan:
    return compile_plan(plain(Raw(run.plan)))[0]


def inputs_of(run: PlanRun) -> dict[str, Any]:
    return dict(plain(Raw(run.inputs)))


def schedule_of(run: PlanRun, traces: Mapping[str, Trace]) -> Schedule:
    """As far as the run has come."""
    schedule = Schedule(plan_of(run), inputs_of(run), traces)
    schedule.begin()
    return schedule


async def find(ledger: Ledger, name: str, principal: str | None = None) -> PlanRun:
    """The run with this key or id, or a unique start or end of its id."""
    await nodes.reap(ledger)
    found = await ledger.read(plan_runs.find, name.encode(errors="replace").decode(), principal)
    if not found:
        raise Refused(f"No plan run has the key or id {one_line(name, 60)!r}")
    if len(found) > 1:
        raise Refused(f"Several plan runs match {name!r}: {', '.join(run.id for run in found)}")
    return found[0]


async def report(ledger: Ledger, run_id: str) -> RunReport:
    if (loaded := await ledger.read(plan_runs.load, run_id)) is None:
        raise Refused(f"Plan run {run_id} is past its retention")
    run, traces = loaded
    if run.summary is None:
        schedule = schedule_of(run, traces)
        if run.cause:
            note_stop(schedule, run, traces)
            schedule.to_undo()
        return await ledger.read(describe, run, list(schedule.in_order()))
    results = {step: result_of(trace.call) for step, trace in traces.items() if trace.call}
    steps = msgspec.json.decode(run.summary, type=list[StepReport])
    for item in (step.id for step in steps if "." in step.id):
        results.setdefault(group_of(item), []).append(results.get(item))
    undos = await ledger.read(plan_runs.undos, run)
    undone = {each.undoes for each in undos if each.state is State.SUCCEEDED}

    def as_it_is(step: StepReport) -> StepReport:
        """It may have been undone since the run ended."""
        state = StepState.UNDONE if step.operation in undone else step.state
        return structs.replace(step, state=state, result=results.get(step.id))

    return await ledger.read(describe, run, list(map(as_it_is, steps)))


def note_stop(schedule: Schedule, run: PlanRun, traces: Mapping[str, Trace]) -> None:
    """Of the steps that a stop cut short, only the one that caused it has failed."""
    for step_id, step in schedule.reports.items():
        call = traces[step_id].call if step_id in traces else None
        state = step.state
        if step_id == run.culprit:
            state = StepState.FAILED
        elif state is StepState.RUNNING and not (call and call.operation.state in ACTIVE):
            state = StepState.ABORTED  # It slept, or was between two polls or two items.
        elif call and call.operation.state is State.ABORTED:
            state = StepState.ABORTED
        schedule.reports[step_id] = structs.replace(step, state=state)


def summary(steps: Iterable[StepReport]) -> str:
    return encode([structs.replace(step, result=None) for step in steps]).decode()


def describe(tx: Tx, run: PlanRun, steps: Iterable[StepReport] = ()) -> RunReport:
    """What a paused run needs is worked out anew, since it may have been done by now."""
    need = attention.of_plan_run(tx, run)
    said = (part.removesuffix(".") for part in (run.cause, need and need.detail) if part)
    blocker = run.blocker if run.blocker and plan_runs.is_held_up(tx, run.id) else None
    return RunReport(
        *(run.id, run.key, run.name, run.state, ". ".join(said), run.revision, blocker, run.stuck),
        *(run.created_at, run.updated_at, tuple(steps), run.culprit, run.cause is not None, need),
    )


def latest(tx: Tx, limit: int) -> list[RunReport]:
    return [describe(tx, run) for run in plan_runs.latest(tx, None, limit)]
