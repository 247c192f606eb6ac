"""One history: some callers want some writes done, while things go wrong around them."""

import asyncio
import contextlib
import logging
import random

from msgspec import structs

from onceward.config import ServerSettings, Settings
from onceward.core.expressions import Condition, Template
from onceward.core.operation import State
from onceward.core.policy import Check, Limits, Policy
from onceward.engine import decisions
from onceward.ledger import LedgerError
from onceward.ledger.operations import records
from simulation import checks
from simulation.disk import Disk
from simulation.loop import Loop, SimulatedWorld
from simulation.node import Connection, Node
from simulation.server import PAYMENTS, SETTLE, Bank

DEADLINE = 0.4
RECEIPT = Template({"ref": "{{ args.ref }}"})
FOUND = Condition("result.structuredContent.found")
RISKY = Condition("has(args.risky)")


class History:
    kind_of_bank, write_tools = Bank, PAYMENTS

    def __init__(self, seed, echo=None):
        self.dice = dice = random.Random(seed)
        self.loop, self.trace, self._echo = Loop(), [], echo
        self.disk = Disk(dice)
        is_remote = dice.random() < 0.5
        self.bank = self.kind_of_bank(self.loop, dice, self.disk, self.log, is_remote=is_remote)
        self.world = SimulatedWorld(self.loop, dice, self.bank.processes)
        self.has_reloads, self.has_clock_steps = dice.random() < 0.3, dice.random() < 0.3
        self.is_crowded = dice.random() < 0.15  # All want one lock, and many need approval.
        self.is_hasty = self.is_crowded or self.has_clock_steps  # Few keys, and many timeouts.
        self.settings = self._settings()
        self.deadline = DEADLINE
        self.nodes, self.requests, self.intents = [], [], []
        self.internal_errors, self.approved_at = [], {}
        self.is_stormy = True

    def _settings(self):
        dice, is_remote = self.dice, self.bank.is_remote
        server = ServerSettings(
            name="bank",
            prefix="",
            **({"url": "http://bank"} if is_remote else {"command": "bank", "cwd": "/"}),
            revision="2025-11-25",
            limits=Limits(max_running=dice.choice([1, 64]), max_queued=dice.choice([1, 64, 64])),
            defaults=Policy(
                deadline=DEADLINE, on_stuck=dice.choice(["leave", "restart"]), approve=RISKY
            ),
            tools=self._tool_settings(),
        )
        return Settings(servers=(server,), answer_within=dice.choice([None, 0.1]), stop_within=0.1)

    def _tool_settings(self):
        rule = Check("receipt", RECEIPT, FOUND, SETTLE if self.bank.has_settle else None)
        return ("pay_checked", {"reconcile": rule}), ("pay_by_id", {"key_argument": "request_id"})

    def log(self, *event):
        self.trace.append((self.loop.now, *event))
        if self._echo:
            self._echo(f"{self.loop.now:8.4f}", *event)

    def play(self):
        """Raises AssertionError if a promise was broken."""
        handler = logging.Handler(logging.ERROR)
        handler.emit = lambda record: self.internal_errors.append(handler.format(record))
        logger = logging.getLogger("onceward")
        logger.addHandler(handler)
        try:
            self.loop.run(self._main())
        finally:
            logger.removeHandler(handler)
        return self

    async def _main(self):
        dice = self.dice
        self.disk.fault_rate = dice.choice([0, 0, 0.05, 0.2])
        self.bank.fault_rate = dice.choice([0, 0.05, 0.2])
        self.disk_was_faulty = self.disk.fault_rate > 0
        self.nodes = [Node(self) for _ in range(dice.randint(1, 3))]
        for number in range(dice.randint(2, 4)):
            self.intents.append(self._invent(number))
        for _ in range(dice.randint(0, 3)):
            self.loop.after(dice.uniform(0, 0.15), self._disturb)
        for _ in range(dice.randint(1, 2) * self.has_clock_steps):
            self.loop.after(dice.uniform(0, 0.6), self._step_clock)
        for _ in range(dice.randint(1, 2) * self.has_reloads):
            self.loop.after(dice.uniform(0, 0.1), self._reload)
        self.loop.after(0.01, self._look_for_approvals)
        await asyncio.gather(*(self._pursue(intent) for intent in self.intents))
        self.is_stormy, self.disk.fault_rate, self.bank.fault_rate = False, 0, 0
        self.log("faults stop")
        await self._judge()

    async def _judge(self):
        await self._calm_down()
        checks.promises(self)
        await self._settle_by_hand()
        checks.nothing_is_left(self)

    def _invent(self, number):
        dice, meta = self.dice, {}
        keys = [key for other in self.intents if (key := other["_meta"].get("onceward/key"))]
        if dice.random() < (0.3 if self.is_hasty else 0.6):
            meta["onceward/key"] = f"key-{number}"
        if self.is_crowded:
            meta["onceward/locks"] = ["a"]
        elif dice.random() < 0.5:
            meta["onceward/locks"] = dice.sample(["a", "b"], dice.randint(1, 2))
        if keys and dice.random() < 0.2:
            meta["onceward/after"] = [dice.choice(keys)]
        tool = dice.choice([*self.write_tools, "pay_checked", "peek"])
        arguments = {"ref": f"ref-{number}"}
        if dice.random() < (0.5 if self.is_crowded else 0.15):
            arguments["risky"] = True
        return {"name": tool, "arguments": arguments, "_meta": meta}

    async def _connect(self, name="simulated"):
        while not (serving := [node for node in self.nodes if node.is_serving]):
            if all(node.is_dead or node.stop.is_set() for node in self.nodes):
                self.nodes.append(Node(self))
            await asyncio.sleep(0.01)
        return Connection(self.dice.choice(serving), name)

    async def _pursue(self, intent):
        """Asks again until it has an answer from the server, as a model would."""
        dice, connection = self.dice, None
        await asyncio.sleep(dice.uniform(0, 0.05))
        for _ in range(3):
            if connection is None or connection.is_closed or "onceward/key" in intent["_meta"]:
                connection = await self._connect()
            self.log("call", intent, "on node", self.nodes.index(connection.node))
            request = connection.call(intent)
            if dice.random() < 0.2:  # Aims a crash at the steps of this very call.
                connection.node.steps_to_live = dice.randint(1, 80)
            patience = dice.uniform(0, 0.06) if dice.random() < 0.3 + self.is_hasty / 3 else 3
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(request.over.wait(), patience)
            if request.tag.get("state") in ("succeeded", "failed") and "code" not in request.tag:
                return
            if request.error.get("code") == -32001:  # The server's own, which has no tag.
                return
            if request.tag.get("code") == "POSSIBLE_REPEAT":  # A reload changed the credentials.
                return
            request.timed_out_in_silence = not request.over.is_set() and patience == 3
            if not request.over.is_set() and patience < 3:
                how = dice.choice(
                    ["timed out", "timed out", "the user said stop", "hang up", "stall"]
                )
                self.log(how, intent["arguments"])
                if how == "stall":
                    request.was_stalled = True
                    connection.stall()
                elif how == "hang up":
                    connection.end_session()
                else:
                    connection.cancel(request, how)
                if how not in ("timed out", "stall") and "onceward/key" not in intent["_meta"]:
                    return
            await asyncio.sleep(dice.uniform(0, 0.2 if self.is_hasty else 0.03))
            if self.has_clock_steps and dice.random() < 0.5:  # It matters most before a retry.
                self._step_clock()

    def _step_clock(self):
        step = self.dice.choice([-1, 1]) * self.dice.choice([1, 3600, 1e8])
        self.log("clock steps", step)
        self.world.wall_offset += step

    def _reload(self):
        """Removes the server, restarts it or lowers its bounds, and soon puts it back as it was."""
        if not (serving := [node for node in self.nodes if node.is_serving]):
            return
        node, (bank,) = self.dice.choice(serving), self.settings.servers
        restarted = structs.replace(bank, env={"NEW": "1"})
        narrowed = structs.replace(bank, limits=Limits(max_running=1, max_queued=1))
        servers = self.dice.choice([(), (), (restarted,), (narrowed,)])
        self.log("reload", "node", self.nodes.index(node), "with", len(servers), "servers")
        node.reload(structs.replace(self.settings, servers=servers))
        self.loop.after(self.dice.uniform(0, 0.3), node.reload, self.settings)

    def _look_for_approvals(self):
        """A person, who approves most of what waits, and stops coming when the faults do."""
        if self.is_stormy:
            self.loop.after(self.dice.uniform(0.01, 0.1), self._look_for_approvals)
        if serving := [node for node in self.nodes if node.is_serving]:
            node = self.dice.choice(serving)
            self.loop.create_task(self._approve_one(node.ledger), context=node.context.copy())

    async def _approve_one(self, ledger):
        with contextlib.suppress(LedgerError, decisions.Refused):
            if waiting := await ledger.read(records.select, "pause = 'approval' ORDER BY position"):
                operation, is_approved = self.dice.choice(waiting), self.dice.random() < 0.8
                self.log("approved" if is_approved else "denied", operation.id)
                if is_approved:
                    self.approved_at.setdefault(operation.id, self.loop.now)
                await decisions.approve(ledger, operation, is_approved, "a person", "")

    def _disturb(self):
        dice = self.dice
        living = [node for node in self.nodes if node.gateway and not node.is_dead]
        if not living or not self.is_stormy:
            return
        node = dice.choice(living)
        fault = dice.choice(["kill", "kill", "freeze", "stop", "power cut", "cancel", "cancel"])
        self.log(fault, "node", self.nodes.index(node))
        if fault == "kill":
            node.kill()
        elif fault == "freeze":
            node.frozen_until, node.was_frozen = self.loop.now + dice.uniform(0, 0.3), True
        elif fault == "stop":
            node.stop.set()
        elif fault == "cancel":
            self.loop.create_task(self._cancel_one(node.ledger), context=node.context.copy())
        else:
            for each in self.nodes:
                each.kill()
            self.disk.cut_power()
            if not self.has_clock_steps:  # Across a reboot, only the wall clock is left to go by.
                self.disk.booted_at = self.loop.now

    async def _cancel_one(self, ledger):
        with contextlib.suppress(LedgerError, decisions.Refused):
            if active := await ledger.read(records.select, "owner IS NOT NULL ORDER BY position"):
                await decisions.cancel(ledger, self.dice.choice(active), "a person", within=0)

    async def _calm_down(self):
        """With no more faults, everything must end, and whatever has a rule must be settled."""
        for node in self.nodes:
            node.steps_to_live = None
        for _ in range(150):
            if not any(node.is_serving for node in self.nodes):
                await self._connect()
            await asyncio.sleep(0.1)
            if not checks.unfinished(self):
                return
        raise AssertionError(f"never settled: {checks.unfinished(self)}")

    async def _settle_by_hand(self):
        ledger = next(node for node in self.nodes if node.is_serving).ledger
        for operation in await ledger.read(records.select, "state = ?1", State.UNKNOWN):
            with contextlib.suppress(decisions.Refused):  # A late answer was quicker.
                await self._resolve(ledger, operation)

    async def _resolve(self, ledger, operation):
        landed = any(w.landed_at for w in self.bank.writes if w.operation == operation.id)
        await decisions.resolve(ledger, operation, landed, "a person", "")
