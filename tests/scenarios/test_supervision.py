"""Servers that die, hang or never start are restarted or explained."""

import os
import shlex
import signal

import pytest
from rig import code, until, words


def test_a_server_killed_while_idle_is_restarted_by_the_next_call(rig):
    client = rig.stdio()
    client.call("echo")
    (pid,) = rig.servers_alive()
    os.kill(pid, signal.SIGKILL)
    until(lambda: not rig.servers_alive())
    client.call("echo")
    assert words(client.call("pay", {"ref": "a"})) == "paid a"
    assert len(rig.events("boot")) == 2


def test_a_server_that_keeps_crashing_is_not_started_for_every_call(rig):
    client = rig.stdio(args=rig.wrap("--crash", "no licence"))
    calls = [client.start("pay", {"ref": f"r{number}"}) for number in range(30)]
    assert {code(client.finish(call)) for call in calls} == {"SERVER_UNAVAILABLE"}
    assert len(rig.events("boot")) < 10


def test_wrapping_a_dead_server_gives_its_exit_status_and_last_words(rig):
    client = rig.stdio(args=rig.wrap("--crash", "no licence found"))
    refusal = client.call("pay", {"ref": "a"})
    assert code(refusal) == "SERVER_UNAVAILABLE"
    for message in [client.error("tools/list")["message"], words(refusal)]:
        assert "47" in message and "no licence found" in message


def test_a_server_that_never_shakes_hands_is_given_up_on(rig):
    rig.configure('start_within = "1s"')
    command = rig.witness("--start-gate", "never")
    client = rig.stdio(args=("wrap", "--config", str(rig.config), "--name", "bank", "--", *command))
    assert client.error("tools/list")["message"]
    assert code(client.call("pay", {"ref": "a"})) == "SERVER_UNAVAILABLE"


def test_a_missing_command_is_named_with_the_path_that_was_searched(rig):
    rig.env["PATH"] = str(rig.home / "short-path")
    message = rig.stdio(args=("wrap", "--", "no-such-server")).error("tools/list")["message"]
    assert "no-such-server" in message and rig.env["PATH"] in message


def test_an_answer_with_the_wrong_id_is_not_guessed_at(rig):
    client = rig.stdio()
    client.call("echo")
    args = {"ref": "a", "fault": "wrong_id"}
    assert code(client.call("pay", args, meta={"onceward/deadlineMs": 1500})) == "OUTCOME_UNKNOWN"
    assert "not-the-id-you-sent" in rig.stderr()


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_a_launchers_grandchild_ends_with_the_node(rig, ending):
    launcher = f"{shlex.join(rig.witness('--stubborn'))}; echo finished >&2"
    client = rig.stdio(args=("wrap", "--", "sh", "-c", launcher))
    client.call("echo")
    assert rig.servers_alive()
    getattr(client.process, ending)()
    assert until(lambda: not rig.servers_alive())


def test_wrap_ignores_a_configuration_in_the_working_folder(rig):
    rig.configure(top="operation_tool = false")
    assert "onceward_operation" in rig.stdio(args=rig.wrap()).tools()
