"""`onceward_plan`, with which a model stores its own roadmap, runs it, reads it and amends it."""

from typing import Any

from msgspec import Raw

from onceward.core.operation import PLAN_TOOL
from onceward.engine import Engine
from onceward.engine.decisions import Refused
from onceward.ledger import LedgerError
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import ENDED, PlanRun, RunState
from onceward.plans import answers, queries
from onceward.plans.files import PlanError, PlanFile
from onceward.plans.model import RunReport
from onceward.plans.runner import Plans, check_may_drive
from onceward.protocol.rawjson import Fields, plain
from onceward.upstream.exchange import MaybeSent, Outcome
from onceward.upstream.in_process import InProcessTool, Invocation

NAME = PLAN_TOOL
ACTIONS = ("store", "run", "show", "amend", "cancel", "list")
LISTED = 20

_ABOUT = (
    "Keeps a roadmap of tool calls that survives crashes, and runs each step at most once. "
    "store: checks and saves `steps` under a `name`, and gives the run's id. "
    "run: starts or resumes it, and waits. If a step fails, finished steps are undone. "
    "show: its steps with their results, and its revision. "
    "amend: replaces `steps`, given the latest `revision`; keep started steps unchanged. "
    "cancel: stops it and undoes it. list: recent runs."
)
_STEPS = (
    "For store and amend: all the steps. Each has id, tool and arguments, and optionally "
    "description; needs (ids; by default the step before it, and [] for none); when and expect "
    "(CEL conditions; expect reads `result`); undo ({tool, arguments}); deadline; approve; and "
    "until with every, to poll a read. Arguments may hold {{ steps.ID.result.content[0].text }}."
)
_PROPERTIES = {
    "action": {"type": "string", "enum": list(ACTIONS)},
    "run": {"type": "string", "description": "The run's id. Not needed for store and list."},
    "name": {"type": "string", "description": "For store: what the plan is for."},
    "steps": {"type": "array", "items": {"type": "object"}, "description": _STEPS},
    "locks": {
        "type": "array",
        "items": {"type": "string"},
        "description": "For store: names of locks to hold for the whole run.",
    },
    "revision": {"type": "integer", "description": "For amend: the revision that you last saw."},
}


class PlanTool:
    """Every action is safe to repeat: `store` uses its call's operation id as the run's key."""

    def __init__(self, engine: Engine, plans: Plans) -> None:
        self._engine, self._ledger, self._plans = engine, engine.ledger, plans

    def tool(self) -> InProcessTool:
        schema = {"type": "object", "properties": _PROPERTIES, "required": ["action"]}
        return InProcessTool(
            {"name": NAME, "description": _ABOUT, "inputSchema": schema}, self._call
        )

    async def _call(self, call: Invocation) -> Outcome:
        try:
            return await self._act(call, call.arguments.get("action"))
        except PlanError as fault:
            return answers.refusal(f"Nothing was stored. Correct these faults:\n{fault}")
        except Refused as refusal:
            return answers.refusal(f"{refusal}.")
        except LedgerError as fault:
            return MaybeSent(str(fault))

    async def _act(self, call: Invocation, action: Any) -> Outcome:
        given, caller = call.arguments, call.caller
        if action not in ACTIONS:
            raise Refused(f'"action" must be one of {", ".join(ACTIONS)}')
        if action == "list":
            runs = await self._ledger.read(plan_runs.latest, caller.confined_to, LISTED)
            listed = [{"run": run.id, "name": run.name, "state": run.state} for run in runs]
            return answers.structured({"runs": listed})
        if action == "store":
            plan: Fields = {
                name: given[name] for name in ("name", "locks", "steps") if name in given
            }
            run = await self._plans.store(
                PlanFile(plan), key=call.operation, caller=caller, is_amendable=True
            )
            return _stored(run, 'Nothing has run yet. Start it with action "run".')
        if not isinstance(name := given.get("run"), str):
            raise Refused(f'{action} needs the id of a "run"')
        run = await queries.find(self._ledger, name, caller.confined_to)
        if action == "show":
            report = await queries.report(self._ledger, run.id)
            plan = {"plan": plain(Raw(run.plan))} if run.is_amendable else {}
            return answers.structured(answers.of_run(report) | plan)
        if not run.is_amendable:
            raise Refused(f"Plan run {run.id} was not stored with this tool, so it is only shown")
        if action != "cancel":
            check_may_drive(caller, run)
        if action == "amend":
            if type(revision := given.get("revision")) is not int:
                raise Refused('amend needs the "revision" that you last saw, and all the "steps"')
            return _stored(await self._plans.amend(run, revision, given.get("steps")), "Amended.")
        if action == "cancel":
            await self._plans.stop(run.id, f"Cancelled by {caller.actor('the model')}")
            run = await queries.find(self._ledger, run.id)
        with answers.following(self._engine, call, run.id) as on_step:
            report = await self._plans.attend(run, None, on_step)
        if report.state is RunState.PAUSED:
            return answers.ending(report, next=_advice(report))
        if report.state is RunState.CANCELLED and action == "cancel":
            return answers.structured(answers.of_run(report))
        return answers.ending(report) if report.state in ENDED else answers.INTERRUPTED


def _stored(run: PlanRun, note: str) -> Outcome:
    body: Fields = {"run": run.id, "state": run.state, "revision": run.revision, "note": note}
    return answers.structured(body)


def _advice(report: RunReport) -> str:
    if report.blocker is None:
        return f"Tell the user, who can go on with `onceward plan resume {report.id}`."
    return (
        f"Do not store this plan again. Check whether operation {report.blocker} took effect, and "
        'have it resolved. Then use action "run" on this same run.'
    )
