"""The example of the safe, on a server made with the official SDK."""

import shutil
import sys
from pathlib import Path

from rig import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "safe"


def test_nobody_turns_the_dial_between_two_steps(rig):
    shutil.copytree(EXAMPLE, rig.home, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.log"))
    rig.env["PYTHON"] = sys.executable
    client, dial = rig.stdio(), rig.home / "dial.log"
    opening = client.start("open_safe", {"first": 12, "second": 34, "third": 56})
    until(dial.exists)
    client.call("safe__turn", {"direction": "left", "to": 99})
    assert client.finish(opening)["structuredContent"]["state"] == "succeeded"
    assert dial.read_text().splitlines() == ["right 12", "left 34", "right 56", "open", "left 99"]
