"""The MCP Inspector's command line works against Onceward."""

import json

import pytest
from installed import node_program
from rig import words


@pytest.mark.parametrize("way", ["directly", "through_onceward"])
def test_the_inspector_lists_and_calls_tools(rig, way):
    inspector = node_program("mcp-inspector")
    if way == "directly":
        url = rig.remote()
    else:
        _, port = rig.gateway("wrap", "--", *node_program("mcp-server-everything"))
        url = f"http://127.0.0.1:{port}/mcp"

    def inspect(*args):
        run = rig.run([*inspector, "--cli", url, "--method", *args])
        assert run.returncode == 0, run.stderr
        return json.loads(run.stdout)

    names = [tool["name"] for tool in inspect("tools/list")["tools"]]
    assert "echo" in names and ("onceward_operation" in names) == (way != "directly")
    argument = "text=hello" if way == "directly" else "message=hello"
    assert "hello" in words(inspect("tools/call", "--tool-name", "echo", "--tool-arg", argument))
