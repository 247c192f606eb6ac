"""`onceward.Gateway`, and what its `run_plan` and `undo` return or raise."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from onceward import config as configuration
from onceward.core.operation import Code
from onceward.ledger.runs.plan_runs import RunState
from onceward.library import context
from onceward.library.arguments import from_python
from onceward.library.client import LocalClient, open_client
from onceward.library.context import Context, as_own_errors
from onceward.library.errors import NotRun, OncewardError, OutcomeUnknown, UsageError
from onceward.library.functions import running
from onceward.library.functions.decorator import OwnTools
from onceward.library.functions.server import Functions
from onceward.library.prompt import BUDGET
from onceward.library.results import Result, Tool
from onceward.node import Node
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.rawjson import plain
from onceward.upstream.exchange import Unavailable

if TYPE_CHECKING:
    from onceward.plans import Plans, RunReport
    from onceward.plans.undoing import Selection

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


@dataclass(frozen=True, kw_only=True)
class UndoResult:
    """Writes by their operations' ids, the latest first."""

    undone: list[str]  # In a dry run, also those that would be.
    left: dict[str, str]  # Each with the reason why it still stands.


async def _undo(node: Node, selection: "Selection", *, dry_run: bool) -> UndoResult:
    from onceward.plans import Refused, undoing
    from onceward.plans.undoing import Verdict

    try:
        with as_own_errors():
            writes = await undoing.select(node.ledger, selection)
            entries = await undoing.preview(node.ledger, node.engine.backends, writes)
            if not dry_run and undoing.has_work(entries):
                run = await node.plans.store_undo(entries)
                report = await node.plans.attend(run, {}, None)
                entries = await node.ledger.read(undoing.after, entries, report)
    except Refused as fault:
        raise UsageError(str(fault)) from None
    for entry in (it for it in entries if it.verdict is Verdict.UNSETTLED):
        said = f"Nothing more is undone until operation {entry.operation.id} is settled"
        code = Code.OUTCOME_UNKNOWN.value
        raise OutcomeUnknown(f"{said}. {entry.reason}", code=code, operation=entry.operation.id)
    gone = Verdict.UNDO, Verdict.UNDONE, Verdict.NOTHING
    return UndoResult(
        undone=[it.operation.id for it in entries if it.verdict in gone[:2]],
        left={it.operation.id: it.reason for it in entries if it.verdict not in gone},
    )


async def _run_plan(
    plans: "Plans", source: Source, inputs: Mapping[str, Any] | None, key: str | None
) -> PlanResult:
    from onceward.plans import PlanError, PlanFile, Refused  # Most programs run no plan.

    try:
        with as_own_errors():
            report = await plans.run(PlanFile(source), plain(from_python(inputs)), key=key)
    except (PlanError, Refused) as fault:
        raise UsageError(str(fault)) from None
    except (Unavailable, RpcError) as fault:  # Its tools could not be looked up.
        raise NotRun(str(fault)) from None
    return _result_of(report)


def _result_of(report: "RunReport") -> PlanResult:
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


PathLike = str | os.PathLike[str]


class Gateway(OwnTools):
    """The configured servers and the ledger, in this process. Use it with `async with`.

    `config` and `ledger` have the same defaults as on the command line.
    """

    def __init__(self, config: PathLike | None = None, *, ledger: PathLike | None = None) -> None:
        super().__init__(Functions())
        self._file = None if config is None else Path(config)
        self._location = None if ledger is None else os.fspath(ledger)
        self._closing = contextlib.AsyncExitStack()
        self._open: LocalClient | None = None

    async def __aenter__(self) -> Self:
        if self._open:
            raise UsageError("The gateway is already open")
        try:
            settings = configuration.load(self._file, with_functions=True)
            location = configuration.ledger_location(self._location)
            opening = open_client(settings, location, "library", self._functions)
            with as_own_errors():
                self._open = await self._closing.enter_async_context(opening)
        except configuration.ConfigError as fault:
            raise UsageError(str(fault)) from None
        self._open.take_functions()
        self._open.engine.keep_house()
        return self

    async def __aexit__(self, *_: object) -> None:
        """Gives writes that were sent `stop_within` to finish, then ends the servers.

        A function that runs in a thread cannot be stopped, so it is waited for first.
        """
        self._open = None
        await self._closing.aclose()

    @property
    def _opened(self) -> LocalClient | None:
        return self._open

    @property
    def _ready(self) -> LocalClient:
        self._client.take_functions()
        return self._client

    async def tools(self) -> list[Tool]:
        """Waits for every server. One that cannot list its tools is logged and left out."""
        return (await self._ready.tools())[0]

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        deadline: float | None = None,
        locks: Sequence[str] = (),
        after: Sequence[str] = (),
    ) -> Result:
        """Calls a tool, or gives the answer of the call that had this `key` before.

        Cancelling counts as a timeout: a write that was sent goes on, and a retry finds it.
        """
        meta = {
            "onceward/key": key,
            "onceward/deadlineMs": None if deadline is None else deadline * 1000,
            "onceward/locks": _names("locks", locks),
            "onceward/after": _names("after", after),
        }
        if scope := running.scope.get():
            return await self._ready.call_counted(tool, from_python(arguments), meta, scope)
        return await self._ready.call(tool, from_python(arguments), meta)

    async def run_plan(
        self, plan: Source, inputs: Mapping[str, Any] | None = None, *, key: str | None = None
    ) -> PlanResult:
        """Runs a plan from a file or a dict. The same `key` resumes it, and repeats nothing.

        Cancelling ends only the wait: the run goes on while the gateway is open.
        """
        return await _run_plan(self._ready.node.plans, plan, inputs, key)

    async def undo(
        self,
        *ids: str,
        conversation: str | None = None,
        since: datetime | None = None,
        dry_run: bool = False,
    ) -> UndoResult:
        """Takes writes back by their tools' rules, the latest first, and none of them twice.

        `ids` are of operations or of plans' runs. It raises OutcomeUnknown at an unsettled write.
        """
        from onceward.plans.undoing import Selection

        if bool(ids) == (conversation is not None or since is not None):
            raise UsageError("Give either ids, or `conversation` or `since`")
        if not all(isinstance(each, str) for each in ids):
            raise UsageError("Each id must be a string, and an argument of its own")
        selection = Selection(ids, conversation, since.timestamp() if since else None)
        return await _undo(self._ready.node, selection, dry_run=dry_run)

    @contextlib.asynccontextmanager
    async def context(
        self, goal: str, *, key: str | None = None, budget: int = BUDGET
    ) -> AsyncIterator[Context]:
        """A stored conversation for your own model loop. The same `key` resumes it.

        `budget` is the size of one prompt, in tokens.
        """
        client = self._ready
        async with context.holding(client, (await context.begin(client, goal, key)).id) as run:
            yield Context(client, run, budget)


def _names(parameter: str, names: Sequence[str]) -> list[str]:
    if isinstance(names, str):  # It would pass for a list of its letters.
        raise UsageError(f"`{parameter}` takes a list of names")
    return list(names)
