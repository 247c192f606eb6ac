"""Serves each configured plan as one tool.

A call's run has the call's operation id for its key. So the engine may send the call again after
any crash, and whatever it takes for a retry, with a key or without, joins the same run.
"""

from collections.abc import Mapping
from functools import partial

from msgspec import structs

from onceward.config.settings import ServedPlans
from onceward.core.expressions import Condition
from onceward.core.operation import Effect
from onceward.engine import Engine
from onceward.engine.decisions import Refused
from onceward.ledger import LedgerError
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import ENDED, RunState
from onceward.plans import answers, inputs, plan_tool
from onceward.plans.checker import compile_plan
from onceward.plans.files import PlanError, PlanFile
from onceward.plans.model import Plan, RunReport
from onceward.plans.runner import Plans
from onceward.protocol import mcp
from onceward.upstream.exchange import MaybeSent, Outcome
from onceward.upstream.in_process import InProcessDialer, InProcessTool, Invocation

RESENDS = 10  # Each crash in mid-run costs the call one attempt.

Files = Mapping[str, tuple[PlanFile, Plan]]  # By the tool's name.


def read(settings: ServedPlans) -> Files:
    """Raises PlanError. Tools are looked up only when a plan is called, to start no server."""
    files = {}
    for name, path in settings.files.items():
        file = PlanFile(path)
        plan, faults = compile_plan(file.data)
        if faults:
            raise file.refusal(faults)
        files[name] = file, plan
    return files


def add_to(engine: Engine, plans: Plans, settings: ServedPlans, files: Files) -> None:
    server, tools, redactions = settings.server, {}, []
    # The plans' sources go into `env`, so that a reload replaces the server when a plan has
    # changed.
    sources = {name: repr(file.data) for name, (file, _) in files.items()}
    for name, (file, plan) in files.items():
        about = plan.description or f"Runs the plan {plan.name}."
        definition = {"name": name, "description": about, "inputSchema": inputs.json_schema(plan)}
        tools[name] = InProcessTool(definition, partial(_call, engine, plans, file))
        secrets = tuple(name for name, declared in plan.inputs.items() if declared.secret)
        redactions.append((name, {"redact": secrets}))
    if engine.settings.plan_tool:
        tools[plan_tool.NAME] = plan_tool.PlanTool(engine, plans).tool()
        sources[plan_tool.NAME] = ""
        redactions.append((plan_tool.NAME, {"redact": _redacted_anywhere(engine)}))
    backends = [engine.backends[each.name] for each in engine.settings.servers]
    server = structs.replace(
        server,
        args=tuple(sorted(each.fingerprint for each in backends)),
        env=sources,
        # A plan acts on the accounts of its steps' servers, so their credentials are its own.
        headers={each.fingerprint: each.credentials for each in backends},
        # With `args` and a fixed `cwd`, its fingerprint depends only on its steps' servers.
        cwd="/",
        revision=mcp.OLD,
        defaults=structs.replace(
            server.defaults,
            effect=Effect.IDEMPOTENT,
            retries=RESENDS,
            locks=(),
            knows_operations=True,
            unknown_when=Condition("false"),  # A run pauses while any of its steps is in doubt.
        ),
        tools=(*server.tools, *redactions),
    )
    engine.put_server(server, InProcessDialer(server, tools))


def _redacted_anywhere(engine: Engine) -> tuple[str, ...]:
    names: list[str] = []
    for server in engine.settings.servers:
        names += server.defaults.redact
        names += [name for _, changes in server.tools for name in changes.get("redact", ())]
    return tuple(names)


async def _call(engine: Engine, plans: Plans, file: PlanFile, call: Invocation) -> Outcome:
    def on_pause(report: RunReport) -> None:
        call.say(f"Paused. {_needs_settling(report) if report.blocker else report.detail}")

    run = None
    try:
        run = await engine.ledger.read(plan_runs.by_key, call.caller.principal, call.operation)
        run = run or await plans.store(file, call.arguments, key=call.operation, caller=call.caller)
        own = engine.by_id[call.operation].operation.locks if call.operation in engine.by_id else ()
        for lock in (it for it in run.locks if it.name in {each.name for each in own}):
            raise Refused(f"The plan takes the lock {lock.label} itself, so its call must not")
        # The call stays open through a pause. An answer would let its repeat start a second run.
        with answers.following(engine, call, run.id) as on_step:
            report = await plans.wait_until_ended(run, call.arguments, on_step, on_pause)
    except LedgerError as fault:
        return MaybeSent(str(fault))
    except (PlanError, Refused) as fault:
        if run and run.state is not RunState.STORED:
            return MaybeSent(str(fault), unreadable=True)
        return answers.refusal(f"Nothing was run. {fault}")
    return answers.ending(report) if report.state in ENDED else answers.INTERRUPTED


def _needs_settling(report: RunReport) -> str:
    return f"Check whether operation {report.blocker} took effect, and resolve it. Then it goes on"
