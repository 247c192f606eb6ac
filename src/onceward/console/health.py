"""How the servers are doing, by the latest calls and their nodes' reports, and the budgets."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from onceward.core.budgets import plain
from onceward.core.callers import Caller
from onceward.core.operation import State
from onceward.core.text import span
from onceward.ledger.database import Tx
from onceward.ledger.operations.budgets import accounts
from onceward.ledger.reports import overview, reports
from onceward.ledger.reports.overview import Sample
from onceward.protocol.rawjson import Fields

BUDGETS = 200
TREND = 40  # Calls in a server's small chart.


def report(tx: Tx, viewer: Caller) -> Fields:
    sample, nodes = overview.sample(tx, viewer.confined_to), reports.all_nodes(tx)
    by_server = _grouped(sample, lambda call: call.server)
    # Anyone but an operator learns only of the servers that they have called.
    running = {name for node in nodes for name in node.servers} if viewer.is_operator else set()
    servers = [
        _server(name, by_server.get(name, [])) | {"health": _reported_health(name, nodes, viewer)}
        for name in sorted({*by_server, *running})
    ]
    return _figures(sample) | {
        "sample": overview.SAMPLE,
        "since": sample[0].created_at if sample else None,
        "servers": servers,
        "nodes": nodes if viewer.is_operator else None,
    }


def budgets(tx: Tx, viewer: Caller) -> list[Fields]:
    """The amounts go as text, since a browser's parser would round them."""
    return [
        {name: getattr(account, name) for name in ("id", "server", "tools", "by", "is_spent")}
        | {"spent": plain(account.spent), "limit": plain(account.limit), "per": span(account.per)}
        for account in (accounts(tx, BUDGETS) if viewer.is_operator else ())
    ]


def _reported_health(server: str, nodes: Sequence[reports.Node], viewer: Caller) -> list[str]:
    """The cause after "down:" may quote another principal's stderr, so only operators see it."""
    told = (node.servers[server] for node in nodes if server in node.servers)
    return sorted({each if viewer.is_operator else each.partition(":")[0] for each in told})


def _server(name: str, calls: Sequence[Sample]) -> Fields:
    by_tool = sorted(_grouped(calls, lambda call: call.tool).items(), key=lambda t: -len(t[1]))
    return _figures(calls) | {
        "name": name,
        "trend": [{"state": call.state, "latency": call.latency} for call in calls[-TREND:]],
        "tools": [{"name": tool, **_figures(its_calls)} for tool, its_calls in by_tool],
    }


def _grouped(calls: Sequence[Sample], name: Callable[[Sample], str]) -> dict[str, list[Sample]]:
    groups = defaultdict(list)
    for call in calls:
        groups[name(call)].append(call)
    return groups


def _figures(calls: Sequence[Sample]) -> Fields:
    latencies = sorted(call.latency for call in calls if call.latency is not None)
    return {
        "calls": len(calls),
        "failed": sum(call.state is State.FAILED or call.was_unavailable for call in calls),
        "unreached": sum(call.was_unavailable for call in calls),
        "repeats": sum(call.repeats for call in calls),
        "p50": _percentile(latencies, 0.5),
        "p95": _percentile(latencies, 0.95),
    }


def _percentile(ordered: Sequence[float], share: float) -> float | None:
    return ordered[math.ceil(share * len(ordered)) - 1] if ordered else None
