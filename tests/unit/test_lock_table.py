"""The real lock table against a simple model, under random cancels, deadlines and deaths.

Like the engine, a waiter here looks at the table only when it is signalled. So a lost signal
leaves it asleep although the model says that its turn has come.
"""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from onceward.core.operation import (
    AttemptResult,
    Code,
    Effect,
    Lock,
    Moment,
    Operation,
    State,
    Transition,
)
from onceward.ledger import nodes, open_ledger
from onceward.ledger.database import Tx
from onceward.ledger.operations import admission, locks, records, transitions

LOCKS = [Lock(name, name, declared=name in "ab") for name in "abcd"]
SEND = Transition(State.RUNNING, "Sent", process="server")
ANSWER = Transition(State.SUCCEEDED, "Answered", attempt=AttemptResult.ANSWERED)
STEPS = 1000


@dataclass(eq=False)
class Call:
    id: str
    node: str
    locks: set[Lock]
    writes: bool
    is_sent: bool = False
    is_signalled: bool = False

    def conflicts_with(self, other):
        return (self.writes or other.writes) and bool(self.locks & other.locks)


class Model:
    """One line in order of arrival. A call may go if nothing before it conflicts with it."""

    def __init__(self):
        self.line, self.in_doubt = [], []

    def verdict(self, call):
        declared = {lock for lock in call.locks if lock.declared}
        if call.writes and any(declared & lost.locks for lost in self.in_doubt):
            return "refused"
        earlier = self.line[: self.line.index(call)]
        return "waits" if any(map(call.conflicts_with, earlier)) else "goes"

    def lose(self, call):
        """It ends with no answer."""
        self.line.remove(call)
        if call.is_sent and call.writes:
            self.in_doubt.append(call)


NOW = Moment(0, "boot", 0)


class Trial:
    def __init__(self, database, seed):
        self.database, self.dice, self.model = database, random.Random(seed), Model()
        self.nodes = ["n0", "n1", "n2"]
        self.outside = []  # Admitted but in no queue yet, as while it waits for a predecessor.
        self.seen = Counter()

    async def commit(self, node, change, *arguments):
        def work(connection):
            tx = Tx(connection, node, NOW)
            return change(tx, *arguments), tx.topics

        result, topics = await self.database.write(work, sync=False)
        for call in self.model.line:
            call.is_signalled |= records.run_topic(call.id) in topics
        return result

    async def read(self, query, *arguments):
        return await self.database.read(
            lambda connection: query(Tx(connection, "", NOW), *arguments)
        )

    async def advance(self, call, change):
        await self.commit(call.node, transitions.advance, call.id, call.id, change)

    def pick(self, calls):
        calls = list(calls)
        return self.dice.choice(calls) if calls else None

    async def arrive(self):
        dice = self.dice
        self.seen["arrived"] += 1
        wanted = dice.sample(LOCKS, dice.choice([1, 1, 2, 3]))
        call = Call(
            f"op{self.seen['arrived']}", dice.choice(self.nodes), {*wanted}, dice.random() < 0.45
        )
        joins = dice.random() < 0.85
        request = admission.AdmitRequest(
            describe(call, wanted), b"{}", 0, joins, SEND if joins else None
        )
        _, stored = await self.commit(call.node, admission.admit, request)
        if not joins:
            return self.outside.append(call)
        self.model.line.append(call)
        verdicts = {State.RUNNING: "goes", State.QUEUED: "waits", State.ABORTED: "refused"}
        return self.follow(call, verdicts[stored.operation.state])

    async def join(self):
        if call := self.pick(self.outside):
            self.outside.remove(call)
            await self.commit(call.node, transitions.join_queues, call.id, call.id)
            self.model.line.append(call)
            call.is_signalled = True  # It looks once without being told to.

    async def wake(self):
        if (call := self.pick(c for c in self.model.line if c.is_signalled)) is None:
            return
        call.is_signalled = False
        if call.is_sent:
            return
        obstacle = await self.read(lambda tx: locks.obstacle(tx, records.get(tx, call.id)))
        verdict = "goes" if obstacle is None else "refused" if obstacle.code else "waits"
        self.seen[f"woke and {verdict}"] += 1
        self.follow(call, verdict)
        if verdict == "goes":
            await self.advance(call, SEND)
        elif verdict == "refused":
            await self.advance(call, Transition(State.ABORTED, obstacle.reason, obstacle.code))

    def follow(self, call, verdict):
        assert verdict == self.model.verdict(call), f"Order: {call}"
        if verdict == "goes":
            running = [other for other in self.model.line if other.is_sent]
            assert not any(map(call.conflicts_with, running)), f"Exclusion: {call}"
            self.seen["shared"] += any(call.locks & other.locks for other in running)
            call.is_sent = True
        elif verdict == "refused":
            self.model.line.remove(call)

    async def answer(self):
        if call := self.pick(c for c in self.model.line if c.is_sent):
            answer = ANSWER, "result", b"{}"
            await self.commit(call.node, transitions.record_answer, call.id, call.id, *answer, None)
            self.model.line.remove(call)

    async def cancel(self):
        if call := self.pick(c for c in self.model.line if not c.is_sent):
            await self.commit("a person", transitions.request_stop, call.id, "a person")
            self.model.lose(call)

    async def pass_deadline(self):
        sent = [call for call in self.model.line if call.is_sent]
        if call := self.pick(self.dice.choice([sent, self.model.line])):
            if call.is_sent and call.writes:
                change = Transition(State.UNKNOWN, "Overdue", attempt=AttemptResult.MAYBE_SENT)
            else:
                change = Transition(State.ABORTED, "Overdue", Code.DEADLINE_EXCEEDED)
            await self.advance(call, change)
            self.model.lose(call)

    async def kill(self):
        dead = self.nodes.pop(self.dice.randrange(len(self.nodes)))
        self.nodes.append(f"{dead}+")
        await self.commit(self.nodes[0], nodes.take_over, dead, "Its node died")
        self.outside = [call for call in self.outside if call.node != dead]
        for call in [call for call in self.model.line if call.node == dead]:
            self.model.lose(call)
            self.seen["died"] += 1

    async def settle(self):
        if call := self.pick(self.model.in_doubt):
            state = self.dice.choice([State.SUCCEEDED, State.ABORTED])
            judged, change = (
                await self.read(records.get, call.id),
                Transition(state, "", cleared=True),
            )
            assert await self.commit("a person", transitions.settle, judged, change, "a person")
            self.model.in_doubt.remove(call)

    async def step(self, action):
        await action()
        for call in self.model.line:
            is_asleep = not call.is_sent and not call.is_signalled
            assert not is_asleep or self.model.verdict(call) == "waits", f"Progress: {call}"

    async def run(self):
        weights = {self.arrive: 30, self.wake: 25, self.answer: 12, self.join: 5, self.cancel: 4}
        weights |= {self.pass_deadline: 8, self.kill: 1, self.settle: 8}
        for action in self.dice.choices(list(weights), list(weights.values()), k=STEPS):
            await self.step(action)
        while self.model.line or self.model.in_doubt or self.outside:
            for action in [self.join, self.wake, self.answer, self.settle]:
                await self.step(action)
        assert await self.read(lambda tx: tx.rows("SELECT * FROM locks")) == []
        assert await self.read(lambda tx: tx.rows("SELECT * FROM fences")) == []


def describe(call, its_locks):
    return Operation(
        id=call.id,
        principal="local",
        server="bank",
        server_fingerprint="bank",
        tool="pay",
        key=None,
        source=None,
        digest=call.id,
        dedup_key=call.id,
        redacted=False,
        created_at=0,
        keep_for=1,
        effect=Effect.WRITE if call.writes else Effect.READ,
        key_argument=None,
        definition=None,
        locks=tuple(its_locks),
        after=(),
        deadline_at=1,
        state=State.QUEUED,
        updated_at=0,
        owner=call.node,
        fencing_token=call.id,
    )


@pytest.mark.parametrize("seed", range(8))
def test_order_exclusion_and_progress_hold(location, seed):
    async def run():
        trial = Trial((await open_ledger(location)).database, seed)
        try:
            await trial.run()
        finally:
            await trial.database.close()
        return trial.seen

    seen = asyncio.run(run())
    assert all(seen[case] for case in ["shared", "died", "woke and goes", "woke and refused"]), seen
