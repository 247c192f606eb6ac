"""A plan as a tool, and `onceward_plan`, are under the same promises as any tool."""

import subprocess
import sys

from clients import TAKES_TASKS
from planning import states, step, undoable, write
from rig import NEW, RECONCILE, code, operation, until, words
from waiting import let_pass

SERVED = '[plans.rent]\nfile = "plan.json"\n'


def serve(rig, *steps, top="", rules="", **more):
    write(rig, *steps, **more)
    rig.configure(f"{SERVED}{rules}", top)


def test_a_plan_is_one_tool_with_its_inputs_for_arguments(rig, era):
    inputs = {"month": {"type": "string"}}
    serve(rig, {**step("a"), "arguments": {"ref": "{{ inputs.month }}"}}, inputs=inputs)
    client = rig.stdio(era)
    (tool,) = (t for t in client.listing("tools/list", "tools") if t["name"] == "rent")
    assert tool["inputSchema"]["required"] == ["month"] and "annotations" not in tool
    assert "inputs.month: expected" in words(client.call("rent", {"month": 5}))
    for key in (None, None, "key", "key"):
        done = client.call("rent", {"month": "may"}, key=key)["structuredContent"]
        assert done["steps"][0]["result"]["content"][0]["text"] == "paid may"
    assert rig.effects() == ["may"] * 3


def test_a_timeout_and_a_retry_run_the_plan_once(rig):
    serve(rig, step("a", gate="go"), step("b"))
    client = rig.stdio()
    first = client.start("rent")
    until(lambda: rig.effects("a"))
    client.cancel(first, "Request timed out")
    retry = client.start("rent")
    rig.mark("go")
    assert operation(client.finish(retry))["replayed"]
    assert rig.effects() == ["a", "b"]


def test_after_a_crash_the_next_node_finishes_the_run_and_keeps_its_answer(rig):
    serve(rig, step("a"), step("b", gate="never"), step("c"), rules=RECONCILE)
    client = rig.stdio()
    client.start("rent")
    until(lambda: rig.effects("b"))
    client.kill()
    client = rig.stdio()
    rig.reaches("succeeded", "rent")
    assert client.call("rent")["structuredContent"]["state"] == "succeeded"
    assert rig.effects() == ["a", "b", "c"]


def test_a_repeat_joins_a_paused_run_and_its_receipt_says_what_is_needed(rig):
    serve(rig, step("a"), step("b", fault="die_after"), step("c"), top='answer_within = "200ms"')
    client = rig.stdio()
    client.tools()
    receipt = client.call("rent")
    assert code(receipt) == "STILL_RUNNING"
    unknown = rig.reaches("unknown")["id"]
    until(lambda: f"whether operation {unknown} took effect" in words(client.call("rent")))
    client.manage("resolve", unknown, outcome="done", note="seen")
    until(lambda: code(client.manage("wait", operation(receipt)["id"])) is None)
    assert rig.effects() == ["a", "b", "c"]


def test_a_cancel_or_a_deadline_undoes_the_run(rig):
    serve(rig, undoable("a"), {**step("b"), "approve": True})
    client = rig.stdio()
    pending = client.start("rent", meta={"progressToken": 1})
    until(lambda: "approval" in str(client.heard("notifications/progress")))
    client.cancel(pending)
    rig.reaches("failed", "rent")
    late = client.call("rent", key="anew", meta={"onceward/deadlineMs": 1000})
    assert code(late) == "OUTCOME_UNKNOWN"
    until(lambda: rig.effects() == ["a", "undo-a"] * 2)


def test_rules_apply_to_the_plan_and_to_its_steps(rig):
    rules = "deny = \"args.to == 'eve'\"\n[servers.bank.tools.pay]\ndeny = \"args.ref == 'bob'\""
    to = {**step("a"), "arguments": {"ref": "{{ inputs.to }}"}}
    serve(rig, to, inputs={"to": {}}, rules=rules)
    client = rig.stdio()
    assert code(client.call("rent", {"to": "eve"})) == "DENIED"
    assert "Step a failed: DENIED" in words(client.call("rent", {"to": "bob"}))
    assert rig.effects() == []


def test_a_model_stores_reads_and_amends_its_roadmap(rig):
    rig.configure(top="plan_tool = true")
    client = rig.stdio()

    def act(action, **more):
        return client.call("onceward_plan", {"action": action, **more})

    assert "no tool `pey`" in words(act("store", name="rent", steps=[step("a", "pey")]))
    first = step("a", gate="go")
    run = act("store", name="rent", steps=[first, step("b")])["structuredContent"]["run"]
    assert states(act("show", run=run)["structuredContent"]) == {"a": "pending", "b": "pending"}
    running = client.start("onceward_plan", {"action": "run", "run": run})
    until(lambda: rig.effects("a"))
    assert "`a` has started" in words(act("amend", run=run, revision=1, steps=[step("a")]))
    assert not act("amend", run=run, revision=1, steps=[first, step("c")])["isError"]
    assert "outdated" in words(act("amend", run=run, revision=1, steps=[first, step("d")]))
    rig.mark("go")
    assert states(client.finish(running)["structuredContent"]) == dict.fromkeys("ac", "succeeded")
    assert "paid c" in words(act("run", run=run))
    assert rig.effects() == ["a", "c"]
    unwanted = act("store", name="rent", steps=[step("e")])["structuredContent"]["run"]
    assert not act("cancel", run=unwanted)["isError"] and act("run", run=unwanted)["isError"]
    listed = act("list")["structuredContent"]["runs"]
    assert [entry["state"] for entry in listed] == ["succeeded", "cancelled"]
    assert rig.effects() == ["a", "c"]


def test_a_faulty_served_plan_stops_the_start(rig):
    serve(rig, step("a"), step("a"))
    refusal = rig.cli("serve")
    assert refusal.returncode == 2 and "plan.json:1: steps[1].id" in refusal.stderr


def test_without_plans_serve_does_not_load_them(rig):
    command = [sys.executable, "-X", "importtime", "-m", "onceward", "serve"]
    loaded = rig.launch(command, stderr=subprocess.PIPE, text=True).communicate()[1]
    assert "onceward.engine" in loaded
    assert not any(name in loaded for name in ("onceward.plans", "plan_runs", " yaml"))


def roadmap(client, *steps, meta=None):
    """Stores a model's plan, and gives the arguments that run it."""
    stored = client.call(
        "onceward_plan", {"action": "store", "name": "rent", "steps": steps}, meta=meta
    )
    return {"action": "run", "run": stored["structuredContent"]["run"]}


def test_a_roadmap_outlives_the_deadline_of_the_call_that_stored_it(rig):
    rig.configure(top="plan_tool = true")
    client = rig.stdio()
    client.tools()
    steps = undoable("a"), step("b", fault="die_after"), step("c")
    run = roadmap(client, *steps, meta={"onceward/deadlineMs": 1000})
    assert client.call("onceward_plan", run)["structuredContent"]["state"] == "paused"
    let_pass(1)
    client.manage("resolve", rig.reaches("unknown")["id"], outcome="done", note="seen")
    until(lambda: len(rig.effects()) == 3)
    assert rig.effects() == ["a", "b", "c"]


def test_a_step_that_was_mended_in_time_does_not_fail_the_run(rig):
    rig.configure(top="plan_tool = true")
    client, first = rig.stdio(), undoable("a", gate="go")
    run = roadmap(client, first, {**step("b"), "when": "steps.a.result.no_such_field"})
    running = client.start("onceward_plan", run)
    until(lambda: rig.effects("a"))
    amendment = {**run, "action": "amend", "revision": 1, "steps": [first, step("b")]}
    assert not client.call("onceward_plan", amendment)["isError"]
    rig.mark("go")
    assert client.finish(running)["structuredContent"]["state"] == "succeeded"
    assert rig.effects() == ["a", "b"]


def test_over_http_a_dropped_connection_and_a_retry_run_the_plan_once(rig, era):
    serve(rig, undoable("a", gate="go"), step("b"))
    client = rig.http(era)
    first = client.start("rent", key="may")
    until(lambda: rig.effects("a"))
    first.drop()
    retry = client.start("rent", key="may")
    rig.mark("go")
    assert client.finish(retry)["structuredContent"]["state"] == "succeeded"
    assert rig.effects() == ["a", "b"]


def test_a_slow_plan_becomes_a_task_that_any_node_can_follow(rig):
    serve(rig, step("a", gate="go"), step("b"), top='answer_within = "0.5s"')
    client, other = (rig.stdio(NEW, capabilities=TAKES_TASKS) for _ in range(2))
    task = {"taskId": client.request("tools/call", {"name": "rent"})["taskId"]}
    assert other.request("tasks/get", task)["status"] == "working"
    rig.mark("go")
    result = until(lambda: other.request("tasks/get", task).get("result"))
    assert result["structuredContent"]["state"] == "succeeded"
    assert rig.effects() == ["a", "b"]
