"""Writes the metrics for Prometheus. It is loaded at the first scrape."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily as Counts
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily as Durations
from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString

import onceward
from onceward.core.budgets import Account
from onceward.core.operation import State
from onceward.engine import Engine
from onceward.ledger import Ledger, LedgerError, alerts
from onceward.ledger.database import Tx
from onceward.ledger.operations import budgets
from onceward.ledger.reports.reports import Unsettled, unsettled
from onceward.telemetry.histogram import Histogram
from onceward.telemetry.tally import Tally

MEDIA_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
MOST_ACCOUNTS = 200
LEDGER_TIMEOUT = 2.0  # For the ledger. The other figures matter most when it hangs.


async def scrape(engine: Engine, tally: Tally) -> bytes:
    reading = asyncio.create_task(_read(engine.ledger))
    await asyncio.wait([reading], timeout=LEDGER_TIMEOUT)
    return generate_latest(_Scrape(engine, tally, reading.result() if reading.done() else None))


class _Found(Struct, frozen=True):
    unsettled: Unsettled
    accounts: list[Account]
    backlogs: list[tuple[str, int]]


async def _read(ledger: Ledger) -> _Found | None:
    def read(tx: Tx) -> _Found:
        backlogs = [(hook.label, alerts.backlog(tx, hook)) for hook in alerts.hooks(tx)]
        return _Found(unsettled(tx), budgets.accounts(tx, MOST_ACCOUNTS), backlogs)

    try:
        return await ledger.read(read)
    except LedgerError:
        return None


class _Scrape:
    def __init__(self, engine: Engine, tally: Tally, found: _Found | None) -> None:
        self._engine, self._tally, self._found = engine, tally, found

    def collect(self) -> Iterator[Metric]:
        yield from _calls(self._tally)
        yield from _node(self._engine, self._tally)
        yield from _ledger(self._found)
        yield from PROCESS_COLLECTOR.collect()


def _calls(tally: Tally) -> Sequence[Metric]:
    labels = ["server", "tool"]
    calls = Counts(
        "onceward_calls", "Calls, by what their caller heard.", labels=[*labels, "state", "code"]
    )
    replays = Counts("onceward_replays", "Calls that an earlier call answered.", labels=labels)
    durations = Durations(
        "onceward_call_duration_seconds", "From a call's arrival to its answer.", labels=labels
    )
    for server, tools in tally.servers.items():
        for tool, counted in tools.items():
            heard, replayed = Counter[tuple[str, str]](), 0
            for (state, code, is_replay), count in counted.endings.items():
                heard[state, code] += count
                replayed += count if is_replay else 0
            for ending, count in heard.items():
                calls.add_metric([server, tool, *ending], count)
            replays.add_metric([server, tool], replayed)
            _add(durations, [server, tool], counted.durations)
    return calls, replays, durations


def _node(engine: Engine, tally: Tally) -> Iterator[Metric]:
    held = Counter((operation.server, operation.state) for operation in engine.under_way())
    for name, state, about in [
        ("onceward_queue_depth", State.QUEUED, "Calls on this node that wait for their turn."),
        ("onceward_calls_running", State.RUNNING, "Calls that this node has at a server."),
    ]:
        gauge = Gauge(name, about, labels=["server"])
        for server in engine.backends:
            gauge.add_metric([server], held[server, state])
        yield gauge
    syncs = Durations("onceward_ledger_sync_seconds", "Commits that were synced to disk.")
    _add(syncs, [], tally.syncs)
    yield syncs
    build = Gauge("onceward_build_info", "Always 1.", labels=["version"])
    build.add_metric([onceward.__version__], 1)
    yield build


def _ledger(found: _Found | None) -> Iterator[Metric]:
    """What cannot be read is left out, since a zero would say that all is well."""
    yield Gauge("onceward_ledger_up", "Whether the ledger could be read.", int(found is not None))
    if found is None:
        return
    counts = Gauge(
        "onceward_unsettled_operations", "In the whole ledger, by state.", labels=["state"]
    )
    for state, count in found.unsettled.counts.items():
        counts.add_metric([state], count)
    yield counts
    about = "Since the oldest unknown operation arrived. 0 if there is none."
    yield Gauge("onceward_oldest_unknown_age_seconds", about, found.unsettled.oldest_unknown_age)
    yield from _budgets(found.accounts)
    about = "Events that a hook has yet to take."
    backlog = Gauge("onceward_notifications_pending", about, labels=["hook"])
    for label, count in dict(sorted(found.backlogs)).items():
        backlog.add_metric([label], count)
    yield backlog


def _budgets(accounts: Sequence[Account]) -> Sequence[Metric]:
    """The values of a `by` may be many, and may name people. So only the fullest is shown."""
    labels = ["server", "tools", "per", "by"]
    spent = Gauge("onceward_budget_spent", "In its present span.", labels=labels)
    limit = Gauge("onceward_budget_limit", "The most that may be spent in it.", labels=labels)
    fullest = {
        (it.server, it.tools, f"{it.per:g}", "fullest" if it.by else ""): it
        for it in sorted(accounts, key=lambda it: -it.left)
    }
    for names, account in fullest.items():
        spent.add_metric(names, float(account.spent))
        limit.add_metric(names, float(account.limit))
    return spent, limit


def _add(family: Durations, labels: Sequence[str], histogram: Histogram) -> None:
    bounds = [*map(floatToGoString, histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    family.add_metric(labels, buckets, histogram.total)
