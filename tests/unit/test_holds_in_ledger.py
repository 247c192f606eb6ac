"""What the careful guard costs the ledger, and what it makes of a failure that leaves doubt."""

import asyncio
from unittest import mock

import pytest
from msgspec import structs
from test_batch import FAILED, LOCKS, LOSE, SEND, answer, request, with_ledger, write

from onceward.config import Settings
from onceward.config.secrets import credentials_in
from onceward.core.holds import is_nonce
from onceward.core.operation import Code, State, Transition
from onceward.engine.call import outcome_of
from onceward.engine.results import Results
from onceward.ledger.admin import checking, copying
from onceward.ledger.operations import admission, delivery, notices, records, transitions
from onceward.protocol.rawjson import encode, members

IN_DOUBT = structs.replace(FAILED, leaves_doubt=True)
TIMED_OUT = b'{"content":[{"type":"text","text":"The bank timed out"}],"isError":true}'


class PlainCare:
    """For calls with nothing to redact."""

    confirms_repeats, history = False, None

    def mask_arguments(self, arguments):
        return members(arguments)

    def mask_answer(self, text, earlier, arguments):
        return text


def careful(number, **more):
    return structs.replace(request(number, listener="session a", **more), care=PlainCare())


async def admit(ledger, call):
    return (await ledger.commit(admission.admit, call))[1].operation


async def statements_of(ledger, call):
    """How many the whole stay of one write takes."""
    commit, spies = ledger.database.write, []

    def spied(work, *, sync):
        def spying(connection):
            spies.append(spy := mock.Mock(wraps=connection, batch_sql=connection.batch_sql))
            return work(spy)

        return commit(spying, sync=sync)

    with mock.patch.object(ledger.database, "write", spied):
        await write(ledger, call)
        await ledger.commit(lambda _: None)
    return sum(len(spy.method_calls) for spy in spies)


def test_a_caller_with_nothing_unheard_pays_no_extra_statement(location):
    async def use(ledger):
        await write(ledger, request(0))
        lost = await admit(ledger, careful(1))
        lost = await ledger.commit(transitions.advance, lost.id, lost.fencing_token, LOSE)
        await ledger.commit(notices.add_own, lost, "session a")
        await ledger.commit(notices.delivered, lost.id, "session a", 0)
        await admit(ledger, careful(2))  # It still runs, and its caller waits.
        calls = request(3), careful(4), careful(5, tool_use="u", bare_key="b", key="k")
        plain_keyed = await statements_of(ledger, request(6, key="other"))
        return [*[await statements_of(ledger, call) for call in calls], plain_keyed]

    exact, guarded, keyed, plain_keyed = with_ledger(location, use)
    assert guarded == exact > 0 and keyed == plain_keyed


def test_the_work_of_a_hold_does_not_grow_with_the_ledger(tmp_path):
    async def steps_of(ledger, call):
        steps, database = [], ledger.database._writer.db
        database.set_progress_handler(lambda: bool(steps.append(1)), 10)
        assert (await admit(ledger, call)).code is Code.POSSIBLE_REPEAT
        database.set_progress_handler(None)
        return len(steps)

    async def use(ledger):
        await ledger.commit(delivery.missed, (await admit(ledger, careful(0))).id)
        small = await steps_of(ledger, careful(1))
        await asyncio.gather(*(write(ledger, request(number)) for number in range(10, 2000)))
        await ledger.commit(lambda _: None)
        return small, await steps_of(ledger, careful(2))

    small, large = with_ledger(tmp_path / "ledger.db", use)
    assert 0 < large < 1.5 * small


@pytest.mark.parametrize("ending, expected", [(FAILED, None), (IN_DOUBT, Code.POSSIBLE_REPEAT)])
def test_a_failure_that_leaves_doubt_is_unheard_although_delivered(location, ending, expected):
    async def use(ledger):
        sent = await admit(ledger, careful(1, locks=(LOCKS[0],)))
        await ledger.commit(*answer(sent, ending, body=TIMED_OUT))
        await ledger.commit(delivery.delivered, sent.id)
        program = await admit(ledger, request(2, locks=(LOCKS[0],)))
        return program, await admit(ledger, careful(3)), await ledger.read(records.load, sent.id)

    program, next_write, failed = with_ledger(location, use)
    assert program.state is State.RUNNING and next_write.code is expected
    shown = Results(Settings()).render(outcome_of(failed, replayed=False), None)
    assert (b"may have taken effect" in encode(shown.body)) == bool(expected)
    if expected:
        assert "may have taken effect" in next_write.detail and "timed out" in next_write.detail
    with copying.snapshot(location) as ledger:
        assert checking.problems(ledger) == []


def test_a_late_failure_that_leaves_doubt_lifts_the_fence_of_its_unknown(location):
    async def use(ledger):
        sent = await admit(ledger, request(1, locks=(LOCKS[0],)))
        await ledger.commit(transitions.advance, sent.id, sent.fencing_token, LOSE)
        fenced = await admit(ledger, request(2, locks=(LOCKS[0],)))
        failed = await ledger.commit(*answer(sent, IN_DOUBT))
        return fenced, failed, await admit(ledger, request(3, locks=(LOCKS[0],)))

    fenced, failed, later = with_ledger(location, use)
    assert fenced.code is Code.RESOURCE_IN_DOUBT
    assert failed.failed_in_doubt and later.state is SEND.state


def test_only_a_principals_own_writes_to_the_same_tool_hold_a_call(location):
    async def use(ledger):
        await ledger.commit(delivery.missed, (await admit(ledger, careful(1))).id)
        await admit(ledger, careful(2, tool="y", delivery_node="a node that has died"))
        calls = [
            careful(3, principal="ann"),
            careful(4, principal="ann", tool="y"),
            careful(5, server="shop"),
            careful(6, tool="z"),
            careful(7),
            careful(8, tool="y"),
        ]
        found = await asyncio.gather(*(admit(ledger, call) for call in calls))
        return [each.code for each in found]

    assert with_ledger(location, use) == [None] * 4 + [Code.POSSIBLE_REPEAT] * 2


def test_a_refusal_comes_before_a_hold(location):
    async def use(ledger):
        await ledger.commit(delivery.missed, (await admit(ledger, careful(1))).id)
        denied = Transition(State.ABORTED, "No", Code.DENIED)
        return [(await admit(ledger, call)).code for call in (careful(2, first=denied), careful(3))]

    assert with_ledger(location, use) == [Code.DENIED, Code.POSSIBLE_REPEAT]


def test_arguments_that_are_made_up_for_each_try_are_known_by_name():
    made_up = ["idempotency_key", "Idempotency-Key", "clientRequestId", "request_id", "nonce"]
    real = ["id", "key", "request", "pull_request_id", "merge_request_id", "announce", "token"]
    assert [name for name in made_up + real if is_nonce(name)] == made_up


def test_credentials_are_the_variables_that_look_secret():
    secret = {
        "BANK_TOKEN": "staging",
        "GH": "ghp_16C7e42F292c6912E7710c838347Ae178B4a",
        "DATABASE_URL": "postgres://ann:hunter2@db/bank",
    }
    others = {
        "PATH": "/usr/bin",
        "PWD": "/project",
        "SSH_AUTH_SOCK": "/run/agent.77",
        "INVOCATION_ID": "9b1f3c0a52c81d9e0777b0e1aa3f0c1a",
        "PROXY": "http://proxy:3128/",
    }
    assert credentials_in(secret | others) == secret
