"""`onceward_operation` lets a model find, await, cancel and settle its own calls."""

import pytest
from rig import code, operation, until, words

LOST = {"ref": "a", "fault": "die_after"}


def receipt_for(rig, arguments):
    rig.configure(top='answer_within = "1s"')
    client = rig.stdio()
    receipt = client.call("pay", arguments, meta={"progressToken": "p"})
    assert code(receipt) == "STILL_RUNNING"
    until(rig.effects)
    return client, operation(receipt)["id"]


def test_its_schema_is_flat(rig):
    schema = rig.stdio().tools()["onceward_operation"]["inputSchema"]
    assert not {"oneOf", "anyOf", "allOf", "$defs"} & set(schema)
    assert set(schema["properties"]) == {"action", "operation", "outcome", "note"}
    assert set(schema["properties"]["action"]["enum"]) == {"list", "wait", "cancel", "resolve"}


def test_list_shows_what_is_in_doubt(rig):
    client = rig.stdio()
    lost = operation(client.call("pay", LOST))["id"]
    listed = words(client.manage("list"))
    assert lost in listed and "unknown" in listed


def test_wait_gives_receipts_with_progress_and_then_the_result_on_any_node(rig):
    client, running = receipt_for(rig, {"ref": "a", "gate": "go", "pad": 12})
    again = client.manage("wait", running)
    assert code(again) == "STILL_RUNNING" and "." * 12 in words(again)
    other = rig.stdio()
    rig.mark("go")
    rig.reaches("succeeded")
    result = other.manage("wait", running)
    assert words(result) == "paid a" and operation(result)["id"] == running


def test_an_answer_fetched_with_wait_counts_as_delivered(rig):
    args = {"ref": "a", "gate": "go"}
    client, running = receipt_for(rig, args)
    rig.mark("go")
    until(lambda: "paid a" in words(client.manage("wait", running)))
    client.call("pay", args)
    assert until(lambda: rig.effects("a") == 2)


def test_cancel_reaches_the_server(rig):
    client, running = receipt_for(rig, {"ref": "a", "gate": "never"})
    client.manage("cancel", running)
    until(lambda: rig.events("cancel"))
    assert rig.reaches("unknown")["id"] == running


@pytest.mark.parametrize(("outcome", "state"), [("done", "succeeded"), ("not_done", "aborted")])
def test_resolve_needs_a_note_and_records_it(rig, outcome, state):
    client = rig.stdio()
    lost = operation(client.call("pay", LOST))["id"]
    assert client.manage("resolve", lost, outcome=outcome)["isError"]
    assert rig.show(lost)["state"] == "unknown"
    assert not client.manage("resolve", lost, outcome=outcome, note="read the books").get("isError")
    shown = rig.show(lost)
    assert shown["state"] == state and "read the books" in str(shown)


def test_resolving_can_be_kept_for_people(rig):
    rig.configure(top="model_may_resolve = false")
    client = rig.stdio()
    lost = operation(client.call("pay", LOST))["id"]
    assert client.manage("resolve", lost, outcome="not_done", note="trust me")["isError"]
    assert rig.show(lost)["state"] == "unknown"


def test_the_tool_can_be_removed(rig):
    rig.configure(top="operation_tool = false")
    client = rig.stdio()
    assert "onceward_operation" not in client.tools()
    params = {"name": "onceward_operation", "arguments": {"action": "list"}}
    assert client.error("tools/call", params)["code"] == -32602


def test_bad_arguments_are_errors_that_the_model_can_read(rig):
    client = rig.stdio()
    for arguments in [
        {},
        {"action": "dance"},
        {"action": "wait"},
        {"action": "wait", "operation": 7},
        {"action": "cancel", "operation": "no-such-operation"},
    ]:
        result = client.call("onceward_operation", arguments)
        assert result["isError"] and words(result), arguments


def test_wait_does_not_revive_a_write_that_its_caller_cancelled(rig):
    client = rig.stdio()
    call = client.start("put", {"ref": "a", "gate": "never"})
    until(rig.effects)
    client.cancel(call)
    cancelled = rig.reaches("unknown", "put")["id"]
    assert code(client.manage("wait", cancelled)) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]


@pytest.mark.parametrize(("later", "effects"), [([], ["a", "a"]), (["b"], ["a", "b"])])
def test_wait_repeats_a_dead_nodes_idempotent_write_unless_another_followed(rig, later, effects):
    first = rig.stdio()
    first.start("put", {"ref": "a", "path": "/notes", "gate": "go"})
    until(rig.effects)
    first.kill()
    lost, client = rig.reaches("unknown", "put")["id"], rig.stdio()
    rig.mark("go")
    for ref in later:
        client.call("put", {"ref": ref, "path": "/notes"})
    assert code(client.manage("wait", lost)) == ("OUTCOME_UNKNOWN" if later else None)
    assert rig.effects() == effects
