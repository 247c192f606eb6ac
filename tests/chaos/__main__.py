"""Runs the chaos, prints its figures, and exits with 1 if a promise was broken."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from chaos import checks, disks, processes
from chaos.run import run

SHOWN = 5  # Cases for each broken promise.


def parse():
    parser = argparse.ArgumentParser("chaos", description=__doc__)
    parser.add_argument("--kills", type=int, required=True)
    parser.add_argument("--writes", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-mount", action="store_true", help="fill the disk with RLIMIT_FSIZE")
    parser.add_argument("--private", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main(options):
    home = Path(tempfile.mkdtemp(prefix="onceward-chaos-"))
    if not (options.private or options.no_mount) and disks.can_mount(home):
        home.rmdir()
        again = [*disks.PRIVATELY, sys.executable, "-m", "chaos", *sys.argv[1:], "--private"]
        os.execvp(again[0], again)
    (folder := home / "disk").mkdir()
    size = (48 << 20) + 3000 * options.writes
    disk = disks.Tmpfs(folder, size) if options.private else disks.FileSizeLimit()
    processes.adopt_orphans()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    began, broken = time.monotonic(), None
    try:
        evidence, figures = uvloop.run(run(home, disk, options.kills, options.writes, options.seed))
        broken = checks.violations(evidence)
    finally:
        processes.kill_all()
        if broken != {}:
            for file in folder.glob("ledger.db*"):  # A tmpfs ends with this process.
                if file.is_file():
                    shutil.copy(file, home)
            print(f"The record, the ledger and the log are kept in {home}", file=sys.stderr)
        disk.close()
    seconds = round(time.monotonic() - began)
    report({"seed": options.seed, "seconds": seconds, "full disk": disk.name, **figures}, broken)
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
