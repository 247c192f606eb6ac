"""Reads a run's report out of the ledger. It needs no server and no configuration."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from msgspec import Raw, structs

from onceward.core.operation import ACTIVE, State
from onceward.core.text import one_line
from onceward.engine.decisions import Refused
from onceward.ledger import Ledger, nodes
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import PlanRun, Trace
from onceward.plans.checker import compile_plan
from onceward.plans.model import Plan, RunReport, StepReport, StepState
from onceward.plans.schedule import Schedule, result_of
from onceward.protocol.rawjson import encode, plain


def plan_of(run: PlanRun) -> Plan:
    return compile_plan(plain(Raw(run.plan)))[0]


def inputs_of(run: PlanRun) -> dict[str, Any]:
    return dict(plain(Raw(run.inputs)))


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
        schedule = Schedule(plan_of(run), inputs_of(run), traces)
        schedule.begin()
        if run.cause:
            note_stop(schedule, run, traces)
            schedule.to_undo()
        return describe(run, schedule.reports.values())
    calls = {step: trace.call for step, trace in traces.items() if trace.call}
    steps = msgspec.json.decode(run.summary, type=list[StepReport])
    return describe(
        run,
        (structs.replace(s, result=result_of(calls[s.id])) if s.id in calls else s for s in steps),
    )


def note_stop(schedule: Schedule, run: PlanRun, traces: Mapping[str, Trace]) -> None:
    """Of the steps that a stop cut short, only the one that caused it has failed."""
    for step_id, step in schedule.reports.items():
        call = traces[step_id].call if step_id in traces else None
        state = step.state
        if step_id == run.culprit:
            state = StepState.FAILED
        elif call and state is StepState.RUNNING and call.operation.state not in ACTIVE:
            state = StepState.ABORTED  # It was between two polls.
        elif call and call.operation.state is State.ABORTED:
            state = StepState.ABORTED
        schedule.reports[step_id] = structs.replace(step, state=state)


def summary(steps: Iterable[StepReport]) -> str:
    return encode([structs.replace(step, result=None) for step in steps]).decode()


def describe(run: PlanRun, steps: Iterable[StepReport] = ()) -> RunReport:
    detail = ". ".join(part.removesuffix(".") for part in (run.cause, run.pause) if part)
    return RunReport(
        *(run.id, run.key, run.name, run.state, detail, run.revision, run.blocker, run.stuck),
        *(run.created_at, run.updated_at, tuple(steps)),
    )
