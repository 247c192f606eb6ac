"""The same `request_id` never runs twice, whoever dies and whoever else is asked."""

import psutil
import pytest
from rig import ONCEWARD, operation, words
from shells import TREE, arguments, grown_tree, lines, root_of, run, start, survivors
from waiting import until

GATED = "echo run >> effects; until [ -e gate ]; do sleep 0.02; done; echo done"


def test_two_servers_share_their_receipts_even_when_one_is_killed(rig):
    root, first, second = root_of(rig), start(rig), start(rig)
    request = {"command": GATED, "request_id": "shared"}
    calls = [(client, client.start("run", request)) for client in [first, second] * 3]
    until(lambda: lines(root / "effects"))
    (root / "gate").touch()
    results = [client.finish(call)["structuredContent"] for client, call in calls]
    assert [ran["stdout"] for ran in results] == ["done\n"] * 6
    assert sum(not ran["replayed"] for ran in results) == 1

    first.start("run", {"command": TREE, "request_id": "killed"})
    pids = grown_tree(root)
    until(lambda: "started" in str(first.heard("notifications/message")))
    first.kill()
    ran = run(second, TREE, request_id="killed")
    assert survivors(pids) == []
    assert (ran["status"], ran["exit_code"], ran["stdout"]) == ("cut_off", None, "started\n")
    assert lines(root / "effects") == ["run", "run"]

    second.start("run", {"command": "echo $$ > last; sleep 300"})
    pids = [int(until(lambda: lines(root / "last"))[0])]
    second.process.stdin.close()
    assert second.process.wait(30) == 0 and survivors(pids) == []


def server_of(gateway):
    children = psutil.Process(gateway.process.pid).children()
    (server,) = (child for child in children if "--root" in child.cmdline())
    return server


def test_behind_the_gateway_a_cut_off_command_is_reported_and_not_run_again(rig):
    root = root_of(rig)
    rig.config.write_text('[servers.sh]\nbuiltin = "shell"\nroot = "root"\n')
    client = rig.stdio()
    pending = client.start("sh__run", {"command": TREE})
    pids = grown_tree(root)
    server_of(client).kill()
    result = client.answer(pending, 60)["result"]
    assert result["isError"] and result["structuredContent"]["status"] == "cut_off"
    assert survivors(pids) == [] and lines(root / "effects") == ["run"]


@pytest.mark.parametrize("output", ["3 tests timed out", "MCP error -32001: Request timed out"])
def test_behind_the_gateway_a_command_that_prints_of_a_timeout_has_simply_failed(rig, output):
    root = root_of(rig)
    client = rig.stdio(args=("wrap", "--", *ONCEWARD, *arguments(rig)))
    result = client.call("run", {"command": f"echo run >> effects; echo '{output}'; exit 1"})
    assert result["isError"] and output in words(result)
    assert operation(result)["state"] == "failed"
    assert not result["structuredContent"]["replayed"]  # As it would be, had it been sent again.
    assert lines(root / "effects") == ["run"]


def test_behind_the_gateway_a_lost_answer_is_recovered(rig):
    root = root_of(rig)
    wrap = ("wrap", "--", *ONCEWARD, *arguments(rig))
    client = rig.stdio(args=wrap)
    client.start("run", {"command": GATED}, key="deploy")
    until(lambda: lines(root / "effects"))
    # The command ends while the gateway cannot hear of it, and then both die.
    server = server_of(client)
    psutil.Process(client.process.pid).suspend()
    (root / "gate").touch()
    (receipt,) = rig.home.rglob("receipts/*")
    until(lambda: len(lines(receipt)) == 2)
    server.kill()
    client.kill()

    result = rig.stdio(args=wrap).call("run", {"command": GATED}, key="deploy")
    ran = result["structuredContent"]
    assert (ran["exit_code"], ran["stdout"], ran["replayed"]) == (0, "done\n", True)
    assert operation(result)["state"] == "succeeded" and lines(root / "effects") == ["run"]
