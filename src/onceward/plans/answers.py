"""Tells a model how a run goes, and how it went."""

import contextlib
from collections.abc import Iterator

from onceward.concurrency import Background
from onceward.engine import Engine
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import RunState
from onceward.plans.model import RunReport, StepReport, StepState
from onceward.plans.runner import Observer
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode
from onceward.upstream.exchange import MaybeSent
from onceward.upstream.in_process import Invocation

MAX_RESULT = 16_000  # Bytes of one step's result. A model can ask for a longer one.

# The call's outcome stays unknown, and this node does not resend it. A retry joins the same run.
INTERRUPTED = MaybeSent("Onceward was stopped, and the run goes on at its next start", True)


def refusal(text: str) -> Answer:
    return Answer({"content": [mcp.text_block(text)], "isError": True})


def structured(body: Fields, *, is_error: bool = False) -> Answer:
    text = mcp.text_block(encode(body).decode())
    return Answer({"content": [text], "structuredContent": body, "isError": is_error})


def of_run(report: RunReport) -> Fields:
    body = {"run": report.id, "name": report.name, "state": report.state}
    body |= {"detail": report.detail} if report.detail else {}
    return {**body, "revision": report.revision, "steps": list(map(_of_step, report.steps))}


def _of_step(step: StepReport) -> Fields:
    result = step.result
    if len(encode(result)) > MAX_RESULT:
        result = "Too long to show here: wait for this operation to get it"
    given = {"detail": step.detail, "operation": step.operation, "result": result}
    return {"id": step.id, "tool": step.tool, "state": step.state} | {
        name: value for name, value in given.items() if value
    }


def ending(report: RunReport, **more: str) -> Answer:
    return structured(of_run(report) | more, is_error=report.state is not RunState.SUCCEEDED)


@contextlib.contextmanager
def following(engine: Engine, call: Invocation, run_id: str) -> Iterator[Observer]:
    """Passes the steps on as progress, and cancels the run if its call is cancelled."""
    ledger, tasks = engine.ledger, Background()

    def cancel(_: object) -> None:
        if not engine.is_draining:
            cause = f"Cancelled: {call.cancelled.result()}"
            tasks.start(
                ledger.commit_with_retry(plan_runs.stop, run_id, cause, None, True, durable=True)
            )

    def on_step(step: StepReport) -> None:
        if step.detail or step.state is not StepState.PENDING:
            call.say(f"Step {step.id} is {step.state}" + (step.detail and f". {step.detail}"))

    call.cancelled.add_done_callback(cancel)
    try:
        yield on_step
    finally:
        call.cancelled.remove_done_callback(cancel)
