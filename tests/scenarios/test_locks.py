"""Where locks come from, who shares them, and what a write in doubt keeps (P5)."""

import os

import pytest
from rig import NEW, code, operation, until, words
from turns import id_of, one_by_one, reasons, start_running, start_waiting, timeline

ACCOUNTS = '[servers.bank.tools."p*"]\nlocks = ["account:{{ args.to }}"]'


def locks(*names):
    return {"onceward/locks": list(names)}


def test_reads_share_a_lock_but_do_not_pass_a_writer_that_waits(rig):
    client, notes = rig.stdio(), {"path": "/notes"}
    for ref in ["r1", "r2"]:
        start_running(rig, client, "peek", {**notes, "ref": ref, "gate": "early"})
    start_waiting(client, "pay", {**notes, "ref": "w"})
    late = [start_waiting(client, "peek", {**notes, "ref": r, "gate": "late"}) for r in "xy"]
    rig.mark("early")
    until(lambda: rig.effects("x") and rig.effects("y"))
    rig.mark("late")
    assert [code(client.finish(call)) for call in late] == [None, None]
    events = timeline(rig)
    assert sorted(events[:4]) == ["end r1", "end r2", "start r1", "start r2"]
    assert events[4:6] == one_by_one("w")
    assert sorted(events[6:8]) == ["start x", "start y"]


def test_a_lock_is_first_come_first_served_between_nodes(rig):
    nodes = [rig.stdio(), rig.http()]
    start_running(rig, nodes[0], "pay", {"path": "/notes", "ref": "0", "gate": "go"})
    for number in range(1, 7):
        start_waiting(nodes[number % 2], "pay", {"path": "/notes", "ref": str(number)})
    rig.mark("go")
    until(lambda: "end 6" in timeline(rig))
    assert timeline(rig) == one_by_one(*range(7))


def test_a_call_joins_the_queues_of_all_its_locks_together(rig):
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "x", "gate": "go"}, meta=locks("x"))
    start_waiting(client, "pay", {"ref": "xy"}, meta=locks("x", "y"))
    start_waiting(client, "pay", {"ref": "yx"}, meta=locks("y", "x"))
    last = start_waiting(client, "pay", {"ref": "y"}, meta=locks("y"))
    rig.mark("go")
    client.finish(last)
    assert timeline(rig) == one_by_one("x", "xy", "yx", "y")


def test_a_waiter_that_gives_up_lets_those_behind_it_in(rig):
    client, notes = rig.stdio(), {"path": "/notes"}
    start_running(rig, client, "peek", {**notes, "ref": "held", "gate": "never"})
    cancelled = start_waiting(client, "pay", {**notes, "ref": "cancelled"})
    behind = start_waiting(client, "peek", {**notes, "ref": "behind"})
    client.cancel(cancelled)
    client.finish(behind)
    overdue = client.start("pay", {**notes, "ref": "overdue"}, meta={"onceward/deadlineMs": 200})
    client.call("peek", {**notes, "ref": "last"})
    assert code(client.finish(overdue)) == "DEADLINE_EXCEEDED"
    assert rig.effects() == ["held", "behind", "last"]


def test_a_dead_nodes_place_in_the_queue_is_cleared(rig):
    doomed, survivor, notes = rig.stdio(), rig.stdio(), {"path": "/notes"}
    start_running(rig, survivor, "peek", {**notes, "ref": "held", "gate": "never"})
    start_waiting(doomed, "pay", {**notes, "ref": "dead"})
    behind = start_waiting(survivor, "peek", {**notes, "ref": "behind"})
    doomed.kill()
    assert code(survivor.finish(behind)) is None
    assert rig.effects() == ["held", "behind"]


def test_every_spelling_of_a_file_is_one_lock(rig):
    files = rig.home / "files"
    (files / "deep" / "deeper").mkdir(parents=True)
    notes = files / "caf\u00e9 notes"
    notes.touch()
    (files / "link").symlink_to(notes.name)
    (rig.home / "linked").symlink_to(files)
    (rig.home / "shortcut").symlink_to(files / "deep")
    (files / "away").symlink_to(files / "deep" / "deeper")
    os.link(notes, files / "hard")
    spellings = [
        *({name: str(notes)} for name in ["path", "file_path", "filePath", "repo_path"]),
        {"path": f"/{files}//./{notes.name}"},
        {"path": f"{files}/deep/../{notes.name}"},
        {"path": f"{files}/missing/../{notes.name}"},
        {"path": f"files/{notes.name}"},
        {"path": f"~/files/{notes.name}"},
        {"path": f"{files}/link"},
        {"path": f"{files}/hard"},
        {"path": f"linked/{notes.name}"},
        {"path": f"shortcut/../{notes.name}"},  # As the system reads it: the link, then `..`.
        {"path": f"{files}/away/../{notes.name}"},  # As a server reads it that tidies it first.
        {"path": f"{files}/cafe\u0301 notes"},
        {"path": notes.as_uri()},
    ]
    client = rig.stdio()
    start_running(rig, client, "peek", {"path": str(notes), "ref": "held", "gate": "never"})
    for spelling in spellings:
        ref = str(spelling)
        call = client.start("pay", {**spelling, "ref": ref}, meta={"progressToken": ref})
        until(lambda ref=ref: reasons(client, ref) or rig.effects(ref))
        assert rig.effects() == ["held"]
        assert id_of(rig, "held") in reasons(client, ref)[0]
        client.cancel(call)
    assert code(client.call("pay", {"path": f"{files}/other", "ref": "other"})) is None


def test_a_file_that_does_not_exist_yet_is_one_lock_too(rig):
    (rig.home / "linked").symlink_to(rig.home)
    client = rig.stdio()
    start_running(rig, client, "pay", {"path": "new/notes", "ref": "a", "gate": "go"})
    second = start_waiting(client, "pay", {"path": "~/linked/new/notes", "ref": "b"})
    rig.mark("go")
    client.finish(second)
    assert timeline(rig) == one_by_one("a", "b")


def test_a_relative_path_may_start_at_a_folder_on_the_servers_command_line(rig):
    (rig.home / "elsewhere").mkdir()
    rig.configure('cwd = "elsewhere"')  # The witness's first argument is the home folder.
    client = rig.stdio()
    start_running(rig, client, "peek", {"path": "notes", "ref": "held", "gate": "never"})
    for path in ["notes", "elsewhere/notes"]:
        start_waiting(client, "pay", {"path": str(rig.home / path), "ref": path})
    assert rig.effects() == ["held"]


def test_a_remote_servers_path_is_tidied_but_not_looked_up_here(rig):
    rig.configure(over="http")
    (rig.home / "link").symlink_to("notes")
    client = rig.stdio()
    start_running(rig, client, "pay", {"path": f"{rig.home}/notes", "ref": "a", "gate": "never"})
    start_waiting(client, "pay", {"path": f"/{rig.home}/x/.././notes", "ref": "same"})
    client.call("pay", {"path": f"{rig.home}/link", "ref": "other"})
    assert rig.effects() == ["a", "other"]


def test_an_odd_path_argument_does_not_stop_a_call(rig):
    client = rig.stdio()
    (rig.home / "loop").symlink_to("loop")
    for path in ["", "a\0b", "~no-such-user/x", "loop/x", "x" * 5000, "file://[", 7, ["a"], None]:
        assert words(client.call("pay", {"path": path, "ref": "a"})) == "paid a", path


def test_an_empty_list_switches_inference_off_but_not_a_callers_own_locks(rig):
    rig.configure("locks = []")
    client, notes = rig.stdio(), {"path": "/notes"}
    start_running(rig, client, "pay", {**notes, "ref": "a", "gate": "never"}, meta=locks("x"))
    start_waiting(client, "pay", {**notes, "ref": "named"}, meta=locks("x"))
    client.call("pay", {**notes, "ref": "free"})
    assert rig.effects() == ["a", "free"]


def test_declared_locks_replace_inferred_ones_and_a_caller_can_name_them(rig):
    rig.configure(ACCOUNTS)
    client = rig.stdio()
    start_running(rig, client, "pay", {"to": "ann", "path": "/notes", "ref": "a", "gate": "never"})
    start_waiting(client, "pay", {"to": "ann", "ref": "same account"})
    start_waiting(client, "pay", {"to": "cy", "ref": "named"}, meta=locks("account:ann"))
    client.call("pay", {"to": "bob", "path": "/notes", "ref": "same path"})
    assert code(client.call("pay", {"ref": "no account"})) == "INVALID_ARGUMENTS"
    assert rig.effects() == ["a", "same path"]


def test_a_callers_locks_add_to_inferred_ones_and_are_not_passed_on(rig):
    client = rig.stdio()
    start_running(
        rig, client, "pay", {"path": "/notes", "ref": "a", "gate": "never"}, meta=locks("x")
    )
    start_waiting(client, "pay", {"path": "/notes", "ref": "by path"})
    start_waiting(client, "pay", {"ref": "by name"}, meta=locks("x"))
    for bad in ["x", [""], [7], ["x" * 256]]:
        params = {"name": "pay", "arguments": {"ref": "bad"}, "_meta": {"onceward/locks": bad}}
        assert client.error("tools/call", params)["code"] == -32602
    (call,) = rig.calls()
    assert "onceward/locks" not in call["meta"]


@pytest.mark.parametrize("command", ["serve", "wrap"])
def test_one_lock_on_a_server_keeps_the_written_order_while_it_starts(rig, command):
    flags = ["--start-gate", "up"]
    rig.configure('locks = ["x"]', flags=flags)
    wrapped = ("--config", str(rig.config), "--name", "bank", "--", *rig.witness(*flags))
    client = rig.stdio(NEW, args=("serve",) if command == "serve" else ("wrap", *wrapped))
    refs = [str(number) for number in range(30)]
    tools = ["pay", "put", "peek"] * 10
    calls = [client.start(tool, {"ref": ref}) for tool, ref in zip(tools, refs, strict=True)]
    client.manage("list")  # Answered without the server, so all before it have been read.
    assert rig.events("call") == []
    rig.mark("up")
    assert {code(client.finish(call)) for call in calls} == {None}
    assert timeline(rig) == one_by_one(*refs)


def test_a_call_to_a_server_that_is_up_does_not_pass_one_to_a_server_that_starts(rig):
    rig.config.write_text(rig.table("slow", "--start-gate", "up") + rig.table("quick"))
    client = rig.stdio(NEW)
    client.call("quick__echo")
    calls = [
        client.start(f"{name}__pay", {"ref": name, "path": "/notes"}) for name in ["slow", "quick"]
    ]
    client.manage("list")
    rig.mark("up")
    assert [code(client.finish(call)) for call in calls] == [None, None]
    assert timeline(rig) == one_by_one("slow", "quick")


def test_a_call_without_locks_does_not_wait_for_another_server_to_start(rig):
    rig.config.write_text(rig.table("slow", "--start-gate", "never") + rig.table("quick"))
    client = rig.stdio(NEW)
    client.start("slow__pay", {"ref": "slow"})
    assert words(client.call("quick__pay", {"ref": "quick"})) == "paid quick"


def test_a_write_in_doubt_fences_its_declared_lock_on_every_node(rig):
    rig.configure(ACCOUNTS)
    doomed, client = rig.stdio(), rig.stdio()
    start_running(rig, doomed, "pay", {"to": "ann", "ref": "lost", "gate": "never"})
    queued = start_waiting(client, "pay", {"to": "ann", "ref": "queued"})
    doomed.kill()
    for refusal in [client.finish(queued), client.call("put", {"to": "ann", "ref": "later"})]:
        assert code(refusal) == "RESOURCE_IN_DOUBT"
        assert id_of(rig, "lost") in words(refusal)
    client.call("peek", {"to": "ann", "ref": "read"})
    client.call("pay", {"to": "bob", "ref": "other"})
    client.manage("resolve", id_of(rig, "lost"), outcome="done", note="It is on the statement")
    client.call("pay", {"to": "ann", "ref": "settled"})
    assert rig.effects() == ["lost", "read", "other", "settled"]


def test_a_write_in_doubt_keeps_a_callers_lock_but_frees_an_inferred_one(rig):
    client = rig.stdio()
    lost = client.call("pay", {"path": "/n", "ref": "a", "fault": "die_after"}, meta=locks("x"))
    assert operation(lost)["state"] == "unknown"
    assert code(client.call("pay", {"ref": "by name"}, meta=locks("x"))) == "RESOURCE_IN_DOUBT"
    client.call("pay", {"path": "/n", "ref": "by path"})
    assert rig.effects() == ["a", "by path"]


def test_a_late_answer_lifts_the_fence(rig):
    rig.configure('locks = ["x"]', flags=["--on-cancel", "answer"])
    client = rig.stdio()
    client.cancel(start_running(rig, client, "pay", {"ref": "late", "gate": "go"}))
    assert code(client.call("pay", {"ref": "next"})) == "RESOURCE_IN_DOUBT"
    rig.mark("go")
    until(lambda: code(client.call("pay", {"ref": "next"})) is None)
    assert timeline(rig) == one_by_one("late", "next")


def test_a_call_that_is_due_a_receipt_does_not_pass_an_earlier_one(rig):
    rig.configure('locks = ["x"]', top='answer_within = "1s"', flags=["--start-gate", "up"])
    client = rig.stdio()
    first = client.start("pay", {"ref": "first"}, key="k")
    assert code(client.call("pay", {"ref": "second"})) == "STILL_RUNNING"
    rig.mark("up")
    client.finish(first)
    assert until(lambda: rig.effects("second")) and rig.effects() == ["first", "second"]


def test_a_call_that_waits_out_its_deadline_says_what_it_waited_for(rig):
    rig.configure('locks = ["safe"]')
    client = rig.stdio()
    start_running(rig, client, "pay", {"ref": "a", "gate": "never"})
    late = client.call("pay", {"ref": "b"}, meta={"onceward/deadlineMs": 1000})
    assert code(late) == "DEADLINE_EXCEEDED" and id_of(rig, "a") in words(late)
