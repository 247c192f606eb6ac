"""Replicas on one PostgreSQL database: its faults, its leases, and what they share."""

import asyncio
import contextlib
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import postgres
import pytest
from planning import plan, report, step
from rig import OLD, RECONCILE, code, operation, until, words

from onceward.core.operation import Effect, Operation, State
from onceward.ledger import LedgerError, nodes, open_ledger, signals
from onceward.ledger.operations import records
from onceward.ledger.postgres.migration import WRITE_LOCK
from onceward.library.client import error_kind
from onceward.library.errors import OutcomeUnknown

pytestmark = pytest.mark.postgres


def with_ledgers(url, count, use):
    async def main():
        ledgers = await asyncio.gather(*(open_ledger(url) for _ in range(count)))
        try:
            async with asyncio.timeout(60):
                return await use(*ledgers)
        finally:
            await asyncio.gather(*(ledger.aclose() for ledger in ledgers))

    return asyncio.run(main())


async def secrets(*ledgers):
    return {ledger.database.secret for ledger in ledgers}


async def join(ledger):
    ledger.database.hold(ledger.node)
    ledger.enrol(nodes.register, "test", "{}")
    await ledger.commit(lambda _: None)


def in_state(rig, state):
    return postgres.query(rig.url, "SELECT id FROM onceward.operations WHERE state = %s", state)


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


def test_replicas_that_start_together_make_one_ledger(database):
    assert len(with_ledgers(database, 8, secrets)) == 1


def test_another_programs_tables_are_left_alone(database):
    postgres.query(database, "CREATE TABLE public.operations (theirs int)")
    postgres.query(database, "CREATE SCHEMA onceward CREATE TABLE photos (name text)")
    with pytest.raises(LedgerError, match="other program"):
        with_ledgers(database, 1, secrets)
    postgres.query(database, "DROP TABLE onceward.photos")
    with_ledgers(database, 1, secrets)
    assert postgres.query(database, "SELECT theirs FROM public.operations") == []


def test_a_database_that_does_not_sync_its_commits_is_warned_of(database, caplog):
    with_ledgers(database, 1, secrets)
    assert not caplog.text
    with_ledgers(f"{database}?options=-csynchronous_commit%3Doff", 1, secrets)
    assert "synchronous_commit off" in caplog.text


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://postgres:hunter2@{place}/absent", "does not exist"),
        ("postgres://nobody@{place}/postgres?password=hunter2", "does not exist"),
        ("postgresql://postgres:hunter2%zz@{place}/postgres", "not valid"),
        ("postgresql://postgres:a@hunter2@{place}/postgres", "not valid"),
        ("postgresql://postgres:hunter2/a@{place}/postgres", "not valid"),
        ("postgresql://postgres:hunter2@{place}/postgres?colour=red", "not valid"),
        ("postgresql://postgres:hunter2@{place}/postgres?sslmode=sometimes", "sslmode"),
        ("postgresql+psycopg://postgres:hunter2@{place}/postgres", "postgresql:// URL"),
    ],
)
def test_an_error_names_its_cause_and_never_the_password(cluster, url, cause):
    with pytest.raises(LedgerError, match=cause) as raised:
        with_ledgers(url.format(place=f"127.0.0.1:{cluster.port}"), 1, secrets)
    assert "hunter2" not in str(raised.value) and "\n" not in str(raised.value)


def test_a_missing_extra_is_named(database, monkeypatch):
    monkeypatch.setitem(sys.modules, "onceward.ledger.postgres", None)
    with pytest.raises(LedgerError, match="the extra `postgres`"):
        with_ledgers(database, 1, secrets)


def test_a_waiter_is_woken_without_polling(database, monkeypatch):
    monkeypatch.setattr(signals, "IDLE_POLL", 3600)
    monkeypatch.setattr(signals, "EAGER_POLL", 3600)

    async def use(one, two):
        await join(one)
        while not one.database.notifies:
            await asyncio.sleep(0.01)
        await one.signals.start()
        woken = asyncio.Queue()
        with one.signals.awaiting(["topic"], lambda: woken.put_nowait("woken")):
            heard = []
            for _ in range(3):
                await two.commit(lambda tx: tx.signal("topic"))
                heard.append(await woken.get())
        return heard

    assert with_ledgers(database, 2, use) == ["woken"] * 3


@pytest.mark.parametrize("is_halfway", [False, True], ids=["idle", "halfway-through-sending"])
def test_a_node_that_stalls_with_the_write_lock_loses_it(database, is_halfway):
    def stall(tx):
        tx.rows("INSERT INTO secrets VALUES ('stalled', '') RETURNING 1")
        if is_halfway:  # More than libpq holds back, but no end to the pipeline.
            wire.send_query_params(b"SELECT length($1)", [b"x" * 70_000])
            wire.flush()
        with ThreadPoolExecutor() as thread:  # This blocks its loop, as a freeze would.
            others.append(thread.submit(until, another_writes, 30).result())
        raise RuntimeError("thawed")

    def another_writes():
        with contextlib.suppress(LedgerError):
            return with_ledgers(database, 1, lambda ledger: ledger.commit(names))

    def names(tx):
        return tx.column("SELECT name FROM secrets")

    async def use(ledger):
        nonlocal wire
        await ledger.commit(names)
        wire = ledger.database._writers.idle[0].connection.pgconn
        with pytest.raises(RuntimeError):
            await ledger.commit(stall)
        return await ledger.commit(names)

    wire, others = None, []
    assert with_ledgers(database, 1, use) == ["digest"] and others == [["digest"]]


def test_a_write_that_was_taken_over_is_not_sent_even_under_a_new_lease(database):
    def running(ledger, name):
        texts = [
            "principal",
            "server",
            "server_fingerprint",
            "tool",
            "digest",
            "dedup_key",
            "id",
            "fencing_token",
        ]
        return Operation(
            **dict.fromkeys(texts, name),
            **dict.fromkeys(["key", "key_argument", "definition", "source"]),
            **dict.fromkeys(["created_at", "updated_at", "keep_for"], ledger.world.now()),
            **{"redacted": False, "effect": Effect.WRITE, "locks": (), "after": ()},
            **{"deadline_at": 0, "state": State.RUNNING, "owner": ledger.node},
        )

    async def use(one, two):
        one.database.lease_time = 3600
        await join(one)
        await one.commit(records.insert, running(one, "a"))
        recorded_at = one.world.monotonic()
        await nodes.reap(two)
        assert one.database.has_held(recorded_at)
        while one.node in await two.read(nodes.everyone):
            postgres.query(database, "UPDATE onceward.leases SET duration = '0s'")
            await nodes.reap(two)
        assert await one.commit(nodes.everyone) == [one.node]
        assert one.database.has_held(one.world.monotonic())
        return one.database.has_held(recorded_at), (await two.read(records.get, "a")).state

    assert with_ledgers(database, 2, use) == (False, State.UNKNOWN)


def test_a_node_whose_connection_ended_is_absent_at_once_but_keeps_its_lease(database):
    async def use(one, two):
        def look(tx):
            return tx.is_present(one.node), tx.is_alive(one.node)

        one.database.lease_time = 3600
        await join(one)
        while await two.read(look) != (True, True):
            await asyncio.sleep(0.01)
        one.database._keeper.cancel()
        while (seen := await two.read(look)) == (True, True):
            await asyncio.sleep(0.01)
        return seen

    assert with_ledgers(database, 2, use) == (False, True)


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, rig, cluster):
    with contextlib.ExitStack() as stack:
        if request.param == "pgbouncer":
            rig.ledger = stack.enter_context(cluster.pooled(rig.url))
        yield


def test_keys_locks_and_sessions_hold_across_replicas(rig, route):
    rig.configure('[servers.bank.tools.edit]\nlocks = ["file"]', top='lease = "15s"')
    one = rig.http(OLD)
    replicas, refs = [one, rig.http(OLD, one.session)], list("abcdefgh")
    calls = [(r, ref, r.start("pay", {"ref": ref}, key=ref)) for ref in refs for r in replicas]
    assert all(words(replica.finish(call)) == f"paid {ref}" for replica, ref, call in calls)
    assert sorted(rig.effects()) == refs

    edits = []
    for replica, ref in zip(replicas * 4, refs, strict=True):
        edits.append((replica, replica.start("edit", {"ref": ref, "gate": "go"})))
        until(lambda: len(in_state(rig, "queued") + in_state(rig, "running")) == len(edits))
    assert len(in_state(rig, "running")) == 1
    rig.mark("go")
    assert {code(replica.finish(call)) for replica, call in edits} == {None}
    assert [event["ref"] for event in rig.events("start")] == refs


def test_while_the_database_is_down_nothing_is_sent_and_nothing_is_lost(rig, cluster):
    rig.configure(top='lease = "15s"')
    rig.ledger = rig.url.replace("postgres@", "postgres:hunter2@")
    client = rig.stdio()
    in_hand = client.start("pay", {"ref": "before", "gate": "go"}, key="k")
    until(rig.effects)
    cluster.stop("immediate")
    rig.mark("go")
    refused = client.call("pay", {"ref": "during"})
    assert (code(refused), operation(refused)["state"]) == ("LEDGER_UNAVAILABLE", "aborted")
    retry = client.call("pay", {"ref": "before", "gate": "go"}, key="k")
    assert (code(retry), operation(retry)["state"]) == ("LEDGER_UNAVAILABLE", "unknown")
    assert "An earlier call with this key may have run" in words(retry)
    assert error_kind(code(retry), operation(retry)["state"]) is OutcomeUnknown  # In the library.
    assert words(client.call("echo", {"text": "reads go on"})) == "reads go on"
    until(lambda: rig.events("done"))
    assert client.box(in_hand).empty()
    cluster.start()
    assert words(client.finish(in_hand)) == "paid before"
    assert words(client.call("pay", {"ref": "after"})) == "paid after"
    assert rig.effects() == ["before", "after"]
    assert rig.stderr().count("Trying again until it works") == 1  # A refusal leaves no work.
    assert "hunter2" not in rig.stderr() + words(refused)


def test_a_locked_ledger_refuses_writes_unsent(rig):
    rig.configure(top='lease = "15s"')
    client = rig.stdio()
    client.call("pay", {"ref": "before"})
    with postgres.connect(rig.url) as other:
        other.execute("SELECT pg_advisory_lock(%s)", [WRITE_LOCK])
        assert code(client.call("pay", {"ref": "during"})) == "LEDGER_UNAVAILABLE"
    client.call("pay", {"ref": "after"})
    assert rig.effects() == ["before", "after"]


def test_a_frozen_replica_is_not_repeated_and_its_late_answer_counts(rig):
    one, two, arguments = rig.stdio(), rig.stdio(), {"ref": "a", "gate": "go"}
    first = one.start("pay", arguments, key="k")
    until(rig.effects)
    with frozen(one.process):
        assert code(two.call("pay", arguments, key="k")) == "OUTCOME_UNKNOWN"
        rig.mark("go")
    one.finish(first)
    until(lambda: in_state(rig, "succeeded"))
    assert words(two.call("pay", arguments, key="k")) == "paid a"
    assert words(one.call("pay", {"ref": "b"})) == "paid b"
    assert rig.effects() == ["a", "b"]


@pytest.mark.parametrize(
    ("settle", "state", "effects"), [("", "unknown", []), ('settle = "1s"', "succeeded", ["a"])]
)
def test_after_a_lapsed_lease_not_found_is_believed_only_with_settle(rig, settle, state, effects):
    rig.configure(RECONCILE + settle)
    one, arguments = rig.stdio(), {"ref": "a", "before_gate": "go"}
    one.start("pay", arguments, key="k")
    until(rig.calls)
    one.kill()
    until(lambda: not rig.servers_alive())
    rig.mark("go")
    assert operation(rig.stdio().call("pay", arguments, key="k"))["state"] == state
    assert rig.events("receipt") and rig.effects() == effects


def test_a_replica_that_thaws_starts_no_step_of_a_plan_that_was_cancelled_meanwhile(rig):
    process = rig.spawn(*plan(rig, step("a", gate="go"), step("b")))
    until(rig.effects)
    with frozen(process):
        rig.mark("go")
        (lost,) = in_state(rig, "running")[0]
        rig.reaches("unknown")
        assert rig.cli("resolve", lost, "--done").returncode == 0
        rig.cli("plan", "cancel", "run-1")
        assert report(rig)["state"] == "cancelled"
    process.wait(30)
    assert rig.effects() == ["a"]
