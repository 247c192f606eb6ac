"""Wherever a run is killed, it resumes and repeats no effect."""

import signal
import sys
from pathlib import Path

import pytest
from planning import call, kill_at_effect, plan, report, states, step, undoable, write
from rig import RECONCILE, until

KILLED_AT = [sys.executable, str(Path(__file__).parents[1] / "support" / "killed_at.py")]
IN_A_STEP = {
    "before-sending": ("after", "running"),
    "in-mid-step": ("before", "succeeded"),
    "after-its-answer": ("after", "succeeded"),
}
MOMENTS = {
    "stored": ("after", "run-1", "stored"),
    **{
        f"{name}-{moment}": (when, f"/{name}", state)
        for name in ("a", "b", "b/undo/0", "a/undo/0")
        for moment, (when, state) in IN_A_STEP.items()
    },
    "failure-unrecorded": ("before", "run-1", "undoing"),
    "failure-recorded": ("after", "run-1", "undoing"),
}
FAILS = {**step("look", "receipt"), "expect": "result.structuredContent.found"}


def kill_at(rig, *moment_and_command):
    assert rig.run([*KILLED_AT, *moment_and_command]).returncode == -signal.SIGKILL
    rig.await_leases()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_run_killed_at_any_moment_repeats_nothing(rig, moment):
    rig.reconcile_after_kills()
    run = plan(rig, undoable("a"), undoable("b"), FAILS, step("never"), locks=["dial"])
    kill_at(rig, *MOMENTS[moment], *run)
    resumed = rig.cli(*run)
    assert resumed.returncode == 1 and "Step look failed" in resumed.stderr
    assert rig.effects() == ["a", "b", "undo-b", "undo-a"]
    assert rig.rows("SELECT * FROM locks") == []


def test_a_serving_node_goes_on_once_the_unknown_step_is_settled(rig):
    kill_at_effect(rig, plan(rig, step("a", gate="never"), step("b")), "a")
    client = rig.stdio()
    until(lambda: rig.rows("SELECT 1 FROM plan_runs WHERE state = 'paused'"))
    assert rig.effects() == ["a"]
    client.manage("resolve", report(rig)["blocker"], outcome="done", note="seen")
    until(lambda: rig.rows("SELECT 1 FROM plan_runs WHERE state = 'succeeded'"))
    assert rig.effects() == ["a", "b"]


def test_without_a_key_the_same_command_resumes_an_interrupted_run_but_not_an_ended_one(rig):
    run = ("plan", "run", write(rig, step("a"), step("b")))
    kill_at(rig, "after", "/a", "succeeded", *run)
    assert [rig.cli(*run).returncode for _ in range(2)] == [0, 0]
    assert rig.effects() == ["a", "b", "a", "b"]


def test_the_steps_of_an_open_run_outlast_retention(rig):
    rig.configure(top='retention = "100ms"\nmax_ledger_size = 1\nrepeat_window = 0')
    last = {**step("c"), "arguments": {"ref": "{{ steps.a.result.content[0].text }}"}}
    run = plan(rig, step("a"), step("b", gate="never"), last)
    kill_at_effect(rig, run, "b")
    client = rig.stdio()
    client.call("pay", {"ref": "later"}, key="later")
    until(lambda: not rig.rows("SELECT 1 FROM operations WHERE key = 'later'"))
    client.manage("resolve", report(rig)["blocker"], outcome="done", note="seen")
    until(lambda: not rig.rows("SELECT 1 FROM plan_runs UNION SELECT 1 FROM operations"))
    assert rig.effects() == ["a", "b", "later", "paid a"]


def test_an_expect_fails_on_a_lost_answer_unless_it_allows_for_that(rig):
    rig.configure(RECONCILE)
    lenient = {**step("a", fault="die_after"), "expect": "result == null || !result.isError"}
    strict = {**undoable("b", fault="die_after"), "expect": "!result.isError"}
    failed = rig.cli(*plan(rig, lenient, strict))
    assert "Step b failed: it happened, but its answer was lost" in failed.stderr
    assert rig.effects() == ["a", "b", "undo-b"]


def test_a_cancel_undoes_an_unknown_step_only_once_it_is_known_to_have_happened(rig):
    kill_at_effect(rig, plan(rig, undoable("a"), undoable("b", gate="never"), step("c")), "b")
    assert rig.cli("plan", "cancel", "run-1").returncode == 3
    assert rig.effects() == ["a", "b"]
    rig.cli("resolve", report(rig)["blocker"], "--done")
    assert rig.cli("plan", "cancel", "run-1").returncode == 0
    assert rig.effects() == ["a", "b", "undo-b", "undo-a"]


def test_sigterm_lets_the_step_finish_and_undoes_nothing(rig):
    run = plan(rig, undoable("a"), {**undoable("b"), "approve": True})
    process = rig.spawn(*run)
    until(lambda: "onceward approve" in rig.stderr())
    process.terminate()
    assert process.wait() == 1
    rig.cli("approve", report(rig)["steps"][1]["operation"])
    assert rig.effects() == ["a"]
    assert rig.cli("plan", "resume", "run-1").returncode == 0
    assert rig.effects() == ["a", "b"]


def test_a_secret_input_is_not_stored_and_is_asked_for_again(rig):
    rig.configure('redact = ["card"]')
    rig.env["card"] = "4111-secret-1111"
    steps = step("a", gate="never"), step("b", card="{{ inputs.card }}")
    run = plan(rig, *steps, inputs={"card": {"secret": True}})
    kill_at_effect(rig, (*run, "--input", "card"), "a")
    rig.cli("resolve", report(rig)["steps"][0]["operation"], "--done")
    assert "secret inputs" in rig.cli("plan", "resume", "run-1", "--input", "card=other").stderr
    assert rig.cli("plan", "resume", "run-1", "--input", "card").returncode == 0
    assert rig.calls()[-1]["args"] == {"ref": "b", "card": "4111-secret-1111"}
    assert not any(b"4111-secret" in file.read_bytes() for file in rig.ledger_files())


def test_a_run_does_not_go_on_against_another_server_but_can_be_given_up(rig):
    run = plan(rig, undoable("a"), step("b"), locks=["dial"])
    kill_at(rig, "after", "/a", "succeeded", *run)
    rig.configure(flags=["--extra-tool", "new"])
    assert "needs the server bank" in rig.cli(*run).stderr
    assert rig.cli("plan", "cancel", "run-1").returncode == 3
    rig.cli("plan", "resume", "run-1", "--skip-undo")
    assert states(report(rig)) == {"a": "not undone", "b": "pending"}
    assert rig.effects() == ["a"] and rig.rows("SELECT * FROM locks") == []


def test_a_run_whose_secret_is_lost_can_be_given_up_and_frees_its_locks(rig):
    rig.configure('redact = ["card"]')
    needs_card = {**step("a"), "undo": call("undo-a", card="{{ inputs.card }}")}
    steps = needs_card, undoable("b"), step("c", card="{{ inputs.card }}")
    run = plan(rig, *steps, inputs={"card": {"secret": True}}, locks=["dial"])
    kill_at(rig, "after", "/b", "succeeded", *run, "--input", "card=4111")
    paused = rig.cli("plan", "cancel", "run-1")
    assert paused.returncode == 3 and "needs the secret input card" in paused.stderr
    rig.cli("plan", "resume", "run-1", "--skip-undo")
    assert states(report(rig)) == {"a": "not undone", "b": "undone", "c": "pending"}
    assert rig.effects() == ["a", "b", "undo-b"] and rig.rows("SELECT * FROM locks") == []


def test_an_unknown_undo_is_not_offered_for_a_retry_when_its_secret_is_missing(rig):
    undo = call("undo-a", card="{{ inputs.card }}", fault="die_after")
    run = plan(rig, {**step("a"), "undo": undo}, FAILS, inputs={"card": {"secret": True}})
    assert rig.cli(*run, "--input", "card=4111").returncode == 3
    assert rig.cli("plan", "resume", "run-1").returncode == 3
    retry = rig.cli("plan", "resume", "run-1", "--retry-undo", "--input", "card=4111")
    assert "not paused on an undo that failed" in retry.stderr
    assert rig.effects() == ["a", "undo-a"]


def test_an_input_with_a_redacted_field_inside_it_is_refused_and_not_stored(rig):
    rig.configure('redact = ["card"]')
    passes_on = {**step("a"), "arguments": "{{ inputs.payment }}"}
    run = plan(rig, passes_on, inputs={"payment": {"type": "object"}})
    refused = rig.cli(*run, "--input", 'payment={"ref": "a", "by": [{"card": "4111-secret"}]}')
    assert refused.returncode == 2 and "`card` is redacted" in refused.stderr
    assert not any(b"4111-secret" in file.read_bytes() for file in rig.ledger_files())
    assert rig.cli(*run, "--input", 'payment={"ref": "a"}').returncode == 0


def test_an_undo_that_was_held_back_and_has_lost_its_server_pauses_the_run(rig):
    rig.configure('[servers.bank.tools.bill]\nlocks = ["dial"]')
    rig.cli("call", "bill", '{"ref": "lost", "fault": "die_after"}')
    held_back = {**step("a"), "undo": call("undo-a", "bill")}
    assert rig.cli(*plan(rig, held_back, FAILS)).returncode == 3
    rig.cli("resolve", report(rig)["blocker"], "--done")
    rig.configure(flags=["--extra-tool", "new"])
    paused = rig.cli("plan", "resume", "run-1")
    assert paused.returncode == 3 and "not configured here" in paused.stderr
