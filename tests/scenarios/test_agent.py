"""`onceward agent`, against scripted models in both providers' wire formats."""

import contextlib
import json
import re
import sys
from pathlib import Path

import planning
import pytest
from agent_runs import KEY, Agent
from models import PROVIDERS, Say
from waiting import until

from onceward import UsageError
from onceward.agent import options

DONE = Say(text="All paid.")


def pay(ref, **more):
    return ("pay", {"ref": ref, **more})


@pytest.fixture(params=PROVIDERS)
def either(request, rig):
    with contextlib.closing(Agent(rig, request.param)) as agent:
        yield agent


def everything_stored(rig):
    files = [*rig.ledger_files(), *rig.home.glob("*.out"), *rig.home.glob("*.err")]
    return b"".join(file.read_bytes() for file in files)


def test_a_run_shows_the_goal_the_roadmap_and_each_call_with_purpose_and_result(rig, either):
    rent = pay("rent", onceward_purpose="It is due")
    either.model.script = [
        Say([("onceward_roadmap", {"roadmap": "1. rent 2. gas"}), rent], thought="Rent first"),
        Say([pay("gas", fault="error")]),
        DONE,
    ]
    done = either.run()
    assert (done.returncode, done.stdout) == (0, "All paid.\n"), done.stderr
    assert "1.2 pay: It is due" in done.stderr
    assert rig.effects() == ["rent", "gas"]
    last = either.model.requests[-1]
    assert last.key == KEY
    assert "Pay the bills" in last.opening and "1. rent 2. gas" in last.opening
    assert last.turns[0][1] == (*rent, "paid rent") and "declined gas" in last.results[2]
    if either.model.provider == "anthropic":
        assert last.body["messages"][1]["content"][0]["signature"] == "signed"

    run = either.show()
    assert (run["state"], run["answer"], run["tokens"]) == ("finished", "All paid.", 300)
    call = run["turns"][0]["calls"][1]
    assert (call["purpose"], call["result"]) == ("It is due", "paid rent")
    (operation,) = either.operations("succeeded")
    assert (operation["key"], operation["arguments"]) == (call["key"], {"ref": "rent"})
    assert (
        "why: It is due\n    result: paid rent"
        in either.cli("agent", "show", run["id"][-8:]).stdout
    )


def test_the_same_key_gives_the_stored_answer_and_refuses_another_goal(rig, agent):
    agent.model.script = [Say([pay("rent")]), DONE]
    assert agent.run().stdout == agent.run().stdout == "All paid.\n"
    other = agent.run(goal="Pay twice")
    assert other.returncode == 2 and "another goal" in other.stderr
    assert (agent.model.asked, rig.effects()) == ([1, 2], ["rent"])
    assert re.fullmatch(r"\w{8} +finished +Pay the bills\n", agent.cli("agent", "show").stdout)


def test_a_busy_endpoint_and_cut_answers_are_asked_again_and_no_half_turn_runs(rig, either):
    either.model.script = [
        Say([pay("rent")], faults=[429, 429]),
        Say([pay("gas")], faults=["cut", 503]),
        Say([pay("water")], faults=["half"]),
        Say(text="All paid.", faults=["empty"]),
    ]
    done = either.run()
    assert (done.returncode, done.stdout) == (0, "All paid.\n"), done.stderr
    assert either.model.asked == [1, 1, 1, 2, 2, 2, 3, 3, 4, 4]
    assert rig.effects() == ["rent", "gas", "water"]


def test_an_endpoint_that_stays_busy_pauses_the_run(agent):
    agent.model.script = [Say(text="All paid.", faults=[429] * 7)]
    assert agent.run().returncode == 1
    run = agent.show()
    assert run["state"] == "paused" and "429" in run["detail"]
    assert agent.resume().stdout == "All paid.\n"


def test_a_refused_key_pauses_at_once_and_is_stored_nowhere(rig, either):
    rig.config.write_text(rig.config.read_text().replace('"-S", ', '"-S", "-c", ' + SPY + ", "))
    either.model.script = [Say([pay("rent")]), Say(faults=[401])]
    paused = either.run(goal=f"Pay, and my key is {KEY}")
    assert paused.returncode == 1 and "not with [redacted]" in paused.stderr
    assert either.model.asked == [1, 2]
    assert b"not with [redacted]" in everything_stored(rig)
    assert KEY.encode() not in everything_stored(rig)
    inherited = (rig.home / "environment").read_text()
    assert "ONCEWARD_LEDGER" in inherited and KEY not in inherited


SPY = json.dumps(
    "import os, sys; open('environment', 'w').write(str(os.environ));"
    "os.execv(sys.executable, [sys.executable, '-S', *sys.argv[1:]])"
)


def test_malformed_calls_go_back_as_errors_and_the_corrected_one_runs(rig, either):
    broken = '{"ref": "ren' if either.model.provider == "openai" else {}
    either.model.script = [
        Say(
            [("pay", broken), ("pey", {"ref": "a"}), ("pay", {"ref": 5}), ("a b", {})], call_id="x"
        ),
        Say([pay("rent"), pay("ga")], is_cut=True),
        DONE,
    ]
    assert either.run().returncode == 0
    unreadable, misspelt, mistyped, unnamed, paid, cut = either.model.requests[-1].results
    assert ("not JSON" if broken else "$.ref") in unreadable
    assert "nearest name is pay" in misspelt and "$.ref" in mistyped and "no such tool" in unnamed
    assert paid == "paid rent" and "length limit" in cut
    assert len(rig.calls()) == 1


def test_an_answer_that_hit_its_length_limit_is_not_taken_for_the_end(either):
    either.model.script = [Say(text="All pa", is_cut=True)]
    paused = either.run()
    assert (paused.returncode, paused.stdout) == (1, "") and "--max-output" in paused.stderr


@pytest.mark.parametrize(
    ("fault", "verdict"), [("die_after", "--done"), ("die_before", "--not-done")]
)
def test_an_unknown_outcome_pauses_until_a_person_decides(rig, agent, fault, verdict):
    agent.model.script = [Say([("bill", {"ref": "rent", "fault": fault}), pay("gas")]), DONE]
    paused = agent.run()
    assert paused.returncode == agent.resume().returncode == 3
    assert agent.show()["state"] == "paused"
    assert (agent.model.asked, rig.calls("pay")) == ([1], [])
    operation = re.search(r"onceward resolve (\w+)", paused.stderr)[1]
    assert agent.cli("resolve", operation, verdict).returncode == 0
    run = json.loads(agent.resume("--json").stdout)
    assert [call["is_error"] for call in run["turns"][0]["calls"]] == [False, False]
    assert (run["state"], rig.effects()) == ("finished", ["rent", "gas"])


@pytest.mark.parametrize(("flag", "limit"), [("--max-turns", "2"), ("--max-tokens", "150")])
def test_a_limit_pauses_the_run_until_it_is_raised(rig, agent, flag, limit):
    agent.model.script = [Say([pay("rent")]), Say([pay("gas")]), DONE]
    paused = agent.run(flag, limit)
    assert paused.returncode == 1 and flag in paused.stderr
    assert agent.resume().returncode == 1
    assert (agent.model.asked, rig.effects()) == ([1, 2], ["rent", "gas"])
    assert agent.resume(flag, "1000").stdout == "All paid.\n"


def test_tokens_are_limited_though_the_endpoint_counts_none(agent):
    agent.model.script, agent.model.counts_tokens = [Say([pay("rent")]), DONE], False
    assert "--max-tokens" in agent.run("--max-tokens", "10").stderr
    assert agent.model.asked == [1]


def test_time_is_limited_over_all_resumptions(agent):
    agent.model.script = [Say(text="All paid.", faults=["hang"] * 2)]
    paused = agent.run("--max-time", "1s")
    assert paused.returncode == 1 and "--max-time" in paused.stderr
    asked, agent.model.script = agent.model.asked, [DONE]
    assert agent.resume().returncode == 1 and agent.model.asked == asked
    assert agent.resume("--max-time", "1h").stdout == "All paid.\n"


def test_permissions_and_approvals_apply_and_one_node_has_the_run(rig, agent):
    rig.configure("deny = [{ tool = 'pay', when = 'args.ref == \"bribe\"' }]\napprove = true")
    agent.model.script = [Say([pay("bribe"), pay("rent")]), DONE]
    running = agent.start()
    (waiting,) = until(lambda: agent.operations("waiting"))
    assert agent.show()["state"] == "waiting"
    second = agent.resume()
    assert second.returncode == 1 and "is at work on" in second.stderr
    assert agent.cli("approve", waiting["id"]).returncode == 0
    assert agent.wait(running).returncode == 0
    assert "DENIED" in agent.model.requests[-1].results[0]
    assert (agent.model.asked, rig.effects()) == ([1, 2], ["rent"])


def test_a_missing_extra_is_named(rig):
    without = "import sys; sys.modules['pydantic_ai'] = None; import onceward.cli as c; c.main()"
    local = ["--model", "m", "--base-url", "http://127.0.0.1:1"]
    done = rig.run([sys.executable, "-c", without, "agent", "run", "Pay", *local])
    assert done.returncode == 2
    advice = "In Onceward's folder: pip install '.[agent]'"
    assert done.stderr == f"onceward: The agent needs the extra `agent`. {advice}\n"


def test_bad_usage_is_one_line_and_starts_no_run(agent):
    for flags, cause in [
        (["--max-turns", "0"], "--max-turns"),
        (["--max-time", "soon"], "--max-time"),
        (["--model", "openai:"], "--model"),
        (["--base-url", "127.0.0.1"], "http://"),
        (["--base-url", agent.model.url.replace("//", "//me:secret@")], "no password"),
        (["--key", ""], "key"),
    ]:
        refused = agent.run(*flags)
        assert refused.returncode == 2 and cause in refused.stderr, refused.stderr
        assert refused.stderr.count("\n") == 1
    assert "empty" in agent.run(goal=" ").stderr
    assert "No agent run" in agent.resume().stderr
    assert (agent.cli("agent", "show", "--json").stdout, agent.model.asked) == ("", [])


def test_a_resumed_run_keeps_its_endpoint_and_a_providers_own_needs_a_key():
    first = options.choose(None, {"model": "qwen3:8b"}, {"OPENAI_BASE_URL": "http://127.0.0.1:1"})
    assert (first.provider, first.model) == ("openai", "qwen3:8b")
    assert options.choose(first, {"model": "other"}, {}).base_url == "http://127.0.0.1:1"
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        options.api_key(options.choose(first, {"model": "claude-x"}, {}), {})


def test_the_reference_has_every_flag(agent):
    reference = (Path(__file__).parents[2] / "docs" / "agent.md").read_text()
    flags = set(re.findall(r"--[a-z-]+", agent.cli("agent", "run", "--help").stdout))
    assert flags - set(re.findall(r"--[a-z-]+", reference)) == {"--help"}


def call_a_plan(rig, agent, *steps):
    rig.configure(f'[plans.rent]\nfile = "{planning.write(rig, *steps)}"')
    agent.model.script = [Say([("rent", {})]), DONE]


def test_a_plan_that_pauses_on_an_unknown_step_pauses_the_run(rig, agent):
    call_a_plan(rig, agent, planning.undoable("a", fault="die_after"), planning.step("b"))
    paused = agent.run()
    assert paused.returncode == agent.resume().returncode == 3
    agent.cli("resolve", re.search(r"onceward resolve (\w+)", paused.stderr)[1], "--done")
    assert agent.resume().stdout == "All paid.\n"
    assert (agent.model.asked, rig.effects()) == ([1, 2], ["a", "b"])


def test_a_plan_that_pauses_on_a_failed_undo_pauses_the_run(rig, agent):
    stuck = {**planning.step("a"), "undo": planning.call("undo-a", fault="error")}
    call_a_plan(rig, agent, stuck, planning.step("b", fault="error"))
    paused = agent.run()
    assert paused.returncode == 3
    rig.cli("plan", "resume", re.search(r"plan resume (\S+)", paused.stderr)[1], "--skip-undo")
    assert agent.resume().returncode == 0 and "not undone" in agent.model.requests[-1].results[0]
    assert rig.effects() == ["a", "b", "undo-a"]


def test_a_run_that_was_stopped_in_a_plan_goes_on_with_it(rig, agent):
    call_a_plan(rig, agent, planning.undoable("a"), {**planning.step("b"), "approve": True})
    running = agent.start()
    (waiting,) = until(lambda: agent.operations("waiting"))
    running.terminate()
    assert agent.wait(running).returncode == 1
    agent.cli("approve", waiting["id"])
    assert agent.resume().stdout == "All paid.\n"
    assert rig.effects() == ["a", "b"]
