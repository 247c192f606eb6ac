"""A flood is bounded and shared fairly, and a broken or hung server is contained."""

import itertools
import re
import time

import pytest
from rig import OLD, alive, code, operation, until, words
from turns import one_by_one, reasons, start_running, start_waiting, timeline
from waiting import let_pass

TOOL = "[servers.bank.tools.pay]\n"


@pytest.fixture(params=["", TOOL], ids=["server", "tool"])
def limit(request, rig):
    """Sets bounds, once on the server and once on the tool `pay`."""
    return lambda bounds: rig.configure(request.param + bounds)


def retry_time(refusal):
    assert (code(refusal), operation(refusal)["state"]) == ("OVERLOADED", "aborted")
    return float(re.search(r"Retry after ([\d.]+) s\b", words(refusal))[1])


def two_callers(rig):
    flooder = rig.http(OLD)
    return flooder, flooder.another()


def test_some_calls_run_some_wait_and_the_rest_are_told_when_to_retry(rig, limit):
    limit("max_running = 2\nmax_queued = 2")
    client = rig.stdio()
    for ref in "ab":
        start_running(rig, client, "pay", {"ref": ref, "gate": ref})
    queued = [start_waiting(client, "pay", {"ref": ref}) for ref in "cd"]
    assert retry_time(client.call("pay", {"ref": "e"}, "k")) > 0
    rig.mark("a")
    assert [code(client.finish(call)) for call in queued] == [None, None]
    assert words(client.call("pay", {"ref": "e"}, "k")) == "paid e"
    assert timeline(rig) == ["start a", "start b", "end a", *one_by_one("c", "d", "e")]


def test_a_tool_at_its_bounds_leaves_the_servers_other_slots_free(rig):
    rig.configure(f'max_running = 2\n{TOOL}max_running = 1\nrate = "2/h"')
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "a", "gate": "never"})
    start_waiting(client, "pay", {"ref": "b"})
    assert code(client.call("pay", {"ref": "c"})) == "OVERLOADED"
    start_running(rig, client, "put", {"ref": "d", "gate": "never"})
    start_waiting(client, "put", {"ref": "e"})
    assert rig.effects() == ["a", "d"]


def test_a_call_that_waits_for_a_lock_counts_as_queued_and_takes_no_slot(rig):
    rig.configure("max_running = 2\nmax_queued = 1")
    client, notes = rig.stdio(), {"path": "/notes"}
    start_running(rig, client, "pay", {**notes, "ref": "held", "gate": "never"})
    waiter = start_waiting(client, "pay", {**notes, "ref": "waiter"})
    assert code(client.call("pay", {**notes, "ref": "refused"})) == "OVERLOADED"
    client.call("pay", {"ref": "free"})
    client.cancel(waiter)
    client.manage("list")
    start_waiting(client, "pay", {**notes, "ref": "in its place"})
    assert rig.effects() == ["held", "free"]


def test_a_spent_rate_says_when_to_come_back_and_replays_are_free(rig, limit):
    limit('rate = "2/50.49s"')
    client = rig.stdio()
    client.tools()
    began = time.time()
    for key in "aaabab":
        assert words(client.call("pay", {"ref": key}, key)) == f"paid {key}"
    told = retry_time(client.call("pay", {"ref": "c"}))
    assert began + 50.49 - time.time() <= told <= 51  # Rounded down, it would be refused again.
    assert rig.effects() == ["a", "b"]


def test_a_call_is_taken_once_the_time_it_was_told_has_passed(rig):
    rig.configure('rate = "1/s"')
    client = rig.stdio()
    refusal = until(lambda: code(answer := client.call("pay", {"ref": "a"})) and answer)
    let_pass(retry_time(refusal))
    assert words(client.call("pay", {"ref": "b"})) == "paid b"


def test_callers_take_turns_at_a_free_slot(rig, limit):
    limit("max_running = 1")
    flooder, other = two_callers(rig)
    start_running(rig, flooder, "pay", {"ref": "f0", "gate": "go"})
    flood = [start_waiting(flooder, "pay", {"ref": f"f{n}"}) for n in range(1, 6)]
    for ref in ["o1", "o2"]:
        start_waiting(other, "pay", {"ref": ref})
    rig.mark("go")
    flooder.finish(flood[-1])
    assert rig.effects() == ["f0", "f1", "o1", "f2", "o2", "f3", "f4", "f5"]


def test_a_full_queue_makes_room_for_another_caller_at_the_floods_expense(rig):
    rig.configure("max_running = 1\nmax_queued = 4")
    flooder, other = two_callers(rig)
    start_running(rig, flooder, "pay", {"ref": "f0", "gate": "go"})
    flood = [start_waiting(flooder, "pay", {"ref": f"f{n}"}) for n in range(1, 5)]
    others = [start_waiting(other, "pay", {"ref": ref}) for ref in ["o1", "o2"]]
    assert all(retry_time(flooder.finish(call)) for call in flood[2:])
    for client in [flooder, other]:  # Each now has its half.
        assert code(client.call("pay", {"ref": "more"})) == "OVERLOADED"
    rig.mark("go")
    other.finish(others[-1])
    assert rig.effects() == ["f0", "f1", "o1", "f2", "o2"]


def test_a_flood_does_not_take_the_turn_of_a_caller_who_was_told_to_wait(rig):
    rig.configure('rate = "1/s"')
    flooder, other = two_callers(rig)

    def gets_in_although_the_flood_asks_first():
        if code(flooder.call("pay", {"ref": "flood"})) or not code(refusal := other.call("echo")):
            return False
        let_pass(retry_time(refusal))
        flooder.call("pay", {"ref": "flood"})
        return code(other.call("pay", {"ref": "other"})) is None

    until(gets_in_although_the_flood_asks_first)
    assert rig.effects("other") == 1


def test_bounds_are_counted_by_each_node(rig):
    rig.configure('max_running = 1\nrate = "1/h"')
    for ref in "ab":
        start_running(rig, rig.stdio(), "pay", {"ref": ref, "gate": "never"})
    assert timeline(rig) == ["start a", "start b"]


def test_a_server_that_keeps_failing_to_start_is_failed_fast_until_a_probe_succeeds(rig):
    client = rig.stdio(args=rig.wrap("--crash", "no licence", "--start-gate", "up"))
    numbers = itertools.count()

    def is_refused_without_a_start():
        boots = len(rig.events("boot"))
        refusal = client.call("pay", {"ref": f"r{next(numbers)}"})
        assert code(refusal) == "SERVER_UNAVAILABLE" and "no licence" in words(refusal)
        return len(rig.events("boot")) == boots

    until(is_refused_without_a_start)
    rig.mark("repaired")
    until(rig.servers_alive)
    assert is_refused_without_a_start()  # Calls do not wait for a probe that hangs.
    rig.mark("up")
    until(lambda: code(client.call("pay", {"ref": "a"})) is None)
    assert rig.effects() == ["a"] and len(rig.servers_alive()) == 1


def test_restarting_a_stuck_server_tells_the_truth_about_each_call_in_it(rig):
    rig.configure(
        'max_running = 4\n[servers.bank.tools.stuck]\non_stuck = "restart"', flags=["--stubborn"]
    )
    client = rig.stdio()
    write, idempotent, read = (
        start_running(rig, client, tool, {"ref": tool, "path": f"/{tool}", "gate": "go"})
        for tool in ["pay", "put", "peek"]
    )
    (hung,) = rig.servers_alive()
    queued = start_waiting(client, "pay", {"ref": "queued", "path": "/pay"})
    stuck = client.call("stuck", meta={"onceward/deadlineMs": 500})
    bystander = client.finish(write)
    assert code(stuck) == code(bystander) == "OUTCOME_UNKNOWN"
    assert f"{operation(stuck)['id']} was stuck" in words(bystander)
    until(lambda: not alive(hung))
    rig.mark("go")
    assert [code(client.finish(call)) for call in [idempotent, read, queued]] == [None] * 3
    assert [rig.effects(ref) for ref in ["pay", "put", "peek", "queued"]] == [1, 2, 2, 1]


def test_a_restart_ends_the_whole_tree_and_the_next_in_line_gets_the_new_server(rig):
    rig.configure('on_stuck = "restart"\nmax_running = 1')
    launcher = ["sh", "-c", '"$@"; echo finished >&2', "sh", *rig.witness("--stubborn", "--serial")]
    client = rig.stdio(
        args=("wrap", "--config", str(rig.config), "--name", "bank", "--", *launcher)
    )
    client.call("echo")
    (hung,) = rig.servers_alive()
    client.start("stuck", meta={"onceward/deadlineMs": 500})
    next_in_line = client.call("pay", {"ref": "a"}, meta={"progressToken": "a"})
    assert words(next_in_line) == "paid a" and "slot" in reasons(client, "a")[0]
    assert [call["pid"] == hung for call in rig.calls()] == [False]
    until(lambda: not alive(hung))


def test_by_default_a_stuck_call_leaves_the_others_alone(rig):
    client = rig.stdio()
    other = start_running(rig, client, "pay", {"ref": "a", "gate": "go"})
    assert code(client.call("stuck", meta={"onceward/deadlineMs": 500})) == "OUTCOME_UNKNOWN"
    rig.mark("go")
    assert words(client.finish(other)) == "paid a" and len(rig.events("boot")) == 1


def test_a_replay_takes_nobodys_place_in_a_full_queue(rig):
    rig.configure("max_running = 1\nmax_queued = 2")
    busy = rig.http(OLD)
    other = busy.another()
    other.call("pay", {"ref": "k"}, key="k")
    calls = [start_running(rig, busy, "pay", {"ref": "a", "gate": "go"})]
    calls += [start_waiting(busy, "pay", {"ref": ref}) for ref in "bc"]
    assert operation(other.call("pay", {"ref": "k"}, key="k"))["replayed"]
    rig.mark("go")
    assert [code(busy.finish(call)) for call in calls] == [None] * 3


def test_a_stuck_read_does_not_end_the_server(rig):
    rig.configure('on_stuck = "restart"')
    client = rig.stdio()
    write = start_running(rig, client, "pay", {"ref": "a", "gate": "go"})
    read = client.call("peek", {"ref": "b", "gate": "never"}, meta={"onceward/deadlineMs": 200})
    rig.mark("go")
    assert code(read) == "DEADLINE_EXCEEDED" and words(client.finish(write)) == "paid a"
