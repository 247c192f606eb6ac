"""Starts, resumes, amends and cancels runs, on one node."""

import asyncio
import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Raw

from onceward.concurrency import Background, Wakeup
from onceward.core.callers import LOCAL_USER, Caller
from onceward.core.operation import Lock, State
from onceward.core.text import one_line
from onceward.engine import Engine, Waiter
from onceward.engine.decisions import Refused
from onceward.ledger import LedgerError, nodes
from onceward.ledger.database import Tx
from onceward.ledger.operations import records
from onceward.ledger.runs import plan_runs
from onceward.ledger.runs.plan_runs import ENDED, Binding, PlanRun, RunState
from onceward.plans import binding, checker, queries, undoing
from onceward.plans import inputs as input_rules
from onceward.plans.files import PlanError, PlanFile
from onceward.plans.model import Plan, RunReport, StepReport
from onceward.plans.passes import CLIENT, Listener, Pass, backend_of
from onceward.protocol.rawjson import Abridged, canonical, encode, plain
from onceward.upstream.exchange import Origin

Observer = Callable[[StepReport], None]

POLL_INTERVAL = 0.5  # How often the state of a run on another node is read.


# A node of format 1 would misread newer steps. It leaves alone a run that has a server it lacks.
_ONLY_FORMAT_2 = {"": Binding("of a newer Onceward", "", "")}


def check_may_drive(caller: Caller, run: PlanRun) -> None:
    """A run's steps are called with the rights that it was stored with."""
    if caller.principal != run.principal:
        raise Refused(f"Plan run {run.id} is another's, so it is only shown or cancelled")
    if missing := " ".join(sorted(run.caller.scopes - caller.scopes)):
        raise Refused(f"Plan run {run.id} was stored with scopes that this token lacks: {missing}")


class Plans:
    """A run belongs to the node, and callers only watch it: cancelling a wait stops nothing.

    A run is named by its key, its id, or a unique start or end of its id. `on_step` hears of
    each change of a step. Any method may raise LedgerError.
    """

    def __init__(self, engine: Engine, router: binding.Router) -> None:
        self._engine, self._ledger, self._router = engine, engine.ledger, router
        self._tasks = Background()
        self._driving: dict[str, asyncio.Task[None]] = {}
        self._observers: dict[str, list[Observer]] = {}

    async def aclose(self) -> None:
        """For when the node stops: if a run is under way, this drains the engine."""
        if self._tasks:
            await self._engine.drain()
            await self._tasks.finish(1)
            await self._tasks.cancel()

    async def check(
        self,
        file: PlanFile,
        inputs: Mapping[str, Any] | None = None,
        *,
        caller: Caller = LOCAL_USER,
    ) -> Plan:
        """Raises PlanError with every fault. Without `inputs`, none is taken to be missing."""
        return (await self._check(file, inputs, caller))[0]

    async def run(
        self,
        file: PlanFile,
        inputs: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        caller: Caller = LOCAL_USER,
        on_step: Observer | None = None,
    ) -> RunReport:
        """Starts a run, or resumes the one with this key, and waits until it ends or pauses."""
        run = await self.store(file, inputs, key=key, caller=caller)
        return await self.attend(run, inputs, on_step)

    async def resume(
        self,
        name: str,
        secrets: Mapping[str, Any] | None = None,
        *,
        principal: str | None = None,
        on_step: Observer | None = None,
    ) -> RunReport:
        """`secrets` are the run's secret inputs, which are not stored."""
        run = await queries.find(self._ledger, name, principal)
        return await self.attend(run, secrets, on_step)

    async def cancel(
        self,
        name: str,
        actor: str = "its caller",
        secrets: Mapping[str, Any] | None = None,
        *,
        principal: str | None = None,
        on_step: Observer | None = None,
    ) -> RunReport:
        """Stops a run, whichever node has it, and waits until its steps are undone."""
        run = await queries.find(self._ledger, name, principal)
        if run.state in ENDED:
            undo = ". To take it back, use `undo`" if run.state is RunState.SUCCEEDED else ""
            raise Refused(f"Plan run {run.id} has already ended: it is {run.state}{undo}")
        await self.stop(run.id, f"Cancelled by {actor}")
        return await self.resume(run.id, secrets, on_step=on_step)

    async def show(self, name: str, *, principal: str | None = None) -> RunReport:
        run = await queries.find(self._ledger, name, principal)
        return await queries.report(self._ledger, run.id)

    async def stop(self, run_id: str, cause: str) -> None:
        """Cancels a run, and does not wait for it."""
        await self._ledger.commit(plan_runs.stop, run_id, cause, None, True, durable=True)

    async def decide_undo(self, name: str, *, skip: bool, principal: str | None = None) -> None:
        """On resuming, the undo that failed is then passed over, or else sent anew."""
        run = await queries.find(self._ledger, name, principal)
        if not await self._ledger.commit(plan_runs.decide_undo, run.id, skip, durable=True):
            raise Refused(f"Plan run {run.id} is not paused on an undo that failed")

    def check_resumable(self, run: PlanRun) -> None:
        """Raises Refused if this node lacks its servers, or if it needs its secret inputs."""
        self._values(run, {})

    async def store(
        self,
        file: PlanFile,
        inputs: Mapping[str, Any] | None = None,
        *,
        key: str | None = None,
        caller: Caller = LOCAL_USER,
        is_amendable: bool = False,
    ) -> PlanRun:
        """Checks and records a run without starting it, or gives the one that has this key."""
        if key is not None and not (0 < len(key) <= 255 and key.isprintable()):
            raise PlanError(["A key must be 1 to 255 printable characters"])
        given = inputs or {}
        if run := await self._ledger.read(plan_runs.by_key, caller.principal, key):
            plan, faults = checker.compile_plan(file.data)
            values, more = input_rules.bind(plan, given)
            if faults or more:
                raise file.refusal([*faults, *more])
        else:
            plan, values, bindings = await self._check(file, given, caller)
            locks = tuple(
                Lock(self._digest(encode(f"lock {name}")), one_line(name, 200), True)
                for name in input_rules.lock_names(plan, values)[0]
            )
            run = await self._create(
                file.data,
                plan,
                values,
                caller,
                key=key,
                is_amendable=is_amendable,
                locks=locks,
                tools=bindings,
            )
        if run.digest != self._digest(canonical([file.data, values])):
            cause = f"belongs to plan run {run.id}, which has another plan or other inputs"
            raise PlanError([f"KEY_REUSED: the key {key!r} {cause}. Use a new key for a new run"])
        return run

    async def store_undo(self, entries: undoing.Preview, caller: Caller = LOCAL_USER) -> PlanRun:
        """Records the run that undoes these writes, or gives the one that a crash cut short."""
        # Later writes up to now are looked for here, and those from now on by each undo.
        since = await self._ledger.read(undoing.require_no_new_stop, entries)
        data, values, tools = undoing.as_plan(entries)
        locks = tuple({lock.name: lock for it in entries if it.call for lock in it.locks}.values())
        plan, tools = checker.compile_plan(data)[0], tools | _ONLY_FORMAT_2
        own = {"key": None, "is_amendable": False, "is_undo": True, "locks": locks, "tools": tools}
        return await self._create(data, plan, values, caller, {undoing.SINCE: since}, **own)

    async def _create(
        self,
        data: Mapping[str, Any],
        plan: Plan,
        values: dict[str, Any],
        caller: Caller,
        noted: Mapping[str, Any] | None = None,
        **own: Any,
    ) -> PlanRun:
        """`noted` is stored among its inputs, but does not make it another run."""
        now = self._ledger.world.now()
        new = PlanRun(
            id=self._ledger.world.uuid(),
            principal=caller.principal,
            scopes=caller.scope_text,
            name=plan.name,
            digest=self._digest(canonical([data, values])),
            is_whole=not any(declared.secret for declared in plan.inputs.values()),
            created_at=now,
            updated_at=now,
            keep_for=self._engine.settings.retention,
            inputs=encode({**input_rules.masked(plan, values), **(noted or {})}).decode(),
            plan=encode(data).decode(),
            **own,
        )
        await nodes.reap(self._ledger)
        return await self._ledger.commit(plan_runs.create, new)

    async def amend(self, run: PlanRun, revision: int, steps: Any) -> PlanRun:
        """Replaces the list of steps. Those that have started must be in it, unchanged."""
        file = PlanFile({**plain(Raw(run.plan)), "steps": steps})
        plan, _, bindings = await self._check(file, queries.inputs_of(run), run.caller)
        text = encode(file.data).decode()

        def replace(tx: Tx) -> PlanRun:
            latest, traces = plan_runs.load(tx, run.id) or (run, {})
            if latest.revision == revision + 1 and latest.plan == text:
                return latest  # This amendment was already stored.
            if latest.revision != revision:
                cause = f"it is now at revision {latest.revision}. Read it again"
                raise Refused(f"Revision {revision} of this plan is outdated: {cause}")
            if not latest.is_amendable:
                raise Refused("This run came from a plan file, so it cannot be amended")
            if latest.cause or latest.state in ENDED:
                raise Refused("This run has stopped, so it cannot be amended. Store a new plan")
            if faults := list(checker.amendment_faults(queries.plan_of(latest), plan, traces)):
                raise file.refusal(faults)
            all_tools = bindings | latest.tools
            return plan_runs.change(tx, latest, plan=text, tools=all_tools, revision=revision + 1)

        return await self._ledger.commit(replace, durable=True)

    async def attend(
        self, run: PlanRun, secrets: Mapping[str, Any] | None, on_step: Observer | None
    ) -> RunReport:
        """Drives a run, or follows the node that owns it, until it ends or pauses.

        A run has one owner in the ledger, and one task on that node. The task is shielded, so a
        caller who stops waiting does not stop the run. If two nodes both find it unowned, one takes
        it and the other goes on to follow.
        """
        ledger, wakeup = self._ledger, Wakeup()
        is_first_look = True
        with ledger.signals.listening([run.topic], wakeup.wake), self._observing(run.id, on_step):
            while run.state not in ENDED and not self._engine.is_draining:
                if run.id in self._driving:
                    await asyncio.shield(self._driving[run.id])
                elif run.state is RunState.PAUSED and not is_first_look:
                    break
                elif run.owner in (None, ledger.node):
                    await asyncio.shield(self._drive(run, self._values(run, secrets or {})))
                else:
                    await self._follow_owner(run, on_step, wakeup)
                latest = await ledger.read(plan_runs.get, run.id)
                run, is_first_look = latest or run, False
        return await queries.report(ledger, run.id)

    async def wait_until_ended(
        self,
        run: PlanRun,
        secrets: Mapping[str, Any],
        on_step: Observer,
        on_pause: Callable[[RunReport], None],
    ) -> RunReport:
        """Like `attend`, but it waits out every pause, and so until the run ends."""
        ledger, wakeup = self._ledger, Wakeup()
        while True:
            report = await self.attend(run, secrets, on_step)
            if report.state in ENDED or self._engine.is_draining:
                return report
            on_pause(report)
            with ledger.signals.listening([run.topic, report.blocker or run.topic], wakeup.wake):
                while not self._engine.is_draining and await ledger.read(
                    plan_runs.is_held_up, run.id
                ):
                    await wakeup.wait(POLL_INTERVAL)
            run = await queries.find(ledger, run.id)

    async def pick_up(self, run_id: str) -> None:
        """Takes over an unowned run, if this node has its servers and it needs no secrets."""
        engine, ledger = self._engine, self._ledger
        run = await ledger.read(plan_runs.get, run_id)
        if run is None or not run.is_whole or self._missing_server(run):
            return
        # A served plan's key is the id of the call that waits for it. An amendable run's key is the
        # id of the call that stored it, which is over.
        call = None if run.is_amendable else await ledger.read(records.get, run.key or "")
        if call and call.time_left(ledger.now()) <= 0:
            await self.stop(run.id, "Cancelled: its call's deadline passed")
        if run.id not in self._driving:
            self._drive(run, queries.inputs_of(run))
        if call and call.state is State.UNKNOWN:
            # Waiting on an unknown call resends it, so that it ends with the run's report.
            waiter = Waiter(ledger, Listener(run.caller))
            waiter.receipt_at = waiter.arrived_at
            await engine.attend(call, waiter)
            waiter.missed()

    async def _check(
        self, file: PlanFile, inputs: Mapping[str, Any] | None, caller: Caller
    ) -> tuple[Plan, dict[str, Any], dict[str, Binding]]:
        plan, faults = checker.compile_plan(file.data)
        values: dict[str, Any] = {}
        if inputs is not None:
            values, more = input_rules.bind(plan, inputs)
            faults += more or ([] if faults else input_rules.lock_names(plan, values)[1])
            faults += [] if faults else checker.item_faults(plan, values)
        origin = Origin(caller, CLIENT)
        bindings, more, refusal = await binding.bind(plan, values, self._router, origin)
        if faults or more:
            raise file.refusal([*faults, *more])
        if refusal:
            raise refusal
        return plan, values, bindings | (_ONLY_FORMAT_2 if plan.needs_format_2 else {})

    def _digest(self, data: bytes) -> str:
        """The same hash as `Backend.digest`, so that a run's locks and a tool's can be equal."""
        hasher = hashlib.blake2b(key=self._ledger.database.secret, digest_size=16)
        # Inputs have been read as floats, so spelling one out adds 308 zeros at most.
        for piece in data.in_full() if isinstance(data, Abridged) else [data]:
            hasher.update(piece)
        return hasher.hexdigest()

    def _missing_server(self, run: PlanRun) -> str | None:
        missing = (
            name for name in run.tools if name and backend_of(self._engine, run, name) is None
        )
        return next((run.tools[name].server for name in missing), None)

    def _values(self, run: PlanRun, secrets: Mapping[str, Any]) -> dict[str, Any]:
        """The run's inputs. Raises Refused if this node cannot take it on."""
        if run.cause is None and (server := self._missing_server(run)):
            raise Refused(
                f"Plan run {run.id} needs the server {server}, with the command, URL and folder "
                "that it began with. Resume it with that configuration, or cancel it"
            )
        values = queries.inputs_of(run)
        if not run.is_whole:
            names = [name for name, one in queries.plan_of(run).inputs.items() if one.secret]
            if run.cause and secrets.keys().isdisjoint(names):
                # A stopped run may go on without its secrets. Otherwise losing one would hold its
                # locks for ever.
                return values
            values |= {name: secrets.get(name) for name in names}
            if self._digest(canonical([Raw(run.plan), values])) != run.digest:
                raise Refused(
                    f"Plan run {run.id} needs its secret inputs again, unchanged, since they are "
                    f"not stored: {', '.join(names)}"
                )
        return values

    def _drive(self, run: PlanRun, values: dict[str, Any]) -> asyncio.Task[None]:
        task = self._driving[run.id] = self._tasks.start(self._make_passes(run.id, values))
        return task

    async def _make_passes(self, run_id: str, values: dict[str, Any]) -> None:
        engine, ledger = self._engine, self._ledger

        def tell(step: StepReport) -> None:
            for observer in self._observers.get(run_id, ()):
                observer(step)

        def still_ours(tx: Tx) -> tuple[PlanRun, dict[str, plan_runs.Trace]] | None:
            run = plan_runs.get(tx, run_id)
            return (run, plan_runs.traces(tx, run)) if run and run.owner == tx.node else None

        try:
            await ledger.commit_with_retry(plan_runs.take, run_id)
            # Read through `commit`, so that it sees every change that the last pass queued.
            while not engine.is_draining and (loaded := await ledger.commit_with_retry(still_ours)):
                run, traces = loaded
                if run.cause is None and (server := self._missing_server(run)):
                    reason = f"It was amended to use the server {server}: resume it where that is"
                    await ledger.commit_with_retry(plan_runs.pause, run, reason, None, None)
                else:
                    await Pass(engine, run, queries.plan_of(run), values, traces, tell).make()
        finally:
            del self._driving[run_id]

    async def _follow_owner(self, run: PlanRun, on_step: Observer | None, wakeup: Wakeup) -> None:
        with contextlib.suppress(LedgerError):
            await nodes.reap(self._ledger)
            if on_step:
                for step in (await queries.report(self._ledger, run.id)).steps:
                    on_step(step)
        await wakeup.wait(POLL_INTERVAL)

    @contextlib.contextmanager
    def _observing(self, run_id: str, observer: Observer | None) -> Iterator[None]:
        if observer:
            self._observers.setdefault(run_id, []).append(observer)
        try:
            yield
        finally:
            if observer:
                self._observers[run_id].remove(observer)
                if not self._observers[run_id]:
                    del self._observers[run_id]
