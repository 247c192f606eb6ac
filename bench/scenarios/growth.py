"""Whether Onceward slows down or swells with age."""

import subprocess
import time

from bench import ledgers
from bench.checks import check
from bench.load import load
from bench.report import RATE, attempt, compare, table
from bench.rig import ONCEWARD, new_rig, scratch
from bench.scenarios.speed import CONNECTIONS, first_answer, under_load

INTERVALS = 10


def growth(options):
    """Writes and `onceward log` on a large ledger, against one a tenth of its size."""

    def writes(name):
        with new_rig() as rig:
            ledgers.copy(files[name], rig.ledger)  # So that every round starts at the same size.
            client, start = first_answer(rig.http())
            return under_load(rig, client, options.seconds) | {"Start to first answer, s": start}

    def log(name):
        began = time.monotonic()
        command = [ONCEWARD, "log", "--ledger", files[name]]
        shown = subprocess.run(command, capture_output=True, text=True)
        took = time.monotonic() - began
        check(shown.returncode == 0 and "write" in shown.stdout, f"log: {shown.stderr[-300:]}")
        return {"`onceward log`, s": took}

    files, largest = {}, 100_000 if options.quick else 1_000_000
    with scratch() as folder:
        for size in (largest, largest // 10):
            files[f"{size:,} operations"] = path = folder / f"{size}.db"
            ledgers.fill(path, size)
        compare(list(files), writes, options.rounds)
        compare(list(files), log, options.rounds)


def soak(options):
    """Steady writes in ten intervals, with `retention` as long as one interval."""
    attempt("onceward", _soak, max(1, options.soak // INTERVALS))


def _soak(interval):
    def rows():
        for number in range(1, INTERVALS + 1):
            busy = load(rig, client, CONNECTIONS, interval)
            megabytes = [file.stat().st_size / 1e6 for file in (wal, rig.ledger)]
            speed = busy.rate, busy.p99, busy.worst
            yield number * interval, *speed, gateway.memory(), *megabytes, ledgers.count(rig.ledger)

    with new_rig(f"retention = {interval}") as rig:
        gateway, wal = rig.http(), rig.folder / f"{rig.ledger.name}-wal"
        client, _ = first_answer(gateway)
        sizes = "Memory, MB", "WAL, MB", "Ledger, MB", "Operations kept"
        table(["Until, s", RATE, "p99, ms", "Worst, ms", *sizes], rows())
