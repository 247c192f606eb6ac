"""An attempt is not sent, answered or maybe sent, and only what is safe is sent again."""

import pytest
from rig import code, free_port, operation, words


def verdict(result):
    return operation(result)["state"], code(result)


UNSENT, IN_DOUBT = ("aborted", "SERVER_UNAVAILABLE"), ("unknown", "OUTCOME_UNKNOWN")


@pytest.mark.parametrize("status", [401, 403, 429])
def test_a_refused_write_is_unsent_and_left_to_the_caller(rig, status):
    rig.configure(over="http")
    assert verdict(rig.stdio().call("pay", {"ref": "a", "fault": f"status_{status}"})) == UNSENT
    assert len(rig.events("refused")) == 1 and rig.effects() == []


def test_a_refusal_that_is_not_trusted_leaves_doubt(rig):
    rig.configure("trust_refusals = false", over="http")
    assert verdict(rig.stdio().call("pay", {"ref": "a", "fault": "status_429_after"})) == IN_DOUBT
    assert rig.effects() == ["a"]


@pytest.mark.parametrize("fault", ["status_502_after", "cut"])
def test_a_write_whose_answer_was_lost_is_not_sent_again(rig, server_era, fault):
    rig.configure(over="http", revision=server_era)
    assert verdict(rig.stdio().call("pay", {"ref": "a", "fault": fault})) == IN_DOUBT
    assert len(rig.calls()) == 1


@pytest.mark.parametrize("fault", ["status_502_after", "cut", "status_429"])
def test_a_read_whose_answer_was_lost_is_asked_again(rig, server_era, fault):
    rig.configure(over="http", revision=server_era)
    assert words(rig.stdio().call("peek", {"ref": "a", "fault": fault})) == "paid a"


def test_a_server_that_cannot_be_reached_got_nothing(rig):
    client = rig.stdio(args=("wrap", f"http://127.0.0.1:{free_port()}/mcp"))
    assert verdict(client.call("pay", {"ref": "a"})) == UNSENT


def test_an_idempotent_call_is_resent_as_the_same_operation(rig):
    result = rig.stdio().call("put", {"ref": "a", "fault": "die_after"})
    assert words(result) == "paid a"
    ids = [call["meta"]["onceward/operationId"] for call in rig.calls("put")]
    assert ids == [operation(result)["id"]] * 2


@pytest.mark.parametrize("retries", [0, 2])
def test_retries_are_bounded(rig, retries):
    rig.configure(f"retries = {retries}")
    result = rig.stdio().call("peek", {"ref": "a", "fault": "die_always"})
    assert result["isError"] and operation(result)["state"] == "aborted"
    assert len(rig.calls("peek")) == 1 + retries


def test_an_idempotent_call_that_runs_out_of_retries_is_unknown(rig):
    rig.configure("retries = 1")
    assert verdict(rig.stdio().call("put", {"ref": "a", "fault": "die_always"})) == IN_DOUBT
    assert len(rig.calls("put")) == 2


def test_an_answered_error_is_not_retried(rig):
    assert rig.stdio().call("put", {"ref": "a", "fault": "error"})["isError"]
    assert rig.effects() == ["a"]


@pytest.mark.parametrize(
    "setting", ["trust_hints = false", '[servers.bank.tools."pe*"]\neffect = "write"']
)
def test_configuration_overrules_a_read_only_hint(rig, setting):
    rig.configure(setting)
    assert verdict(rig.stdio().call("peek", {"ref": "a", "fault": "die_after"})) == IN_DOUBT
    assert rig.effects() == ["a"]


@pytest.mark.parametrize("own", [{}, {"request_id": "mine"}], ids=["filled", "given"])
def test_a_key_argument_makes_resending_safe(rig, own):
    rig.configure('[servers.bank.tools.pay]\nkey_argument = "request_id"')
    result = rig.stdio().call("pay", {"ref": "a", "fault": "die_before", **own})
    assert words(result) == "paid a"
    expected = own.get("request_id", operation(result)["id"])
    assert [call["args"]["request_id"] for call in rig.calls()] == [expected] * 2


def test_progress_keeps_rising_across_attempts(rig):
    rig.configure(over="http")
    client = rig.stdio()
    client.call("peek", {"ref": "a", "fault": "cut_midway"}, meta={"progressToken": "p"})
    assert len(rig.calls("peek")) == 2
    assert len(client.steps()) >= 4 and client.steps() == sorted(set(client.steps()))


@pytest.mark.parametrize(
    ("tool", "setting"), [("pay", 'key_argument = "request_id"'), ("put", 'effect = "write"')]
)
def test_a_write_is_resent_only_if_it_was_safe_to_repeat_and_still_is(rig, tool, setting):
    rig.configure("retries = 0")
    lost = {"ref": "a", "fault": "die_after"}
    assert code(rig.stdio().call(tool, lost, key="k")) == "OUTCOME_UNKNOWN"
    rig.configure(f"[servers.bank.tools.{tool}]\n{setting}")
    assert code(rig.stdio().call(tool, lost, key="k")) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]
