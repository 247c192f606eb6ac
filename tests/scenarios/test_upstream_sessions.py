"""A server's broken streams are resumed and its dead sessions renewed, unseen by the client."""

import pytest
from rig import code, until, words

CUT = {"ref": "a", "fault": "cut_midway"}


@pytest.mark.parametrize("flags", [[], ["--overlap"]], ids=["exact", "overlapping"])
def test_a_broken_stream_is_resumed_with_no_gap_and_no_repeat(rig, era, flags):
    rig.configure(flags=["--resumable", *flags], over="http")
    client = rig.stdio(era)
    assert words(client.call("pay", CUT, meta={"progressToken": "p"})) == "paid a"
    assert client.steps() == [1, 2, 3, 4]
    assert rig.events("resume") and len(rig.calls()) == 1


def test_a_404_on_resuming_does_not_mean_unsent(rig):
    rig.configure(flags=["--resumable"], over="http")
    client = rig.stdio()
    call = client.start("pay", {"ref": "a", "gate": "never"}, meta={"progressToken": "p"})
    until(client.steps)
    rig.disturb("forget")
    assert code(client.finish(call)) == "OUTCOME_UNKNOWN"
    assert words(client.call("pay", {"ref": "b"})) == "paid b"
    assert rig.effects() == ["a", "b"]


def test_a_new_node_resumes_from_the_stored_cursor(rig):
    rig.configure(flags=["--resumable"], over="http")
    client, args = rig.stdio(), {"ref": "a", "gate": "go"}
    client.start("pay", args, key="k", meta={"progressToken": "p"})
    until(client.steps)
    client.call("edit", {"ref": "synced after the cursor"})
    client.kill()
    rig.mark("go")
    assert words(rig.stdio().call("pay", args, key="k")) == "paid a"
    assert len(rig.calls()) == 1


def test_five_calls_on_a_forgotten_session_share_one_new_handshake(rig):
    rig.configure(over="http")
    client = rig.stdio()
    client.set_level("error")
    client.listen("bank://rates")
    client.call("echo")
    handshakes = len(rig.events("initialize"))
    restored = ["resources/subscribe", "logging/setLevel", "tools/list"]
    before = {method: len(rig.events(method)) for method in restored}
    rig.disturb("forget")
    calls = [client.start("pay", {"ref": ref}) for ref in "abcde"]
    assert [words(client.finish(call)) for call in calls] == [f"paid {ref}" for ref in "abcde"]
    assert sorted(rig.effects()) == list("abcde")
    until(lambda: all(len(rig.events(method)) > count for method, count in before.items()))
    assert len(rig.events("initialize")) == handshakes + 1


@pytest.mark.parametrize("status", ["400", "503"])
def test_a_session_that_dies_with_another_status_is_tested_and_renewed(rig, status):
    rig.configure(flags=["--forgotten", status], over="http")
    client = rig.stdio()
    client.call("echo")
    rig.disturb("forget")
    first = client.answer(client.start("pay", {"ref": "first"}))
    assert words(client.call("echo", {"text": "ok"})) == "ok"
    assert words(client.call("pay", {"ref": "later"})) == "paid later"
    succeeded = "result" in first and not first["result"].get("isError")
    assert rig.effects("first") == succeeded


def test_a_write_that_got_a_503_is_not_resent(rig):
    rig.configure(over="http")
    client = rig.stdio()
    assert code(client.call("pay", {"ref": "a", "fault": "status_503"})) == "OUTCOME_UNKNOWN"
    client.call("pay", {"ref": "b"})
    assert rig.effects() == ["b"]
