"""Every call ends, by cancellation, deadline or receipt (P4)."""

from clients import TIMED_OUT
from rig import OLD, alive, code, operation, until, words

HELD = {"ref": "a", "gate": "go"}


def test_a_cancelled_read_is_aborted(rig):
    client = rig.stdio()
    call = client.start("peek", HELD)
    until(rig.effects)
    client.cancel(call, TIMED_OUT)
    until(lambda: rig.events("cancel"))
    rig.reaches("aborted", "peek")
    assert client.box(call).empty()


def test_an_error_that_only_confirms_a_cancel_leaves_the_write_unknown(rig):
    rig.configure(flags=["--on-cancel", "error"])
    client = rig.stdio()
    call = client.start("pay", {"ref": "a", "before_gate": "go"})
    until(rig.calls)
    client.cancel(call)
    until(lambda: rig.events("cancel"))
    rig.mark("go")
    until(rig.effects)
    client.call("echo")
    rig.reaches("unknown")
    assert client.box(call).empty()


def test_a_server_that_exits_on_a_cancel_is_restarted(rig):
    rig.configure(flags=["--on-cancel", "exit"])
    client = rig.stdio()
    call = client.start("pay", HELD)
    until(rig.effects)
    client.cancel(call)
    until(lambda: not rig.servers_alive())
    rig.reaches("unknown")
    assert words(client.call("pay", {"ref": "b"})) == "paid b"


def test_cancels_can_be_withheld_from_a_server(rig):
    rig.configure("send_cancels = false", flags=["--on-cancel", "exit"])
    client = rig.stdio()
    call = client.start("pay", HELD)
    until(rig.effects)
    client.cancel(call)
    client.call("pay", {"ref": "b"})
    rig.mark("go")
    until(lambda: len(rig.operations("succeeded", "pay")) == 2)
    assert not rig.events("cancel") and len(rig.events("boot")) == 1


def test_on_abandon_can_cancel_instead_of_finishing(rig):
    rig.configure('on_abandon = "cancel"')
    client = rig.stdio()
    call = client.start("pay", HELD)
    until(rig.effects)
    client.cancel(call, TIMED_OUT)
    until(lambda: rig.events("cancel"))
    assert rig.reaches("unknown")


def test_a_queued_write_that_is_cancelled_is_never_sent(rig):
    client = rig.stdio()
    holder = client.start("edit", {**HELD, "path": "/notes"})
    call = client.start("pay", {"ref": "b", "path": "/notes"})
    rig.reaches("queued")
    client.cancel(call, TIMED_OUT)
    rig.reaches("aborted")
    rig.mark("go")
    client.finish(holder)
    client.call("pay", {"ref": "c", "path": "/notes"})
    assert rig.effects() == ["c"]


def test_a_deadline_counts_time_in_the_queue(rig):
    client = rig.stdio()
    client.start("edit", {**HELD, "path": "/notes"})
    until(lambda: rig.events("start"))
    result = client.call("pay", {"ref": "b", "path": "/notes"}, meta={"onceward/deadlineMs": 300})
    assert (operation(result)["state"], code(result)) == ("aborted", "DEADLINE_EXCEEDED")
    assert not rig.calls()


def test_a_caller_cannot_lengthen_a_deadline(rig):
    rig.configure('[servers.bank.tools.peek]\ndeadline = "1s"')
    client = rig.stdio()
    client.call("echo")
    result = client.call("peek", HELD, meta={"onceward/deadlineMs": 3_600_000})
    assert (operation(result)["state"], code(result)) == ("aborted", "DEADLINE_EXCEEDED")
    assert until(lambda: rig.events("cancel"))


def test_on_stuck_restart_ends_the_server(rig):
    rig.configure('[servers.bank.tools.stuck]\ndeadline = "1s"\non_stuck = "restart"')
    client = rig.stdio()
    client.call("echo")
    assert code(client.call("stuck")) == "OUTCOME_UNKNOWN"
    until(lambda: not alive(rig.calls("stuck")[0]["pid"]))
    assert words(client.call("echo", {"text": "back"})) == "back"


def test_the_cancel_command_reaches_a_write_on_another_node(rig):
    client = rig.stdio()
    call = client.start("pay", HELD)
    until(rig.effects)
    assert rig.cli("cancel", rig.reaches("running")["id"]).returncode in (0, 3)
    assert code(client.finish(call)) == "OUTCOME_UNKNOWN"
    assert until(lambda: rig.events("cancel"))


def test_the_cancel_command_tells_the_caller_of_a_read(rig):
    client = rig.stdio()
    call = client.start("peek", HELD)
    assert rig.cli("cancel", rig.reaches("running", "peek")["id"]).returncode == 0
    assert code(client.finish(call)) == "CANCELLED"


def test_one_caller_that_times_out_does_not_stop_another_of_the_same_key(rig):
    rig.configure('on_abandon = "cancel"')
    client = rig.stdio()
    first, second = (client.start("pay", HELD, key="k") for _ in range(2))
    until(rig.effects)
    client.call("edit", {"ref": "barrier"})
    client.cancel(first, TIMED_OUT)
    client.call("edit", {"ref": "barrier"})
    rig.mark("go")
    assert words(client.finish(second)) == "paid a"


def test_a_closed_stream_of_the_old_era_cancels_nothing(rig):
    client = rig.http(OLD)
    exchange = client.start("peek", HELD)
    until(rig.effects)
    exchange.drop()
    client.call("echo")
    rig.mark("go")
    assert rig.reaches("succeeded", "peek") and not rig.events("cancel")


def test_a_call_with_a_key_waits_past_answer_within(rig):
    rig.configure(top='answer_within = "0.5s"')
    client = rig.stdio()
    keyed = client.start("pay", HELD, key="k")
    receipt = client.call("pay", {"ref": "b", "gate": "go"})
    assert receipt["isError"] and code(receipt) == "STILL_RUNNING"
    assert operation(receipt)["id"] in words(receipt)
    rig.mark("go")
    assert words(client.finish(keyed)) == "paid a"


def test_a_deadline_holds_while_the_server_has_listed_nothing(rig):
    rig.configure(flags=["--start-gate", "never"])
    result = rig.stdio().call("pay", {"ref": "a"}, meta={"onceward/deadlineMs": 300})
    assert code(result) == "DEADLINE_EXCEEDED"
