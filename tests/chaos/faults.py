"""The faults. Each returns once it has struck, and those that pass are lifted in the background."""

import asyncio
import collections
import contextlib
import functools
import itertools
import math
import os
import signal
import time

import ledger_sql

from chaos import evidence
from chaos.callers import Habits
from chaos.replicas import LEASE, LONGEST_FREEZE
from chaos.wires import Http

GATEWAY_SHARE = 0.32  # Of all kills. A gateway is far dearer to start than a server.
REMOTE_SHARE = 0.08  # Likewise. Each of these strikes the calls of every gateway.


class Faults:
    """What can befall any fleet. Each kind of ledger adds a fault of its own."""

    habits, is_orderly = Habits(), False

    def __init__(self, kills):
        self._kills = kills
        self.counts = collections.Counter()
        self.lasting = 0
        self._troubling_ledger = asyncio.Lock()

    def plan(self, fleet, callers, tasks, chance):
        self._fleet, self._callers, self._tasks, self._chance = fleet, callers, tasks, chance
        kills = self._kills
        gateways, remotes = round(GATEWAY_SHARE * kills), math.ceil(REMOTE_SHARE * kills)
        plan = [self.kill_gateway] * gateways + [self.kill_remote] * remotes
        plan += [self.kill_server] * (kills - gateways - remotes)
        plan += [self.freeze] * (2 + kills // 10) + [self.cut] * (4 + kills // 5)
        self._chance.shuffle(plan)
        troubles = self._ledger_faults()
        for number, fault in enumerate(troubles):  # Spread out, and early enough for more writes.
            plan.insert(int((number + 0.3) * len(plan) / len(troubles)), fault)
        return plan

    async def _victim(self, suits=lambda node: True):
        while not (nodes := list(filter(suits, self._fleet.up()))):
            await asyncio.sleep(0.01)
        return self._chance.choice(nodes)

    async def kill_gateway(self):
        (await self._victim()).kill()
        self.counts["gateways killed"] += 1

    async def kill_server(self):
        while True:
            for node in self._chance.sample(nodes := self._fleet.up(), len(nodes)):
                for pid in node.servers():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                        self.counts["stdio servers killed"] += 1
                        return
            for node in nodes:  # A server is started again only when it is needed.
                with contextlib.suppress(ConnectionError):
                    await node.wires[0].request("tools/list", {})
            await asyncio.sleep(0.01)

    async def kill_remote(self):
        while not self._fleet.remote.is_running:
            await asyncio.sleep(0.01)
        self._fleet.remote.kill()
        self.counts["HTTP servers killed"] += 1
        self._lift(self._restart_remote(self._chance.choice([0, 0, 0.5])))

    async def _restart_remote(self, seconds_down):
        await asyncio.sleep(seconds_down)
        await self._fleet.remote.start()

    async def cut(self):
        wires = [wire for way in self._fleet.ways_in() for wire in way if isinstance(wire, Http)]
        if wires:
            self.counts["connections cut"] += self._chance.choice(wires).cut()

    async def freeze(self):
        node = await self._victim(lambda node: not node.is_frozen)
        node.is_frozen = True
        node.signal(signal.SIGSTOP)
        self.counts["nodes frozen"] += 1
        self._lift(self._thaw(node, self._freeze_time()))

    async def _thaw(self, node, seconds):
        await asyncio.sleep(seconds)
        node.signal(signal.SIGCONT)
        node.is_frozen = False

    def _lift(self, lifting):
        async def lift():
            await lifting
            self.lasting -= 1

        self.lasting += 1
        self._tasks.create_task(lift())


class MachineFaults(Faults):
    def __init__(self, kills, disk):
        super().__init__(kills)
        self._disk = disk

    def _ledger_faults(self):
        return [self.fill_disk] * (1 + self._kills // 60)

    def _freeze_time(self):
        """The longest outlasts the other nodes' wait for a write lock that this one may hold."""
        return self._chance.choices([0.1, 0.5, 1.5, 6], [70, 20, 8, 2])[0]

    async def fill_disk(self):
        await self._troubling_ledger.acquire()
        self.counts["disks filled"] += 1
        self._lift(self._keep_full())

    async def _keep_full(self):
        """SQLite has room of its own in its log, so it may take a while to notice."""
        until, seen = time.monotonic() + 10, len(self._fleet.log)
        refused = self._callers.heard["LEDGER_UNAVAILABLE"]
        is_felt = False
        while time.monotonic() < until:
            self._disk.fill(self._fleet.nodes)
            await asyncio.sleep(0.02)
            is_refusing = self._callers.heard["LEDGER_UNAVAILABLE"] > refused
            if not is_felt and (is_refusing or "full" in "".join(self._fleet.log[seen:])):
                is_felt, until = True, time.monotonic() + 0.4
        self.counts["full disks that were felt"] += is_felt
        self._disk.empty(self._fleet.nodes)
        self._troubling_ledger.release()


class ReplicaFaults(Faults):
    # Refusals come at once while the database is down, and would start every write there is.
    habits = Habits(most_open=64)

    def __init__(self, kills):
        super().__init__(kills)
        self._modes = itertools.cycle([("immediate", "crashes"), ("fast", "clean restarts")])
        self._freezes = itertools.cycle([LONGEST_FREEZE, 0.1, 0.5, 0.1, 1.5])

    def _ledger_faults(self):
        return [self.restart_database] * (2 + self._kills // 10)

    def _freeze_time(self):
        return next(self._freezes)

    async def restart_database(self):
        await self._troubling_ledger.acquire()
        mode, name = next(self._modes)
        self.counts[f"database {name}"] += 1
        self._lift(self._restart(mode, self._chance.choices([0, 0.5, 1.5 * LEASE], [6, 3, 1])[0]))

    async def _restart(self, mode, seconds_down):
        await asyncio.to_thread(self._fleet.database.primary.stop, mode)
        await asyncio.sleep(seconds_down)
        await asyncio.to_thread(self._fleet.database.primary.start)
        self._troubling_ledger.release()


class FailoverFaults(ReplicaFaults):
    """The primary crashes for good, and its standby takes its address."""

    def __init__(self, kills):
        super().__init__(kills)
        self._absences = itertools.cycle([1, 0])

    def _ledger_faults(self):
        return [self.fail_over] * (2 + self._kills // 20)

    async def fail_over(self):
        await self._troubling_ledger.acquire()
        database, seconds_away = self._fleet.database, next(self._absences)
        if seconds_away:
            # The primary then holds commits that the standby never gets. None may be acted on.
            await asyncio.to_thread(database.standby.stop, "immediate")
        self.counts["failovers"] += 1
        self._lift(self._replace_primary(database, seconds_away))

    async def _replace_primary(self, database, seconds_away):
        heard, give_up_at = self._callers.heard, time.monotonic() + 5
        enough = heard["succeeded"] + 20
        await asyncio.sleep(seconds_away)
        # A database that wrongly goes on without its standby must be given writes to lose.
        while seconds_away and heard["succeeded"] < enough and time.monotonic() < give_up_at:
            await asyncio.sleep(0.05)
        await asyncio.to_thread(database.primary.stop, "immediate")
        if seconds_away:
            await asyncio.to_thread(database.standby.start)
        await asyncio.to_thread(database.promote_standby)
        await asyncio.to_thread(database.add_standby)
        self._troubling_ledger.release()


class RollingRestart:
    """Stops each replica in turn while it has writes under way, and waits for its successor."""

    habits = Habits(keyless=0.5, slow=0.15, most_open=64)
    is_orderly, lasting = True, 0

    def __init__(self, rounds):
        self._rounds = rounds
        self.counts = collections.Counter()

    def plan(self, fleet, callers, tasks, chance):
        self._fleet, self._callers = fleet, callers
        return [functools.partial(self.restart, port) for port in fleet.ports] * self._rounds

    async def restart(self, port):
        node = await self._under_load(lambda: self._node_at(port))
        running = await self._under_load(lambda: self._writes_running(node))
        node.stop()
        self.counts.update({"replicas restarted": 1, "writes running at a stop": running})
        await self._under_load(lambda: self._node_at(port))

    def _node_at(self, port):
        return next((node for node in self._fleet.up() if node.port == port), None)

    def _writes_running(self, node):
        return ledger_sql.rows(self._fleet.ledger, evidence.RUNNING).count((node.pid,))

    async def _under_load(self, condition):
        async with asyncio.timeout(60):
            while not (value := condition()):
                await self._callers.begin_up_to(self._callers.begun + 1)
                await asyncio.sleep(0.02)
        return value
