"""What each part of a step does, and how a failure is undone."""

import json
import os
import pty
import signal

from planning import call, plan, report, says, states, step, undoable
from rig import until


def test_steps_that_do_not_need_each_other_run_side_by_side(rig):
    left, right = step("left", gate="go"), {**step("right", gate="go"), "needs": []}
    process = rig.spawn(*plan(rig, left, right, {**step("end"), "needs": ["left", "right"]}))
    until(lambda: sorted(rig.effects()) == ["left", "right"])
    rig.mark("go")
    assert process.wait() == 0 and rig.effects()[2:] == ["end"]
    drawn = rig.cli("plan", "show", "run-1", "--mermaid").stdout
    assert "s0 --> s2" in drawn and "s1 --> s2" in drawn and "s0 --> s1" not in drawn


def test_a_failure_lets_a_sent_sibling_finish_and_withdraws_one_that_waits(rig):
    waits = {**undoable("waits"), "approve": True, "needs": []}
    fails = {**step("fails", fault="error", before_gate="fail"), "needs": []}
    process = rig.spawn(*plan(rig, undoable("slow", gate="go"), waits, fails))
    says(rig, "onceward approve")
    until(lambda: rig.effects("slow"))
    rig.mark("fail")
    says(rig, "waits: failed: CANCELLED")
    rig.mark("go")
    assert process.wait() == 1
    assert rig.effects() == ["slow", "fails", "undo-slow"]
    assert states(report(rig)) == {"slow": "undone", "waits": "aborted", "fails": "failed"}


def test_a_step_whose_call_succeeded_is_undone_when_its_expect_is_false(rig):
    nothing_to_undo = {**step("a"), "undo": {**call("undo-a"), "when": "result.isError"}}
    named = {**step("b"), "undo": call("undo {{ result.content[0].text }}")}
    run = plan(rig, nothing_to_undo, {**named, "expect": "result.isError"})
    assert [rig.cli(*run).returncode for _ in range(2)] == [1, 1]
    assert rig.effects() == ["a", "b", "undo paid b"]


def test_an_undo_that_fails_pauses_the_run_and_is_sent_again_only_when_told(rig):
    run = plan(
        rig,
        undoable("a"),
        {**step("b"), "undo": call("undo-b", fault="error")},
        step("c", fault="error"),
    )
    paused = rig.cli(*run)
    assert paused.returncode == 3 and "Left to undo: b, a" in paused.stderr
    assert rig.cli(*run).returncode == 3
    assert rig.effects() == ["a", "b", "c", "undo-b"]
    assert rig.cli("plan", "resume", "run-1", "--retry-undo").returncode == 3
    assert rig.cli("plan", "resume", "run-1", "--skip-undo").returncode == 1
    assert rig.effects() == ["a", "b", "c", "undo-b", "undo-b", "undo-a"]


def test_until_polls_and_gives_up_at_the_deadline(rig):
    def poll(ref, **more):
        found = {"until": "result.structuredContent.found", "every": "20ms"}
        return {**step(ref, "receipt"), "id": f"await-{ref}", **found, **more}

    job = {**step("job", before_gate="go"), "needs": []}
    run = plan(rig, job, poll("job", needs=[]), undoable("next"), poll("none", deadline="100ms"))
    process = rig.spawn(*run)
    until(lambda: len(rig.events("receipt")) >= 3)
    rig.mark("go")
    assert process.wait() == 1 and "still false after" in rig.stderr()
    assert rig.effects() == ["job", "next", "undo-next"]


def test_a_step_past_its_deadline_is_unknown_and_nothing_is_undone(rig):
    run = plan(rig, undoable("a"), {**step("b", "stuck"), "deadline": "500ms"})
    paused = rig.cli(*run, "--json")
    assert paused.returncode == 3 and "onceward resolve" in paused.stderr
    assert states(json.loads(paused.stdout)) == {"a": "succeeded", "b": "unknown"}
    assert rig.effects() == ["a"]


def test_a_step_waits_for_approval_and_a_denial_fails_it(rig):
    client = rig.stdio()
    steps = [{**undoable(ref), "approve": True} for ref in "ab"]
    process = rig.spawn(*plan(rig, *steps))
    for ref, verdict in (("a", "approve"), ("b", "deny")):
        says(rig, f"{ref}: running: Waiting for a person's approval")
        assert not rig.effects(ref)
        rig.cli(
            verdict, json.loads(client.manage("list")["content"][0]["text"].split("\n")[0])["id"]
        )
    assert process.wait() == 1
    assert rig.effects() == ["a", "undo-a"]


def test_a_full_queue_delays_steps_and_fails_none(rig):
    rig.configure("max_running = 1\nmax_queued = 1")
    steps = [{**step(f"s{number}"), "needs": []} for number in range(6)]
    assert rig.cli(*plan(rig, *steps)).returncode == 0
    assert sorted(rig.effects()) == [f"s{number}" for number in range(6)]


def test_a_second_process_with_the_key_follows_the_first(rig):
    run = plan(rig, step("a", gate="go"), step("b"))
    processes = [rig.spawn(*run), rig.spawn(*run)]
    until(lambda: rig.effects("a") and len(rig.rows("SELECT id FROM nodes")) == 2)
    rig.mark("go")
    assert [process.wait() for process in processes] == [0, 0]
    assert rig.effects() == ["a", "b"]


def test_a_terminal_shows_the_steps_live_and_ctrl_c_undoes_them(rig):
    ours, theirs = pty.openpty()
    rig.env |= {"TERM": "xterm", "COLUMNS": "120", "LINES": "20"}
    run = plan(rig, undoable("a"), {**step("b"), "approve": True})
    process, seen = rig.spawn(*run, stdout=theirs), b""
    os.close(theirs)
    while b"1 of 2 steps" not in seen or b"approval" not in seen:
        seen += os.read(ours, 65536)
    process.send_signal(signal.SIGINT)
    while b"cancelled" not in seen:
        seen += os.read(ours, 65536)
    assert process.wait() == 1
    os.close(ours)
    assert rig.effects() == ["a", "undo-a"]
