"""Programs that ask again, on any node, until they know how each write ended."""

import asyncio
import collections
import random
import sys
import time
from typing import NamedTuple

from chaos import evidence
from chaos.evidence import Told, Write
from chaos.wires import Http

AT_ONCE = 48  # First tries in flight. Retries go on beside them.
FAULTS_PASS_WITHIN = 60
TOOLS = ["pay", "send"]  # Only `pay` has a reconcile rule.
PREFIXES = ["", "", "", "", "old__", "new__"]  # The stdio server, and the HTTP one in each era.
OUTCOMES = None, "OUTCOME_UNKNOWN", "RESOURCE_IN_DOUBT", "BUDGET_EXCEEDED"


class Habits(NamedTuple):
    keyless: float = 0.15  # The share of writes.
    slow: float = 0.02  # The odds of a long delay before the effect, and again after it.
    most_open: int = 100_000  # Writes that have yet to end. No more are begun beyond this.


class Callers:
    def __init__(self, fleet, tasks, seed, habits, bound):
        """`bound` is the seconds that an outcome may take, once the faults have stopped."""
        self._bound = bound
        self._fleet, self._tasks, self._seed, self._habits = fleet, tasks, seed, habits
        self._slots = asyncio.Semaphore(AT_ONCE)
        self._open = asyncio.Semaphore(habits.most_open)
        self._unfinished = {}  # The task of each caller who is still asking, by its write's ref.
        self._keyed = []  # The parameters of every write that has a key.
        self._locks_in_doubt = set()
        self.begun = self.keys_asked_for = 0
        self.writes, self.told, self.last_told, self.unended = {}, [], [], []
        self.errors, self.heard, self.ways = (collections.Counter() for _ in range(3))
        self.longest_wait = 0, None  # The seconds that a caller went without an outcome, and who.

    async def begin_up_to(self, count):
        while self.begun < count:
            await self._await_room()
            await self._slots.acquire()
            chance = random.Random(f"{self._seed} {self.begun}")
            params = _compose(self.begun, chance, self._habits)
            ref, locks = _ref(params), params["_meta"].get("onceward/locks", ())
            self.writes[ref] = Write(_has_key(params), frozenset(locks), account=_account(params))
            if _has_key(params):
                self._keyed.append(params)
            self._unfinished[ref] = self._tasks.create_task(self._write(params, chance))
            self.begun += 1

    async def _await_room(self):
        """No new fault strikes meanwhile, so a gateway that ends no write would stall the run."""
        seconds = FAULTS_PASS_WITHIN + self._bound
        try:
            await asyncio.wait_for(self._open.acquire(), seconds)
        except TimeoutError:
            self.unended.append(f"none of {len(self._unfinished)} open writes ended in {seconds} s")
            self._open = asyncio.Semaphore(sys.maxsize)

    async def finish(self):
        """Once the faults have stopped, every caller must be content within the bound."""
        if self._unfinished:
            await asyncio.wait(self._unfinished.values(), timeout=self._bound)
        for ref, task in self._unfinished.items():
            task.cancel()
            self.unended.append(f"{ref} was still open {self._bound} s after the last fault")

    async def ask_for_every_key(self):
        """Each must get an outcome within the bound, whatever its caller heard before."""
        chance, keyed = random.Random(self._seed), iter(self._keyed)
        wires = [wire for node in self._fleet.up() for wire in node.wires]
        failures = []

        async def ask_in_turn():
            # The first failure decides the run, and each further one would cost a whole bound.
            while not failures and (params := next(keyed, None)):
                self.keys_asked_for += 1
                if failure := await self._demand_outcome(params, chance.choice(wires)):
                    failures.append(failure)

        await asyncio.gather(*(ask_in_turn() for _ in range(AT_ONCE)))
        self.unended = failures + self.unended

    async def _demand_outcome(self, params, wire):
        """Says what went wrong, if anything. It keeps to one node, so no other can cover for it."""
        end, told = time.monotonic() + self._bound, None
        while (left := end - time.monotonic()) > 0:
            told = await self._ask(params, wire, left) or told
            if told and self._is_final(params, told):
                self.last_told.append(told)
                return None
            await asyncio.sleep(0.1)
        heard = f"only {told.code}" if told else "no answer"
        return f"the key {_ref(params)} got {heard} in {self._bound} s, over {wire.name}"

    def _is_final(self, params, told):
        if told.code == "OUTCOME_UNKNOWN":  # A reconcile rule must settle it.
            return told.state == "unknown" and params["name"].endswith("send")
        if told.code == "RESOURCE_IN_DOUBT":
            locks = self.writes[told.ref].locks
            if not locks & self._locks_in_doubt:
                for ref in evidence.read_refs_in_doubt(self._fleet.ledger):
                    self._locks_in_doubt |= self.writes[ref].locks
            return bool(locks & self._locks_in_doubt)
        is_answered = told.code is None and told.state in evidence.ANSWERED
        return is_answered or told.code == "BUDGET_EXCEEDED"

    async def _write(self, params, chance):
        if _has_key(params):
            is_content, patience = _is_content, 0.05 if chance.random() < 0.05 else 1
        else:  # The guard cannot see a timeout that crosses the answer.
            is_content, patience = _is_content_without_key, None
        pause, waiting_since = 0.01, time.monotonic()
        asking = self._tasks.create_task(self._ask_anywhere(params, chance, patience))
        await asyncio.wait([asking], timeout=1)  # Or one frozen node would soon hold every slot.
        self._slots.release()
        told = await asking
        while True:
            wait = time.monotonic() - waiting_since
            self.longest_wait = max(self.longest_wait, (wait, _ref(params)))
            if told and told.code in OUTCOMES:
                waiting_since = time.monotonic()
            if told and is_content(told, chance):
                break
            await asyncio.sleep(pause * chance.random())
            pause, patience = min(2 * pause, 1), patience and min(2 * patience, 8)
            told = await self._ask_anywhere(params, chance, patience)
        del self._unfinished[_ref(params)]
        self._open.release()

    async def _ask_anywhere(self, params, chance, patience):
        if not (places := self._fleet.ways_in()):
            return None
        return await self._ask(params, chance.choice(chance.choice(places)), patience)

    async def _ask(self, params, wire, patience):
        """None if no outcome was heard."""
        ref, asked_at = _ref(params), time.time()
        try:
            async with asyncio.timeout(patience):
                response = await wire.request("tools/call", params, may_be_cut=_has_key(params))
        except TimeoutError:
            self.heard["timeout"] += 1
            return None
        except ConnectionError:
            self.heard["broken wire" + ("" if _has_key(params) else " without a key")] += 1
            if isinstance(wire, Http):
                self.writes[ref] = self.writes[ref]._replace(http_broke_at=time.time())
            return None
        if "error" in response:
            self.heard["JSON-RPC error"] += 1
            self.errors[response["error"]["message"]] += 1
            return None
        result = response["result"]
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
    name = chance.choice(PREFIXES) + TOOLS[number % 2]
    arguments |= {"account": number // 40, "cost": int("onceward/key" in meta)}
    return {"name": name, "arguments": arguments, "_meta": meta}


def _account(params):
    """Some of the keyed calls to the stdio server's `send` find the budget spent."""
    arguments = params["arguments"]
    return arguments["account"] if params["name"] == "send" and arguments["cost"] else None


def _ref(params):
    return params["arguments"]["ref"]


def _has_key(params):
    return "onceward/key" in params["_meta"]


def _is_content_without_key(told, chance):
    """Asking again after an answer would be a new write. After anything else it is a retry."""
    if told.state in evidence.ANSWERED:
        return True
    return told.code in ("OUTCOME_UNKNOWN", "RESOURCE_IN_DOUBT") and chance.random() < 0.4


def _is_content(told, chance):
    """Some ask again although they know, and some let an abort stand."""
    if told.code in ("RESOURCE_IN_DOUBT", "BUDGET_EXCEEDED"):
        return chance.random() < 0.4
    if told.code == "LEDGER_UNAVAILABLE":
        return chance.random() < 0.1
    odds = {"succeeded": 0.95, "failed": 0.5, "unknown": 0.4, "aborted": 0.1}
    return chance.random() < odds.get(told.state, 0)
