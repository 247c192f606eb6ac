"""Runs the chaos, prints its figures, and exits with 1 if a promise was broken."""

import argparse
import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from chaos import checks, disks, processes
from chaos.faults import FailoverFaults, MachineFaults, ReplicaFaults, RollingRestart
from chaos.fleet import Fleet
from chaos.replicas import replicas
from chaos.run import run

SHOWN = 5  # Cases for each broken promise.


def parse():
    parser = argparse.ArgumentParser("chaos", description=__doc__)
    faults, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    faults.add_argument("--kills", type=int)
    faults.add_argument("--rolling", type=int, help="only restart each replica, this many times")
    add("--writes", type=int, required=True)
    add("--replicas", action="store_true", help="run on PostgreSQL, behind nginx")
    add("--failover", action="store_true", help="the same, with failovers in place of restarts")
    add("--bound", type=float, default=30, help="seconds for an outcome, once the faults stop")
    add("--keyless", type=float, help="the share of writes that have no key")
    add("--seed", type=int, default=0)
    add("--setting", default="", help="a line for the top of onceward.toml")
    add("--no-mount", action="store_true", help="fill the disk with RLIMIT_FSIZE")
    add("--private", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


@contextlib.contextmanager
def on_one_machine(home, options):
    """Gives the fleet and its faults."""
    if not (options.private or options.no_mount) and disks.can_mount(home):
        home.rmdir()
        again = [*disks.PRIVATELY, sys.executable, "-m", "chaos", *sys.argv[1:], "--private"]
        os.execvp(again[0], again)
    (folder := home / "disk").mkdir()
    size = (48 << 20) + 3000 * options.writes
    disk = disks.Tmpfs(folder, size) if options.private else disks.FileSizeLimit()
    print(f"full disk: {disk.name}")
    with contextlib.closing(disk):
        fleet = Fleet(home, folder / "ledger.db", options.setting)
        yield fleet, MachineFaults(options.kills, disk)


@contextlib.contextmanager
def on_replicas(home, options):
    if options.rolling:
        faults = RollingRestart(options.rolling)
    else:
        faults = (FailoverFaults if options.failover else ReplicaFaults)(options.kills)
    with replicas(home, options.setting, fails_over=options.failover) as fleet:
        yield fleet, faults


def main(options):
    home = Path(tempfile.mkdtemp(prefix="onceward-chaos-"))
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_replicated = options.replicas or options.rolling or options.failover
    set_up = on_replicas if is_replicated else on_one_machine
    began, broken = time.monotonic(), None
    with contextlib.ExitStack() as stack:
        stack.callback(processes.kill_all)
        fleet, faults = stack.enter_context(set_up(home, options))
        if options.keyless is not None:
            faults.habits = faults.habits._replace(keyless=options.keyless)
        try:
            running = run(fleet, faults, options.writes, options.seed, options.bound)
            evidence, figures = uvloop.run(running)
            broken = checks.violations(evidence)
        finally:
            if broken != {}:
                fleet.keep_ledger()
                print(f"The record, the ledger and the log are kept in {home}", file=sys.stderr)
    report({"seed": options.seed, "seconds": round(time.monotonic() - began), **figures}, broken)
    if not broken:
        shutil.rmtree(home)
    return 1 if broken else 0


def report(figures, broken):
    for name, figure in figures.items():
        print(f"{name}: {figure}")
    for name, cases in broken.items():
        print(f"BROKEN, {name}: {len(cases)}", *cases[:SHOWN], sep="\n    ")
    if not broken:
        print("Every promise held.")


sys.exit(main(parse()))
