"""Counts this node's calls. It is all that metrics cost until somebody asks for them."""

import time
from collections import defaultdict

from onceward.engine import Call, Waiter
from onceward.engine.call import Outcome
from onceward.telemetry.histogram import Histogram
from onceward.telemetry.naming import OTHER, ending_of, tool_of

MAX_TOOLS = 100  # Of one server, since a server may list whatever its callers create.
CALL_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
SYNC_BOUNDS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class ToolTally:
    def __init__(self) -> None:
        self.endings: defaultdict[tuple[str, str, bool], int] = defaultdict(int)
        self.durations = Histogram(CALL_BOUNDS)


class Tally:
    begin = None

    def __init__(self) -> None:
        self.servers: defaultdict[str, dict[str, ToolTally]] = defaultdict(dict)
        self.syncs = Histogram(SYNC_BOUNDS)

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        tools = self.servers[call.backend.name]
        tally = tools.get(call.tool) or _tally_for(call, tools)
        tally.endings[ending_of(waiter, outcome)] += 1
        tally.durations.add(time.monotonic() - waiter.arrived_at)


def _tally_for(call: Call, tools: dict[str, ToolTally]) -> ToolTally:
    name = tool_of(call)
    if name not in tools and len(tools) >= MAX_TOOLS:
        name = OTHER
    return tools.setdefault(name, ToolTally())
