"""Programs that give each write a key, and ask again, on any node, until they know how it ended."""

import asyncio
import collections
import random
import time

from chaos.evidence import Told

AT_ONCE = 48  # First tries in flight. Retries go on beside them.
GIVE_UP_AFTER = 60
TOOLS = ["pay", "send"]  # Only `pay` has a reconcile rule.


class Callers:
    def __init__(self, fleet, tasks, seed):
        self._fleet, self._tasks, self._seed = fleet, tasks, seed
        self._slots = asyncio.Semaphore(AT_ONCE)
        self.begun = self.unfinished = 0
        self.told, self.unended, self.errors = [], [], collections.Counter()
        self.heard, self.ways = collections.Counter(), collections.Counter()

    async def begin_up_to(self, count):
        while self.begun < count:
            await self._slots.acquire()
            self._tasks.create_task(self._write(self.begun))
            self.begun += 1
            self.unfinished += 1

    async def _write(self, number):
        chance = random.Random(f"{self._seed} {number}")
        params, give_up_at = _compose(number, chance), time.monotonic() + GIVE_UP_AFTER
        patience = 0.05 if chance.random() < 0.05 else 1
        told = await self._ask(params, chance, patience)
        self._slots.release()
        pause = 0.01
        while not _is_content(told, chance):
            if time.monotonic() > give_up_at:
                self.unended.append(params["arguments"]["ref"])
                break
            await asyncio.sleep(pause * chance.random())
            pause, patience = min(2 * pause, 1), min(2 * patience, 8)
            told = await self._ask(params, chance, patience)
        self.unfinished -= 1

    async def _ask(self, params, chance, patience):
        """None if no outcome was heard."""
        if not (nodes := self._fleet.up()):
            return None
        wire, asked_at = chance.choice(chance.choice(nodes).wires), time.time()
        try:
            async with asyncio.timeout(patience):
                response = await wire.request("tools/call", params)
        except (ConnectionError, TimeoutError) as fault:
            self.heard["timeout" if isinstance(fault, TimeoutError) else "broken wire"] += 1
            return None
        if "error" in response:
            self.heard["JSON-RPC error"] += 1
            self.errors[response["error"]["message"]] += 1
            return None
        result, ref = response["result"], params["arguments"]["ref"]
        tag, text = result["_meta"]["onceward/operation"], result["content"][0]["text"]
        serial = text if text.startswith("serial-") else None
        told = Told(ref, tag["id"], asked_at, tag["state"], tag.get("code"), serial)
        self.told.append(told)
        self.heard[told.code or told.state] += 1
        self.ways[wire.name] += 1
        return told


def _compose(number, chance):
    def delay():
        # A dead gateway's server has one second more, in which a slow write can still land.
        return chance.uniform(0.3, 0.9) if chance.random() < 0.02 else chance.uniform(0, 0.01)

    ref = f"w{number}"
    arguments = {"ref": ref, "before": delay(), "after": delay(), "fails": chance.random() < 0.02}
    meta = {"onceward/key": ref}
    if chance.random() < 0.15:
        # The names move on, because an unknown write keeps its locks until someone settles it.
        accounts = chance.sample(range(6), chance.randint(1, 2))
        meta["onceward/locks"] = [f"account:{number // 100}:{account}" for account in accounts]
    return {"name": TOOLS[number % 2], "arguments": arguments, "_meta": meta}


def _is_content(told, chance):
    """Some ask again although they know, and some let an abort stand."""
    if told is None:
        return False
    if told.code == "RESOURCE_IN_DOUBT":
        return chance.random() < 0.4
    odds = {"succeeded": 0.95, "failed": 0.5, "unknown": 0.4, "aborted": 0.1}
    return chance.random() < odds.get(told.state, 0)
