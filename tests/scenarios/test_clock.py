"""No promise depends on the wall clock, which can step either way, as it does after a sleep."""

import pytest
from machine import REAL_CLOCK, WallClock
from rig import RECONCILE, code, operation, words
from turns import start_waiting
from waiting import let_pass, until

YEAR = 365 * 86400
EITHER_LEDGER = pytest.mark.parametrize(
    "ledger",
    [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sqlite", "postgres")],
)


@pytest.fixture
def clock(rig):
    rig.configure(REAL_CLOCK)
    return WallClock(rig)


def within(milliseconds):
    return {"onceward/deadlineMs": milliseconds}


def start_held(rig, client, key=None, meta=None):
    call = client.start("pay", {"ref": "a", "gate": "go"}, key, meta)
    until(rig.calls)
    return call


@EITHER_LEDGER
@pytest.mark.parametrize("asked", ["the same node", "a node that starts later"])
def test_a_step_forward_does_not_cut_settle_short(rig, clock, ledger, asked):
    rig.configure(REAL_CLOCK + RECONCILE + 'settle = "100s"')
    client, payment = rig.stdio(), {"ref": "a", "before_gate": "go"}
    client.call("echo")
    assert code(client.call("pay", payment, "k", within(1000))) == "OUTCOME_UNKNOWN"
    clock.set_off_by(600)
    client = client if asked == "the same node" else rig.stdio()
    reads = len(rig.calls("receipt"))
    client.start("pay", payment, "k")
    until(lambda: len(rig.calls("receipt")) > reads + 3)  # Each of them said "not found".
    assert len(rig.calls()) == 1 and rig.operations("unknown")


@EITHER_LEDGER
def test_a_step_back_does_not_make_settle_longer(rig, clock, ledger):
    rig.configure(REAL_CLOCK + RECONCILE + 'settle = "2s"')
    client, payment = rig.stdio(), {"ref": "a", "before_gate": "go"}
    client.call("echo")
    assert code(client.call("pay", payment, "k", within(1000))) == "OUTCOME_UNKNOWN"
    clock.set_off_by(-YEAR)
    rig.reaches("aborted")


@pytest.mark.parametrize("step", [-600, 600])
def test_a_receipt_comes_neither_sooner_nor_later_for_a_step(rig, clock, step):
    rig.configure(REAL_CLOCK, top='answer_within = "2s"' if step < 0 else 'answer_within = "60s"')
    client = rig.stdio()
    call = start_held(rig, client)
    clock.set_off_by(step)
    if step > 0:
        rig.mark("go")
    assert code(client.finish(call)) == ("STILL_RUNNING" if step < 0 else None)


def test_a_step_back_does_not_put_off_a_deadline(rig, clock):
    one, two = rig.stdio(), rig.stdio()
    one.call("echo")
    first = start_held(rig, one, "k", within(3000))
    joined = two.start("pay", {"ref": "a", "gate": "go"}, "k")
    clock.set_off_by(-600)
    assert code(one.finish(first)) == code(two.finish(joined)) == "OUTCOME_UNKNOWN"


@EITHER_LEDGER
def test_a_step_forward_ends_no_call_that_waits(rig, clock, ledger):
    rig.configure(REAL_CLOCK + "tools.bill.approve = true")
    first = rig.stdio()
    start_waiting(first, "bill", {"ref": "a"}, "k")
    first.kill()
    rig.await_leases()
    clock.set_off_by(YEAR)
    client = rig.stdio()
    call = client.start("bill", {"ref": "a"}, "k")
    let_pass(1.5)  # For a round of housekeeping.
    assert rig.cli("approve", rig.reaches("waiting", "bill")["id"]).returncode == 0
    assert operation(client.finish(call))["state"] == "succeeded"


@EITHER_LEDGER
def test_a_step_forward_does_not_close_the_repeat_window(rig, clock, ledger):
    client = rig.stdio()
    client.cancel(start_held(rig, client), "timed out")
    client.call("echo")
    rig.mark("go")
    rig.reaches("succeeded")
    clock.set_off_by(YEAR)
    assert operation(rig.stdio().call("pay", {"ref": "a", "gate": "go"}))["replayed"]
    assert rig.effects() == ["a"]


@EITHER_LEDGER
def test_a_step_forward_forgets_no_key(rig, clock, ledger):
    rig.configure(REAL_CLOCK, top='stream_retention = "4s"')  # It then tidies every second.
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, "k")
    clock.set_off_by(YEAR)
    let_pass(2.5)
    assert rig.cli("ledger", "prune").returncode == 0
    assert operation(client.call("pay", {"ref": "a"}, "k"))["replayed"]
    assert rig.effects() == ["a"]


def test_a_step_neither_renews_a_rate_nor_holds_it_up(rig, clock):
    rig.configure(REAL_CLOCK + 'tools.pay.rate = "1/h"\ntools.bill.rate = "1/s"')
    client = rig.stdio()
    client.call("pay", {"ref": "a"})
    clock.set_off_by(YEAR)
    assert code(client.call("pay", {"ref": "b"})) == "OVERLOADED"
    client.call("bill", {"ref": "c"})
    clock.set_off_by(0)
    let_pass(1.1)
    assert code(client.call("bill", {"ref": "d"})) is None


@pytest.mark.postgres
@pytest.mark.parametrize("step", [-600, 600])
def test_a_replica_goes_on_writing_after_a_step(rig, clock, step):
    client = rig.stdio()
    client.call("pay", {"ref": "a"})
    clock.set_off_by(step)
    assert words(client.call("pay", {"ref": "b"})) == "paid b"


def test_the_times_that_people_read_follow_the_wall_clock(rig, clock):
    client = rig.stdio()
    call = start_held(rig, client)
    clock.set_off_by(YEAR)
    rig.mark("go")
    client.finish(call)
    ((took,),) = rig.rows("SELECT updated_at - created_at FROM operations")
    assert YEAR <= took < YEAR + 60
