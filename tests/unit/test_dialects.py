"""The same changes and queries give the same results on SQLite and on PostgreSQL.

The changes come in batches that crowd on a few keys, so that they depend on each other.
"""

import asyncio
import contextlib
import random
from functools import partial

import pytest
from msgspec import structs

from onceward.core.agent_run import AgentRun, AgentState, Due, ToolCall, Turn
from onceward.core.callers import Caller
from onceward.core.operation import (
    AttemptResult,
    Delivery,
    Effect,
    Lock,
    Moment,
    Operation,
    Pause,
    State,
    Transition,
    apply,
)
from onceward.ledger import nodes, open_ledger, retention
from onceward.ledger.operations import admission, delivery, locks, questions, records, transitions
from onceward.ledger.postgres import session
from onceward.ledger.reports import attention, overview, reports
from onceward.ledger.runs import agent_runs, plan_locks, plan_runs
from onceward.ledger.streams import sessions, streams

SEND = Transition(State.RUNNING, "Sent", process="server")
ANSWER = Transition(State.SUCCEEDED, "Answered", attempt=AttemptResult.ANSWERED)
LOSE = Transition(State.UNKNOWN, "Lost", attempt=AttemptResult.MAYBE_SENT)
ASK = Transition(State.WAITING, "Asked", pause=Pause.ROUND)
LOCK = Lock("lock", "a file", declared=True)
BOUNDS = streams.Bounds(3, 100)


def name(number):
    return f"{number:036x}"


def apply_for(number, key=None, dedup_key="like", first=SEND, **more):
    operation = Operation(
        **dict.fromkeys(["principal", "server", "server_fingerprint", "tool", "digest"], "x"),
        **dict.fromkeys(["key_argument", "definition", "source"]),
        **dict.fromkeys(["created_at", "updated_at", "keep_for", "deadline_at"], number / 7),
        **{"id": name(number), "key": key, "dedup_key": dedup_key, "redacted": False},
        **{"effect": Effect.WRITE, "locks": (), "after": (), "state": State.QUEUED},
        **{
            "owner": "node",
            "fencing_token": "x",
            "delivery_node": "node",
            "delivery": Delivery.AWAITED,
        },
    )
    return admission.AdmitRequest(structs.replace(operation, **more), b'{"a":1}', 60, True, first)


def answer_for(request, transition=ANSWER, body=b"{}"):
    """With the operation as its owner saw it, if it was sent at once."""
    known = apply(request.operation, request.first, Moment(1, "boot", 1))
    return transitions.record_answer, known.id, "x", transition, "result", body, known


def play(location, batches):
    async def main():
        async with contextlib.aclosing(await open_ledger(location)) as ledger:
            ledger.node, results = "node", []
            for now, batch in enumerate(batches, 100):
                ledger.now = partial(Moment, now + 0.1, "boot", now)
                results += await asyncio.gather(*(ledger.commit(*change) for change in batch))
            return results

    return asyncio.run(main())


def assert_alike(tmp_path, database, batches):
    changes = [change for batch in batches for change in batch]
    results = play(str(tmp_path / "ledger.db"), batches), play(database, batches)
    for change, on_sqlite, on_postgres in zip(changes, *results, strict=True):
        assert on_postgres == on_sqlite, change


def random_change(dice, number):
    recent, key = name(number - dice.randrange(1, 25)), f"k\0{number // 30}{dice.randrange(3)}"
    dedup_key, stream = f"like{number // 30}{dice.randrange(2)}", f"s{number // 15}"
    return dice.choice(
        [
            (admission.admit, apply_for(number, key, dedup_key)),
            (admission.admit, apply_for(number, None, dedup_key)),
            (admission.admit, apply_for(number, None, dedup_key, locks=(LOCK,))),
            (admission.note, apply_for(number, effect=Effect.READ, delivery=Delivery.DONE)),
            (transitions.advance, recent, "x", Transition(State.ABORTED, "Refused")),
            (transitions.advance, recent, "x", LOSE),
            (answer_if_sent, recent),
            (answer_if_sent, recent),
            (dice.choice([delivery.delivered, delivery.missed]), recent),
            (dice.choice([delivery.crossed, claim_if_known, transitions.make_task]), recent),
            (transitions.checkpoint, recent, "x", "{}", str(number)),
            (streams.create, stream, "session", None, None),
            (streams.append, stream, [(dice.choice(list(streams.Kind)), b"event")], BOUNDS),
        ]
    )


def claim_if_known(tx, operation_id):
    if operation := records.get(tx, operation_id):
        delivery.claim(tx, operation)


def answer_if_sent(tx, operation_id):
    operation = records.get(tx, operation_id)
    is_sent = operation and operation.attempts and operation.state is not State.QUEUED
    return is_sent and transitions.record_answer(
        tx, operation_id, "x", ANSWER, "result", b"{}", None
    )


@pytest.mark.parametrize("seed", range(3))
def test_crowded_batches(tmp_path, database, seed):
    dice = random.Random(seed)
    changes = [random_change(dice, number) for number in range(25, 825)]
    batches = [changes[start : start + 20] for start in range(0, len(changes), 20)]
    looks = [(records.select, "TRUE ORDER BY position"), (reports.page, reports.Wanted(), 0, 10**6)]
    assert_alike(tmp_path, database, [*batches, looks])


def test_a_batch_of_writes_takes_two_round_trips(database, monkeypatch):
    exchange, trips = session.Session.exchange, []

    async def counted(self, statements):
        trips.append(len(statements))
        return await exchange(self, statements)

    def count(_):
        return len(trips)

    monkeypatch.setattr(session.Session, "exchange", counted)
    admit = [(admission.admit, apply_for(n, str(n) if n % 2 else None, str(n))) for n in range(64)]
    answer = [answer_for(request) for _, request in admit]
    deliver = [(delivery.delivered, name(n)) for n in range(32)]
    results = play(
        database, [[(count,)], admit[:32], answer[:32], deliver + admit[32:], [(count,)]]
    )
    assert results[-1] - results[0] == 2 * 4


def test_every_other_query(tmp_path, database):
    one, two, three = map(name, (1, 2, 3))
    queued = apply_for(3, "c", locks=(LOCK,), after=("a",))
    plan = plan_runs.PlanRun(
        **dict.fromkeys(["principal", "name", "digest", "inputs", "plan"], "x"),
        **dict.fromkeys(["created_at", "updated_at", "keep_for"], 1.0),
        **{"id": "abcdef", "key": None, "is_whole": True, "is_amendable": True},
        **{"locks": (Lock("other", "other", True),), "tools": {}},
    )
    agent = AgentRun("abc", "x", "key", "goal", 1.0, 1.0, AgentState.IDLE, 1.0)
    turn = Turn("text", (ToolCall("id", "tool", "{}"),), 5)
    changes = [
        (nodes.register, "role", "{}"),
        (nodes.report, '{"bank":"up"}'),
        (admission.admit, apply_for(1, "a", locks=(LOCK,))),
        (admission.admit, apply_for(2, "b", is_task=True)),
        (admission.admit, queued),
        (reports.waits_for, queued.operation),
        (locks.was_overtaken, apply_for(1, locks=(LOCK,)).operation),
        (questions.ask, two, "x", ASK, "token", b'{"inputRequests":{"q":{}}}', "state"),
        (questions.by_server_state, "like", None, "state"),
        (questions.by_server_state, "like", "b", None),
        (questions.respond, "token", {"q": 1}, False),
        (questions.latest, two),
        (transitions.advance, one, "x", LOSE),
        (plan_locks.fenced_by, [LOCK]),
        (nodes.unknown, "x"),
        (nodes.write_behind_reads,),
        (plan_runs.create, plan),
        (plan_runs.take, plan.id),
        (plan_locks.acquire, plan),
        (plan_runs.note_start, plan, "s"),
        (admission.admit, apply_for(4, plan_runs.step_key(plan.id, "s"), parent=plan.id)),
        (plan_locks.cycle_through, plan.id),
        *[(plan_runs.pause, plan, "why", one, "s"), (plan_runs.is_held_up, plan.id)],
        *[(plan_runs.decide_undo, plan.id, False), (plan_runs.load, plan.id)],
        *[(plan_runs.find, part, "x") for part in ("abc", "def", "cd", "", "0abcdef")],
        *[(plan_runs.latest, None, 5), (plan_runs.unattended,), (nodes.orphaned_runs,)],
        *[(agent_runs.begin, agent), (agent_runs.claim, "abc", "{}")],
        *[(agent_runs.add_turn, "abc", 1, turn, [1]), (agent_runs.due, "abc")],
        (agent_runs.add_result, "abc", Due(1, 1, "tool", "{}", True, 0), "result", True),
        *[(agent_runs.turns, "abc"), (agent_runs.find, "x", "bc"), (agent_runs.latest, "x", 5)],
        *[(sessions.save, "s", "x", "/", b"{}"), (sessions.update, "s", b"[]")],
        *[(sessions.touch, "s", 500.5), (sessions.load, "s", "x", "/", 0)],
        *[(sessions.post, "s", b"\0mail"), (sessions.mail, "s", 0)],
        *[(streams.create, "t", "s", b"[]", None), (streams.link, "t", two)],
        *[
            (streams.append, "t", [(streams.Kind.MESSAGE, b"m")] * 5, BOUNDS),
            (streams.read, "t", 0),
        ],
        *[(reports.find, "02"), (reports.touched, 0)],
        (reports.start_of_last, reports.Wanted([State.UNKNOWN]), 0, 10, 1),
        *[(reports.bounds, reports.Wanted(**it)) for it in ({"key": "a"}, {"since": 1.0}, {})],
        *[(reports.for_principal, "x", ["x", "y"], 5), (reports.for_principal, "x", [], 5)],
        *[(reports.tasks, Caller("x"), before, 5) for before in (None, three)],
        *[(reports.history, two), (reports.find, two, "x", "bank")],
        *[(reports.all_nodes,), (reports.oldest, State.UNKNOWN, 5), (reports.counts,)],
        (overview.search_step, overview.Search("x", State.UNKNOWN, text='"a"'), 2**53, 5),
        (overview.search_step, overview.Search(effect=Effect.WRITE), 2**53, 2),
        *[
            (overview.excerpts, one, 3),
            (overview.unsettled, "x"),
            (attention.everything, Caller("x")),
        ],
        *[(overview.sample, None), (overview.servers, "x"), (overview.agent_spending, "abc")],
        *[(nodes.take_over, "node", "It stopped"), (nodes.orphans,), (streams.adopt, "t")],
        *[(streams.expire, 1e9, 0), (sessions.expire, "/", 1e9), (streams.get, "t")],
        *[(retention.drop_payloads, 1e9, 0), (retention.forget_keyless, 1e9, 0)],
        *[(retention.forget_old, 1e9, 0), (retention.forget_plan_runs, 1e9, 0)],
        (reports.page, reports.Wanted(), 0, 10),
    ]
    assert_alike(tmp_path, database, [[change] for change in changes])
