"""The faults. Each returns once it has struck, and those that pass are lifted in the background."""

import asyncio
import collections
import contextlib
import os
import signal
import time

from chaos.wires import Http

GATEWAY_SHARE = 0.32  # Of all kills. A gateway is far dearer to start than a server.


class Faults:
    def __init__(self, fleet, callers, disk, tasks, chance):
        self._fleet, self._callers, self._disk = fleet, callers, disk
        self._tasks, self._chance = tasks, chance
        self.counts = collections.Counter()
        self.lasting = 0
        self._filling = asyncio.Lock()

    def plan(self, kills):
        gateways = round(GATEWAY_SHARE * kills)
        plan = [self.kill_gateway] * gateways + [self.kill_server] * (kills - gateways)
        plan += [self.freeze] * (2 + kills // 10) + [self.cut] * (4 + kills // 5)
        self._chance.shuffle(plan)
        fillings = 1 + kills // 60
        for number in range(fillings):  # Spread out, and early enough for writes to follow.
            plan.insert(int((number + 0.3) * len(plan) / fillings), self.fill_disk)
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
                        self.counts["servers killed"] += 1
                        return
            for node in nodes:  # A server is started again only when it is needed.
                with contextlib.suppress(ConnectionError):
                    await node.wires[0].request("tools/list", {})
            await asyncio.sleep(0.01)

    async def cut(self):
        wires = [wire for node in self._fleet.up() for wire in node.wires if isinstance(wire, Http)]
        if wires:
            self.counts["connections cut"] += self._chance.choice(wires).cut()

    async def freeze(self):
        node = await self._victim(lambda node: not node.is_frozen)
        node.is_frozen = True
        node.signal(signal.SIGSTOP)
        self.counts["nodes frozen"] += 1
        # The longest outlasts the other nodes' wait for a write lock that this one may hold.
        seconds = self._chance.choices([0.1, 0.5, 1.5, 6], [70, 20, 8, 2])[0]
        self._lift(self._thaw(node, seconds))

    async def _thaw(self, node, seconds):
        await asyncio.sleep(seconds)
        node.signal(signal.SIGCONT)
        node.is_frozen = False

    async def fill_disk(self):
        await self._filling.acquire()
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
        self._filling.release()

    def _lift(self, lifting):
        async def lift():
            await lifting
            self.lasting -= 1

        self.lasting += 1
        self._tasks.create_task(lift())
