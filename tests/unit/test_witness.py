"""The official client agrees that the witness speaks MCP, so it can be trusted as a yardstick."""

import asyncio

import pytest
from official import tour
from rig import NEW, OLD


@pytest.mark.parametrize(
    ("over", "revision", "flags"),
    [
        ("stdio", "2025-03-26", []),
        ("stdio", OLD, []),
        ("stdio", NEW, []),
        ("http", "2025-06-18", []),
        ("http", OLD, ["--resumable"]),
        ("http", NEW, []),
        ("http", NEW, ["--json"]),
        ("http", f"{OLD},{NEW}", []),
        ("sse", "2024-11-05", []),
    ],
)
def test_the_official_client_can_use_the_witness(rig, over, revision, flags):
    flags = [*flags, "--revisions", revision, "--page", "2"]
    server = rig.witness(*flags) if over == "stdio" else rig.remote(*flags, over=over)
    seen = asyncio.run(tour(rig, server))
    assert seen.revision == revision.split(",")[-1]
    assert seen.progress == ([] if "--json" in flags else [1, 2, 3, 4])
    assert rig.effects() == ["paid", "routed", "asked"]
