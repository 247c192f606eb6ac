"""What a model hears of a slow call, and when. It can go on waiting without any new permission."""

import json
import time

import pytest
from clients import MODEL
from rig import OLD, code, operation, until, words
from turns import id_of, start_running

from onceward.core.model_clients import Patience, habits_of
from onceward.core.repeats import PARALLEL_BATCH

RECEIPT, REPEAT = "STILL_RUNNING", "same call again"
SLOW = {"ref": "a", "gate": "go"}
CODEX, GEMINI = "codex-mcp-client", "gemini-cli-mcp-client"


def impatient(rig, server="", top="", name=MODEL):
    rig.configure(server, top=f'answer_within = "0.5s"\n{top}')
    client = rig.stdio(name=name)
    client.tools()
    return client


def installed(rig, name, *flags):
    client = rig.stdio(
        OLD, ("wrap", "--answer-within=auto", *flags, "--", *rig.witness()), name=name
    )
    client.tools()
    return client


def await_row(rig, state, delivery):
    sql = f"SELECT state, delivery FROM operations WHERE id = '{id_of(rig, 'a')}'"
    until(lambda: rig.rows(sql) == [(state, delivery)])


@pytest.mark.parametrize("ends_meanwhile", [False, True])
@pytest.mark.parametrize(("tool", "key"), [("pay", None), ("pay", "k"), ("peek", None)])
def test_a_model_goes_on_waiting_by_making_the_same_call(rig, tool, key, ends_meanwhile):
    client = impatient(rig)
    for _ in range(2):
        receipt = client.call(tool, SLOW, key)
        assert code(receipt) == RECEIPT and REPEAT in words(receipt) and not receipt["isError"]
    if ends_meanwhile:
        rig.mark("go")
        rig.reaches("succeeded", tool)
    pending = client.start(tool, SLOW, key)
    rig.mark("go")
    result = client.finish(pending)
    while code(result) == RECEIPT:
        result = client.call(tool, SLOW, key)
    assert "paid a" in words(result) and rig.effects() == ["a"]


def test_a_models_receipt_names_no_tool_that_it_may_not_call(rig):
    assert "onceward_operation" not in words(impatient(rig).call("pay", SLOW))


@pytest.mark.parametrize(("name", "tool"), [("a-program", "pay"), (MODEL, "bill")])
def test_a_receipt_is_an_error_where_it_could_pass_for_a_result(rig, name, tool):
    receipt = impatient(rig, 'guard = "careful"', name=name).call(tool, SLOW)
    assert code(receipt) == RECEIPT and receipt["isError"]


def test_a_programs_read_is_not_told_to_repeat(rig):
    receipt = impatient(rig, name="a-program").call("peek", SLOW)
    assert "onceward_operation" in words(receipt) and REPEAT not in words(receipt)


def test_a_model_with_a_key_hears_that_its_call_awaits_approval(rig):
    receipt = impatient(rig, "tools.pay.approve = true").call("pay", {"ref": "a"}, key="k")
    assert code(receipt) == RECEIPT and "onceward approve" in words(receipt)
    assert rig.effects() == []


@pytest.mark.parametrize("between", ["a write", "its answer", "a wait"])
def test_a_slow_read_is_made_anew_after(rig, between):
    client = impatient(rig)
    receipt = client.call("peek", SLOW)
    rig.mark("go")
    rig.reaches("succeeded", "peek")
    if between == "a write":
        client.call("edit", {"ref": "b"})
    elif between == "its answer":
        client.call("peek", SLOW)
    else:
        client.manage("wait", operation(receipt)["id"])
    assert not operation(client.call("peek", SLOW))["replayed"]
    assert until(lambda: rig.effects("a") == 2)


def test_a_slow_read_is_only_for_its_own_conversation(rig):
    client = impatient(rig)
    for name in "xy":
        assert code(client.call("peek", SLOW, meta={"onceward/conversation": name})) == RECEIPT
    assert until(lambda: rig.effects("a") == 2)


# When it comes


@pytest.mark.parametrize(
    ("name", "patience", "timeout"),
    [
        ("a-program", Patience(), 60),
        ("zed", Patience(), 60),
        ("zed", Patience(600), 600),
        (CODEX, Patience(), 300),
        (GEMINI, Patience(), 600),
        ("Visual Studio Code - Insiders", Patience(), float("inf")),
        (MODEL, Patience(), 60),  # Over HTTP.
        (MODEL, Patience(None, {}), 1800),
        (MODEL, Patience(90, {"MCP_TOOL_TIMEOUT": "5000"}), 90),
        (MODEL, Patience(None, {"MCP_TOOL_TIMEOUT": "5000"}), 5),
        (MODEL, Patience(None, {"MCP_TOOL_TIMEOUT": "soon"}), 1800),
        (MODEL, Patience(None, {"CLAUDE_CODE_MCP_TOOL_IDLE_TIMEOUT": "120000"}), 120),
        (MODEL, Patience(None, {"CLAUDE_CODE_ENTRYPOINT": "claude-desktop"}), 60),
    ],
)
def test_auto_knows_how_long_a_client_waits(name, patience, timeout):
    assert patience.timeout(habits_of(name)) == timeout


def test_auto_answers_before_the_entrys_timeout(rig):
    assert code(installed(rig, "zed", "--client-timeout=1s").call("pay", SLOW)) == RECEIPT


def test_auto_reads_claude_codes_own_variable(rig):
    rig.env["MCP_TOOL_TIMEOUT"] = "1000"
    assert code(installed(rig, MODEL).call("pay", SLOW)) == RECEIPT


@pytest.mark.parametrize(("name", "expected"), [("opencode", None), ("zed", RECEIPT)])
def test_no_receipt_goes_to_a_client_whose_timeout_progress_extends(rig, name, expected):
    client, steady = installed(rig, name, "--client-timeout=3s"), {"hold": 0.4, "steps": 40}
    assert code(client.call("pay", {"ref": "a", **steady}, meta={"progressToken": 1})) == expected


@pytest.mark.parametrize(
    "flags",
    [["--client-timeout=soon"], ["--operation-tool=a b"], ["--operation-tool=onceward_plan"]],
)
def test_a_wrong_flag_is_named(rig, flags):
    refusal = rig.cli("serve", *flags)
    assert refusal.returncode == 2 and flags[0].partition("=")[0] in refusal.stderr


# Clients that do not say why they gave up


@pytest.mark.parametrize(("after", "state"), [(0, "unknown"), (3, "succeeded")])
def test_codexs_cancel_is_a_timeout_once_its_timeout_is_due(rig, era, after, state):
    flags = ("wrap", "--answer-within=off", "--client-timeout=3s", "--", *rig.witness())
    client = rig.stdio(era, flags, name=CODEX)
    pending = start_running(rig, client, "pay", SLOW)
    time.sleep(after)
    client.cancel(pending, "MCP request cancelled by caller")
    await_row(rig, "running" if after else "unknown", "missed")
    if after:
        rig.mark("go")
    await_row(rig, state, "missed")


def test_an_answer_that_codex_cancelled_was_not_heard(rig):
    client = rig.stdio(name=CODEX)
    client.finish(pending := client.start("pay", {"ref": "a"}))
    client.cancel(pending, "MCP request cancelled by caller")
    await_row(rig, "succeeded", "missed")
    assert operation(client.call("pay", {"ref": "a"}))["replayed"] and rig.effects() == ["a"]


@pytest.mark.parametrize(("name", "expected"), [(GEMINI, "POSSIBLE_REPEAT"), (MODEL, None)])
def test_a_later_call_shows_that_gemini_was_stopped(rig, name, expected):
    client = rig.stdio(name=name)
    start_running(rig, client, "pay", SLOW)
    time.sleep(PARALLEL_BATCH)
    assert code(client.call("pay", {"ref": "b"})) == expected


# The added tool


def test_one_servers_tool_does_not_reach_anothers_operations(rig):
    mine, other = (rig.stdio(OLD, ("wrap", "--name", name, *rig.wrap()[1:])) for name in "xy")
    paid = operation(mine.call("pay", {"ref": "a"}))["id"]
    for action, given in [("wait", paid), ("wait", paid[:8]), ("cancel", paid[-8:])]:
        refusal = other.manage(action, given)
        assert refusal["isError"] and "served here" in words(refusal)
        assert "paid" not in json.dumps(refusal) and (given == paid or paid not in words(refusal))
    assert paid not in words(other.manage("list"))
    assert words(mine.manage("wait", paid[-8:])) == "paid a"


@pytest.mark.parametrize(
    ("top", "flags"), [('operation_tool = "bank_ops"', ()), ("", ("--operation-tool=bank_ops",))]
)
def test_the_tool_can_have_another_name(rig, top, flags):
    rig.configure(top=top)
    client = rig.stdio(OLD, ("serve", *flags))
    assert {"bank_ops", "onceward_operation"} & set(client.tools()) == {"bank_ops"}
    lost = client.call("pay", {"ref": "a", "fault": "die_after"})
    assert "bank_ops" in words(lost) and "onceward_operation" not in words(lost)
    assert operation(lost)["id"] in words(client.call("bank_ops", {"action": "list"}))


def test_a_flag_removes_the_tool(rig):
    assert "onceward_operation" not in rig.stdio(OLD, ("serve", "--operation-tool=off")).tools()
