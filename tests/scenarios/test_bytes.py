"""Odd bytes from a server reach the client safely, or not at all."""

import json

from rig import code, operation, until, words


def test_noise_on_a_servers_stdout_goes_to_the_log(rig):
    rig.configure(flags=["--noisy"])
    client = rig.stdio()
    assert words(client.call("echo", {"text": "ok"})) == "ok"
    until(lambda: "witness banner" in rig.stderr())
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in client.lines)


def test_bytes_that_are_not_text_are_replaced_and_the_answer_is_kept(rig):
    client = rig.stdio()
    client.call("echo")
    quiet = rig.stderr()
    args = {"ref": "a", "result": '{"content":[{"type":"text","text":"caf\xe9!"}]}'}
    for _ in range(2):
        assert words(client.call("pay", args, key="k")) == "caf\ufffd!"
    assert rig.effects() == ["a"]
    assert rig.stderr() != quiet, "a warning is due"


def test_half_a_surrogate_pair_passes_both_ways_and_is_stored(rig, connect):
    client, half = connect(), "cut \ud83d"
    for _ in range(2):
        assert words(client.call("pay", {"ref": half}, key="k")) == f"paid {half}"
    assert rig.effects() == [half]
    assert rig.operations(tool="pay")[0]["arguments"] == {"ref": half}


def test_big_numbers_reach_the_server(rig, connect):
    connect().call("pay", {"ref": "a", "amount": 10**40 + 1})
    assert rig.calls()[0]["args"]["amount"] == 10**40 + 1


def test_an_oversized_answer_leaves_its_write_unknown_and_other_calls_unharmed(rig, upstream):
    upstream(top='max_message = "1MiB"')
    client = rig.stdio()
    other = client.start("pay", {"ref": "other", "gate": "go"})
    until(rig.effects)
    result = client.call("pay", {"ref": "big", "size": 3_000_000})
    assert operation(result)["state"] == "unknown" and "max_message" in words(result)
    rig.mark("go")
    assert code(client.finish(other)) is None
    assert rig.effects() == ["other", "big"]


def test_text_from_a_tool_never_reaches_a_terminal_as_control_codes(rig):
    hostile = "\x1b]0;title\x07\x1b[2J\x9b31m"
    called = rig.cli("call", "pay", json.dumps({"ref": hostile}))
    shown = rig.cli("show", rig.reaches("succeeded")["id"])
    assert "paid" in called.stdout and "paid" in shown.stdout
    for run in [called, shown, rig.cli("log")]:
        assert not {"\x1b", "\x07", "\x9b"} & set(run.stdout + run.stderr)
