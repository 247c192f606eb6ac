"""Programs that ask again, on any node, until they know how each write ended."""

import asyncio
import collections
import random
import time
from typing import NamedTuple

from chaos.evidence import Told

AT_ONCE = 48  # First tries in flight. Retries go on beside them.
GIVE_UP_AFTER = 60
TOOLS = ["pay", "send"]  # Only `pay` has a reconcile rule.


class Habits(NamedTuple):
    keyless: float = 0  # The share of writes. A kill can defeat the guard that these rely on.
    slow: float = 0.02  # The odds of a long delay before the effect, and again after it.
    most_open: int = 100_000  # Writes that have yet to end. No more are begun beyond this.


class Callers:
    def __init__(self, fleet, tasks, seed, habits):
        self._fleet, self._tasks, self._seed, self._habits = fleet, tasks, seed, habits
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._open = asyncio.Semaphore(habits.most_open)
        self.begun = self.unfinished = 0
        self.told, self.unended, self.errors = [], [], collections.Counter()
        self.heard, self.ways = collections.Counter(), collections.Counter()

    async def begin_up_to(self, count):
        while self.begun < count:
            await self._open.acquire()
            await self._slots.acquire()
            self._tasks.create_task(self._write(self.begun))
            self.begun += 1
            self.unfinished += 1

    async def _write(self, number):
        chance = random.Random(f"{self._seed} {number}")
        params = _compose(number, chance, self._habits)
        give_up_at = time.monotonic() + GIVE_UP_AFTER
        if _has_key(params):
            is_content, patience = _is_content, 0.05 if chance.random() < 0.05 else 1
        else:  # The guard cannot see a timeout that crosses the answer inside a proxy.
            is_content, patience = _may_have_run, GIVE_UP_AFTER
        told = await self._ask(params, chance, patience)
        self._slots.release()
        pause, knows = 0.01, False
        while not is_content(told, chance):
            knows = knows or _is_outcome(told)
            if time.monotonic() > give_up_at:
                if not knows:  # Otherwise it had ended, and was only being asked for again.
                    self.unended.append(f"{params['arguments']['ref']}, last told {told}")
                break
            await asyncio.sleep(pause * chance.random())
            pause, patience = min(2 * pause, 1), max(patience, min(2 * patience, 8))
            told = await self._ask(params, chance, patience)
        self.unfinished -= 1
        self._open.release()

    async def _ask(self, params, chance, patience):
        """None if no outcome was heard."""
        if not (places := self._fleet.ways_in()):
            return None
        wire, asked_at = chance.choice(chance.choice(places)), time.time()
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
        tag, text = result["_meta"]["onceward/operation"], result["content"][-1]["text"]
        serial = text if text.startswith("serial-") else None
        told = Told(ref, tag["id"], asked_at, tag["state"], tag.get("code"), serial)
        self.told.append(told)
        self.heard[told.code or told.state] += 1
        self.ways[wire.name + ("" if _has_key(params) else " without a key")] += 1
        return told


def _compose(number, chance, habits):
    def delay():
        # A dead gateway's server has one second more, in which a slow write can still land.
        is_slow = chance.random() < habits.slow
        return chance.uniform(0.3, 0.9) if is_slow else chance.uniform(0, 0.01)

    ref = f"w{number}"
    arguments = {"ref": ref, "before": delay(), "after": delay(), "fails": chance.random() < 0.02}
    meta = {} if chance.random() < habits.keyless else {"onceward/key": ref}
    if chance.random() < 0.15:
        # The names move on, because an unknown write keeps its locks until someone settles it.
        accounts = chance.sample(range(6), chance.randint(1, 2))
        meta["onceward/locks"] = [f"account:{number // 100}:{account}" for account in accounts]
    return {"name": TOOLS[number % 2], "arguments": arguments, "_meta": meta}


def _has_key(params):
    return "onceward/key" in params["_meta"]


def _is_outcome(told):
    return told is not None and told.code in (None, "OUTCOME_UNKNOWN")


def _may_have_run(told, chance):
    """Without a key, asking again after an answer would be a new write."""
    return told is not None and told.state != "aborted"


def _is_content(told, chance):
    """Some ask again although they know, and some let an abort stand."""
    if told is None:
        return False
    if told.code == "RESOURCE_IN_DOUBT":
        return chance.random() < 0.4
    if told.code == "LEDGER_UNAVAILABLE":
        return chance.random() < 0.1
    odds = {"succeeded": 0.95, "failed": 0.5, "unknown": 0.4, "aborted": 0.1}
    return chance.random() < odds.get(told.state, 0)
