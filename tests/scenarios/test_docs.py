"""The `curl` lines in docs/protocol.md work as they are printed."""

import json
import re
import shutil
from pathlib import Path

import pytest
from rig import NEW, OLD, operation, words

PAGE = Path(__file__).parents[2] / "docs" / "protocol.md"

pytestmark = pytest.mark.skipif(not shutil.which("curl"), reason="curl is missing")


def run_example(rig, port, revision):
    """Runs the page's one script for this revision, and gives the messages that it prints."""
    scripts = re.findall(r"^```sh\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    (script,) = (s for s in scripts if f"MCP-Protocol-Version: {revision}" in s)
    run = rig.run(["sh", "-ec", script.replace("127.0.0.1:8000", f"127.0.0.1:{port}")])
    assert (run.returncode, run.stderr) == (0, "")
    lines = (line.removeprefix("data: ") for line in run.stdout.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_the_new_era_example_pays_once_however_often_it_is_run(rig):
    _, port = rig.gateway(*rig.wrap())
    results = [message["result"] for _ in range(2) for message in run_example(rig, port, NEW)]
    assert [words(result) for result in results] == ["paid rent"] * 2
    assert [operation(result)["replayed"] for result in results] == [False, True]
    assert rig.effects() == ["rent"]


def test_the_old_era_example_pays_once_and_reads_its_stream_twice(rig):
    _, port = rig.gateway(*rig.wrap())
    messages = run_example(rig, port, OLD)
    first, again = messages[:5], messages[5:]
    assert [message["params"]["progress"] for message in first[:-1]] == [1, 2, 3, 4]
    assert words(first[-1]["result"]) == "paid gas"
    assert again == first and rig.effects() == ["gas"]
