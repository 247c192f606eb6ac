"""`/metrics` counts truly, takes no label from a caller, and is cheap however large the ledger."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from callers import STATIC, Bearer, grant
from packeting import get, packet, post
from prometheus_client.parser import text_string_to_metric_families
from rig import operation, until

from onceward.ledger import open_ledger
from onceward.ledger.reports import reports
from onceward.telemetry import tally


def scrape(port, headers=None):
    """Each sample, by its name and the values of its labels in the order of their names."""
    response = get(port, "/metrics", headers)
    assert (response.status, response.headers.get_content_type()) == (200, "text/plain")
    return {
        (sample.name.removeprefix("onceward_"), *dict(sorted(sample.labels.items())).values()): (
            sample.value
        )
        for family in text_string_to_metric_families(response.data.decode())
        for sample in family.samples
    }


def named(samples, name):
    return {key[1:]: value for key, value in samples.items() if key[0] == name}


def test_the_figures_follow_the_calls(rig):
    client = rig.http()
    port = client.port
    for _ in range(2):
        client.call("pay", {"ref": "a", "hold": 0.06}, key="k")
    client.call("pay", {"ref": "other"}, key="k")
    client.answer(client.start("pay", {"ref": "b", "fault": "rpc_error"}))
    post(port, packet({"ref": "c"}))
    assert scrape(port)["oldest_unknown_age_seconds",] == 0
    before = time.time()
    lost = client.call("pay", {"ref": "d", "fault": "die_after"})
    after = time.time()
    running = client.start("pay", {"ref": "e", "path": "/notes", "gate": "go"})
    until(lambda: rig.effects("e"))
    queued = client.start("put", {"ref": "f", "path": "/notes"})
    until(lambda: scrape(port)["queue_depth", "bank"] == 1)

    least, seen = time.time() - after, scrape(port)
    assert least <= seen["oldest_unknown_age_seconds",] <= time.time() - before
    assert named(seen, "calls_total") == {
        ("", "bank", "succeeded", "pay"): 3,
        ("", "bank", "failed", "pay"): 1,
        ("KEY_REUSED", "bank", "refused", "pay"): 1,
        ("OUTCOME_UNKNOWN", "bank", "unknown", "pay"): 1,
    }
    assert named(seen, "replays_total") == {("bank", "pay"): 1}
    assert seen["calls_running", "bank"] == seen["ledger_up",] == 1
    states = {("queued",): 1, ("waiting",): 0, ("running",): 1, ("unknown",): 1}
    assert named(seen, "unsettled_operations") == states
    assert seen["call_duration_seconds_count", "bank", "pay"] == 6
    assert seen["call_duration_seconds_bucket", "0.05", "bank", "pay"] < 6
    assert seen["call_duration_seconds_sum", "bank", "pay"] > 0.06
    assert seen["ledger_sync_seconds_count",] >= 2 * 4 and seen["ledger_sync_seconds_sum",] > 0

    client.cancel(queued)
    until(lambda: scrape(port).get(("calls_total", "", "bank", "abandoned", "put")) == 1)
    rig.mark("go")
    client.finish(running)
    client.manage("resolve", operation(lost)["id"], outcome="done", note="seen")
    seen = scrape(port)
    assert seen["oldest_unknown_age_seconds",] == seen["queue_depth", "bank"] == 0


def test_only_some_may_read_and_nobody_can_make_a_label(rig):
    rig.configure(top=f'{STATIC}operators = ["olga"]')
    tokens = {"ann": grant(rig, "ann"), "olga": grant(rig, "olga")}
    tokens["scraper"] = grant(rig, "scraper", "onceward:metrics")
    keys = {name: {"Authorization": f"Bearer {token}"} for name, token in tokens.items()}
    gateway = _, port = rig.gateway("serve")
    assert get(port, "/metrics").status == 401
    refused = get(port, "/metrics", keys["ann"])
    assert refused.status == 403 and "onceward:metrics" in refused.headers["WWW-Authenticate"]
    assert post(port, {}, "/metrics", keys["olga"]).status == 405

    ann = Bearer(gateway, tokens["ann"], path="/servers/bank/mcp")
    for number in range(5):
        ann.answer(ann.start(f"made-up-{number}"))
    seen = scrape(port, keys["scraper"] | {"Host": "10.1.2.3:8000"})
    assert named(seen, "calls_total") == {("", "bank", "failed", "(other)"): 5}
    assert seen.keys() == scrape(port, keys["olga"]).keys()
    assert not any(label in tokens or "made-up" in label for key in seen for label in key)


def test_a_server_that_lists_endless_tools_gets_a_bounded_number_of_labels():
    backend = SimpleNamespace(name="bank", server=SimpleNamespace(has_listed=lambda *_: True))
    counted, waiter = tally.Tally(), SimpleNamespace(arrived_at=0, has_left=True)
    for number in range(1000):
        counted.end(SimpleNamespace(backend=backend, tool=f"t{number}", origin=None), waiter, None)
    tools = counted.servers["bank"]
    assert len(tools) == 101 and sum(tools["(other)"].endings.values()) == 900


@pytest.mark.postgres
def test_without_the_ledger_the_rest_is_still_told(rig, cluster):
    client = rig.http()
    client.call("pay", {"ref": "a", "fault": "die_after"})
    assert scrape(client.port)["unsettled_operations", "unknown"] == 1
    cluster.stop()
    client.call("pay", {"ref": "b"})
    seen = scrape(client.port)
    assert seen["ledger_up",] == 0 and not named(seen, "oldest_unknown_age_seconds")
    assert seen["calls_total", "LEDGER_UNAVAILABLE", "bank", "aborted", "pay"] == 1


def test_a_scrape_walks_only_the_index_of_what_did_not_succeed(tmp_path):
    def plans(tx):
        rows, found = tx.rows, []
        tx.rows = lambda sql: found.extend(rows(f"EXPLAIN QUERY PLAN {sql}")) or rows(sql)
        reports.unsettled(tx)
        return [step[-1] for step in found]

    async def explain():
        ledger = await open_ledger(str(tmp_path / "ledger.db"))
        try:
            return await ledger.read(plans)
        finally:
            await ledger.aclose()

    steps = [step for step in asyncio.run(explain()) if "found" not in step]
    assert len(steps) == 5 and all("INDEX not_succeeded (state=?)" in step for step in steps)


def test_nothing_is_loaded_for_signals_that_nobody_asked_for(rig):
    rig.env["PYTHONPROFILEIMPORTTIME"] = "1"
    client = rig.http()
    client.call("pay", {"ref": "a"})
    assert get(client.port, "/metrics", {"Host": "rebound.example"}).status == 403
    assert "prometheus_client" not in rig.stderr() and "opentelemetry" not in rig.stderr()
    scrape(client.port)
    assert "prometheus_client" in rig.stderr()
