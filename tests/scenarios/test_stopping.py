"""A node that is told to stop finishes what it sent, and leaves nothing behind (P7)."""

import pytest
from rig import code, until, words
from waiting import PATIENCE

STOPS = {
    "sigterm": lambda process: process.terminate(),
    "eof": lambda process: process.stdin.close(),
}


@pytest.fixture(params=STOPS)
def stop(request):
    return STOPS[request.param]


def test_a_running_write_finishes_and_a_queued_one_is_aborted(rig, stop):
    client = rig.stdio()
    client.start("pay", {"ref": "a", "path": "/notes", "gate": "go"})
    client.start("put", {"ref": "b", "path": "/notes"})
    until(rig.effects)
    rig.reaches("queued", "put")
    stop(client.process)
    rig.reaches("aborted", "put")
    rig.mark("go")
    assert client.process.wait(PATIENCE) == 0
    assert rig.operations("succeeded", "pay") and rig.effects() == ["a"]
    assert "Traceback" not in rig.stderr()


def test_a_write_that_outlasts_stop_within_is_unknown(rig, stop):
    rig.configure(top='stop_within = "0.5s"', flags=["--stubborn"])
    client = rig.stdio()
    client.start("pay", {"ref": "a", "gate": "never"})
    until(rig.effects)
    stop(client.process)
    client.process.wait(PATIENCE)
    assert rig.operations("unknown", "pay")
    assert until(lambda: not rig.servers_alive())


def test_an_http_caller_still_gets_its_answer_after_sigterm(rig, era):
    client = rig.http(era)
    client.listen()
    running = client.start("pay", {"ref": "a", "path": "/notes", "gate": "go"})
    until(rig.effects)
    queued = client.start("put", {"ref": "b", "path": "/notes"})
    rig.reaches("queued", "put")
    client.process.terminate()
    assert client.finish(queued)["isError"]
    rig.mark("go")
    assert words(client.finish(running)) == "paid a"
    assert client.process.wait(PATIENCE) == 0
    assert rig.effects() == ["a"]


def test_a_killed_node_frees_its_locks_and_its_place_in_the_queue(rig):
    doomed, survivor = rig.stdio(), rig.stdio()
    doomed.start("pay", {"ref": "sent", "path": "/notes", "gate": "never"})
    doomed.start("put", {"ref": "queued", "path": "/notes"})
    until(rig.effects)
    rig.reaches("queued", "put")
    call = survivor.start("pay", {"ref": "next", "path": "/notes"})
    rig.reaches("queued")
    doomed.kill()
    assert code(survivor.finish(call)) is None
    assert rig.effects() == ["sent", "next"]
    assert rig.reaches("aborted", "put") and rig.reaches("unknown")
