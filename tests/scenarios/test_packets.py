"""Packets over HTTP: the gateway's promises, and its contracts."""

import json
import shutil
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from packeting import get, packet, paths, post, request
from rig import RECONCILE
from waiting import PATIENCE, until

TRACE = {"traceparent": "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"}


@pytest.fixture
def port(rig):
    return rig.gateway("serve")[1]


def state(answer):
    return answer.json["metadata"]["operation"]["state"]


def test_a_repeated_packet_runs_once_on_any_node(rig, port):
    sent = packet({"ref": "rent"}, trace_context=TRACE, metadata={"tenant": "a"}, later=1)
    first = post(port, sent, headers={"X-MCP-Version": "1.9"})
    again = post(rig.gateway("serve")[1], {**sent, "context_id": sent["context_id"].upper()})
    assert (first.status, first.headers["X-MCP-Version"]) == (200, "1.2")
    assert (first.json["context_id"], first.json["trace_context"]) == (sent["context_id"], TRACE)
    assert first.json["payload"] == again.json["payload"] == [{"type": "text", "text": "paid rent"}]
    assert [each.json["metadata"]["operation"]["replayed"] for each in (first, again)] == [0, 1]
    assert rig.effects() == ["rent"]
    meta = rig.calls()[0]["meta"]
    assert (meta["traceparent"], meta["onceward/metadata"]) == (*TRACE.values(), {"tenant": "a"})


def test_one_id_travels_through_several_tools_but_has_one_payload_in_each(rig, port):
    sent = packet({"ref": "a"})
    assert [post(port, sent, f"/v1/bank/{tool}").status for tool in ("pay", "put")] == [200, 200]
    other = post(port, {**sent, "payload": {"ref": "b"}})
    assert (other.status, other.code, rig.effects()) == (409, "KEY_REUSED", ["a", "a"])
    assert paths(post(port, {**sent, "payload": {}})) == ["$.payload.ref"]


def test_the_log_finds_calls_by_context_id_and_source(rig, port):
    mine, other = packet({"ref": "a"}, source="100%_mine"), packet({"ref": "b"})
    for sent, tool in [(mine, "pay"), (mine, "put"), (other, "pay")]:
        post(port, sent, f"/v1/bank/{tool}")

    def found(*flags):
        lines = map(json.loads, rig.cli("log", "--json", *flags).stdout.splitlines())
        return [(each["context_id"], each["source"], each["tool"]) for each in lines]

    both = [(mine["context_id"], "100%_mine", tool) for tool in ("pay", "put")]
    assert found("--context-id", mine["context_id"].upper()) == both
    assert found("--source", "100%_mine", "--limit", "1") == both[1:]
    assert found("--source", "100%") == []
    assert rig.cli("log", "--context-id", "%").returncode == 2


def test_long_work_gets_202_and_a_url_to_poll(rig):
    rig.configure(top='answer_within = "0.2s"')
    (_, port), (_, other) = rig.gateway("serve"), rig.gateway("serve")
    get(port, "/schemas/index.json")
    sent = packet({"ref": "slow", "gate": "open"})
    receipt = post(port, sent)
    assert (receipt.status, receipt.code) == (202, "STILL_RUNNING")
    url = receipt.headers["Location"]
    assert get(other, url).status == 202
    rig.mark("open")
    done = get(other, url, {"Prefer": "wait=20"})
    assert (done.status, done.json["context_id"]) == (200, sent["context_id"])
    assert rig.effects() == ["slow"]
    assert get(port, f"/v1/bank/pay/{uuid.uuid4()}").status == 404


def test_a_lost_answer_is_unknown_and_is_not_sent_again(rig, port):
    sent = packet({"ref": "a", "fault": "die_after"})
    answers = [post(port, sent) for _ in range(2)]
    assert {(a.status, a.code, state(a)) for a in answers} == {(502, "OUTCOME_UNKNOWN", "unknown")}
    assert rig.effects() == ["a"]


def test_a_write_that_was_reconciled_says_that_it_succeeded(rig):
    rig.configure(RECONCILE)
    answer = post(rig.gateway("serve")[1], packet({"ref": "a", "fault": "die_after"}))
    assert (answer.status, answer.code, state(answer)) == (410, "RESULT_LOST", "succeeded")


def test_a_stored_answer_outlives_its_server(rig):
    rig.configure(over="http")
    sent = packet({"ref": "a"})
    first = post(rig.gateway("serve")[1], sent)
    rig.processes[0].kill()
    _, port = rig.gateway("serve")
    assert post(port, sent).json["payload"] == first.json["payload"]
    new = post(port, packet({"ref": "b"}))
    assert (new.status, new.code, new.headers["Retry-After"]) == (503, "SERVER_UNAVAILABLE", "1")
    assert post(port, packet({"ref": "b"}, timestamp="noon")).code == "INVALID_PACKET"


def test_each_way_to_fail_has_its_status(rig):
    rig.configure(
        '[servers.bank.tools.edit]\ndeny = true\n[servers.bank.tools.peek]\ndeadline = "2s"\n'
        '[servers.bank.tools.put]\nrate = "1/h"'
    )
    _, port = rig.gateway("serve")
    post(port, packet({"ref": "spends the rate"}), "/v1/bank/put")
    for tool, payload, wanted in [
        ("pay", {"fault": "error"}, (422, "TOOL_ERROR")),
        ("pay", {"fault": "rpc_error"}, (422, "TOOL_ERROR")),
        ("ask", {}, (422, "TOOL_ERROR")),
        ("edit", {}, (403, "DENIED")),
        ("put", {}, (429, "OVERLOADED")),
        ("peek", {"gate": "never"}, (504, "DEADLINE_EXCEEDED")),
    ]:
        answer = post(port, packet({"ref": "a", **payload}), f"/v1/bank/{tool}")
        assert (answer.status, answer.code) == wanted, tool
    assert get(port, "/schemas/bank_edit_input.json").status == 404
    assert "bank/edit" not in get(port, "/openapi.json").data.decode()


def test_a_result_is_checked_and_its_numbers_pass_unchanged(port):
    def bill(total):
        result = f'{{"content": [], "structuredContent": {{"total": {total}}}}}'
        return post(port, packet({"ref": "a", "result": result}), "/v1/bank/bill")

    assert bill(10**30).json["payload"] == {"total": 10**30}
    empty = post(port, packet({"ref": "a", "result": '{"content": null}'}))
    assert empty.json["payload"] == []
    wrong = bill('"many"')
    assert (wrong.status, wrong.code, state(wrong)) == (502, "INVALID_RESULT", "succeeded")
    assert paths(wrong) == ["$.payload.total"]


def test_when_both_are_bad_the_payload_wins_and_all_faults_are_listed(rig, port):
    sent = packet({}, timestamp="2026-05-06T14:23:18", metadata={"mcp_x": 1})
    answer = post(port, sent)
    assert (answer.status, answer.code) == (400, "INVALID_PAYLOAD_SCHEMA")
    assert paths(answer) == ["$.payload.ref", "$.timestamp", "$.metadata.mcp_x"]
    assert answer.json["context_id"] == sent["context_id"] and not rig.calls()


def test_bad_requests_get_a_packet_and_nothing_runs(rig, port):
    good = packet({"ref": "a"})
    deep = json.dumps(good).replace('"a"', "[" * 5000 + "]" * 5000)
    for answer, status, code in [
        (post(port, b'{"context_id": '), 400, "INVALID_JSON"),
        (post(port, b""), 400, "INVALID_JSON"),
        (post(port, json.dumps(good).encode().replace(b'"a"', b'"\xff"')), 400, "INVALID_JSON"),
        (post(port, deep), 400, "INVALID_JSON"),
        (post(port, b"[]"), 400, "INVALID_PACKET"),
        (post(port, packet(["a"])), 400, "INVALID_PAYLOAD_SCHEMA"),
        (post(port, good, headers={"Content-Type": "text/plain"}), 415, "UNSUPPORTED_MEDIA_TYPE"),
        (post(port, good, headers={"X-MCP-Version": "2.0"}), 400, "UNSUPPORTED_VERSION"),
        (post(port, good, headers={"Origin": "https://evil.example"}), 403, "DENIED"),
        (post(port, packet({"ref": "x" * 1_000_000})), 413, "PAYLOAD_TOO_LARGE"),
        (post(port, iter([b" " * 600_000] * 3)), 413, "PAYLOAD_TOO_LARGE"),
        (post(port, good, "/v1/bank/hidden"), 404, "NOT_FOUND"),
        (post(port, good, "/v1/bank/%00"), 404, "NOT_FOUND"),
        (post(port, good, "/v1/vault/pay"), 404, "NOT_FOUND"),
        (post(port, good, "/v1/vault/pay/bulk"), 404, "NOT_FOUND"),
        (post(port, good, "/v1"), 404, "NOT_FOUND"),
        (request(port, "PUT", "/v1/bank/pay", good), 405, "METHOD_NOT_ALLOWED"),
        (get(port, "/v1/ws"), 426, "METHOD_NOT_ALLOWED"),
    ]:
        assert (answer.status, answer.code) == (status, code)
        assert answer.headers.get_all("X-MCP-Version") == ["1.2"]
        assert uuid.UUID(answer.json["context_id"])
    assert not rig.events("call")


def test_an_oversized_body_is_refused_before_it_is_sent(port):
    head = "POST /v1/bank/pay HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
        peer.sendall(f"{head}Content-Length: 5000000000\r\n\r\n{{".encode())
        assert peer.recv(4096).startswith(b"HTTP/1.1 413")


def test_a_call_goes_on_when_its_connection_closes(rig, port):
    sent = packet({"ref": "a", "gate": "open"})
    body = json.dumps(sent)
    head = "POST /v1/bank/pay HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        until(rig.effects)
    rig.mark("open")
    assert (post(port, sent).status, rig.effects()) == (200, ["a"])


def test_schemas_and_health_are_published(port):
    assert get(port, "/schemas/bank_strict_bill_output.json").json["required"] == ["total"]
    assert get(port, "/schemas/bank_pay_input.json").json["required"] == ["ref"]
    listed = {e["name"]: e["effect"] for e in get(port, "/schemas/index.json").json["endpoints"]}
    assert (listed["bank/pay"], listed["bank/echo"]) == ("write", "read")
    health = get(port, "/healthz").json
    assert (health["status"], health["mcp_compatible"]) == ("ok", True)


def test_schemathesis_finds_no_fault_from_the_openapi_document(rig):
    program = shutil.which("schemathesis", path=Path(sys.executable).parent)
    if program is None:
        pytest.skip("schemathesis is missing")
    rig.configure('allow = ["pay", "echo"]')
    _, port = rig.gateway("serve")
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    flags = ["--checks", checks, "--seed", "1", "--max-examples", "15", "--no-color"]
    command = [program, "run", f"http://127.0.0.1:{port}/openapi.json", *flags]
    run = rig.launch([*command, "--phases", "coverage,fuzzing"], stdout=subprocess.PIPE, text=True)
    output = run.communicate(timeout=110)[0]
    assert run.returncode == 0 and "6 selected" in output, output
    assert rig.events("call")
