"""`onceward status` says who waits for whom and why, and progress tells the caller the same."""

import itertools
import json

import planning
from rig import OLD, operation, until
from turns import id_of, reasons, start_running, start_waiting


def status(rig):
    run = rig.cli("status", "--json")
    assert run.returncode in (0, 3), run.stderr
    return json.loads(run.stdout)


def waits(rig):
    return {entry["key"]: entry["waits_for"] for entry in status(rig)["operations"]}


def test_it_lists_the_living_nodes_and_how_their_servers_are(rig):
    well, broken, dead = rig.stdio(), rig.stdio(args=rig.wrap("--crash", "no licence")), rig.stdio()
    well.call("pay", {"ref": "a"})
    broken.call("pay", {"ref": "b"})
    dead.kill()
    rig.await_leases()
    found = status(rig)
    nodes = {node["pid"]: node for node in found["nodes"]}
    assert set(nodes) == {well.process.pid, broken.process.pid}
    assert nodes[well.process.pid]["servers"] == {"bank": f"up, revision {OLD}"}
    (health,) = nodes[broken.process.pid]["servers"].values()
    assert health.startswith("down") and "no licence" in health
    assert found["operations"] == []


def test_each_waiter_has_its_reason_and_its_caller_hears_the_same(rig):
    rig.configure("max_running = 1\n[servers.bank.tools.bill]\napprove = true")
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "held", "path": "/notes", "gate": "never"}, "held")
    start_waiting(client, "pay", {"ref": "lock", "path": "/notes"}, "lock")
    start_waiting(client, "pay", {"ref": "slot"}, "slot")
    start_waiting(client, "pay", {"ref": "key"}, "key", {"onceward/after": ["lock"]})
    start_waiting(client, "bill", {"ref": "person"}, "person")
    found = until(lambda: "slot" in (found := waits(rig))["slot"] and found)
    assert found.pop("held") is None
    assert "/notes" in found["lock"] and id_of(rig, "held") in found["lock"]
    assert "'lock'" in found["key"] and "approval" in found["person"]
    table = " ".join(rig.cli("status").stdout.split())
    for key, reason in found.items():
        assert reasons(client, key)[-1].startswith(reason)
        assert reason.partition(",")[0] in table


def test_it_shows_where_a_call_runs_and_what_its_nodes_death_leaves(rig):
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "a", "path": "/notes", "gate": "never"})
    start_waiting(client, "pay", {"ref": "b", "path": "/notes"})
    found = status(rig)
    assert found["counts"] == {"running": 1, "queued": 1, "waiting": 0, "unknown": 0}
    assert {entry["node"] for entry in found["operations"]} == {found["nodes"][0]["id"]}
    client.kill()
    rig.await_leases()
    run = rig.cli("status", "--json")
    (left,) = json.loads(run.stdout)["operations"]
    assert (run.returncode, left["id"], left["state"]) == (3, id_of(rig, "a"), "unknown")


def test_progress_keeps_rising_from_the_wait_into_the_work(rig, connect):
    client = connect()
    start_running(rig, client, "pay", {"ref": "held", "path": "/notes", "gate": "go"})
    call = start_waiting(
        client, "pay", {"ref": "a", "path": "/notes"}, meta={"onceward/after": ["k"]}
    )
    client.call("echo", key="k")
    until(lambda: id_of(rig, "held") in reasons(client, "a")[-1])
    rig.mark("go")
    client.finish(call)
    steps = client.steps()
    assert steps[-4:] == [1, 2, 3, 4] and len(steps) >= 6
    assert all(earlier < later for earlier, later in itertools.pairwise(steps))


def test_a_caller_without_a_token_hears_nothing_but_its_receipt_says_why(rig):
    rig.configure(top='answer_within = "0.3s"')
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "held", "path": "/notes", "gate": "never"}, "k")
    receipt = client.call("pay", {"ref": "a", "path": "/notes"})
    assert operation(receipt)["state"] == "queued"
    assert f"behind operation {id_of(rig, 'held')}" in receipt["content"][0]["text"]
    assert client.heard("notifications/progress") == []


def test_a_secret_is_not_shown_through_the_name_of_a_lock(rig):
    rig.configure('redact = ["card"]\nlocks = ["card:{{ args.card }}"]')
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "a", "card": "top-secret", "gate": "never"})
    start_waiting(client, "pay", {"ref": "b", "card": "top-secret"}, "b")
    for reason in [waits(rig)["b"], *reasons(client, "b")]:
        assert "card:" in reason and "top-secret" not in reason


def test_it_lists_a_paused_plan_though_no_operation_is_open(rig):
    stuck = {**planning.step("a"), "undo": planning.call("undo-a", fault="error")}
    rig.cli(*planning.plan(rig, stuck, planning.step("b", fault="error")))
    (run,) = status(rig)["plan_runs"]
    assert (run["key"], run["state"]) == ("run-1", "paused") and "undo of step a" in run["needs"]
    table = rig.cli("status")
    assert table.returncode == 3 and run["id"][-8:] in table.stdout
    rig.cli("plan", "resume", "run-1", "--skip-undo")
    assert rig.cli("status").returncode == 0 and status(rig)["plan_runs"] == []
