"""Decorated routes, called directly and as the gateway's tools, and the examples."""

import asyncio
import json
import shutil
import sys
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from packeting import Scripted, get, packet, paths, post, start_service
from rig import code, operation, words
from waiting import PATIENCE, until

from onceward.config import ServerSettings
from onceward.packets import Service
from onceward.protocol.jsonrpc import Request
from onceward.upstream import packets as upstream
from onceward.upstream.exchange import OPERATION_ID, Exchange, MaybeSent

EXAMPLES = Path(__file__).parents[2] / "examples"
OWN_TOKEN = {"Authorization": "Bearer x"}  # So that no stored login is looked for.
ORDER = "/v1/shop/order"
PARENT = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_a_decorated_route_checks_answers_and_leaks_nothing(rig, framework):
    _, port = start_service(rig, framework)
    sent = packet({"ref": "a"}, metadata={"tenant": 1})
    placed = post(port, sent, ORDER)
    assert (placed.json["context_id"], placed.json["payload"]) == (sent["context_id"], {"ref": "a"})
    assert placed.headers["X-MCP-Version"] == "1.2"
    assert rig.events("effect")[0]["metadata"] == {"tenant": 1}

    invalid = post(port, packet({"lines": [{"count": "x"}]}, source=""), ORDER)
    assert sorted(paths(invalid)) == ["$.payload.lines[0].count", "$.payload.ref", "$.source"]
    assert paths(post(port, packet({"ref": "A"}), ORDER)) == ["$.payload.ref"]
    assert paths(post(port, packet({"n": 0}), "/v1/shop/double")) == ["$.payload.n"]
    assert post(port, b"{", ORDER).code == "INVALID_JSON"
    assert post(port, sent, ORDER, {"Content-Type": "text/plain"}).status == 415
    assert post(port, packet({"ref": "x" * 1_000_001}), ORDER).status == 413
    assert rig.effects() == ["a"]

    for fault, wanted in [
        ("raise", (500, "INTERNAL_ERROR")),
        ("refuse", (422, "SOLD_OUT")),
        ("wrong", (502, "INVALID_RESULT")),
        ("garble", (500, "INTERNAL_ERROR")),
        ("subclass", (200, None)),
    ]:
        failed = post(port, packet({"ref": "b", "fault": fault}), ORDER)
        assert (failed.status, failed.code) == wanted and b"hunter2" not in failed.data
    assert "hunter2" in rig.stderr()
    assert get(port, "/healthz").json == {"status": "ok", "mcp_compatible": True}
    assert get(port, "/schemas/shop_order_input.json").json["required"] == ["ref"]


def test_a_route_that_no_packet_could_satisfy_is_refused_at_once():
    from flask import Flask

    route = Service(Flask("shop"), "shop").route("sum", input={"type": "array"}, output={})
    with pytest.raises(ValueError, match="payload is an object"):
        route(print)


def in_front_of(rig, port):
    table = f'[servers.shop]\nprotocol = "packet"\nprefix = ""\nurl = "http://127.0.0.1:{port}"\n'
    rig.config.write_text(table)


def test_a_services_routes_are_tools(rig, era):
    in_front_of(rig, start_service(rig, "fastapi")[1])
    client = rig.stdio(era)
    tools = client.tools()
    assert tools["order"]["description"] == "Places an order."
    assert tools["order"]["outputSchema"]["required"] == ["ref"]
    assert tools["double"]["annotations"] == {"readOnlyHint": True}

    meta = {"onceward/key": "k", "traceparent": PARENT}
    placed, again = [client.call("order", {"ref": "a"}, meta=meta) for _ in range(2)]
    assert placed["structuredContent"] == again["structuredContent"] == {"ref": "a"}
    (effect,) = rig.events("effect")
    assert effect["context_id"] == operation(placed)["id"]
    assert effect["trace_context"] == {"traceparent": PARENT}
    assert words(client.call("double", {"n": 1})) == "[1,1]"
    refused = client.call("order", {"ref": "b", "fault": "refuse"})
    assert refused["isError"] and words(refused).startswith("SOLD_OUT: There are none left")

    for _ in range(2):
        assert code(client.call("order", {"ref": "c", "fault": "die"})) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a", "b", "c"]


def test_a_route_that_ran_and_chose_403_is_not_taken_for_unsent(rig):
    in_front_of(rig, start_service(rig, "flask")[1])
    client, meta = rig.stdio(), {"onceward/key": "k", "traceparent": "malformed"}
    for _ in range(2):
        blocked = client.call("order", {"ref": "a", "fault": "block"}, meta=meta)
        assert (operation(blocked)["state"], words(blocked)[:12]) == ("failed", "CARD_BLOCKED")
    assert rig.effects() == ["a"]
    assert operation(client.call("order", {"ref": "b", "fault": "busy"}))["state"] == "aborted"


@pytest.mark.parametrize("framework", ["fastapi", "flask"])
def test_a_route_that_raised_after_its_effect_is_not_run_again(rig, framework):
    in_front_of(rig, start_service(rig, framework)[1])
    client = rig.stdio()
    first, retry = [client.call("order", {"ref": "a", "fault": "raise"}) for _ in range(2)]
    assert code(first) == code(retry) == "OUTCOME_UNKNOWN"
    assert "The service failed. Its log has the cause" in words(first)
    assert rig.effects() == ["a"]


def test_a_write_whose_result_broke_its_contract_is_not_run_again(rig):
    in_front_of(rig, start_service(rig, "flask")[1])
    client = rig.stdio()
    first, retry = [client.call("order", {"ref": "a", "fault": "wrong"}) for _ in range(2)]
    assert code(first) == code(retry) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]


def test_a_read_that_raised_is_a_plain_error(rig):
    in_front_of(rig, start_service(rig, "flask")[1])
    failed = rig.stdio().call("double", {"n": 13})
    assert operation(failed)["state"] == "failed" and words(failed).startswith("INTERNAL_ERROR")


def tool_call_to(port):
    """Gives what the transport alone makes of one call, which is given up as it leaves."""

    async def call():
        url = f"http://127.0.0.1:{port}"
        settings = ServerSettings(name="shop", prefix="", url=url, headers=OWN_TOKEN)
        transport, ended = upstream.Packets(settings, 1 << 20), asyncio.Future()

        def release(exchange):
            exchange.cancelled_at = asyncio.get_running_loop().time()
            return True

        link = SimpleNamespace(release=release, end=lambda _, outcome: ended.set_result(outcome))
        await transport.open(link)
        exchange = Exchange(1, "tools/call", None, {}, asyncio.Future())
        params = {"name": "order", "_meta": {OPERATION_ID: str(uuid.uuid4())}}
        transport.send(Request(1, "tools/call", params), exchange)
        try:
            return await asyncio.wait_for(ended, PATIENCE)
        finally:
            await transport.close(at_once=True)

    return asyncio.run(call())


def test_an_answer_to_another_packet_is_not_believed():
    with Scripted([(200, packet({"ref": "cached"}))]) as service:
        assert "no answer to this packet" in tool_call_to(service.port).reason


def test_a_call_that_was_given_up_is_not_polled_for_ever(monkeypatch):
    monkeypatch.setattr(upstream, "LATE", 0.6)
    monkeypatch.setattr(upstream, "CHECK_EVERY", 0.1)
    with Scripted([(202, "STILL_RUNNING")]) as service:
        assert tool_call_to(service.port) == MaybeSent("it never answered")


def test_a_service_is_routed_to_only_while_it_is_healthy(rig):
    in_front_of(rig, start_service(rig, "flask")[1])
    _, port = rig.gateway("serve")
    assert post(port, packet({"ref": "a"}), ORDER).json["payload"] == {"ref": "a"}
    rig.mark("sick")
    until(lambda: post(port, packet({"n": 1}), "/v1/shop/double").status == 503)
    assert post(port, packet({"ref": "b"}), ORDER).code == "SERVER_UNAVAILABLE"
    (rig.home / "sick.mark").unlink()
    until(lambda: post(port, packet({"ref": "c"}), ORDER).status == 200)
    assert rig.effects() == ["a", "c"]


def test_one_gateway_can_stand_behind_another(rig):
    rig.configure(top='answer_within = "0.3s"')
    _, inner = rig.gateway("serve", "--ledger", str(rig.home / "inner.db"))
    in_front_of(rig, inner)
    client = rig.stdio()
    assert "paid slow" in words(client.call("pay", {"ref": "slow", "hold": 1}))
    assert code(client.call("pay", {"ref": "lost", "fault": "die_after"})) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["slow", "lost"]


def test_the_services_example(rig):
    folder = EXAMPLES / "services"
    for framework, module in [("fastapi", "billing"), ("flask", "stock")]:
        _, port = start_service(rig, framework, folder, module)
        rig.env[f"{module.upper()}_URL"] = f"http://127.0.0.1:{port}"
    run = rig.run([sys.executable, str(folder / "call.py")])
    assert run.stdout.splitlines() == ["lamps: 3", "balance: 70", "balance: 70"], run.stderr


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")
def test_the_retrieval_example(rig):
    folder = shutil.copytree(EXAMPLES / "retrieval", rig.home / "retrieval")
    config = folder / "onceward.toml"
    config.write_text(config.read_text() + 'args = ["--model", "none"]\n')  # Nothing to download.
    rig.env["GATEWAY"] = f"http://127.0.0.1:{rig.gateway('serve', '--config', str(config))[1]}"
    for flag, version in [("--http1.1", "1.1"), ("--http2-prior-knowledge", "2")]:
        run = rig.run([str(folder / "ask.sh"), flag, "--write-out", "\n%{http_version}"])
        answer, spoken = run.stdout.splitlines()
        (found,) = json.loads(answer)["payload"]["results"]
        assert "five working days" in found["content"] and spoken == version
