"""Rate, latency, start time and memory."""

import statistics
import subprocess
import time

from bench.checks import check
from bench.clients import NEW, OLD, Http, Stdio
from bench.load import load
from bench.peers import BENCH, RELEASE
from bench.report import RATE, compare, in_turns, table
from bench.rig import new_rig, scratch

CONNECTIONS = 32
KEYS = 1000


def first_answer(gateway, revision=OLD):
    """A client, and the seconds from the gateway's launch to the answer to its first write."""
    client = Http(gateway, revision)
    client.call("write", -1)
    return client, time.monotonic() - gateway.began


def under_load(rig, client, seconds, **call):
    load(rig, client, CONNECTIONS, max(1, seconds // 3), **call)  # Node needs to warm up.
    busy = load(rig, client, CONNECTIONS, seconds, **call)
    client.call("write", -2)  # Waits out the calls that the last load left in flight.
    lone = load(rig, client, 1, max(1, seconds // 2), **call)
    return {
        f"{RATE}, {CONNECTIONS} connections": busy.rate,
        f"p99 at {CONNECTIONS} connections, ms": busy.p99,
        "p50 of a lone call, ms": lone.p50,
    }


def _over_http(options, gateways, tool, revision):
    def measure(name):
        with new_rig() as rig:
            gateway = rig.http(name)
            client, start = first_answer(gateway, revision)
            figures = under_load(rig, client, options.seconds, tool=tool)
            return figures | {"Start to first answer, s": start, "Memory, MB": gateway.memory()}

    compare(gateways, measure, options.rounds)


def writes(options):
    """Distinct 200-byte writes over HTTP, in one 2025-11-25 session."""
    _over_http(options, options.gateways, "write", OLD)


def release(options):
    """The same writes, against the last release."""
    _over_http(options, ["onceward", RELEASE], "write", OLD)


def floor(options):
    """The same writes, through a relay that does nothing but sync twice, against supergateway."""
    _over_http(options, ["bare relay", "supergateway"], "write", OLD)


def reads(options):
    """Distinct 200-byte reads over HTTP, in one 2025-11-25 session."""
    _over_http(options, options.gateways, "read", OLD)


def new_era(options):
    """Writes from 2026-07-28 clients, which mcp-proxy does not take."""
    if gateways := [name for name in options.gateways if name != "mcp-proxy"]:
        _over_http(options, gateways, "write", NEW)


def real_calls(options):
    """Calls as clients really make them, against the plain write."""
    editors = {"progressToken": "@REF@", "claudecode/toolUseId": "toolu_@UUID@"}
    kinds = {
        "The plain write": (OLD, {}),
        "With a key": (OLD, {"meta": {"onceward/key": "@UUID@"}}),
        "From a 2026-07-28 client": (NEW, {}),
        "With a progress token and a client's _meta": (OLD, {"meta": editors}),
        "With a path argument": (OLD, {"path": "{folder}/@REF@"}),
        "A read": (OLD, {"tool": "read"}),
        "With a budget": (OLD, {}),
    }
    budget = '[servers.bench]\nbudget = { amount = "size(args)", limit = 1e12, per = "1d" }'

    def measure(kind):
        revision, call = kinds[kind]
        with new_rig(budget if kind == "With a budget" else "") as rig:
            if "path" in call:
                call = {"path": call["path"].format(folder=rig.folder)}
            client = Http(rig.http(), revision)
            load(rig, client, CONNECTIONS, 1, **call)
            return {RATE: load(rig, client, CONNECTIONS, options.seconds, **call).rate}

    medians = in_turns(list(kinds), measure, options.rounds)
    rates = {kind: figures.get(RATE) for kind, figures in medians.items()}
    plain = rates["The plain write"]
    rows = [[kind, rate, rate and plain and f"{rate / plain:.2f}"] for kind, rate in rates.items()]
    table(["", RATE, "Ratio to the plain write"], rows)


def replays(options):
    """Calls whose keys are already in the ledger, against fresh writes."""

    def measure(kind):
        with new_rig() as rig:
            client = Http(rig.http())
            for key in map(str, range(KEYS)):
                client.call("write", key, {"onceward/key": key})
            return under_load(
                rig, client, options.seconds, keys=KEYS if kind == "replays" else None
            )

    compare(["replays", "writes"], measure, options.rounds)


def slow_disk(options):
    """Writes on a disk whose sync takes 5 ms."""

    def measure(disk):
        is_slow = disk == "5 ms a sync"
        with new_rig() as rig:
            client = Http(rig.http(prefix=["env", f"LD_PRELOAD={shim}"] if is_slow else []))
            figures = under_load(rig, client, options.seconds)
            check(not is_slow or figures["p50 of a lone call, ms"] > 5, "writes were not slowed")
            return figures

    with scratch() as folder:
        shim = folder / "slow_sync.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, BENCH / "slow_sync.c"], check=True)
        compare(["5 ms a sync", "this disk"], measure, options.rounds)


def stdio(options):
    """Writes from stdio to stdio, against a direct connection. The client is in Python."""
    _over_stdio(options, "direct")


def stdio_release(options):
    """The same, against the last release."""
    _over_stdio(options, RELEASE)


def _over_stdio(options, other):
    def measure(name):
        with new_rig() as rig:
            gateway = rig.stdio(name)
            client = Stdio(gateway)
            client.call("write", 0)
            start = time.monotonic() - gateway.began
            rate, busy = _keep_in_flight(rig, client, CONNECTIONS, options.seconds)
            _, lone = _keep_in_flight(rig, client, 1, options.seconds / 2)
            return {
                f"{RATE}, {CONNECTIONS} in flight": rate,
                f"p99 at {CONNECTIONS} in flight, ms": 1000 * statistics.quantiles(busy, n=100)[-1],
                "p50 of a lone call, ms": 1000 * statistics.median(lone),
                "Start to first answer, s": start,
            }

    compare(["onceward", other], measure, options.rounds)


def _keep_in_flight(rig, client, width, seconds):
    """Gives the rate, and each call's latency."""
    first = ref = len(rig.effects())
    began, sent_at, latencies = time.monotonic(), {}, []
    while True:
        while len(sent_at) < width and time.monotonic() < began + seconds:
            sent_at[ref] = time.monotonic()
            client.start("write", ref)
            ref += 1
        if not sent_at:
            break
        call_began = sent_at.pop(client.finish())
        latencies.append(time.monotonic() - call_began)
    rate = (ref - first) / (time.monotonic() - began)
    check(sorted(rig.effects()) == list(range(ref)), "the server's record differs from the calls")
    return rate, latencies
