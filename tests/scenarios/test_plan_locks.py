"""A run holds its locks from its first step to its last, and never waits for itself."""

from planning import kill_at_effect, plan, report, says, step, undoable
from rig import code, until, words

BY_ARGUMENT = 'locks = ["{{ args.lock }}"]'


def test_a_run_keeps_its_lock_through_a_crash_and_a_pause(rig):
    run = plan(rig, step("a", gate="never"), step("b"), locks=["dial"])
    kill_at_effect(rig, run, "a")
    client = rig.stdio()
    meta = {"onceward/locks": ["dial"], "progressToken": 1}
    other = client.start("pay", {"ref": "other"}, meta=meta)
    until(lambda: "behind plan run" in str(client.heard("notifications/progress")))
    assert rig.cli(*run).returncode == 3
    client.manage("resolve", report(rig)["blocker"], outcome="done", note="seen")
    assert words(client.finish(other)) == "paid other"
    assert rig.effects() == ["a", "b", "other"]


def test_parallel_steps_take_turns_at_a_lock_that_their_run_holds(rig):
    rig.configure(BY_ARGUMENT)
    steps = [{**step(ref, "edit", lock="dial", hold=0.05), "needs": []} for ref in "abc"]
    assert rig.cli(*plan(rig, *steps, locks=["dial"])).returncode == 0
    assert [event["kind"] for event in rig.events("start", "end")] == ["start", "end"] * 3


def test_of_two_runs_that_wait_for_each_other_the_younger_fails_and_says_why(rig):
    rig.configure(f"[servers.bank.tools.put]\n{BY_ARGUMENT}")
    processes = []
    for own, other in ("xy", "yx"):
        steps = undoable(own, gate="go"), step(f"{own}-takes-{other}", "put", lock=other)
        processes.append(rig.spawn(*plan(rig, *steps, key=own, locks=[own])))
        until(lambda own=own: rig.effects(own))
    rig.mark("go")
    assert [process.wait() for process in processes] == [0, 1]
    assert "Deadlock: it holds y and waits for" in rig.stderr()
    assert rig.effects() == ["x", "y", "undo-y", "x-takes-y"]


def test_a_run_that_has_not_begun_gives_way_and_nobody_fails(rig):
    rig.configure(f"[servers.bank.tools.put]\n{BY_ARGUMENT}")
    steps = step("first", gate="go"), step("takes-y", "put", lock="y")
    holder = rig.spawn(*plan(rig, *steps, key="holder", locks=["x"]))
    until(lambda: rig.effects("first"))
    waiter = rig.spawn(*plan(rig, step("last"), key="waiter", locks=["x", "y"]))
    says(rig, "Waiting for x, behind plan run")
    rig.mark("go")
    assert (holder.wait(), waiter.wait()) == (0, 0)
    assert rig.effects() == ["first", "takes-y", "last"]


def test_a_run_does_not_begin_on_a_lock_that_an_unknown_write_keeps(rig):
    client, run = rig.stdio(), plan(rig, step("a"), locks=["dial"])
    lost = client.call(
        "pay", {"ref": "lost", "fault": "die_after"}, meta={"onceward/locks": ["dial"]}
    )
    assert code(lost) == "OUTCOME_UNKNOWN"
    assert rig.cli(*run).returncode == 3 and rig.effects() == ["lost"]
    client.manage("resolve", report(rig)["blocker"], outcome="done", note="seen")
    until(lambda: rig.effects() == ["lost", "a"])
