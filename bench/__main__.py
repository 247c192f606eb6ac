"""Measures Onceward and other gateways in turns, and prints Markdown tables."""

import argparse
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

from bench import peers, report
from bench.scenarios import faults, growth, locks, own_tools, packets, plans, postgres, sizes, speed

SCENARIOS = {
    "writes": speed.writes,
    "release": speed.release,
    "floor": speed.floor,
    "real-calls": speed.real_calls,
    "reads": speed.reads,
    "new-era": speed.new_era,
    "replays": speed.replays,
    "stdio": speed.stdio,
    "stdio-release": speed.stdio_release,
    "slow-disk": speed.slow_disk,
    "postgres": postgres.writes,
    "packets": packets.rate,
    "batch": packets.batch,
    "large": sizes.large,
    "streams": sizes.streams,
    "lock-cost": locks.cost,
    "lock-waiters": locks.waiters,
    "lock-handover": locks.handover,
    "idle": locks.idle,
    "growth": growth.growth,
    "soak": growth.soak,
    "faults": faults.faults,
    "plans": plans.plans,
    "items": plans.items,
    "functions": own_tools.functions,
    "openapi": own_tools.openapi,
}
GATEWAYS = ["onceward", *peers.VERSIONS]


def parse():
    listing = "\n".join(f"  {name:15}{run.__doc__}" for name, run in SCENARIOS.items())
    parser = argparse.ArgumentParser(
        "bench/run",
        description=__doc__,
        epilog=f"scenarios:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", default=["writes"], help="names from below, or all; or else writes")
    everyone = [*GATEWAYS, *peers.STDIO_VERSIONS]
    add("--only", action="append", choices=everyone, help="leave the other gateways out")
    add("--quick", action="store_true", help="one short round, and smaller ledgers")
    add("--rounds", type=positive, help="5, or 1 if quick")
    add("--seconds", type=positive, help="the length of one load: 10, or 2 if quick")
    add("--soak", type=positive, metavar="SECONDS", help="the soak's length: 600, or 20 if quick")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scenarios == ["all"]:
        options.scenarios = list(SCENARIOS)
    if unknown := set(options.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(sorted(unknown))}")
    chosen = options.only or everyone
    options.gateways = [name for name in GATEWAYS if name in chosen]
    stdio_peers = peers.STDIO_VERSIONS if "faults" in options.scenarios else ()
    options.stdio_peers = [name for name in stdio_peers if name in chosen]
    if not options.gateways and options.scenarios != ["faults"]:
        parser.error(f"{', '.join(chosen)} takes part only in faults")
    options.rounds = options.rounds or (1 if options.quick else 5)
    options.seconds = options.seconds or (2 if options.quick else 10)
    options.soak = options.soak or (20 if options.quick else 600)
    return options


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    options = parse()
    if not options.isolated:
        for name in options.gateways + options.stdio_peers:
            if name != "onceward":
                peers.install(name)
        if {"plans", "functions"} & set(options.scenarios):
            peers.install("dbos")
        if "openapi" in options.scenarios:
            peers.fetch_github_document()
        # supergateway listens on every interface, so give it none but loopback.
        unshare = ["unshare", "--map-root-user", "--net"]
        os.execvp("unshare", [*unshare, sys.executable, "-m", "bench", "--isolated", *sys.argv[1:]])
    if Path("/proc/net/route").read_text().splitlines()[1:]:
        sys.exit("This network namespace reaches beyond loopback. Use bench/run.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that gateways are stopped.

    report.set_up(options)
    for name in options.scenarios:
        print(f"\n## {name}\n\n{SCENARIOS[name].__doc__}", flush=True)
        SCENARIOS[name](options)
    sys.exit(1 if report.failures else 0)


main()
