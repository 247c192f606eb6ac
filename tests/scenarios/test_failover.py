"""Replicas through a failover of PostgreSQL: standbys, partitions, and records that are lost."""

import contextlib
import itertools
import json
import time

import postgres
import pytest
from clients import TAKES_TASKS
from rig import NEW, OLD, Rig, code, operation, until, words
from test_readiness import NO_LEDGER, READY, probe
from waiting import let_pass

from onceward.ledger.postgres.session import SILENCE_TIMEOUT

SESSIONS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'onceward'"
HELD_UP = f"{SESSIONS} AND wait_event = 'SyncRep'"
LOGGING = ("serve", "--log-json")
REFS = (f"ref{number}" for number in itertools.count())


@pytest.fixture
def primary():
    with postgres.Cluster() as primary:
        yield primary


@pytest.fixture
def address(primary):
    """What gateways connect to."""
    with postgres.Proxy(primary.port) as address:
        yield address


@pytest.fixture
def rig(tmp_path, primary, address):
    rig = Rig(tmp_path, address.url(primary.url()))
    rig.configure(top='lease = "15s"')
    yield rig
    rig.close()


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, rig, primary, address):
    with contextlib.ExitStack() as stack:
        if request.param == "pgbouncer":
            rig.ledger = stack.enter_context(primary.pooled(primary.url(), through=address))
        yield


def within(milliseconds):
    return {"onceward/deadlineMs": milliseconds}


def can_pay(client):
    return code(client.call("pay", {"ref": next(REFS)}, meta=within(2000))) is None


def count(cluster, sql):
    return len(postgres.query(cluster.url(), sql))


def renewals(cluster):
    return postgres.query(cluster.url(), "SELECT renewed_at FROM onceward.leases")


# Read-only servers


def test_a_replica_leaves_a_standby_once_its_address_leads_to_the_primary_again(
    rig, primary, address, route
):
    rig.configure()
    client = rig.stdio()
    assert can_pay(client)
    with primary.standby() as standby:
        address.switch(standby.port)
        until(lambda: "read-only" in words(client.call("pay", {"ref": "refused"})))
        address.target = primary.port  # No connection is cut.
        until(lambda: can_pay(client))
        until(lambda: not count(standby, SESSIONS))
        before = renewals(primary)
        until(lambda: renewals(primary) != before)
    assert not rig.effects("refused")


def test_a_standby_that_lags_is_not_believed(rig, primary, address, route):
    client = rig.stdio()
    assert can_pay(client)
    with primary.standby() as standby:
        standby.fall_behind()
        paid = operation(client.call("pay", {"ref": "a"}, key="k"))
        address.switch(standby.port)
        retry = operation(client.call("pay", {"ref": "a"}, key="k"))
        assert (retry["code"], retry["state"]) == ("LEDGER_UNAVAILABLE", "unknown")
        asking = {"action": "wait", "operation": paid["id"]}
        refusal = client.error("tools/call", {"name": "onceward_operation", "arguments": asking})
        assert "Cannot use the ledger" in refusal["message"]
        address.target = primary.port
        until(lambda: words(client.call("pay", {"ref": "a"}, key="k")) == "paid a")
    assert rig.effects("a") == 1


def test_a_replica_leaves_a_primary_that_was_made_read_only(rig, primary, address):
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="k")
    with primary.standby() as standby:
        standby.catch_up()
        standby.promote()
        address.target = standby.port
        primary.set("default_transaction_read_only", "on")
        until(lambda: can_pay(client))
        until(lambda: not count(primary, SESSIONS))
        assert operation(client.call("pay", {"ref": "a"}, key="k"))["replayed"]
    assert rig.effects("a") == 1


def test_a_url_with_several_hosts_follows_the_primary(rig, primary):
    with primary.standby(synchronous=True) as standby:
        hosts = f"127.0.0.1:{standby.port},127.0.0.1:{primary.port}"
        rig.ledger = f"postgresql://postgres@{hosts}/postgres"
        client = rig.stdio()
        assert words(client.call("pay", {"ref": "a"}, key="k")) == "paid a"
        assert rig.cli("ledger", "check").returncode == 0
        primary.stop("immediate")
        assert not can_pay(client)
        standby.promote()
        until(lambda: can_pay(client))
        assert operation(client.call("pay", {"ref": "a"}, key="k"))["replayed"]
    assert rig.effects("a") == 1


def test_a_standby_serves_a_command_that_looks_but_no_replica(rig, primary):
    assert can_pay(rig.stdio())
    with primary.standby() as standby:
        rig.ledger = standby.url()
        assert len(rig.operations("succeeded")) == 1
        refused = rig.cli("serve")
        assert refused.returncode == 1 and "read-only" in refused.stderr


# A synchronous standby that is away


def test_a_replica_keeps_its_connections_while_its_synchronous_standby_is_away(rig, primary, route):
    rig.configure()
    client, seen = rig.stdio(), set()

    def has_outwaited_its_patience():
        assert count(primary, SESSIONS) <= 5
        seen.update(postgres.query(primary.url(), stuck))
        return time.monotonic() > left_at + SILENCE_TIMEOUT + 4

    stuck = f"{SESSIONS} AND wait_event_type IN ('Lock', 'IPC')"
    with primary.standby(synchronous=True) as standby:
        assert can_pay(client)
        standby.stop()
        left_at = time.monotonic()
        refused = client.call("pay", {"ref": "during"})
        assert code(refused) == "LEDGER_UNAVAILABLE" and "synchronous standby" in words(refused)
        until(has_outwaited_its_patience, 2 * SILENCE_TIMEOUT)
        assert 1 <= len(seen) <= 2  # The writer and the lease. A replaced one would be a third.
        standby.start()
        until(lambda: can_pay(client))
        assert count(primary, SESSIONS) <= 5
    assert not rig.effects("during") and not rig.operations("running")


def cancel_waiting_commits(primary):
    """As an administrator might."""
    postgres.query(primary.url(), f"SELECT pg_cancel_backend(pid) FROM ({HELD_UP}) AS waiting")


def test_nothing_is_sent_on_a_commit_whose_wait_for_the_standby_was_cancelled(rig, primary):
    def is_answered_despite_cancels():
        cancel_waiting_commits(primary)
        return not client.box(pending).empty()

    client = rig.stdio()
    with primary.standby(synchronous=True) as standby:
        assert can_pay(client)
        standby.stop()
        pending = client.start("pay", {"ref": "a"}, key="k", meta=within(3000))
        until(is_answered_despite_cancels)
        assert code(client.finish(pending)) == "LEDGER_UNAVAILABLE"
        assert not rig.effects("a")
        standby.start()
        until(lambda: words(client.call("pay", {"ref": "a"}, key="k")) == "paid a")
    assert rig.effects("a") == 1


def test_no_answer_is_told_on_a_commit_whose_wait_for_the_standby_was_cancelled(rig, primary):
    client, payment = rig.stdio(), {"ref": "a", "gate": "go"}

    def is_made_visible():
        cancel_waiting_commits(primary)
        return count(primary, "SELECT 1 FROM onceward.operations WHERE state = 'succeeded'")

    with primary.standby(synchronous=True) as standby:
        pending = client.start("pay", payment, key="k")
        until(rig.effects)
        standby.stop()
        rig.mark("go")
        until(is_made_visible)
        retry = client.call("pay", payment, key="k", meta=within(1000))
        assert code(retry) == "LEDGER_UNAVAILABLE" and client.box(pending).empty()
        standby.start()
        assert words(client.finish(pending)) == "paid a"


# A partition


@contextlib.contextmanager
def answered_within(seconds):
    """A bound that is promised, which no faster machine would change."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < seconds


def call_in_time(client, *call, **options):
    """Gives the whole JSON-RPC answer to a call with a deadline of one second."""
    with answered_within(1.5):
        return client.answer(client.start(*call, meta=within(1000), **options))


def test_in_a_partition_a_call_that_cannot_be_admitted_ends_by_its_deadline(rig, address, connect):
    client = connect()
    assert can_pay(client)
    address.silence()
    for key, state in [(None, "aborted"), ("k", "unknown")]:
        refused = operation(call_in_time(client, "pay", {"ref": "a"}, key=key)["result"])
        assert (refused["code"], refused["state"]) == ("LEDGER_UNAVAILABLE", state)
    assert words(call_in_time(client, "echo", {"text": "read"})["result"]) == "read"
    address.resume()
    until(lambda: can_pay(client))
    assert not rig.effects("a")
    assert words(client.call("pay", {"ref": "a"}, key="k")) == "paid a"
    assert rig.effects("a") == 1


@pytest.mark.parametrize("server_answers", [True, False], ids=["answered", "unanswered"])
def test_in_a_partition_a_sent_write_is_unknown_by_its_deadline(
    rig, address, connect, server_answers
):
    client, payment = connect(), {"ref": "a", "gate": "go"}
    assert can_pay(client)
    with answered_within(1.5):
        pending = client.start("pay", payment, key="k", meta=within(1000))
        until(lambda: rig.effects("a"))
        address.silence()
        if server_answers:
            rig.mark("go")
        assert code(client.finish(pending)) == "OUTCOME_UNKNOWN"
    address.resume()
    retry = client.call("pay", payment, key="k")
    assert code(retry) == (None if server_answers else "OUTCOME_UNKNOWN")
    assert rig.effects("a") == 1


def test_in_a_partition_a_queued_write_ends_by_its_deadline(rig, primary, address):
    rig.configure('[servers.bank.tools.edit]\nlocks = ["file"]', top='lease = "15s"')
    client = rig.stdio()
    client.start("edit", {"ref": "first", "gate": "go"})
    until(lambda: rig.events("start"))
    with answered_within(1.5):
        pending = client.start("edit", {"ref": "second"}, meta=within(1000))
        until(lambda: count(primary, "SELECT 1 FROM onceward.operations WHERE state = 'queued'"))
        address.silence()
        assert operation(client.finish(pending))["state"] == "aborted"


def test_in_a_partition_a_wait_for_another_nodes_write_ends_by_its_deadline(rig, primary, address):
    one, two, payment = rig.stdio(), rig.stdio(), {"ref": "a", "gate": "go"}
    assert can_pay(two)
    one.start("pay", payment, key="k")
    until(lambda: rig.effects("a"))
    with postgres.connect(primary.url()) as other, other.transaction():
        # The retry is admitted, and then stalls as it looks for nodes that have died.
        other.execute("LOCK onceward.nodes")
        with answered_within(1.5):
            pending = two.start("pay", payment, key="k", meta=within(1000))
            let_pass(0.5)
            address.silence()
            assert code(two.finish(pending)) == "STILL_RUNNING"
    assert rig.effects("a") == 1


def test_in_a_partition_the_operation_tool_answers_by_its_deadline(rig, address):
    client = rig.stdio()
    paid = operation(client.call("pay", {"ref": "a"}))["id"]
    address.silence()
    for action in ["list", "wait", "cancel", "resolve"]:
        answer = call_in_time(client, "onceward_operation", {"action": action, "operation": paid})
        assert "The ledger did not answer" in answer["error"]["message"]


def test_a_wait_with_a_deadline_ends_with_a_receipt(rig):
    client = rig.stdio()
    client.start("pay", {"ref": "a", "gate": "go"})
    waiting = {"action": "wait", "operation": rig.reaches("running")["id"]}
    assert code(call_in_time(client, "onceward_operation", waiting)["result"]) == "STILL_RUNNING"


def test_in_a_partition_a_further_round_ends_by_its_deadline(rig, address):
    client = rig.stdio(NEW)
    assert can_pay(client)
    address.silence()
    request = client.tool_call("pay", {"ref": "a"}, meta=within(1000))
    request["params"] |= {"requestState": "state", "inputResponses": {}}
    with answered_within(1.5):
        assert (
            "The ledger did not answer" in client.answer(client.send(request))["error"]["message"]
        )


def test_in_a_partition_a_task_that_cannot_be_stored_is_refused_by_its_deadline(rig, address):
    rig.configure(top='lease = "15s"\nanswer_within = "0.8s"')
    client = rig.stdio(NEW, capabilities=TAKES_TASKS)
    until(lambda: "content" in client.call("echo", {"text": "The server is up"}))
    with answered_within(1.5):
        pending = client.start("pay", {"ref": "a", "gate": "go"}, meta=within(1000))
        until(lambda: rig.effects("a"))
        address.silence()
        assert "The ledger did not answer" in client.answer(pending)["error"]["message"]


def test_in_a_partition_sessions_and_probes_are_answered(rig, address):
    one, two = rig.http(OLD), rig.http()
    assert probe(two.port) == READY
    address.silence()
    stranger = two.another(OLD, session=one.session)  # This node has yet to read that session.
    with answered_within(1.5):
        assert stranger.start("pay", {"ref": "a"}, meta=within(1000)).response().status == 503
    newcomer = one.another()
    assert code(call_in_time(newcomer, "pay", {"ref": "a"})["result"]) == "LEDGER_UNAVAILABLE"
    with answered_within(3.5):
        assert probe(two.port) == NO_LEDGER
    address.resume()
    until(lambda: probe(two.port) == READY)
    assert not rig.effects("a")


# Records that a failover loses


def fail_over(primary, standby, address):
    primary.stop("immediate")
    standby.promote()
    address.switch(standby.port)


def complaints(rig, operation_id):
    entries = [json.loads(line) for line in rig.stderr().splitlines() if line.startswith("{")]
    errors = [entry["message"] for entry in entries if entry["level"] == "error"]
    return [message for message in errors if operation_id in message]


def assert_is_sound(rig):
    checked = rig.cli("ledger", "check")
    assert checked.returncode == 0, checked.stdout


@pytest.mark.parametrize("is_noticed_early", [True, False], ids=["running", "answered"])
def test_a_write_whose_record_a_failover_lost_is_reported_and_put_back(
    rig, primary, address, is_noticed_early
):
    client, payment = rig.stdio(args=LOGGING), {"ref": "a", "gate": "go"}
    assert can_pay(client)
    with primary.standby() as standby:
        standby.fall_behind()
        pending = client.start("pay", payment, key="k")
        lost = rig.reaches("running")["id"]
        primary.stop("immediate")
        if not is_noticed_early:
            rig.mark("go")
        assert not can_pay(client)
        standby.promote()
        address.switch(standby.port)
        if is_noticed_early:
            rig.reaches("running")
            assert code(client.call("pay", payment, key="k", meta=within(500))) == "STILL_RUNNING"
            rig.mark("go")
        assert words(client.finish(pending)) == "paid a"
        assert "has lost the record" in complaints(rig, lost)[0]
        shown = rig.show(lost)
        assert shown["state"] == "succeeded" and "lost its record" in shown["conflict"]
        assert operation(rig.stdio().call("pay", payment, key="k"))["id"] == lost
        assert_is_sound(rig)
    assert rig.effects("a") == 1


@pytest.mark.parametrize("is_taken_over", [False, True], ids=["queued", "taken-over"])
def test_a_sent_write_that_a_failover_rolled_back_is_reported_and_put_right(
    rig, primary, address, is_taken_over
):
    rig.configure('[servers.bank.tools.pay]\nlocks = ["account"]', top='lease = "15s"')
    client, payment = rig.stdio(args=LOGGING), {"ref": "a", "gate": "go"}
    client.start("pay", {"ref": "first", "gate": "first"})
    until(lambda: rig.effects("first"))
    pending = client.start("pay", payment, key="k")
    lost = rig.reaches("queued")["id"]
    with primary.standby() as standby:
        standby.fall_behind()
        rig.mark("first")
        until(lambda: rig.effects("a"))
        primary.stop("immediate")
        rig.mark("go")
        standby.promote()
        if is_taken_over:  # By a node that gets there first, and sees it as never sent.
            postgres.query(standby.url(), "UPDATE onceward.leases SET duration = '0s'")
            aborted = rig.cli("log", "--state", "aborted", "--json", "--ledger", standby.url())
            assert lost in aborted.stdout
        address.switch(standby.port)
        assert words(client.finish(pending)) == "paid a"
        assert "has lost the record" in complaints(rig, lost)[0]
        assert words(client.call("pay", payment, key="k")) == "paid a"
        assert_is_sound(rig)
    assert rig.effects("a") == 1


def test_a_queued_write_whose_record_a_failover_lost_is_never_sent(rig, primary, address):
    rig.configure('[servers.bank.tools.pay]\nlocks = ["account"]', top='lease = "15s"')
    client = rig.stdio(args=LOGGING)
    first = client.start("pay", {"ref": "first", "gate": "go"})
    until(rig.effects)
    with primary.standby() as standby:
        standby.fall_behind()
        pending = client.start("pay", {"ref": "a"}, key="k")
        lost = rig.reaches("queued")["id"]
        fail_over(primary, standby, address)
        refused = operation(client.finish(pending))
        assert (refused["code"], refused["state"]) == ("LEDGER_UNAVAILABLE", "aborted")
        until(lambda: complaints(rig, lost))
        rig.mark("go")
        client.finish(first)
        assert rig.reaches("aborted")["id"] == lost and not rig.effects("a")
        assert_is_sound(rig)


def test_a_write_that_ran_again_while_its_record_was_lost_is_reported(rig, primary, address):
    client, payment = rig.stdio(args=LOGGING), {"ref": "a", "gate": "go"}
    assert can_pay(client)
    with primary.standby() as standby:
        standby.fall_behind()
        pending = client.start("pay", payment, key="k")
        lost = rig.reaches("running")["id"]
        primary.stop("immediate")
        standby.promote()
        rig.mark("go")
        rig.ledger = standby.url()
        again = operation(rig.stdio().call("pay", payment, key="k"))["id"]
        address.switch(standby.port)
        assert operation(client.finish(pending))["id"] == lost != again
        assert any("may have run twice" in line for line in complaints(rig, lost))
        assert rig.show(lost)["state"] == "succeeded" and rig.effects("a") == 2
        assert_is_sound(rig)


def test_writes_whose_endings_a_failover_lost_become_unknown(rig, primary, address):
    rig.configure('[servers.bank.tools.pay]\nlocks = ["account"]', top='lease = "15s"')
    client, payment = rig.stdio(args=LOGGING), {"ref": "a"}
    running = client.start("pay", {"ref": "first", "gate": "go"})
    until(rig.effects)
    queued = client.start("pay", payment, key="k")
    rig.reaches("queued")
    with primary.standby() as standby:
        standby.fall_behind()
        rig.mark("go")
        ended = {operation(client.finish(call))["id"] for call in (running, queued)}
        fail_over(primary, standby, address)
        until(lambda: all(complaints(rig, each) for each in ended))
        assert {each["id"] for each in rig.operations("unknown")} == ended
        assert code(client.call("pay", payment, key="k")) == "OUTCOME_UNKNOWN"
        assert_is_sound(rig)
    assert rig.effects() == ["first", "a"]
