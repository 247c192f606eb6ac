"""With `--outlive-client`, a sent write is finished and recorded however its client goes."""

import os
import signal

import psutil
import pytest
from rig import OLD, alive, code, operation, until, words
from turns import start_running

FLAGS = ("serve", "--outlive-client")
SLOW = {"ref": "a", "gate": "go"}


def kill_tree(client):
    for process in psutil.Process(client.process.pid).children(recursive=True):
        process.kill()
    client.process.kill()


def cancel_and_go(client):
    client.cancel(client.running)
    client.process.stdin.close()


WAYS_TO_GO = {
    "cancels first": cancel_and_go,
    "closes input": lambda client: client.process.stdin.close(),
    "SIGINT": lambda client: client.process.send_signal(signal.SIGINT),
    "SIGTERM": lambda client: client.process.terminate(),
    "SIGKILL": lambda client: client.process.kill(),
    "kills the group": lambda client: os.killpg(client.process.pid, signal.SIGKILL),
    "kills the tree": kill_tree,
}


def start(rig):
    """The client, and the process that does its gateway's work."""
    client = rig.agent(OLD, FLAGS, process_group=0)
    ((pid,),) = until(lambda: rig.rows("SELECT pid FROM nodes"))
    assert pid != client.process.pid
    return client, pid


@pytest.mark.parametrize("way", WAYS_TO_GO)
def test_a_sent_write_is_finished_and_kept_for_the_next_client(rig, way):
    client, gateway = start(rig)
    client.running = start_running(rig, client, "pay", SLOW)
    WAYS_TO_GO[way](client)
    until(lambda: rig.rows("SELECT state, delivery FROM operations") == [("running", "missed")])
    rig.mark("go")
    until(lambda: not alive(gateway) and not rig.servers_alive())
    assert rig.rows("SELECT state, delivery FROM operations") == [("succeeded", "missed")]
    assert "paid a" in words(rig.agent().call("pay", SLOW)) and rig.effects() == ["a"]


def test_a_cancel_from_a_client_that_stays_reaches_the_server(rig):
    client, _ = start(rig)
    client.cancel(start_running(rig, client, "pay", SLOW))
    until(lambda: rig.events("cancel"))
    assert rig.reaches("unknown")


def test_a_client_that_comes_back_at_once_joins_its_write(rig):
    resumed = rig.agent()
    client = rig.agent(OLD, FLAGS)
    start_running(rig, client, "pay", SLOW)
    client.kill()
    until(lambda: rig.rows("SELECT delivery FROM operations") == [("missed",)])
    assert code(resumed.call("pay", {**SLOW, "memo": "again"})) == "POSSIBLE_REPEAT"
    retry = resumed.start("pay", SLOW)
    rig.mark("go")
    assert operation(resumed.finish(retry))["replayed"] and rig.effects() == ["a"]


def test_a_write_that_does_not_end_gets_no_more_than_stop_within(rig):
    rig.configure(top='stop_within = "1s"')
    client, gateway = start(rig)
    start_running(rig, client, "pay", SLOW)
    client.kill()
    until(lambda: not alive(gateway) and not rig.servers_alive())
    assert [each["state"] for each in rig.operations()] == ["unknown"]


def test_the_client_sees_its_pipe_close_without_waiting_for_the_write(rig):
    client, gateway = start(rig)
    start_running(rig, client, "pay", SLOW)
    client.kill()
    assert client.process.stdout.read() == b"" and alive(gateway)
    rig.mark("go")
    until(lambda: not alive(gateway))


def test_the_client_gets_the_gateways_exit_status(rig):
    client, gateway = start(rig)
    client.process.stdin.close()
    assert client.process.wait() == 0
    client, gateway = start(rig)
    os.kill(gateway, signal.SIGKILL)
    assert client.process.wait() == 1
    rig.config.write_text("nonsense")
    refusal = rig.cli(*FLAGS)
    assert refusal.returncode == 2 and "onceward.toml" in refusal.stderr


def test_a_reload_reaches_the_gateway(rig):
    client, _ = start(rig)
    rig.configure('deny = "pay"')
    client.process.send_signal(signal.SIGHUP)
    until(lambda: "Reloaded" in rig.stderr())
    assert code(client.call("pay", {"ref": "a"})) == "DENIED"


def test_it_is_refused_with_http(rig):
    refusal = rig.cli(*FLAGS, "--http", "0")
    assert refusal.returncode == 2 and "--outlive-client" in refusal.stderr
