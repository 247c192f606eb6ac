"""`/readyz` tells a load balancer the truth, early enough for a restart to lose no call."""

import contextlib
import json

import pytest
from clients import Exchange
from rig import listening, until, words
from test_ledger_faults import full_disk, locked
from waiting import PATIENCE

READY, STOPPING, NO_LEDGER = (200, "ready"), (503, "stopping"), (503, "ledger unavailable")


def probe(port, path="/readyz", host=None):
    with contextlib.closing(Exchange(port, "GET", path, None, {"Host": host})) as exchange:
        response = exchange.response()
        return response.status, json.load(response).get("status")


def test_a_stopping_node_fails_its_probe_while_it_still_serves(rig):
    rig.configure(top='stop_delay = "1h"\nallowed_hosts = ["mcp.example"]')
    client = rig.http()
    port = client.port
    # A balancer asks by the replica's own address.
    assert probe(port, host="10.1.2.3:8000") == READY
    assert probe(port, "/healthz", host="10.1.2.3:8000") == (200, "ok")
    assert probe(port, "/mcp", host="10.1.2.3:8000")[0] == 403

    client.process.terminate()
    until(lambda: probe(port) == STOPPING)
    assert probe(port, "/healthz") == (200, "ok")
    late = client.start("pay", {"ref": "late"})
    assert late.response().getheader("Connection") == "close"
    assert words(client.finish(late)) == "paid late"

    running = client.start("pay", {"ref": "slow", "gate": "go"})
    until(lambda: rig.effects("slow"))
    client.process.terminate()  # It ends the delay, but a write still gets `stop_within`.
    until(lambda: not listening(port))
    rig.mark("go")
    assert words(client.finish(running)) == "paid slow"
    assert client.process.wait(PATIENCE) == 0


def test_the_delay_ends_by_itself(rig):
    rig.configure(top='stop_delay = "0.2s"')
    client = rig.http()
    assert probe(client.port) == READY
    client.process.terminate()
    assert client.process.wait(PATIENCE) == 0


@pytest.mark.sqlite
def test_a_node_is_not_ready_while_its_file_takes_no_write(rig):
    process, port = rig.gateway("serve")
    for fault in (locked(rig), full_disk(process)):
        until(lambda: probe(port) == READY)
        with fault:
            until(lambda: probe(port) == NO_LEDGER)
            assert probe(port, "/healthz") == (200, "ok")
    until(lambda: probe(port) == READY)
    assert "Not ready" in rig.stderr()


@pytest.mark.postgres
def test_a_node_is_not_ready_while_its_database_is_down(rig, cluster):
    _, port = rig.gateway("serve")
    assert probe(port) == READY
    cluster.stop()
    until(lambda: probe(port) == NO_LEDGER)
    assert probe(port, "/healthz") == (200, "ok")
    cluster.start()
    until(lambda: probe(port) == READY)
