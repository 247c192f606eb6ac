"""Without a key, a repeat runs unless the caller cannot have heard the earlier outcome."""

import json

import pytest
from clients import TIMED_OUT
from rig import NEW, OLD, code, operation, until, words
from waiting import let_pass

PAYMENT = {"ref": "a", "gate": "go"}


def admitted(client):
    """Returns once the gateway has dealt with everything sent before on this pipe."""
    client.call("edit", {"ref": "barrier"})


def lose_answer(rig, client, arguments=PAYMENT, tool="pay", state="succeeded"):
    call = client.start(tool, arguments)
    until(rig.effects)
    client.cancel(call, TIMED_OUT)
    admitted(client)
    rig.mark("go")
    return rig.reaches(state, tool)


def test_a_delivered_write_can_be_repeated_at_once_on_any_node(rig):
    for client in [rig.stdio(), rig.http()] * 5:
        assert not operation(client.call("pay", {"ref": "a"}))["replayed"]
    assert rig.effects("a") == 10


def test_a_repeat_of_an_aborted_write_runs(rig):
    rig.configure(over="http")
    client, args = rig.stdio(), {"ref": "a", "fault": "status_403"}
    assert operation(client.call("pay", args))["state"] == "aborted"
    assert words(client.call("pay", args)) == "paid a"


def test_identical_writes_in_one_parallel_batch_all_run(rig):
    client = rig.stdio()
    admitted(client)
    calls = [client.start("pay", PAYMENT) for _ in range(3)]
    until(lambda: rig.effects("a") == 3)
    rig.mark("go")
    assert [words(client.finish(call)) for call in calls] == ["paid a"] * 3


def test_a_later_repeat_joins_the_write_that_still_runs(rig):
    client = rig.stdio()
    first = client.start("pay", PAYMENT)
    until(rig.effects)
    let_pass(2.1)
    second = client.start("pay", PAYMENT)
    admitted(client)
    rig.mark("go")
    first, second = client.finish(first), client.finish(second)
    assert operation(second)["id"] == operation(first)["id"] and operation(second)["replayed"]
    assert second["content"][1:] == first["content"]
    assert rig.effects() == ["a"]


def test_a_repeat_joins_a_queued_write_whose_caller_waits(rig):
    client, args = rig.stdio(), {"ref": "a", "path": "/notes"}
    client.start("edit", {"ref": "holder", "path": "/notes", "gate": "go"})
    first = client.start("pay", args)
    rig.reaches("queued")
    let_pass(2.1)
    second = client.start("pay", args)
    admitted(client)
    rig.mark("go")
    assert operation(client.finish(first))["id"] == operation(client.finish(second))["id"]
    assert rig.effects() == ["a"]


def test_an_undelivered_answer_is_given_once_even_after_a_restart(rig):
    client = rig.stdio()
    lost = lose_answer(rig, client)
    client.kill()
    client = rig.stdio()
    stored, fresh = (client.call("pay", PAYMENT) for _ in range(2))
    assert operation(stored)["id"] == lost["id"] and operation(stored)["replayed"]
    notice, answer = stored["content"]
    assert notice["type"] == "text" and answer["text"] == "paid a"
    assert words(fresh) == "paid a" and rig.effects("a") == 2


def test_a_stored_answer_keeps_its_error_flag(rig):
    client, args = rig.stdio(), {**PAYMENT, "fault": "error"}
    lose_answer(rig, client, args, state="failed")
    stored = client.call("pay", args)
    assert stored["isError"] and "declined a" in words(stored)
    assert rig.effects() == ["a"]


@pytest.mark.parametrize(("tool", "noticed"), [("bill", True), ("strict_bill", False)])
def test_the_notice_goes_into_structured_content_where_the_schema_allows(rig, tool, noticed):
    result = json.dumps({"content": [], "structuredContent": {"total": 3}})
    client, args = rig.stdio(), {**PAYMENT, "result": result}
    lose_answer(rig, client, args, tool)
    structured = client.call(tool, args)["structuredContent"]
    assert bool(structured.pop("onceward_notice", None)) == noticed
    assert structured == {"total": 3} and rig.effects() == ["a"]


def test_an_undelivered_answer_is_stale_once_a_later_write_took_its_lock(rig):
    client, args = rig.stdio(), {**PAYMENT, "path": "/notes"}
    lose_answer(rig, client, args)
    client.call("edit", {"ref": "later", "path": "/notes"})
    assert not operation(client.call("pay", args))["replayed"]
    assert rig.effects("a") == 2


def test_an_undelivered_answer_is_stale_after_the_repeat_window(rig):
    rig.configure(top='repeat_window = "1s"')
    client = rig.stdio()
    lose_answer(rig, client)
    let_pass(1.1)
    assert not operation(client.call("pay", PAYMENT))["replayed"]
    assert rig.effects("a") == 2


def test_an_unknown_write_refuses_repeats_past_the_window_and_across_restarts(rig):
    rig.configure(top='repeat_window = "0.1s"')
    client, args = rig.stdio(), {"ref": "a", "fault": "die_after"}
    lost = operation(client.call("pay", args))
    client.kill()
    let_pass(0.2)
    refusal = rig.stdio().call("pay", args)
    assert code(refusal) == "OUTCOME_UNKNOWN" and lost["id"] in words(refusal)
    assert rig.effects() == ["a"]


def test_an_unknown_outranks_a_delivered_twin(rig):
    client = rig.stdio()
    admitted(client)
    doubted, delivered = (client.start("pay", PAYMENT) for _ in range(2))
    until(lambda: rig.effects("a") == 2)
    client.cancel(doubted)
    until(lambda: rig.events("cancel"))
    rig.mark("go")
    client.finish(delivered)
    rig.reaches("unknown")
    assert code(client.call("pay", PAYMENT)) == "OUTCOME_UNKNOWN"
    assert rig.effects("a") == 2


@pytest.mark.parametrize(("reason", "effects"), [("TIMEOUT", 1), ("user pressed stop", 2)])
def test_only_a_timeout_that_crosses_the_answer_makes_it_undelivered(rig, reason, effects):
    client = rig.stdio()
    call = client.start("pay", {"ref": "a"})
    client.finish(call)
    client.cancel(call, reason)
    assert "paid a" in words(client.call("pay", {"ref": "a"}))
    assert rig.effects("a") == effects


def test_a_client_that_times_out_in_silence_pays_once(rig):
    rig.configure(top='answer_within = "1s"')
    client = rig.stdio()
    assert code(client.call("pay", PAYMENT)) == "STILL_RUNNING"
    rig.mark("go")
    rig.reaches("succeeded")
    assert "paid a" in words(client.call("pay", PAYMENT))
    assert rig.effects() == ["a"]


def test_identity_sees_through_a_reworded_retry(rig):
    rig.configure('[servers.bank.tools.pay]\nidentity = ["ref"]')
    client = rig.stdio()
    lose_answer(rig, client, {**PAYMENT, "memo": "rent"})
    assert words(client.call("pay", {"ref": "b", "memo": "rent"})) == "paid b"
    assert operation(client.call("pay", {"ref": "a", "memo": "this month's rent"}))["replayed"]
    assert rig.effects() == ["a", "b"]


def test_a_read_without_a_key_is_never_answered_from_the_ledger(rig):
    rig.configure(top='answer_within = "1s"')
    client = rig.stdio()
    assert code(client.call("peek", PAYMENT)) == "STILL_RUNNING"
    rig.mark("go")
    rig.reaches("succeeded", "peek")
    assert words(client.call("peek", PAYMENT)) == "paid a"
    assert len(rig.calls("peek")) == 2


def test_two_servers_that_share_only_a_name_do_not_guard_each_other(rig):
    args = {"ref": "a", "fault": "die_after"}
    assert code(rig.stdio().call("pay", args)) == "OUTCOME_UNKNOWN"
    rig.configure(flags=["--page", "500"])
    assert words(rig.stdio().call("pay", args)) == "paid a"


def test_two_different_writes_with_one_request_id_both_run(rig, connect):
    client = connect()
    for ref in "ab":
        call = client.send({**client.tool_call("pay", {"ref": ref}), "id": 7})
        assert words(client.finish(call)) == f"paid {ref}"
    assert rig.effects() == ["a", "b"]


@pytest.mark.parametrize("era", [OLD, NEW])
def test_overlapping_posts_with_one_id_each_get_their_own_answer(rig, era):
    client = rig.http(era)
    messages = [client.tool_call("pay", {"ref": ref, "gate": "go"}) for ref in "ab"]
    calls = [client.send({**message, "id": 1}) for message in messages]
    until(lambda: len(rig.effects()) == 2)
    if era == OLD:
        client.cancel(calls[0])  # It names id 1, so it could mean either.
    rig.mark("go")
    assert [words(client.finish(call)) for call in calls] == ["paid a", "paid b"]
    assert not rig.events("cancel")


def test_a_caller_that_left_before_its_server_started_is_no_parallel_batch(rig):
    rig.configure(flags=["--start-gate", "up"])
    client, payment = rig.http(OLD), {"ref": "a", "hold": 0.5}
    first = client.start("pay", payment)
    first.response()  # Its stream has opened, so the gateway has the call.
    first.drop()
    retry = client.start("pay", payment)
    retry.response()
    rig.mark("up")
    assert "paid a" in words(client.finish(retry)) and rig.effects() == ["a"]
