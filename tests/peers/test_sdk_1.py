"""Onceward in an environment whose `mcp` is held at version 1, by langchain-mcp-adapters."""

import json
from pathlib import Path

import installed
import pytest

PROGRAM = """
import asyncio, importlib.metadata, json, sys
import frameworks, onceward, onceward.packets
from langchain_mcp_adapters.client import MultiServerMCPClient

async def main(command, *args):
    servers = {"bank": {"transport": "stdio", "command": command, "args": list(args)}}
    tools = await MultiServerMCPClient(servers).get_tools()
    async with onceward.Gateway() as gateway:
        await gateway.call("pay", {"ref": "direct"})
        lost = [("pay", {"ref": "lost", "fault": "die_after"})]
        told = await frameworks.LangChain(gateway, tools).run([lost, lost])
    print(json.dumps([importlib.metadata.version("mcp"), *told]))

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def python():
    installed.need(installed.PEERS / "sdk-1" / "installed")
    return str(installed.PEERS / "sdk-1" / "bin" / "python")


def test_the_library_and_an_adapter_work(rig, python):
    rig.env["PYTHONPATH"] = str(Path(__file__).parents[1] / "support")
    done = rig.run([python, "-c", PROGRAM, *rig.witness()], 100)
    assert done.returncode == 0, done.stderr
    version, *told = json.loads(done.stdout)
    assert version.startswith("1.") and rig.effects() == ["direct", "lost"]
    assert [text.split(": ")[1] for text in told] == ["OUTCOME_UNKNOWN"] * 2


@pytest.mark.parametrize(
    "arguments",
    [
        ["-m", "onceward", "server", "shell", "--root", "."],
        ["-m", "onceward", "login", "http://127.0.0.1:9/mcp"],
        ["-c", "from onceward import EventStore"],
    ],
    ids=lambda arguments: arguments[-1],
)
def test_what_needs_version_2_says_so(rig, python, arguments):
    done = rig.run([python, *arguments])
    assert done.returncode and "needs version 2.3 or later" in " ".join(done.stderr.split())
