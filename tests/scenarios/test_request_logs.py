"""`--log-json` writes nothing but JSON lines, one for each call, and no secret."""

import json

from callers import STATIC, Bearer, grant
from packeting import get, packet, post
from rig import operation, until
from test_spans import CALLERS_SPAN, SECRET, TRACE, TRACE_ID
from waiting import PATIENCE


def logged(rig, event):
    return [line for line in map(json.loads, rig.stderr().splitlines()) if line["event"] == event]


def stop(process):
    process.terminate()
    assert process.wait(PATIENCE) == 0


def test_each_call_has_a_line_with_its_operation_and_no_secret(rig):
    rig.configure(f'env = {{ WITNESS_TOKEN = "{SECRET}-env" }}', top=STATIC)
    token = grant(rig, "ann")
    gateway = process, port = rig.gateway("serve", "--log-json")
    ann, args = Bearer(gateway, token, path="/servers/bank/mcp"), {"ref": SECRET}
    paid, _ = [ann.call("pay", args, key=SECRET, meta=TRACE) for _ in range(2)]
    ann.answer(ann.start("pay", {**args, "fault": "rpc_error"}))  # Its error quotes the argument.
    ann.answer(ann.start(SECRET))
    post(port, packet(args), headers={"Authorization": f"Bearer {token}"})
    lost = ann.call("pay", {**args, "fault": "die_after"})
    assert get(port, f"/mcp?token={SECRET}", {"Authorization": f"Bearer {SECRET}"}).status == 401
    assert get(port, f"/mcp/{token}").status == 401
    stop(process)

    first, *later = calls = logged(rig, "call")
    assert first.pop("duration_ms") > 0 and first.pop("time").endswith("Z")
    assert first == {
        "level": "info",
        "event": "call",
        "operation": operation(paid)["id"],
        "principal": "ann",
        "server": "bank",
        "tool": "pay",
        "state": "succeeded",
        "code": None,
        "replayed": False,
        "trace_id": TRACE_ID,
        "span_id": CALLERS_SPAN,
    }
    assert [(line["tool"], line["state"], line["code"], line["replayed"]) for line in later] == [
        ("pay", "succeeded", None, True),
        ("pay", "failed", None, False),
        ("(other)", "failed", None, False),
        ("pay", "succeeded", None, False),
        ("pay", "unknown", "OUTCOME_UNKNOWN", False),
    ]
    assert calls[-1]["operation"] == operation(lost)["id"]
    assert {line["operation"] for line in calls} == {each["id"] for each in rig.operations()}
    assert [(line["status"], line["route"], line["client"]) for line in logged(rig, "refused")] == [
        (401, "/mcp", "127.0.0.1"),
        (401, "/", "127.0.0.1"),
    ]
    assert SECRET not in rig.stderr() and token not in rig.stderr()


def test_a_caller_that_left_is_logged_with_the_operation_that_goes_on(rig):
    client = rig.stdio(args=("serve", "--log-json"))
    call = client.start("pay", {"ref": "a", "gate": "go"})
    until(rig.effects)
    client.cancel(call, "timed out")
    (line,) = until(lambda: logged(rig, "call"))
    assert (line["state"], line["operation"]) == ("abandoned", rig.reaches("running")["id"])


def test_other_messages_are_json_too_and_the_consoles_token_is_masked(rig):
    process, port = rig.gateway("serve", "--log-json")
    get(port, "/healthz")
    stop(process)
    assert any(line["message"].endswith("#token=[redacted]") for line in logged(rig, "message"))
    failed = rig.cli("serve", "--log-json", "--config", "missing\x1b.toml")
    assert (failed.returncode, json.loads(failed.stderr)["level"]) == (2, "error")


def test_without_the_flag_no_request_is_logged(rig):
    client = rig.http()
    paid = client.call("pay", {"ref": "a"})
    assert get(client.port, "/nothing").status == 404
    stop(client.process)
    assert operation(paid)["id"] not in rig.stderr() and "refused" not in rig.stderr()
