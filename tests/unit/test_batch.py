"""A batch leaves the ledger as its changes would one by one, and a plain write costs little."""

import asyncio
import contextlib
import random
import sys

import pytest
from msgspec import structs

from onceward.core.operation import (
    AttemptResult,
    Delivery,
    Effect,
    Lock,
    Moment,
    Operation,
    State,
    Transition,
    apply,
)
from onceward.core.repeats import Verdict
from onceward.ledger import nodes, open_ledger, retention
from onceward.ledger.admin import checking, copying
from onceward.ledger.operations import admission, batch, delivery, records, transitions
from onceward.ledger.reports import overview, reports

SEND = Transition(State.RUNNING, batch.SENT_AT_ONCE, process="server")
FAILED = Transition(State.FAILED, "It failed", attempt=AttemptResult.ANSWERED)
LOSE = Transition(State.UNKNOWN, "Lost", attempt=AttemptResult.MAYBE_SENT)
LOCKS = [Lock(name, name, declared=name == "a") for name in "abcdefgh"]
NOW = Moment(1000.5, "boot", 10.25)
LARGE = b'{"text":"%s"}' % (b"x" * batch.INLINE_SIZE)


def request(number, arguments=b'{"a":1}', first=SEND, **more):
    operation = Operation(
        **dict.fromkeys(["principal", "server", "server_fingerprint", "tool", "digest"], "x"),
        **dict.fromkeys(["key", "key_argument", "definition", "source"]),
        **{"created_at": NOW.wall, "updated_at": NOW.wall, "keep_for": 60.0, "deadline_at": 2e3},
        **{"id": f"{number:036x}", "dedup_key": f"{number:032x}", "fencing_token": f"t{number}"},
        **{"effect": Effect.WRITE, "locks": (), "after": (), "state": State.QUEUED},
        **{"owner": "node", "delivery_node": "node", "delivery": Delivery.AWAITED},
        redacted=False,
    )
    return admission.AdmitRequest(structs.replace(operation, **more), arguments, 60, True, first)


def answer(known, transition=batch.SUCCEEDED, kind="result", body=b'{"b":2}'):
    return transitions.record_answer, known.id, known.fencing_token, transition, kind, body, known


def with_ledger(location, use):
    async def main():
        async with contextlib.aclosing(await open_ledger(str(location))) as ledger:
            ledger.node, ledger.now = "node", lambda: NOW
            await ledger.commit(nodes.register, "test", "{}")
            return await use(ledger)

    return asyncio.run(main())


async def write(ledger, admitted, body=b'{"b":2}'):
    _, stored = await ledger.commit(admission.admit, admitted, durable=True)
    await ledger.commit_with_retry(*answer(stored.operation, body=body), durable=True)
    ledger.defer(delivery.delivered, stored.operation.id)


def all_that_readers_see(tx):
    found, after = [], 0
    while after < 10**6:
        more, after = reports.page(tx, reports.Wanted(), after, 10**6)
        found += more
    ids = [each.operation.id for each in found]
    return [
        *found,
        *((reports.history(tx, each), overview.excerpts(tx, each, 5)) for each in ids),
        *(records.load(tx, each) for each in ids),
        *overview.sample(tx, None),
        *(overview.search_step(tx, overview.Search(text=t), 10**6, 999) for t in ('"a"', '"b"')),
        tx.rows("SELECT name, operation FROM locks ORDER BY position"),
        tx.rows("SELECT name, operation FROM fences ORDER BY name, operation"),
    ]


def random_admission(dice, number):
    more = {"dedup_key": f"like{number // 40}-{dice.randrange(12)}"}
    if dice.random() < 0.4:
        more["key"] = f'k\0\1"\\u0000é{number // 40}-{dice.randrange(8)}'
        more["principal"] = dice.choice(["x", "x", "y\0"])
    if dice.random() < 0.3:
        more["locks"] = tuple(dice.sample(LOCKS, dice.choice([1, 1, 2])))
    if dice.random() < 0.2:
        more |= {"effect": Effect.READ, "delivery": Delivery.DONE}
    first = dice.choice([*[SEND] * 8, Transition(State.ABORTED, "Refused")])
    return request(number, dice.choice([b'{"a":1}'] * 4 + [LARGE]), first, **more)


async def play(ledger, seed, prepare):
    """Each round has its changes in the order in which a group runs them."""
    dice, running, ended, seen = random.Random(seed), [], [], []
    for start in range(0, 400, 10):
        changes = [(delivery.delivered, each) for each in ended if dice.random() < 0.8]
        changes += [(admission.admit, random_admission(dice, start + n)) for n in range(10)]
        read = request(1000 + start, effect=Effect.READ, delivery=Delivery.DONE)
        changes += [(admission.note, read), answer(apply(read.operation, SEND, NOW))]
        dice.shuffle(running)
        finishing, running = running[3:], running[:3]
        for known in finishing:
            ways = [(), (), (), (FAILED,), (FAILED, "error"), (batch.SUCCEEDED, "result", LARGE)]
            changes += [answer(known, *dice.choice(ways))] * dice.choice([1] * 9 + [2])
        ended = [known.id for known in finishing]
        for known in running:
            changes += dice.choice(
                [
                    *[[]] * 4,
                    [(delivery.missed, known.id)],
                    [(transitions.request_stop, known.id, "ann")],
                    [(transitions.advance, known.id, known.fencing_token, LOSE)] * known.is_write,
                ]
            )
        results = await asyncio.gather(*(ledger.commit(prepare(f), *rest) for f, *rest in changes))
        for (function, *_), result in zip(changes, results, strict=True):
            if function is not admission.note:
                seen.append(result)
            if function is admission.admit and result[0] is Verdict.RUN:
                operation = result[1].operation
                if operation.state is State.RUNNING:
                    running.append(operation)
                elif operation.state is State.QUEUED:
                    await ledger.commit(transitions.request_stop, operation.id, "ann")
    signals = await ledger.read(
        lambda tx: tx.column("SELECT topics FROM signals ORDER BY position")
    )
    seen += [set(topics.split()) for topics in signals] + await ledger.read(all_that_readers_see)
    sql = "SELECT count(sent_at), count(answered_at) FROM operations"
    return seen, await ledger.read(lambda tx: tx.row(sql))


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_does_what_its_changes_would_do_one_by_one(location, tmp_path, seed):
    def alone(function):
        return lambda *arguments: function(*arguments)

    expected, none = with_ledger(tmp_path / "alone.db", lambda ledger: play(ledger, seed, alone))
    seen, in_rows = with_ledger(location, lambda ledger: play(ledger, seed, lambda it: it))
    assert none == (0, 0) and min(in_rows) > 50
    for got, wanted in zip(seen, expected, strict=True):
        assert got == wanted
    with copying.snapshot(location) as ledger:
        assert checking.problems(ledger) == []


def test_of_two_equal_calls_in_one_batch_the_first_runs(location):
    async def use(ledger):
        calls = [request(1, key="k"), request(2, key="k")]
        calls += [request(3, locks=(LOCKS[1],)), request(4, locks=(LOCKS[1],))]
        found = await asyncio.gather(*(ledger.commit(admission.admit, call) for call in calls))
        return [(verdict, int(it.operation.id), it.operation.state) for verdict, it in found]

    assert with_ledger(location, use) == [
        (Verdict.RUN, 1, State.RUNNING),
        (Verdict.JOIN, 1, State.RUNNING),
        (Verdict.RUN, 3, State.RUNNING),
        (Verdict.RUN, 4, State.QUEUED),
    ]


class TooLarge(bytes):
    def __len__(self):
        raise MemoryError


@pytest.mark.parametrize(
    "bad", [request(1), request(2, tool=None), request(2, tool="\ud800"), request(2, TooLarge())]
)
def test_one_bad_call_does_not_fail_its_batch(location, bad):
    async def use(ledger):
        admitting = [ledger.commit(admission.admit, call) for call in (request(1), bad, request(3))]
        results = await asyncio.gather(*admitting, return_exceptions=True)
        stored = await ledger.read(records.select, "TRUE ORDER BY position")
        return [isinstance(each, Exception) for each in results], [int(it.id) for it in stored]

    assert with_ledger(location, use) == ([False, True, False], [1, 3])


def test_dropping_inline_payloads_frees_their_space(location):
    body = b'{"text":"%s"}' % (b"x" * 600)

    async def use(ledger):
        await asyncio.gather(*(write(ledger, request(n, body), body) for n in range(600)))
        full, position = await ledger.database.size(), 0
        while position is not None:
            position = await ledger.commit(retention.drop_payloads, NOW.wall, position)
        stored = await ledger.read(records.load, request(0).operation.id)
        return full - await ledger.database.size(), stored.operation.state, stored.answer

    freed, *kept = with_ledger(location, use)
    assert freed > 0.8 * 600 * 2 * len(body) and kept == [State.SUCCEEDED, None]


def test_a_lone_writes_delivery_shares_the_commit_of_the_next_write(tmp_path, monkeypatch):
    async def use(ledger):
        def counted(work, *, sync):
            commits.append(sync)
            return commit(work, sync=sync)

        commit, commits = ledger.database.write, []
        monkeypatch.setattr(ledger.database, "write", counted)
        for number in range(50):
            await write(ledger, request(number))
        return list(commits)

    assert with_ledger(tmp_path / "ledger.db", use) == [True] * 100


def test_a_write_in_a_batch_costs_three_statements_and_few_calls(tmp_path):
    async def cost(ledger, numbers):
        def profile(frame, event, _):
            module = frame.f_globals["__name__"]
            calls.extend([module] * (event == "call" and module.startswith("onceward.ledger")))

        def trace(cursor, sql, parameters):
            statements.append(sql)
            return True

        calls, statements, requests = [], [], [request(number) for number in numbers]
        ledger.database._writer.db.exec_trace = trace
        sys.setprofile(profile)
        try:
            await asyncio.gather(*(write(ledger, each) for each in requests))
            await ledger.commit(lambda _: None)
        finally:
            sys.setprofile(None)
        return len(calls), len(statements)

    async def use(ledger):
        await cost(ledger, [0])
        few, many = await cost(ledger, range(1, 11)), await cost(ledger, range(11, 121))
        return [round((more - less) / 100) for less, more in zip(few, many, strict=True)]

    calls, statements = with_ledger(tmp_path / "ledger.db", use)
    assert calls <= 5 and statements == 3
