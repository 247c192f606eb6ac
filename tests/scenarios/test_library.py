"""The library, in this process, in front of a real server."""

import asyncio
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from waiting import PATIENCE, until

import onceward
from onceward.library import public

ROOT = Path(__file__).parents[2]
RENT = {"ref": "rent"}


@pytest.fixture
def gateway(rig):
    with onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway:
        yield gateway


def step(ref, **more):
    return {"id": ref, "tool": "pay", "arguments": {"ref": ref, **more}}


def test_importing_the_package_loads_nothing_else(rig):
    script = "import sys; was = {*sys.modules}; import onceward; print(*{*sys.modules} - was)"
    assert rig.run([sys.executable, "-c", script]).stdout == "onceward\n"


def test_the_public_names_are_those_of_the_reference():
    reference = (ROOT / "docs" / "library.md").read_text().partition("## Public names")[2]
    assert set(re.findall(r"`([A-Z]\w+|current_\w+)`", reference)) == set(public.__all__)
    assert all(getattr(onceward, name).__name__ == name for name in public.__all__)
    assert not hasattr(onceward, "Node")


def test_the_example_pays_each_once(rig):
    done = rig.run([sys.executable, ROOT / "examples" / "library.py"])
    assert done.returncode == 0, done.stderr
    assert "Timed out" in done.stdout and "KEY_REUSED" in done.stdout
    assert done.stdout.endswith("The bank paid: ['alice', 'bob', 'carol']\n")


def test_a_key_runs_once_and_no_key_runs_each_time(rig, gateway):
    first, again = (gateway.call("pay", RENT, key="k") for _ in range(2))
    assert (first.text, first.replayed, again.replayed) == ("paid rent", False, True)
    assert first.operation == again.operation == rig.operations()[0]["id"]
    assert [gateway.call("pay", {"ref": "gas"}).replayed for _ in range(2)] == [False, False]
    assert rig.effects() == ["rent", "gas", "gas"]


def test_tools_and_results_are_typed_and_exact(gateway):
    tools = {tool.name: tool for tool in gateway.tools()}
    assert [tools[name].effect for name in ("echo", "put", "pay")] == [
        "read",
        "idempotent",
        "write",
    ]
    assert (tools["pay"].server, tools["pay"].input_schema["required"]) == ("bank", ["ref"])
    result = gateway.call("receipt", RENT)
    assert result.structured == {"found": False}
    assert result.content == [{"type": "text", "text": "False"}]
    exact = '{"content":[],"structuredContent":{"n":0.10000000000000000001}}'
    assert b"0.10000000000000000001" in gateway.call("literal", {"result": exact}).json


def test_each_way_to_fail_has_its_exception(rig):
    rig.configure('deny = ["edit"]\n[servers.bank.tools.bill]\nvalidate = true')
    with onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway:

        def failure(kind, *args, **options):
            with pytest.raises(kind) as raised:
                gateway.call(*args, **options)
            return raised.value

        declined = failure(onceward.ToolError, "pay", {"ref": "a", "fault": "error"}, key="k")
        assert declined.result.text == "declined a"
        refused = failure(onceward.ToolError, "pay", {"ref": "b", "fault": "rpc_error"})
        assert refused.error["data"] == {"short": 5} and refused.operation
        assert failure(onceward.NotRun, "edit", RENT).code == "DENIED"
        assert failure(onceward.NotRun, "pay", RENT, after=["k"]).code == "PREDECESSOR_FAILED"
        assert failure(onceward.ResultLost, "bill", {"ref": "c"}).code == "INVALID_RESULT"
        assert failure(onceward.UsageError, "pay", RENT, key="k").code == "KEY_REUSED"
        for arguments in ([1], {"ref": float("nan")}, {"ref": object()}):
            failure(onceward.UsageError, "pay", arguments)
        for options in ({"key": ""}, {"deadline": 0}, {"locks": "one"}):
            failure(onceward.UsageError, "pay", RENT, **options)
        assert "pey" in str(failure(onceward.UsageError, "pey"))
        lost = failure(
            onceward.OutcomeUnknown, "pay", {"ref": "d", "fault": "die_after"}, locks=["l"]
        )
        assert lost.operation == rig.operations("unknown")[0]["id"]
        assert failure(onceward.NotRun, "pay", RENT, locks=["l"]).code == "RESOURCE_IN_DOUBT"
    assert rig.effects() == ["a", "b", "c", "d"]


def test_a_gateway_that_cannot_open_says_why_and_leaves_no_thread(rig):
    for config, ledger, kind in [
        (rig.home / "absent.toml", rig.ledger, onceward.UsageError),
        (rig.config, rig.config, onceward.NotRun),
    ]:
        gateway = onceward.BlockingGateway(config, ledger=ledger)
        with pytest.raises(kind, match=config.name), gateway:
            pass
        with pytest.raises(onceward.UsageError, match="not open"):
            gateway.tools()
    assert "onceward" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("key", ["k", None])
def test_a_cancelled_call_is_a_timeout_so_its_retry_gets_the_answer(rig, key):
    async def scenario():
        async with onceward.Gateway(rig.config, ledger=rig.ledger) as gateway:
            payment = {**RENT, "gate": "go"}
            first = asyncio.create_task(gateway.call("pay", payment, key=key))
            await asyncio.to_thread(until, rig.effects)
            first.cancel()
            with pytest.raises(asyncio.CancelledError):
                await first
            rig.mark("go")
            await asyncio.to_thread(rig.reaches, "succeeded")
            return await gateway.call("pay", payment, key=key)

    retry = asyncio.run(scenario())
    assert retry.replayed and retry.text.endswith("paid rent")
    assert (rig.effects(), rig.servers_alive()) == (["rent"], [])


def test_closing_answers_a_call_that_is_still_under_way(rig):
    rig.configure(top='stop_within = "0.1s"')

    async def scenario():
        async with onceward.Gateway(rig.config, ledger=rig.ledger) as gateway:
            call = asyncio.create_task(gateway.call("pay", {**RENT, "gate": "never"}))
            await asyncio.to_thread(until, rig.effects)
        await call

    with pytest.raises(onceward.OutcomeUnknown):
        asyncio.run(scenario())


def test_threads_share_a_blocking_gateway(rig, gateway):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: gateway.call("pay", RENT, key="k"), range(8)))
    assert ({result.text for result in results}, rig.effects()) == ({"paid rent"}, ["rent"])


def test_ctrl_c_in_a_blocking_call_lets_the_write_finish(rig):
    script = """
import onceward, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
with onceward.BlockingGateway() as gateway:
    try:
        gateway.call("pay", {"ref": "rent", "gate": "go"})
    except KeyboardInterrupt:
        print("interrupted", flush=True)
"""
    process = rig.launch([sys.executable, "-c", script], stdout=subprocess.PIPE)
    until(rig.effects)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == b"interrupted\n"
    rig.mark("go")
    assert process.wait(PATIENCE) == 0
    assert [operation["state"] for operation in rig.operations()] == ["succeeded"]


def test_a_plan_runs_once_for_its_key_and_a_faulty_one_not_at_all(rig, gateway):
    plan = {"name": "bills", "steps": [step("rent"), step("gas")]}
    run = gateway.run_plan(plan, key="k")
    assert run == gateway.run_plan(plan, key="k")
    assert run.results["gas"]["content"][0]["text"] == "paid gas"
    with pytest.raises(onceward.UsageError, match="pey"):
        gateway.run_plan({"name": "bad", "steps": [step("a"), {**step("b"), "tool": "pey"}]})
    assert rig.effects() == ["rent", "gas"]


def test_a_plan_that_fails_or_is_in_doubt_raises(rig, gateway):
    undo = {"tool": "pay", "arguments": {"ref": "refund"}}
    steps = [{**step("rent"), "undo": undo}, step("gas", fault="error")]
    with pytest.raises(onceward.PlanFailed) as failed:
        gateway.run_plan({"name": "fails", "steps": steps})
    assert failed.value.run.steps == {"rent": "undone", "gas": "failed"}

    plan = {"name": "lost", "steps": [step("water", fault="die_after"), step("power")]}
    with pytest.raises(onceward.OutcomeUnknown) as lost:
        gateway.run_plan(plan, key="k")
    rig.cli("resolve", lost.value.operation, "--done")
    assert gateway.run_plan(plan, key="k").state == "succeeded"
    assert rig.effects() == ["rent", "gas", "refund", "water", "power"]


def test_a_configured_plan_is_a_tool_here_and_on_the_command_line(rig):
    plan = {"name": "bills", "steps": [step("rent"), step("gas")]}
    (rig.home / "plan.json").write_text(json.dumps(plan))
    rig.configure('cwd = "."\n[plans.bills]\nfile = "plan.json"')
    with onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway:
        assert "bills" in [tool.name for tool in gateway.tools()]
        assert not gateway.call("bills", key="k").replayed
    assert rig.cli("call", "bills", "--key", "k").returncode == 0
    assert rig.effects() == ["rent", "gas"]
