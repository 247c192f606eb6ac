"""A write happens at most once, and its outcome is told honestly (P1 to P4, P6, P7)."""

import json

from rig import RECONCILE, operation, until, words


def test_wrap_keeps_names_and_adds_one_tool(rig):
    client = rig.stdio(args=rig.wrap("--noisy"))
    names = [tool["name"] for tool in client.request("tools/list")["tools"]]
    assert "pay" in names
    assert [name for name in names if "onceward" in name] == ["onceward_operation"]
    assert words(client.call("echo", {"text": "你好 🙂"})) == "你好 🙂"
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in client.lines)


def test_a_key_outlives_the_gateway(rig, connect):
    client = connect()
    first = client.call("pay", {"ref": "a", "to": "x"}, key="k")
    client.kill()
    again = connect().call("pay", {"to": "x", "ref": "a"}, key="k")
    assert again["content"] == first["content"]
    assert operation(again)["id"] == operation(first)["id"]
    assert (operation(first)["replayed"], operation(again)["replayed"]) == (False, True)
    assert rig.effects() == ["a"]


def test_a_key_cannot_be_reused_for_another_call(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="k")
    refusal = client.call("pay", {"ref": "b"}, key="k")
    assert refusal["isError"] and operation(refusal)["code"] == "KEY_REUSED"
    assert rig.effects() == ["a"]


def test_three_nodes_racing_on_one_key_pay_once(rig):
    clients = [rig.stdio() for _ in range(3)]
    calls = [(c, c.start("pay", {"ref": "a", "hold": 0.5}, key="k")) for c in clients * 5]
    assert {words(client.finish(call)) for client, call in calls} == {"paid a"}
    assert rig.effects() == ["a"]


def test_asking_twice_on_purpose_runs_twice(rig, connect):
    client = connect()
    for _ in range(5):
        assert words(client.call("pay", {"ref": "a"})) == "paid a"
    assert rig.effects("a") == 5


def test_a_keyless_retry_after_a_dropped_connection_pays_once(rig):
    client = rig.http()
    dropped = client.start("pay", {"ref": "a", "hold": 1})
    until(rig.effects)
    dropped.close()
    rig.reaches("succeeded")
    retry = client.call("pay", {"ref": "a", "hold": 1})
    assert "paid a" in words(retry) and not retry.get("isError") and operation(retry)["replayed"]
    assert rig.effects("a") == 1
    client.call("pay", {"ref": "a", "hold": 1})
    assert rig.effects("a") == 2


def test_a_keyless_retry_after_a_client_timeout_pays_once(rig):
    client = rig.stdio()
    first = client.start("pay", {"ref": "a", "hold": 1})
    until(rig.effects)
    client.notify("notifications/cancelled", {"requestId": first, "reason": "Request timed out"})
    assert "paid a" in words(client.call("pay", {"ref": "a", "hold": 1}))
    assert rig.effects("a") == 1
    assert client.box(first).empty() and not rig.events("cancel")


def test_a_deliberate_cancel_reaches_the_server(rig):
    client = rig.stdio()
    call = client.start("stuck")
    until(lambda: rig.events("call"))
    client.notify("notifications/cancelled", {"requestId": call, "reason": "user pressed stop"})
    assert until(lambda: rig.events("cancel"))


def test_a_server_that_dies_leaves_an_unknown_until_a_person_decides(rig):
    client, args = rig.stdio(), {"ref": "a", "fault": "die_before"}
    lost = operation(client.call("pay", args))
    assert (lost["state"], lost["code"]) == ("unknown", "OUTCOME_UNKNOWN")
    assert operation(client.call("pay", args))["code"] == "OUTCOME_UNKNOWN"
    assert len(rig.events("call")) == 1
    listed = json.loads(rig.cli("log", "--state", "unknown", "--json").stdout)
    assert (listed["id"], listed["tool"], listed["arguments"]) == (lost["id"], "pay", args)
    assert rig.cli("resolve", lost["id"], "--not-done").returncode == 0
    assert words(client.call("pay", args)) == "paid a"
    assert rig.effects() == ["a"]


def test_a_gateway_killed_in_mid_call_does_not_resend(rig, connect):
    client = connect()
    held_open = client.start("pay", {"ref": "a", "gate": "never"}, key="k")
    until(rig.effects)
    client.kill()
    del held_open
    retry = connect().call("pay", {"ref": "a", "gate": "never"}, key="k")
    assert operation(retry)["state"] == "unknown"
    assert rig.effects() == ["a"]


def test_a_reconcile_rule_settles_both_ways(rig):
    rig.configure(RECONCILE)
    client = rig.stdio()
    for ref, fault in [("a", "die_after"), ("b", "die_before")]:
        result = client.call("pay", {"ref": ref, "fault": fault}, key=ref)
        assert operation(result)["state"] == "succeeded" and not result.get("isError")
    assert rig.effects() == ["a", "b"]


def test_a_read_is_retried(rig):
    assert words(rig.stdio().call("flaky_read")) == "read"


def test_progress_does_not_extend_a_deadline(rig):
    rig.configure('[servers.bank.tools.stuck]\ndeadline = "2s"')
    client = rig.stdio()
    result = client.call("stuck", meta={"progressToken": "p"})
    assert operation(result)["code"] == "OUTCOME_UNKNOWN"
    assert any(
        json.loads(line).get("params", {}).get("progressToken") == "p" for line in client.lines
    )
    assert until(lambda: rig.events("cancel"))


def test_long_work_gets_a_receipt_and_can_be_awaited(rig):
    rig.configure(top='answer_within = "1s"')
    client = rig.stdio()
    client.request("tools/list")
    result = client.call("pay", {"ref": "a", "hold": 2.5})
    assert operation(result)["code"] == "STILL_RUNNING"
    wait = {"action": "wait", "operation": operation(result)["id"]}
    assert until(lambda: "paid a" in words(client.call("onceward_operation", wait)))
    assert rig.effects() == ["a"]


def test_payloads_pass_unchanged(rig):
    client = rig.stdio()
    numbers = '{"n":12345678901234567890123,"d":0.10000000000000000001}'
    raw = f'{{"content":[],"x-new":{numbers},"_meta":{{"a/b":1}}}}'
    result = client.call("literal", {"result": raw}, meta={"vendor/tag": [1]})
    assert result["_meta"]["a/b"] == 1
    assert b"12345678901234567890123" in client.lines[-1]
    assert b"0.10000000000000000001" in client.lines[-1]
    assert rig.events("call")[0]["meta"]["vendor/tag"] == [1]
    assert len(words(client.call("blob", {"size": 20_000_000}))) == 20_000_000


def test_bad_input_gets_an_error_and_the_connection_lives(rig):
    client = rig.stdio()
    for junk in [
        b"not json",
        b"[" * 100_000,
        b'{"jsonrpc":"2.0","id":"x","method":"tools/call","params":7}',
    ]:
        client.write(junk)
    assert "error" in client.answer("x")
    assert words(client.call("echo", {"text": "ok"})) == "ok"


def test_no_server_outlives_a_killed_gateway(rig):
    rig.configure(flags=["--stubborn"])
    client = rig.stdio()
    client.call("echo")
    assert rig.servers_alive()
    client.kill()
    assert until(lambda: not rig.servers_alive())
