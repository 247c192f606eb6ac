"""With a key, telling a retry from a new call is a guarantee."""

import pytest
from rig import code, operation, until, words
from waiting import let_pass


def test_the_idempotency_key_header_is_the_same_key(rig, era):
    client = rig.http(era)
    first = client.finish(
        client.send(client.tool_call("pay", {"ref": "a"}), {"Idempotency-Key": "k"})
    )
    again = client.call("pay", {"ref": "a"}, key="k")
    assert operation(again)["id"] == operation(first)["id"] and operation(again)["replayed"]
    assert rig.effects() == ["a"]


def test_a_key_replays_a_tool_error_unchanged(rig):
    client, args = rig.stdio(), {"ref": "a", "fault": "error"}
    first, again = (client.call("pay", args, key="k") for _ in range(2))
    assert again["isError"] and again["content"] == first["content"]
    assert operation(again)["state"] == "failed"
    assert rig.effects() == ["a"]


def test_a_key_replays_a_protocol_error_unchanged(rig):
    client, args = rig.stdio(), {"ref": "a", "fault": "rpc_error"}
    first, again = (client.answer(client.start("pay", args, key="k")) for _ in range(2))
    assert first["error"] == {"code": -32050, "message": "no funds for a", "data": {"short": 5}}
    assert again["error"] == first["error"]
    assert rig.effects() == ["a"]


def test_a_key_cannot_be_reused_for_another_tool(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="k")
    assert code(client.call("put", {"ref": "a"}, key="k")) == "KEY_REUSED"
    assert rig.effects() == ["a"]


def test_numbers_that_differ_only_past_a_float_are_different_arguments(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "a", "n": 10**30}, key="k")
    assert code(client.call("pay", {"ref": "a", "n": 10**30 + 1}, key="k")) == "KEY_REUSED"


def test_two_keys_are_two_operations_even_with_equal_arguments(rig):
    client = rig.stdio()
    calls = [client.start("pay", {"ref": "a", "gate": "go"}, key=key) for key in "xy"]
    until(lambda: rig.effects("a") == 2)
    rig.mark("go")
    assert len({operation(client.finish(call))["id"] for call in calls}) == 2


def test_a_key_whose_call_was_never_sent_may_come_again(rig):
    rig.configure(over="http")
    client, args = rig.stdio(), {"ref": "a", "fault": "status_429"}
    refused, again = (client.call("pay", args, key="k") for _ in range(2))
    assert operation(refused)["state"] == "aborted" and words(again) == "paid a"
    assert operation(again)["id"] == operation(refused)["id"]
    assert rig.effects() == ["a"]


@pytest.mark.parametrize("key", ["", "k" * 256, 7, ["k"]], ids=["empty", "long", "number", "list"])
def test_a_malformed_key_is_refused_and_not_ignored(rig, key):
    client = rig.stdio()
    params = {"name": "pay", "arguments": {"ref": "a"}, "_meta": {"onceward/key": key}}
    assert client.error("tools/call", params)["code"] == -32602
    assert words(client.call("pay", {"ref": "b"}, key="k" * 255)) == "paid b"
    assert rig.effects() == ["b"]


def test_the_server_sees_the_operation_id_and_none_of_our_other_keys(rig):
    meta = {"onceward/deadlineMs": 60_000, "onceward/locks": ["x"], "onceward/after": [], "a/b": 1}
    result = rig.stdio().call("pay", {"ref": "a"}, key="k", meta=meta)
    sent = rig.calls()[0]["meta"]
    assert {name for name in sent if name.startswith("onceward/")} == {"onceward/operationId"}
    assert (sent["onceward/operationId"], sent["a/b"]) == (operation(result)["id"], 1)


def test_a_key_is_free_again_after_its_retention(rig):
    rig.configure(top='retention = "1s"')
    rig.stdio().call("pay", {"ref": "a"}, key="k")
    let_pass(1.1)
    client = rig.stdio()
    assert until(lambda: words(client.call("pay", {"ref": "b"}, key="k")) == "paid b")


def test_a_key_whose_answer_was_dropped_for_space_does_not_run_again(rig):
    rig.configure(top='max_ledger_size = "1MiB"')
    client = rig.stdio()
    for ref in "abcdef":
        client.call("pay", {"ref": ref, "size": 600_000}, key=ref)
    client, oldest = rig.stdio(), {"ref": "a", "size": 600_000}
    assert until(lambda: code(client.call("pay", oldest, key="a")) == "RESULT_EXPIRED")
    assert rig.effects("a") == 1
