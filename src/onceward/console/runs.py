"""The runs of plans and of agents, as the page is given them."""

from msgspec import structs

from onceward.console import calls
from onceward.console.access import Missing
from onceward.core.agent_run import AgentRun, ToolCall, call_key
from onceward.core.callers import Caller
from onceward.core.text import one_line
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.ledger.reports import attention, overview
from onceward.ledger.runs import agent_runs, plan_runs
from onceward.ledger.runs.plan_runs import PlanRun
from onceward.library import own_tools
from onceward.plans import RunReport, queries
from onceward.protocol.rawjson import Fields

LISTED = 100
EXCERPT = 2000  # Characters of an agent's arguments and results. The call's own page has the rest.


def visible_plan(tx: Tx, viewer: Caller, run_id: str) -> PlanRun:
    run = plan_runs.get(tx, run_id)
    if run is None or not viewer.sees(run.principal):
        raise Missing("plan run")
    return run


def latest_plans(tx: Tx, viewer: Caller) -> list[Fields]:
    ids = overview.plan_run_ids(tx, viewer.confined_to, LISTED)
    found = filter(None, (plan_runs.get(tx, run_id) for run_id in ids))
    return [_plan(run, queries.describe(tx, run)) for run in found]


def _plan(run: PlanRun, report: RunReport) -> Fields:
    steps = [
        structs.asdict(step) | {"result": None, "state": report.standing_of(step)}
        for step in report.steps
    ]
    return structs.asdict(report) | {
        "state": report.standing,
        "need": calls.need(report.need),
        "is_open": run.state not in plan_runs.ENDED,
        "is_undo": run.is_undo,
        "principal": run.principal,
        "steps": steps,
    }


def plan(tx: Tx, run: PlanRun, report: RunReport) -> Fields:
    ids = [operation.id for operation in plan_runs.operations(tx, run)]
    return _plan(run, report) | {"calls": calls.rows(tx, ids[-LISTED:])}


def latest_agents(tx: Tx, viewer: Caller) -> list[Fields]:
    ids = overview.agent_run_ids(tx, viewer.confined_to, LISTED)
    return [_agent(tx, agent_runs.get(tx, run_id)) for run_id in ids]


def _agent(tx: Tx, run: AgentRun) -> Fields:
    turns, tokens = overview.agent_spending(tx, run.id)
    plain, need = (
        ("id", "principal", "key", "created_at", "seconds"),
        attention.of_agent_run(tx, run),
    )
    return {name: getattr(run, name) for name in plain} | {
        "state": need.need.standing if need else run.state,
        "detail": need.detail if need else run.detail,
        "need": calls.need(need),
        "goal": one_line(run.goal, 300),
        "turn_count": turns,
        "tokens": tokens,
    }


def agent(tx: Tx, viewer: Caller, run_id: str) -> Fields:
    try:
        run = agent_runs.get(tx, run_id)
    except agent_runs.Conflict:
        raise Missing("agent run") from None
    if not viewer.sees(run.principal):
        raise Missing("agent run")
    turns = agent_runs.turns(tx, run.id)
    return _agent(tx, run) | {
        "goal": run.goal,
        "roadmap": own_tools.roadmap_of(turns),
        "turns": [
            {
                "text": turn.text,
                "tokens": turn.tokens,
                "calls": [
                    _agent_call(tx, run.principal, call_key(run.id, number, place), call)
                    for place, call in enumerate(turn.calls, 1)
                ],
            }
            for number, turn in enumerate(turns, 1)
        ],
    }


def _agent_call(tx: Tx, principal: str, key: str, call: ToolCall) -> Fields:
    operation = records.by_key(tx, principal, key)
    arguments = bytes(own_tools.without_purpose(call.arguments)).decode(errors="replace")
    return {
        "tool": call.tool,
        "purpose": own_tools.purpose_of(call),
        "arguments": _cut(arguments),
        "result": call.result and _cut(call.result),
        "is_error": call.is_error,
        "operation": operation and operation.id,
        "state": operation and operation.state,
    }


def _cut(text: str) -> str:
    return text if len(text) <= EXCERPT else f"{text[:EXCERPT]}…"
