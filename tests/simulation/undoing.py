"""Histories in which two people undo all that the plans did, at once, while their nodes die."""

import asyncio
import collections
import contextlib
import itertools

from onceward.core.expressions import Template
from onceward.core.policy import UndoRule
from onceward.engine.decisions import Refused
from onceward.ledger import LedgerError
from onceward.plans import undoing
from simulation.plans import OPEN_RUNS, PlanHistory

STANDING = """SELECT id FROM operations WHERE state = 'succeeded' AND effect != 'read'
    AND parent IN (SELECT id FROM plan_runs WHERE NOT is_undo) AND undoes IS NULL
    AND id NOT IN (SELECT undoes FROM operations WHERE undoes != '' AND state = 'succeeded')"""


class UndoHistory(PlanHistory):
    def _tool_settings(self):
        arguments = Template({"ref": "{{ args.ref }}/undo", "locks": "{{ args.locks }}"})
        rule = UndoRule(self.dice.choice(self.write_tools), arguments)
        return *super()._tool_settings(), ("pay*", {"undo": (rule,)})

    def _invent_plan(self, name):
        plan = super()._invent_plan(name)
        for step in plan["steps"]:
            if "undo" in step and self.dice.random() < 0.5:
                step["undo"] = True
        return plan

    async def _judge(self):
        await super()._judge()
        standing = {row[0] for row in self.disk.rows(STANDING)}
        self.is_stormy, self.bank.fault_rate = True, self.dice.choice([0, 0.2])
        self.loop.after(self.dice.uniform(0, 0.05), self._disturb)
        for turn in range(150):
            if turn == 2:
                self.is_stormy, self.bank.fault_rate = False, 0
            is_open = self.disk.rows(OPEN_RUNS) or self._open_writes()
            if not (is_open or self.disk.rows(STANDING)):
                return _check(self, standing)
            if self.is_stormy or not is_open:
                await asyncio.gather(*(self._undo_all() for _ in range(1 + self.is_stormy)))
            elif not any(node.is_serving for node in self.nodes):
                await self._connect()
            await self._be_the_person()
            await asyncio.sleep(0.2)
        raise AssertionError(f"Undo: never ended: {self.disk.rows(OPEN_RUNS)}")

    async def _undo_all(self):
        node = (await self._connect()).node
        if self.is_stormy and self.dice.random() < 0.4:
            node.steps_to_live = self.dice.randint(1, 200)
        work = self.loop.create_task(self._undo_on(node.whole), context=node.context.copy())
        await asyncio.wait([work], timeout=0.5)  # Its node may die.
        node.steps_to_live = None

    async def _undo_on(self, node):
        with contextlib.suppress(Refused, LedgerError):
            names = [row[0] for row in self.disk.rows(STANDING)]
            writes = await undoing.select(node.ledger, undoing.Selection(names)) if names else []
            entries = await undoing.preview(node.ledger, node.engine.backends, writes)
            if undoing.has_work(entries):
                self.log("undo", [entry.verdict for entry in entries])
                await node.plans.attend(await node.plans.store_undo(entries), {}, None)


def _check(history, standing):
    assert not history.internal_errors, history.internal_errors[0]
    assert not history.loop.errors, history.loop.errors[0]
    rows = history.disk.rows
    undoes = dict(rows("SELECT id, undoes FROM operations"))
    landed = [write for write in history.bank.writes if write.landed_at is not None]
    undos = collections.defaultdict(list)
    for write in landed:
        undos[undoes[write.operation]].append(write)
    writes = [write for write in undos.pop(None, []) if write.operation in standing]
    assert all(len(each) == 1 for each in undos.values()), (
        f"Undo: a write was undone twice: {undos}"
    )
    names = [name for (name,) in rows("SELECT name FROM plan_runs WHERE NOT is_undo")]
    if len(names) > len(set(names)):  # The bank's rule cannot tell two runs of one plan apart.
        return
    assert all(undos[write.operation] for write in writes), f"Undo: one of {writes} still stands"
    # A write whose answer was lost is placed by the wall clock.
    for first, second in itertools.permutations(() if history.has_clock_steps else writes, 2):
        shares_lock = set(first.arguments["locks"]) & set(second.arguments["locks"])
        if shares_lock and first.landed_at < second.landed_at:
            (earlier,), (later,) = undos[second.operation], undos[first.operation]
            assert earlier.landed_at <= later.sent_at, f"Undo: {first} was undone before {second}"
