"""`onceward.packets.Client`, against a gateway, a service and the double."""

import asyncio
import os
import socket
import sys
import uuid
from pathlib import Path

import pytest
from packeting import Cutter, Scripted, packet, start_service
from rig import free_port

from onceward import packets
from onceward.packets import AsyncClient, Client, Double

SCHEMAS = Path(__file__).parents[2] / "examples" / "services" / "schemas"


def url(port):
    return f"http://127.0.0.1:{port}"


def test_a_call_fills_in_the_envelope(rig, monkeypatch):
    monkeypatch.setenv("MCP_SOURCE", "checkout-2.0")
    with Client(url(rig.gateway("serve")[1]), metadata={"a": 1, "b": 1}) as client:
        answer = client.call("bank/receipt", {"ref": "a"}, metadata={"b": 2})
        assert client.schema("bank/pay", "input")["required"] == ["ref"]
    assert answer.payload == {"found": False} and uuid.UUID(answer.context_id).version == 4
    assert rig.operations()[0]["source"] == "checkout-2.0"
    assert rig.calls("receipt")[0]["meta"]["onceward/metadata"] == {"a": 1, "b": 2}


def test_a_lost_answer_is_asked_for_again_under_the_same_id(rig):
    proxy = Cutter(rig.gateway("serve")[1], at=b"paid rent")
    with Client(proxy.url) as client:
        answer = client.call("bank/pay", {"ref": "rent"})
    assert answer.metadata["operation"]["replayed"]
    assert (proxy.cuts, rig.effects()) == (1, ["rent"])


def test_a_write_is_never_sent_again_to_a_service_that_keeps_no_ledger(rig):
    _, port = start_service(rig, "fastapi")
    client = Client(Cutter(port, at=b'{"ref":"a"}').url)
    with client, pytest.raises(packets.OutcomeUnknown) as lost:
        client.call("shop/order", {"ref": "a"})
    assert [event["context_id"] for event in rig.events("effect")] == [lost.value.context_id]
    with Client((proxy := Cutter(port, at=b"[2,2]")).url) as client:
        assert (client.call("shop/double", {"n": 2}).payload, proxy.cuts) == ([2, 2], 1)
    with Client(url(port), read_timeout=2) as client, pytest.raises(packets.ReadTimeout):
        client.call("shop/order", {"ref": "b", "fault": "hang"})
    assert rig.effects() == ["a", "b"]


def test_long_work_is_polled_until_it_ends(rig):
    async def call():
        async with AsyncClient(url(rig.gateway("serve")[1]), read_timeout=1.9) as client:
            return await client.call("bank/pay", {"ref": "a", "hold": 2.5})

    assert asyncio.run(call()).payload[0]["text"] == "paid a"
    assert rig.effects() == ["a"]


def test_errors_are_typed(rig):
    with Client(url(rig.gateway("serve")[1])) as client:
        with pytest.raises(packets.ValidationError) as invalid:
            client.call("bank/pay", {})
        with pytest.raises(packets.OutcomeUnknown):
            client.call("bank/pay", {"ref": "a", "fault": "die_after"})
        with pytest.raises(packets.PacketError) as failed:
            client.call("bank/pay", {"ref": "b", "fault": "error"})
    assert (invalid.value.path, invalid.value.status) == ("$.payload.ref", 400)
    assert (failed.value.code, rig.effects()) == ("TOOL_ERROR", ["a", "b"])
    with Client(url(free_port()), retries=1) as client, pytest.raises(packets.ConnectError):
        client.call("bank/pay", {"ref": "a"})


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's way with a full backlog")
def test_a_connect_timeout_is_told_from_a_read_timeout():
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:
        address = listener.getsockname()
        client = Client(url(address[1]), retries=0, connect_timeout=0.2)
        with socket.create_connection(address), client, pytest.raises(packets.ConnectTimeout):
            client.call("bank/pay", {"ref": "a"})


def test_doubt_outlives_a_later_try_that_could_not_connect(rig):
    gateway, port = rig.gateway("serve")

    async def call():
        async with AsyncClient(url(port), retries=2) as client:
            calling = asyncio.create_task(client.call("bank/pay", {"ref": "a", "gate": "never"}))
            while not rig.effects():
                await asyncio.sleep(0.02)
            gateway.kill()
            await calling

    with pytest.raises(packets.OutcomeUnknown):
        asyncio.run(call())


BEGAN = (202, "STILL_RUNNING")
ABORTED = packet(None, error={"code": "DENIED"}, metadata={"operation": {"state": "aborted"}})


@pytest.mark.parametrize(
    ("answers", "is_unknown"),
    [
        ([BEGAN, (401, "UNAUTHENTICATED")], True),
        ([BEGAN, (503, "LEDGER_UNAVAILABLE")], True),
        ([BEGAN, (404, "NOT_FOUND")], True),
        ([None, (404, "NOT_FOUND")], True),
        ([(500, "INTERNAL_ERROR")], True),
        ([BEGAN, (403, ABORTED)], False),
        ([(503, "LEDGER_UNAVAILABLE")], False),
    ],
)
def test_only_the_ledger_can_say_that_a_call_which_began_did_not_run(answers, is_unknown):
    with Scripted(answers) as service, pytest.raises(packets.PacketError) as error:
        Client(url(service.port), retries=1).call("shop/order", {})
    assert isinstance(error.value, packets.OutcomeUnknown) == is_unknown


def test_long_work_outlasts_more_breaks_than_it_has_retries():
    cut = [BEGAN, BEGAN, (503, "LEDGER_UNAVAILABLE")]
    with Scripted([*cut, *cut, (200, done := packet({"n": 1}))]) as service:
        client = Client(url(service.port), retries=1)
        assert client.call("shop/order", {}, context_id=done["context_id"]).payload == {"n": 1}


def test_a_stream_reconnects_by_itself(rig):
    proxy = Cutter(rig.gateway("serve")[1], at=b'"progress":3')
    with Client(proxy.url) as client:
        events = list(client.stream("bank/pay", {"ref": "a", "hold": 0.4}))
        with pytest.raises(packets.ValidationError):
            list(client.stream("bank/pay", {}))
        with pytest.raises(packets.PacketError, match="PAYLOAD_TOO_LARGE"):
            list(client.stream("bank/pay", {"ref": "x" * 1_100_000}))
    assert [event.sequence for event in events] == [1, 2, 3, 4, 5]
    assert (events[-1].kind, events[-1].packet.payload[0]["text"]) == ("answer", "paid a")
    assert (proxy.cuts, rig.effects()) == (1, ["a"])


def test_the_double_answers_from_examples_and_checks_what_it_gets():
    double = Double(SCHEMAS)
    with Client(double) as client:
        counts = [client.call("stock/count", {"item": i}).payload for i in ("chair", "sofa")]
        (event,) = client.stream("stock/count", {"item": "lamp"})
        with pytest.raises(packets.ValidationError, match=r"\$\.payload\.item"):
            client.call("stock/count", {"item": 7})
        with pytest.raises(packets.PacketError, match="stock_sell_input"):
            client.call("stock/sell", {})
    assert [*counts, event.packet.payload] == [{"count": 0}, {"count": 3}, {"count": 3}]
    assert [sent.payload["item"] for _, sent in double.calls] == ["chair", "sofa", "lamp"]


@pytest.mark.parametrize("text", ['{"type": "Object"}', "[]", "{,}"])
def test_a_double_names_a_schema_file_that_it_could_not_check_with(tmp_path, text):
    (tmp_path / "a_b_input.json").write_text(text)
    with pytest.raises((ValueError, TypeError), match=r"a_b_input\.json"):
        Double(tmp_path)


def test_an_answer_that_breaks_its_schema_is_raised():
    wrong = {"properties": {"n": {"type": "integer"}}, "examples": [{"n": "one"}]}
    double = Double({"a_b_input.json": {}, "a_b_output.json": wrong})
    with Client(double) as client, pytest.raises(packets.ValidationError) as invalid:
        client.call("a/b", {})
    assert (invalid.value.code, invalid.value.path) == ("INVALID_RESULT", "$.payload.n")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork")
def test_a_client_works_after_a_fork_and_needs_no_closing(rig):
    program = f"""
import os
from onceward.packets import Client
client = Client({url(rig.gateway("serve")[1])!r})
client.call("bank/pay", {{"ref": "before"}})
if child := os.fork():
    os.waitpid(child, 0)
client.call("bank/pay", {{"ref": "parent" if child else "child"}})
"""
    run = rig.run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", program])
    assert (run.returncode, run.stderr, rig.effects()) == (0, "", ["before", "child", "parent"])
