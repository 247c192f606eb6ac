"""A run that is killed anywhere resumes with no repeated effect and no repeated model request."""

import contextlib
import itertools
import signal

import pytest
from agent_runs import Agent
from models import Say
from rig import Rig
from waiting import until

DONE = Say(text="All paid.")


def kill(agent, process):
    process.kill()
    agent.wait(process)
    until(lambda: not agent.rig.servers_alive())
    agent.rig.await_leases()


def test_a_run_is_killed_after_each_of_its_commits(tmp_path):
    states, in_doubt = set(), 0
    for commits in itertools.count(1):
        (home := tmp_path / str(commits)).mkdir()
        with contextlib.closing(Rig(home)) as rig, contextlib.closing(Agent(rig)) as agent:
            calls = [("pay", {"ref": ref}) for ref in ("rent", "gas", "water")]
            agent.model.script = [Say(calls[:2]), Say(calls[2:]), DONE]
            if agent.run(die_after=commits).returncode != -signal.SIGKILL:
                break
            states.add((len(agent.model.asked), len(rig.effects())))
            if (resumed := agent.run()).returncode == 3:  # Marked as sent, but it never left.
                in_doubt += 1
                (unknown,) = agent.operations("unknown")
                assert not rig.effects(unknown["arguments"]["ref"])
                agent.cli("resolve", unknown["id"], "--not-done")
                resumed = agent.resume()
            assert resumed.stdout == "All paid.\n", (commits, resumed.stderr)
            assert rig.effects() == ["rent", "gas", "water"], commits
            assert agent.model.asked == [1, 2, 3], commits
            assert agent.model.requests[-1].results == ["paid rent", "paid gas", "paid water"]
    assert states == {(0, 0), (1, 0), (1, 1), (1, 2), (2, 2), (2, 3), (3, 3)}
    assert in_doubt == 3


@pytest.mark.parametrize("gate", ["before_gate", "gate"])
def test_a_run_killed_in_mid_call_is_reconciled(rig, agent, gate):
    rig.reconcile_after_kills()
    agent.model.script = [Say([("pay", {"ref": "rent", gate: "go"})]), DONE]
    running = agent.start()
    until(rig.calls if gate == "before_gate" else rig.effects)
    kill(agent, running)
    assert agent.show()["state"] == "idle"
    rig.mark("go")
    assert agent.resume().stdout == "All paid.\n"
    assert (agent.model.asked, rig.effects()) == ([1, 2], ["rent"])


def test_a_run_killed_in_mid_call_pauses_even_if_its_server_was_set_up_anew(rig, agent):
    agent.model.script = [Say([("pay", {"ref": "rent", "gate": "go"})]), DONE]
    running = agent.start()
    until(rig.effects)
    kill(agent, running)
    rig.mark("go")
    rig.configure(flags=["--extra-tool", "other"])
    assert agent.resume().returncode == 3
    assert (agent.model.asked, rig.effects()) == ([1], ["rent"])


def test_only_a_request_whose_answer_never_came_is_made_again(rig, agent):
    agent.model.script = [Say([("pay", {"ref": "rent"})]), Say(text="All paid.", faults=["hang"])]
    running = agent.start()
    until(lambda: agent.model.asked == [1, 2])
    assert agent.show()["state"] == "running"
    kill(agent, running)
    assert agent.resume().stdout == "All paid.\n"
    assert (agent.model.asked, rig.effects()) == ([1, 2, 2], ["rent"])


def test_a_signal_stops_the_run_and_lets_a_sent_write_finish(rig, agent):
    calls = [("pay", {"ref": "rent", "gate": "go"}), ("pay", {"ref": "gas"})]
    agent.model.script = [Say(calls), DONE]
    running = agent.start()
    until(rig.effects)
    running.terminate()
    until(lambda: agent.show()["state"] == "idle")
    rig.mark("go")
    stopped = agent.wait(running)
    assert stopped.returncode == 1 and "agent resume" in stopped.stderr
    assert rig.effects() == ["rent"]
    assert agent.resume().returncode == 0
    assert agent.model.requests[-1].results == ["paid rent", "paid gas"]
    assert rig.effects() == ["rent", "gas"]
