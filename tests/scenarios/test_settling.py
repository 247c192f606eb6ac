"""Only evidence or a recorded decision ends the doubt about a write (P3)."""

import json

import pytest
from rig import RECONCILE, code, operation, until, words


def test_a_read_that_fails_proves_nothing(rig):
    rig.configure(f'deadline = "4s"\n{RECONCILE}')
    rig.mark("receipts-down")
    assert code(rig.stdio().call("pay", {"ref": "a", "fault": "die_before"})) == "OUTCOME_UNKNOWN"
    assert rig.calls("receipt") and len(rig.calls()) == 1


def test_not_yet_from_a_remote_server_is_not_never(rig):
    rig.configure(f'deadline = "4s"\n{RECONCILE}', over="http")
    result = rig.stdio().call("pay", {"ref": "a", "fault": "cut", "before_gate": "go"})
    assert code(result) == "OUTCOME_UNKNOWN"
    assert rig.events("receipt") and len(rig.calls()) == 1


def test_a_write_that_lands_within_the_settle_time_is_not_resent(rig):
    rig.configure(f'{RECONCILE}settle = "4s"', over="http")
    client = rig.stdio()
    call = client.start("pay", {"ref": "a", "fault": "cut", "before_gate": "go"})
    until(lambda: rig.events("receipt"))
    rig.mark("go")
    assert operation(client.finish(call))["state"] == "succeeded"
    assert len(rig.calls()) == 1


def test_a_fresh_attempt_follows_a_read_that_began_after_the_settle_time(rig):
    rig.configure(f'{RECONCILE}settle = "2s"', over="http")
    assert words(rig.stdio().call("pay", {"ref": "a", "fault": "status_503"})) == "paid a"
    assert rig.calls("receipt")[-1]["at"] - rig.events("refused")[0]["at"] >= 1.9
    assert rig.effects() == ["a"]


def test_it_happened_is_believed_without_waiting_to_settle(rig):
    rig.configure(f'{RECONCILE}settle = "1h"')
    result = rig.stdio().call("pay", {"ref": "a", "fault": "die_after"})
    assert operation(result)["state"] == "succeeded" and rig.effects() == ["a"]


def test_nothing_is_resent_to_a_tool_whose_definition_changed(rig):
    rig.configure(RECONCILE)
    client = rig.stdio()
    client.tools()
    rig.mark("revised")  # Seen only by whoever lists the tools again.
    result = client.call("pay", {"ref": "a", "fault": "die_before"})
    assert result["isError"] and operation(result)["state"] == "aborted"
    assert len(rig.calls()) == 1


def test_a_write_left_by_a_killed_gateway_is_reconciled_by_the_next(rig):
    rig.configure(RECONCILE)
    client, args = rig.stdio(), {"ref": "a", "gate": "never"}
    client.start("pay", args, key="k")
    until(rig.effects)
    client.kill()
    assert operation(rig.stdio().call("pay", args, key="k"))["state"] == "succeeded"
    assert rig.effects() == ["a"]


def overdue(rig):
    """A write that passed its deadline, at a server that will still answer."""
    rig.configure(flags=["--on-cancel", "answer"])
    client, args = rig.stdio(), {"ref": "a", "gate": "go"}
    client.call("echo")
    result = client.call("pay", args, key="k", meta={"onceward/deadlineMs": 1000})
    assert code(result) == "OUTCOME_UNKNOWN"
    return client, args, operation(result)["id"]


def test_a_late_result_settles_an_unknown(rig):
    client, args, _ = overdue(rig)
    rig.mark("go")
    rig.reaches("succeeded")
    assert words(client.call("pay", args, key="k")) == "paid a"
    assert rig.effects() == ["a"]


def test_a_late_result_overrules_a_wrong_decision_and_both_are_kept(rig):
    _, _, lost = overdue(rig)
    assert rig.cli("resolve", lost, "--not-done", "--note", "saw no entry").returncode == 0
    rig.mark("go")
    assert rig.reaches("succeeded")["id"] == lost
    shown = json.dumps(rig.show(lost))
    assert "saw no entry" in shown and "paid a" in shown


def test_a_write_resolved_as_done_is_not_run_again_for_its_key(rig):
    client, args = rig.stdio(), {"ref": "a", "fault": "die_after"}
    lost = operation(client.call("pay", args, key="k"))["id"]
    assert rig.cli("resolve", lost[:-4], "--done").returncode == 0
    again = client.call("pay", args, key="k")
    assert operation(again)["state"] == "succeeded" and not again.get("isError")
    assert rig.effects() == ["a"]


@pytest.mark.parametrize("state", ["succeeded", "running"])
def test_only_an_unknown_can_be_resolved(rig, state):
    rig.stdio().start("pay", {"ref": "a", "gate": "never" if state == "running" else None})
    target = rig.reaches(state)["id"]
    assert rig.cli("resolve", target, "--not-done").returncode != 0
    assert rig.show(target)["state"] == state


def test_the_next_gateway_does_not_resend_to_a_changed_tool_either(rig):
    rig.reconcile_after_kills()
    client, payment = rig.stdio(), {"ref": "a", "before_gate": "go"}
    client.start("pay", payment, key="k")
    until(rig.calls)
    client.kill()
    until(lambda: not rig.servers_alive())
    rig.mark("revised")
    rig.mark("go")
    assert operation(rig.stdio().call("pay", payment, key="k"))["state"] == "aborted"
    assert len(rig.calls()) == 1
