"""Calls that touch one thing take turns; the rest run side by side (P5)."""

from rig import operation, until, words


def timeline(rig):
    return [f"{event['kind']} {event['ref']}" for event in rig.events("start", "end")]


def test_edits_to_one_path_take_turns_with_no_configuration(rig):
    client = rig.stdio()
    holds = {"a": 0.4, "b": 0.2, "c": 0}
    calls = [
        client.start("edit", {"path": "/notes.md", "ref": r, "hold": h}) for r, h in holds.items()
    ]
    for call in calls:
        client.finish(call)
    assert timeline(rig) == ["start a", "end a", "start b", "end b", "start c", "end c"]


def test_edits_to_other_paths_overlap(rig):
    client = rig.stdio()
    calls = [client.start("edit", {"path": f"/{r}.md", "ref": r, "gate": "go"}) for r in "abc"]
    until(lambda: len(timeline(rig)) == 3)
    rig.mark("go")
    for call in calls:
        client.finish(call)
    assert sorted(timeline(rig)[:3]) == ["start a", "start b", "start c"]


def test_a_lock_holds_between_nodes(rig):
    rig.configure('[servers.bank.tools.edit]\nlocks = ["account:{{ args.to }}"]')
    one, two = rig.stdio(), rig.stdio()
    first = one.start("edit", {"to": "x", "ref": "a", "hold": 1.5})
    until(lambda: timeline(rig))
    two.call("edit", {"to": "x", "ref": "b"})
    one.finish(first)
    assert timeline(rig) == ["start a", "end a", "start b", "end b"]


def test_the_safe_opens_although_its_steps_arrive_backwards(rig):
    client = rig.http()
    steps = [("code", ["right"]), ("right", ["left"]), ("left", [])]
    calls = [
        client.start("pay", {"ref": ref}, ref, {"onceward/after": after}) for ref, after in steps
    ]
    for call in calls:
        client.finish(call)
    assert rig.effects() == ["left", "right", "code"]


def test_a_failed_step_stops_the_next(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "left", "fault": "error"}, key="left")
    refusal = client.call("pay", {"ref": "right"}, "right", {"onceward/after": ["left"]})
    assert operation(refusal)["code"] == "PREDECESSOR_FAILED"
    assert rig.effects() == ["left"]


def test_a_stuck_write_fences_its_lock_until_it_is_settled(rig):
    rig.configure('locks = ["safe"]\n[servers.bank.tools.stuck]\ndeadline = "2s"')
    client = rig.stdio()
    stuck = operation(client.call("stuck"))
    assert operation(client.call("pay", {"ref": "a"}))["code"] == "RESOURCE_IN_DOUBT"
    assert rig.cli("resolve", stuck["id"], "--not-done").returncode == 0
    assert words(client.call("pay", {"ref": "a"})) == "paid a"


def test_a_flood_is_bounded_and_every_call_is_answered(rig):
    rig.configure("max_running = 2\nmax_queued = 8")
    client = rig.stdio()
    client.call("echo")
    calls = [client.start("pay", {"ref": f"r{n}", "gate": "go"}) for n in range(100)]
    until(lambda: sum(not client.box(call).empty() for call in calls) >= 86)
    rig.mark("go")
    codes = [operation(client.finish(call)).get("code") for call in calls]
    assert set(codes) == {None, "OVERLOADED"}
    assert 8 <= codes.count(None) == len(rig.effects()) <= 14
