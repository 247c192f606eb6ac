"""Runs a plan, and reads its report as a result or an exception."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onceward.core.operation import Code
from onceward.library.arguments import from_python
from onceward.library.context import as_own_errors
from onceward.library.errors import NotRun, OncewardError, OutcomeUnknown, UsageError
from onceward.plans import PlanError, PlanFile, Plans, Refused, RunReport, RunState
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.rawjson import plain
from onceward.upstream.exchange import Unavailable

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    id: str  # What `onceward plan show` takes.
    state: str
    steps: dict[str, str]  # The state of each, by its id.
    results: dict[str, Any]  # What expressions see as `steps.ID.result`.


class PlanFailed(OncewardError):
    """A run did not reach its end. `run` says which steps were undone, and which are left."""

    run: PlanResult


async def run(
    plans: Plans, source: Source, inputs: Mapping[str, Any] | None, key: str | None
) -> PlanResult:
    try:
        with as_own_errors():
            report = await plans.run(PlanFile(source), plain(from_python(inputs)), key=key)
    except (PlanError, Refused) as fault:
        raise UsageError(str(fault)) from None
    except (Unavailable, RpcError) as fault:  # Its tools could not be looked up.
        raise NotRun(str(fault)) from None
    return _result_of(report)


def _result_of(report: RunReport) -> PlanResult:
    result = PlanResult(
        id=report.id,
        state=report.state.value,
        steps={step.id: step.state.value for step in report.steps},
        results={step.id: step.result for step in report.steps if step.result is not None},
    )
    if report.state is RunState.SUCCEEDED:
        return result
    said = f"Plan run {report.id} is {report.state}. {report.detail}".rstrip()
    if report.blocker:
        raise OutcomeUnknown(said, code=Code.OUTCOME_UNKNOWN.value, operation=report.blocker)
    failure = PlanFailed(said)
    failure.run = result
    raise failure
