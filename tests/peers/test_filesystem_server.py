"""Two editor windows edit one file at once through npm's filesystem server."""

import asyncio

import official
import pytest
from installed import node_program
from rig import ONCEWARD

EDITS = 50


@pytest.fixture
def server(rig):
    (rig.home / "files").mkdir()
    return [*node_program("mcp-server-filesystem"), str(rig.home / "files")]


async def surviving_edits(rig, server):
    path = rig.home / "files" / "list.txt"
    path.write_text("".join(f"todo {number};\n" for number in range(EDITS)))

    def edit(client, number):
        edits = [{"oldText": f"todo {number};", "newText": f"done {number};"}]
        return client.call_tool("edit_file", {"path": str(path), "edits": edits})

    async with official.client(rig, server) as one, official.client(rig, server) as two:
        results = await asyncio.gather(*(edit([one, two][n % 2], n) for n in range(EDITS)))
        assert not [result for result in results if result.is_error]
        read = await one.call_tool("read_text_file", {"path": str(path)})
    assert read.content[0].text == path.read_text()
    return path.read_text().count("done")


def test_directly_parallel_edits_are_lost(rig, server):
    assert asyncio.run(surviving_edits(rig, server)) < EDITS


def test_through_two_gateways_every_edit_survives(rig, server):
    assert asyncio.run(surviving_edits(rig, [*ONCEWARD, "wrap", "--", *server])) == EDITS
