"""Replicas through a failover of PostgreSQL: standbys, partitions, and records that are lost."""

import contextlib
import itertools
import time

import postgres
import pytest
from rig import Rig, code, operation, until, words

from onceward.ledger.postgres.wire import PATIENCE

SESSIONS = "SELECT pid FROM pg_stat_activity WHERE application_name = 'onceward'"
HELD_UP = f"{SESSIONS} AND wait_event = 'SyncRep'"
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
        return time.monotonic() > left_at + PATIENCE + 4

    stuck = f"{SESSIONS} AND wait_event_type IN ('Lock', 'IPC')"
    with primary.standby(synchronous=True) as standby:
        assert can_pay(client)
        standby.stop()
        left_at = time.monotonic()
        refused = client.call("pay", {"ref": "during"})
        assert code(refused) == "LEDGER_UNAVAILABLE" and "synchronous standby" in words(refused)
        until(has_outwaited_its_patience, 2 * PATIENCE)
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
