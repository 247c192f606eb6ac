"""Histories in which the callers run plans, which share locks, fail and undo themselves."""

import asyncio
import contextlib
import itertools
import json

from msgspec import structs

from onceward.config import ServerSettings
from onceward.config.settings import ServedPlans
from onceward.core.expressions import Template
from onceward.engine import decisions
from onceward.ledger import LedgerError
from onceward.ledger.operations import records
from onceward.ledger.runs import plan_runs
from simulation import checks
from simulation.history import History

OPEN_RUNS = "SELECT id, state, pause FROM plan_runs WHERE state IN ('running', 'undoing', 'paused')"
RECONCILED = """SELECT body FROM operations
    JOIN all_payloads ON operation = id AND kind = 'arguments'
    WHERE parent = ?1 AND tool = 'pay_checked' AND state = 'succeeded' AND NOT answered"""


class PlanHistory(History):
    def _settings(self):
        self.has_reloads = False  # A run that loses its server waits for a person.
        settings = super()._settings()
        (bank,) = settings.servers
        by_argument = "*", {"locks": (Template("{{ args.locks }}"),)}
        bank = structs.replace(bank, tools=(*bank.tools, by_argument))
        self.plans = {name: self._invent_plan(name) for name in ("one", "two")}
        served = ServedPlans(self.plans, ServerSettings(name="plans", prefix=""))
        return structs.replace(settings, servers=(bank,), plans=served)

    def _invent_plan(self, name):
        dice, steps = self.dice, []

        def call(ref, tool=None):
            tool = tool or dice.choice(self.write_tools)
            locks = dice.sample(["a", "b"], dice.choice([0, 1]))
            return {"tool": tool, "arguments": {"ref": f"{name}/{ref}", "locks": locks}}

        for number in range(dice.randint(1, 3)):
            needs = [earlier["id"] for earlier in steps if dice.random() < 0.7]
            step = {"id": f"s{number}", "needs": needs, **call(f"s{number}")}
            steps.append({**step, "undo": call(f"s{number}/undo")})
        if dice.random() < 0.4:
            steps.append({"id": "fails", **call("fails", "peek"), "expect": "result.isError"})
        own = ["a" if name == "one" else "b"]  # With a step that needs the other, they deadlock.
        return {"name": name, "locks": dice.choice([[], own, own, ["a", "b"]]), "steps": steps}

    def _invent(self, number):
        """A caller for each plan. Any further one asks for the same run as an earlier one."""
        name = list(self.plans)[number % 2]
        keyed = {"onceward/key": name} if self.dice.random() < 0.5 else {}
        if number < 2:
            return {"name": name, "arguments": {}, "_meta": keyed}
        duplicate = self.intents[number % 2]
        return duplicate if duplicate["_meta"] else None

    async def _pursue(self, intent):
        if intent:
            pursuit = asyncio.ensure_future(super()._pursue(intent))
            while not (await asyncio.wait([pursuit], timeout=0.2))[0]:
                await self._be_the_person()
            pursuit.result()

    async def _be_the_person(self):
        """Does what paused runs ask for: says what the bank's record shows, and mends undos."""
        if node := next((node for node in self.nodes if node.is_serving), None):
            work = self.loop.create_task(self._decide(node.ledger), context=node.context.copy())
            await asyncio.wait([work], timeout=0.1)  # Its node may die.

    async def _decide(self, ledger):
        with contextlib.suppress(decisions.Refused, LedgerError):
            for run in await ledger.read(plan_runs.select, "state = 'paused'"):
                if run.stuck:
                    is_deadlocked = "its plan's run" in run.pause or "behind plan run" in run.pause
                    await ledger.commit(plan_runs.decide_undo, run.id, is_deadlocked, durable=True)
                    continue
                blocker = await ledger.read(records.get, run.blocker)
                writes = [write for write in self.bank.writes if write.operation == run.blocker]
                if blocker and not any(write.is_pending for write in writes):
                    await self._resolve(ledger, blocker)

    async def _judge(self):
        for node in self.nodes:
            node.steps_to_live = None
        for _ in range(150):
            if not (unfinished := self.disk.rows(OPEN_RUNS) + self._open_writes()):
                return _check(self)
            if not any(node.is_serving for node in self.nodes):
                await self._connect()
            await self._be_the_person()
            await asyncio.sleep(0.2)
        raise AssertionError(f"never ended: {unfinished}")

    def _open_writes(self):
        return [write for write in self.bank.writes if write.is_pending]


def _check(history):
    assert not history.internal_errors, history.internal_errors[0]
    assert not history.loop.errors, history.loop.errors[0]
    assert not history.bank.unsynced_sends, f"P2: sent unsynced: {history.bank.unsynced_sends}"
    rows = history.disk.rows
    parents = dict(rows("SELECT id, parent FROM operations"))
    landed = [write for write in history.bank.writes if write.landed_at is not None]
    spans = []
    for run, name, state in rows("SELECT id, name, state FROM plan_runs"):
        plan = history.plans[name]
        writes = [write for write in landed if parents[write.operation] == run]
        skipped = rows("SELECT step FROM plan_steps WHERE run = ?1 AND undo_skipped", run)
        others = [write for write in landed if parents[write.operation] != run]
        if not _was_misled(rows(RECONCILED, run), writes, others):
            _check_run(plan, state, writes, [step for (step,) in skipped])
        if writes:
            spans.append(
                (set(plan["locks"]), writes[0].sent_at, max(w.landed_at for w in writes), run)
            )
    for (locks, began, ended, run), write in itertools.product(spans, landed):
        parent = parents[write.operation]
        wanted = {*write.arguments["locks"], *history.plans[_plan_of(write)]["locks"]}
        is_inside = began < write.landed_at < ended
        assert not (parent != run and locks & wanted and is_inside), f"Plans: {write} cut in"
    for intent in filter(None, history.intents):
        if "onceward/key" in intent["_meta"] or checks.guard_can_see(history, intent):
            runs = {parents[w.operation] for w in landed if _plan_of(w) == intent["name"]}
            assert len(runs) <= 1, f"Plans: {intent} ran twice"
    assert not rows("SELECT * FROM locks"), "Plans: a lock outlived its run"


def _was_misled(reconciled, writes, others):
    """Whether a lost step was confirmed by the effect of another run's equal step.

    The bank's reconcile rule looks for the ref alone, so it cannot tell two runs of one plan apart.
    Whether the plan was allowed to run twice is checked separately.
    """
    refs = {json.loads(arguments)["ref"] for (arguments,) in reconciled}
    own, foreign = ({write.arguments["ref"] for write in each} for each in (writes, others))
    return bool((refs - own) & foreign)


def _plan_of(write):
    return write.arguments["ref"].partition("/")[0]


def _check_run(plan, state, writes, skipped):
    done = {write.arguments["ref"].partition("/")[2]: write for write in writes}
    assert len(done) == len(writes), f"Plans: a step landed twice: {writes}"
    for step in plan["steps"]:
        write, undo = done.get(step["id"]), done.get(f"{step['id']}/undo")
        if "undo" not in step:
            assert state != "succeeded", "Plans: a run succeeded past a false expect"
        elif state == "succeeded":
            assert write and not undo, f"Plans: a run succeeded without {step['id']}"
        elif step["id"] not in skipped:
            assert bool(write) == bool(undo), f"Plans: a {state} run left {write} and {undo}"
        if undo:
            assert write.landed_at <= undo.sent_at, f"Plans: {undo} came before its step"
        for need in step["needs"] if write else ():
            is_met = need in done and done[need].landed_at <= write.sent_at
            assert is_met, f"Plans: {write} did not wait for {need}"
            if undo and (later := done.get(f"{need}/undo")):
                assert undo.landed_at <= later.sent_at, f"Plans: {later} was undone too early"
