"""The official conformance suite passes through `onceward wrap`."""

import json
import re
import sys

import pytest
from installed import PEERS, need, node_program
from rig import NEW, free_port

# What each fixture passes alone. A skipped check fails nothing, so the counts are required.
CHECKS = {"2025-06-18": 56, "2025-11-25": 84, NEW: 152}
# The tenth scenario, status-notifications, skips itself whatever the server does.
TASK_CHECKS = {
    "lifecycle": 9,
    "capability-negotiation": 5,
    "wire-fields": 4,
    "request-state-removal": 3,
    "mrtr-input": 4,
    "request-headers": 5,
    "dispatch-and-envelope": 9,
    "required-task-error": 3,
    "mrtr-composition": 2,
}


def official_fixture(rig):
    rig.env["PYTHONPATH"] = need(PEERS / "fixture")
    port = free_port()
    process = rig.launch([sys.executable, "-m", "mcp_everything_server", "--port", str(port)])
    rig.await_port(process, port)
    return f"http://127.0.0.1:{port}/mcp"


def through_onceward(rig, url):
    _, port = rig.gateway("wrap", url)
    return f"http://127.0.0.1:{port}/mcp"


def run_suite(rig, url, *selection):
    """The run, and every check that it made."""
    out = rig.home / "conformance"
    command = [*node_program("conformance"), "server", "--url", url, *selection, "-o", str(out)]
    run = rig.run(command, seconds=110)
    checks = [c for path in out.rglob("checks.json") for c in json.loads(path.read_text())]
    failures = {c["id"]: c.get("errorMessage") for c in checks if c["status"] == "FAILURE"}
    assert failures == {}
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr
    return run, checks


@pytest.mark.parametrize("revision", CHECKS)
def test_every_check_that_the_fixture_passes_alone_passes(rig, revision):
    url = through_onceward(rig, official_fixture(rig))
    run, _ = run_suite(rig, url, "--suite", "all", "--spec-version", revision)
    total = re.search(r"^Total: (\d+) passed, (\d+) failed", run.stdout, re.MULTILINE)
    assert total.groups() == (str(CHECKS[revision]), "0")


@pytest.mark.parametrize("scenario", TASK_CHECKS)
def test_the_task_scenarios_pass(rig, scenario):
    url = through_onceward(rig, rig.remote("--tasks", "--revisions", NEW))
    _, checks = run_suite(rig, url, "--scenario", f"tasks-{scenario}")
    assert sum(check["status"] == "SUCCESS" for check in checks) == TASK_CHECKS[scenario]
