"""Steps with `for_each`, `sleep` and `undo: true`, and the records that a run keeps."""

import json
import re
import time

import pytest
from planning import kill_at_effect, plan, report, says, states, step, write
from rig import code, operation, until, words

UNDO = '[servers.bank.tools.pay.undo]\ntool = "edit"\narguments = { ref = "undo {{ args.ref }}" }\n'
EACH = {**step("{{ item }}"), "id": "pay", "for_each": "inputs.bills"}
BILLS = {"bills": {"type": "array"}}


def run(rig, bills, *steps):
    return (*plan(rig, *steps, inputs=BILLS), "--input", f"bills={json.dumps(bills)}")


def test_each_item_is_its_own_operation_with_its_own_undo(each_rig):
    rig = each_rig
    rig.configure(UNDO)
    fault = "{{ item == 'bad' ? 'error' : 'none' }}"
    each = {**EACH, "undo": True, "arguments": {"ref": "{{ item }}", "fault": fault}}
    assert rig.cli(*run(rig, ["rent", "power", "bad", "never"], each)).returncode == 1
    assert rig.effects() == ["rent", "power", "bad"]
    assert [event["ref"] for event in rig.events("end")] == ["undo power", "undo rent"]
    expected = {"pay": "failed", "pay.0": "undone", "pay.1": "undone", "pay.2": "failed"}
    assert states(report(rig)) == expected


def test_items_see_their_index_and_later_steps_see_every_result(rig):
    each = {**EACH, "when": "index != 1"}
    texts = "{{ steps.pay.result.map(r, r == null ? 'skipped' : r.content[0].text) }}"
    none = {**EACH, "id": "none", "for_each": []}
    assert rig.cli(*run(rig, list("abc"), each, none, step("last", seen=texts))).returncode == 0
    assert rig.calls()[-1]["args"]["seen"] == ["paid a", "skipped", "paid c"]
    assert list(states(report(rig))) == ["pay", "pay.0", "pay.1", "pay.2", "none", "last"]


def test_a_crash_in_mid_list_repeats_no_item(rig):
    rig.reconcile_after_kills()
    gated = {"ref": "{{ item }}", "gate": "{{ item == 'b' ? 'never' : null }}"}
    words_ = run(rig, list("abc"), {**EACH, "arguments": gated})
    kill_at_effect(rig, words_, "b")
    assert rig.cli(*words_).returncode == 0 and rig.effects() == list("abc")


def test_too_long_a_list_is_refused_before_the_first_call(rig):
    refused = rig.cli(*run(rig, [0] * 10_001, step("first"), EACH))
    assert refused.returncode == 2 and "10,001 items" in refused.stderr and not rig.calls()


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        ({**step("a"), "undo": True}, "has no `undo` rule"),
        ({**step("a"), "sleep": "1s"}, "makes no call"),
        ({"id": "a"}, "`tool` is missing"),
        ({**step("{{ item }}"), "id": "a"}, "no variable `item`"),
        ({**step("a"), "for_each": "index"}, "no variable `index`"),
        ({**step("a"), "for_each": "'text'"}, "must come out as a list"),
    ],
)
def test_a_faulty_step_is_named(rig, faulty, cause):
    refused = rig.cli(*plan(rig, faulty))
    assert refused.returncode == 2 and cause in refused.stderr


def test_a_sleep_survives_a_restart_and_a_cancel_ends_it(rig):
    words_ = plan(rig, step("a"), {"id": "rest", "sleep": "1h"}, step("b"))
    ends = []
    for _ in range(2):
        (rig.home / "stderr.log").write_text("")
        process = rig.spawn(*words_)
        says(rig, "It sleeps until")
        process.kill()
        process.wait()
        ends.append(report(rig)["steps"][1]["detail"])
    assert ends[0] == ends[1] and "until" in ends[0]
    assert rig.cli("plan", "cancel", "run-1").returncode == 0 and rig.effects() == ["a"]


def test_the_step_after_a_sleep_waits_for_it(rig):
    assert (
        rig.cli(*plan(rig, step("a"), {"id": "rest", "sleep": "0.5s"}, step("b"))).returncode == 0
    )
    first, second = (event["at"] for event in rig.events("effect"))
    assert second - first >= 0.5 and states(report(rig))["rest"] == "succeeded"


def test_a_poll_keeps_one_record_and_its_deadline_through_a_restart(rig):
    poll = {"until": "result.structuredContent.found", "every": "0.05s", "deadline": "3s"}
    words_ = plan(rig, {**step("never", "receipt"), **poll})
    began, process = time.time(), rig.spawn(*words_)
    until(lambda: len(rig.events("receipt")) > 3)
    process.terminate()
    process.wait()
    assert rig.cli(*words_).returncode == 1 and time.time() - began > 3
    assert len(rig.operations()) == 1


def test_a_poll_replaces_the_one_before_as_soon_as_it_is_admitted(each_rig):
    rig, poll = each_rig, {"until": "false", "every": "0.05s"}
    rig.configure('[servers.bank.tools.edit]\neffect = "read"')
    process = rig.spawn(*plan(rig, {**step("never", "edit", hold=0.5), **poll}))
    until(lambda: len(rig.events("start")) > 1)
    process.kill()
    assert len(rig.operations()) == 1


def test_a_caller_cannot_take_the_key_of_a_step(rig):
    rig.configure(top="plan_tool = true")
    client = rig.stdio()
    stored = client.call("onceward_plan", {"action": "store", "name": "p", "steps": [step("a")]})
    run_id = stored["structuredContent"]["run"]
    assert code(client.call("pay", {"ref": "mine"}, f"plan/{run_id}/a")) == "INVALID_ARGUMENTS"
    assert code(client.call("pay", {"ref": "own"}, "plan/2027/a")) is None
    assert not client.call("onceward_plan", {"action": "run", "run": run_id})["isError"]
    assert rig.effects() == ["own", "a"]


def test_a_served_plans_call_neither_waits_for_itself_nor_is_settled_by_hand(rig):
    file = write(rig, step("a", fault="die_after"), locks=["books"])
    rig.configure(f'[plans.rent]\nfile = "{file}"')
    client = rig.stdio()
    refused = client.call("rent", meta={"onceward/locks": ["books"]})
    assert "Nothing was run" in words(refused) and operation(refused)["state"] == "failed"
    client.start("rent")
    rig.reaches("unknown")
    client.kill()
    own = rig.reaches("unknown", "rent")["id"]
    assert "plan show" in rig.cli("resolve", own, "--done").stderr
    assert rig.show(own)["state"] == "unknown"


def test_the_command_that_status_shows_asks_for_a_runs_secret(rig):
    rig.env["pin"], steps = (
        "1234",
        (step("a", fault="die_after"), step("b", pin="{{ inputs.pin }}")),
    )
    rig.cli(*plan(rig, *steps, inputs={"pin": {"secret": True}}), "--input", "pin")
    rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
    (shown,) = re.findall(r"onceward plan resume .*", rig.cli("status").stdout)
    assert rig.cli(*shown.split()[1:]).returncode == 0 and rig.effects() == ["a", "b"]
