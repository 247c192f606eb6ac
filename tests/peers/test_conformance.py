"""The official conformance suite passes through `onceward wrap`."""

import json
import re
import sys

import pytest
from installed import PEERS, ROOT, need, node_program
from rig import NEW, OLD, free_port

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

# With the fixture forced into the other era: how many checks pass, and the status of each that
# does not. docs/protocol.md gives the reasons.
CANNOT_ASK = {"tools-call-elicitation": "FAILURE", "tools-call-sampling": "FAILURE"}
ACROSS_ERAS = {
    "2025-06-18": (54, CANNOT_ASK),
    OLD: (
        71,
        {
            **CANNOT_ASK,
            "elicitation-sep1034-general": "FAILURE",
            "elicitation-sep1330-general": "FAILURE",
            "server-sse-disconnect-resume": "INFO",
        },
    ),
    NEW: (
        130,
        {
            "sep-2322-elicitation-incomplete": "FAILURE",
            "sep-2322-sampling-incomplete": "FAILURE",
            "sep-2322-list-roots-incomplete": "FAILURE",
            "sep-2322-multiple-inputs-incomplete": "FAILURE",
            "sep-2322-request-state-incomplete": "FAILURE",
            "sep-2322-non-tool-incomplete": "FAILURE",
            "sep-2322-multi-round-r1": "FAILURE",
            "sep-2322-result-type-included": "FAILURE",
            "sep-2322-respect-client-capabilities": "FAILURE",
            "sep-2322-reject-tampered-state": "FAILURE",
            "sep-2322-ignore-unexpected-params": "WARNING",
            "sep-2322-missing-response-rerequests": "WARNING",
            "sep-2575-server-sends-tools-list-changed-on-subscription": "SKIPPED",
            "sep-2575-server-sends-prompts-list-changed-on-subscription": "SKIPPED",
            "server-sse-streams-functional": "INFO",
        },
    ),
}
# The suite's log of its own traffic, which it files among the checks.
TRAFFIC = {"outgoing-request", "incoming-response", "incoming-sse-event", "stream-closed"}


def official_fixture(rig):
    rig.env["PYTHONPATH"] = need(PEERS / "fixture")
    port = free_port()
    process = rig.launch([sys.executable, "-m", "mcp_everything_server", "--port", str(port)])
    rig.await_port(process, port)
    return f"http://127.0.0.1:{port}/mcp"


def through_onceward(rig, url, *options):
    _, port = rig.gateway("wrap", *options, url)
    return f"http://127.0.0.1:{port}/mcp"


def run_suite(rig, url, *selection):
    """The run, and every check that it made."""
    out = rig.home / "conformance"
    command = [*node_program("conformance"), "server", "--url", url, *selection, "-o", str(out)]
    run = rig.run(command, seconds=110)
    return run, [c for path in out.rglob("checks.json") for c in json.loads(path.read_text())]


def pass_suite(rig, url, *selection):
    run, checks = run_suite(rig, url, *selection)
    failures = {c["id"]: c.get("errorMessage") for c in checks if c["status"] == "FAILURE"}
    assert failures == {}
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr
    return run, checks


@pytest.mark.parametrize("revision", CHECKS)
def test_every_check_that_the_fixture_passes_alone_passes(rig, revision):
    url = through_onceward(rig, official_fixture(rig))
    run, _ = pass_suite(rig, url, "--suite", "all", "--spec-version", revision)
    total = re.search(r"^Total: (\d+) passed, (\d+) failed", run.stdout, re.MULTILINE)
    assert total.groups() == (str(CHECKS[revision]), "0")


@pytest.mark.parametrize("revision", ACROSS_ERAS)
def test_across_eras_exactly_the_known_checks_do_not_pass(rig, revision):
    fixture, other = official_fixture(rig), OLD if revision == NEW else NEW
    rig.config.write_text(f'[servers.fixture]\nurl = "{fixture}"\nrevision = "{other}"\n')
    url = through_onceward(rig, fixture, "--config", str(rig.config), "--name", "fixture")
    _, checks = run_suite(rig, url, "--suite", "all", "--spec-version", revision)
    passed = sum(check["status"] == "SUCCESS" for check in checks)
    rest = {
        c["id"]: c["status"] for c in checks if c["status"] != "SUCCESS" and c["id"] not in TRAFFIC
    }
    assert (passed, rest) == ACROSS_ERAS[revision]


def test_the_manual_lists_each_check_that_does_not_pass():
    page = (ROOT / "docs" / "protocol.md").read_text()
    known = {name for _, checks in ACROSS_ERAS.values() for name in checks}
    assert {name for name in known if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("scenario", TASK_CHECKS)
def test_the_task_scenarios_pass(rig, scenario):
    url = through_onceward(rig, rig.remote("--tasks", "--revisions", NEW))
    _, checks = pass_suite(rig, url, "--scenario", f"tasks-{scenario}")
    assert sum(check["status"] == "SUCCESS" for check in checks) == TASK_CHECKS[scenario]
