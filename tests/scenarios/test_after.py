"""`onceward/after`: a call waits for other keys to succeed."""

import pytest
from rig import code, operation, until, words
from turns import id_of, one_by_one, reasons, start_running, start_waiting, timeline


def after(*keys):
    return {"onceward/after": list(keys)}


def test_a_call_waits_for_all_its_keys_though_they_arrive_later_on_another_node(rig):
    client, other = rig.stdio(), rig.stdio()
    last = start_waiting(client, "pay", {"ref": "last"}, meta=after("one", "two"))
    other.call("pay", {"ref": "one"}, "one")
    start_running(rig, other, "pay", {"ref": "two", "gate": "go"}, "two")
    until(lambda: "'two', which is running" in reasons(client, "last")[-1])
    rig.mark("go")
    assert words(client.finish(last)) == "paid last"
    assert timeline(rig) == one_by_one("one", "two", "last")
    assert "onceward/after" not in rig.calls()[-1]["meta"]


def test_a_key_that_never_comes_is_waited_for_until_the_deadline(rig):
    client = rig.stdio()
    client.call("echo")
    refusal = client.call("pay", {"ref": "a"}, meta={**after("never"), "onceward/deadlineMs": 200})
    assert (code(refusal), operation(refusal)["state"]) == ("DEADLINE_EXCEEDED", "aborted")
    client.call("pay", {"ref": "too late"}, "never")
    client.call("pay", {"ref": "b"}, meta=after("never"))
    assert rig.effects() == ["too late", "b"]


def test_a_call_holds_neither_lock_nor_slot_while_it_waits_for_a_key(rig):
    rig.configure('locks = ["x"]\nmax_running = 1')
    client = rig.stdio()
    second = start_waiting(client, "pay", {"ref": "second"}, meta=after("first"))
    client.call("pay", {"ref": "first"}, "first")
    client.finish(second)
    assert timeline(rig) == one_by_one("first", "second")


def test_it_then_joins_the_end_of_its_locks_queue(rig):
    client, notes = rig.stdio(), {"path": "/notes"}
    follower = start_waiting(client, "pay", {**notes, "ref": "follower"}, meta=after("k"))
    start_running(rig, client, "pay", {**notes, "ref": "held", "gate": "go"})
    start_waiting(client, "pay", {**notes, "ref": "queued"})
    client.call("echo", key="k")
    until(lambda: id_of(rig, "held") in reasons(client, "follower")[-1])
    rig.mark("go")
    client.finish(follower)
    assert timeline(rig) == one_by_one("held", "queued", "follower")


def test_a_failure_stops_the_whole_chain_without_waiting_for_other_keys(rig):
    client = rig.stdio()
    third = start_waiting(client, "pay", {"ref": "third"}, meta=after("never", "second"))
    second = start_waiting(client, "pay", {"ref": "second"}, "second", after("first"))
    client.call("pay", {"ref": "first", "fault": "error"}, "first")
    for call, cause in [
        (second, "'first', which is failed"),
        (third, "'second', which is aborted"),
    ]:
        refusal = client.finish(call)
        assert code(refusal) == "PREDECESSOR_FAILED" and cause in words(refusal)
    assert rig.effects() == ["first"]


@pytest.mark.parametrize(
    ("decision", "expected", "effects"),
    [("--done", None, ["lost", "next"]), ("--not-done", "PREDECESSOR_FAILED", ["lost"])],
)
def test_an_unknown_predecessor_is_waited_for_until_it_is_settled(rig, decision, expected, effects):
    client = rig.stdio()
    lost = operation(client.call("pay", {"ref": "lost", "fault": "die_after"}, "lost"))
    call = start_waiting(client, "pay", {"ref": "next"}, meta=after("lost"))
    assert "which is unknown" in reasons(client, "next")[0]
    assert rig.cli("resolve", lost["id"], decision).returncode == 0
    assert code(client.finish(call)) == expected
    assert rig.effects() == effects


def test_a_cycle_is_refused_at_once_and_ends_the_calls_in_it(rig):
    client, other = rig.stdio(), rig.stdio()
    a = start_waiting(client, "pay", {"ref": "a"}, "a", after("b"))
    b = start_waiting(client, "pay", {"ref": "b"}, "b", after("c"))
    for key, keys in [("self", ["self"]), ("c", ["never", "a"])]:
        refusal = other.call("pay", {"ref": key}, key, after(*keys))
        assert code(refusal) == "PREDECESSOR_FAILED" and "cycle" in words(refusal)
    assert [code(client.finish(call)) for call in [a, b]] == ["PREDECESSOR_FAILED"] * 2
    assert rig.calls() == []


def test_two_ways_to_one_key_are_no_cycle(rig):
    client = rig.stdio()
    for side in ["left", "right"]:
        start_waiting(client, "pay", {"ref": side}, side, after("top"))
    bottom = start_waiting(client, "pay", {"ref": "bottom"}, "bottom", after("left", "right"))
    client.call("pay", {"ref": "top"}, "top")
    client.finish(bottom)
    first, *sides, last = rig.effects()
    assert (first, sorted(sides), last) == ("top", ["left", "right"], "bottom")
