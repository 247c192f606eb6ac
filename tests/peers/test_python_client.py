"""The official Python client uses every feature through Onceward."""

import asyncio

import pytest
from official import tour
from rig import NEW, OLD, ONCEWARD


@pytest.mark.parametrize(
    ("way", "mode", "revision"),
    [
        ("stdio", "legacy", OLD),
        ("stdio", "auto", NEW),
        ("mcp", "legacy", OLD),
        ("mcp", "auto", NEW),
        ("sse", "legacy", OLD),
    ],
)
def test_the_official_client_accepts_every_answer(rig, server_era, way, mode, revision):
    rig.configure(revision=server_era)
    if way == "stdio":
        gateway = [*ONCEWARD, "serve"]
    else:
        gateway = f"http://127.0.0.1:{rig.gateway('serve')[1]}/{way}"
    seen = asyncio.run(tour(rig, gateway, mode))
    assert (seen.revision, seen.progress) == (revision, [1, 2, 3, 4])
    assert rig.effects() == ["paid", "routed", "asked"]
