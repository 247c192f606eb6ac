"""Plans: stored lists of steps that survive crashes, and undo themselves on failure.

    async with contextlib.aclosing(Plans(engine, router)) as plans:
        report = await plans.run(PlanFile(Path("release.yaml")), {"version": "2.0"}, key="r-2.0")

A faulty plan raises PlanError, and a request that does not apply raises Refused. A run that
fails or pauses raises nothing: its report says so.
"""

from onceward.engine.decisions import Refused
from onceward.ledger.runs.plan_runs import RunState
from onceward.plans.files import PlanError, PlanFile
from onceward.plans.model import Plan, RunReport, StepReport, StepState
from onceward.plans.runner import Plans

__all__ = [
    "Plan",
    "PlanError",
    "PlanFile",
    "Plans",
    "Refused",
    "RunReport",
    "RunState",
    "StepReport",
    "StepState",
]
