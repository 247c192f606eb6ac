"""The console and `log` on a large ledger: `python -m bench.console [OPERATIONS]`."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from urllib.request import ProxyHandler, Request, build_opener

import apsw
import psutil

from bench import ledgers
from bench.checks import check
from bench.report import table
from bench.rig import ONCEWARD, scratch

ROUNDS = 21


def measure(ask, process, operations):
    oldest = ask("calls?before=51")["calls"]
    check(len(oldest) == 50, "the list is short")
    requests = {
        "Counts, and what needs a person": ["pulse", "attention"],
        "The newest 50 calls": ["calls"],
        "The oldest 50 calls": ["calls?before=51"],
        "One call": [f"calls/{oldest[0]['id']}"],
        "A search for an old call's id": [f"calls?q={oldest[0]['id']}"],
        "A filter by state that matches nothing": ["calls?state=failed"],
        "Health and latency": ["health"],
        "A search that matches recent calls": ["calls?q=write"],
    }
    for name, paths in requests.items():
        yield name, *timed(lambda paths=paths: list(map(ask, paths)), process, ROUNDS)
    for name, query in (("filter by server", "server=none"), ("search", "q=nowhere")):
        took = timed(lambda query=query: search_all(ask, query, operations), process, 1)
        yield f"A {name} that matches nothing, to the end", *took


def measure_log(ledger):
    """A whole command, with its start. Each filter finds the one real write."""
    with contextlib.closing(apsw.Connection(str(ledger))) as db:
        db.execute("UPDATE operations SET conversation = 'c', key = 'k' WHERE position = 1")
    for flags in (["--conversation", "c"], ["--key", "k"], ["--since", "1h"], ["--match", "none"]):
        command, began = [ONCEWARD, "log", "--json", "--ledger", ledger, *flags], time.monotonic()
        found = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
        check(len(found) == (flags[0] != "--match"), f"{flags[0]} found {len(found)}")
        yield f"log {flags[0]}", 1000 * (time.monotonic() - began)


def search_all(ask, query, operations):
    before = operations + 1
    while before:
        piece = ask(f"calls?{query}&before={before}")
        check(piece["calls"] == [], "something matched")
        before = piece["before"]


def timed(work, process, rounds):
    """The median wait, and the console's mean processor time, which a busy machine alters less."""

    def once():
        began = time.perf_counter()
        work()
        return 1000 * (time.perf_counter() - began)

    before = sum(process.cpu_times())
    wait = statistics.median(once() for _ in range(rounds))
    return wait, 1000 * (sum(process.cpu_times()) - before) / rounds


def main(operations):
    def ask(path):
        request = Request(f"{address}api/{path}", headers={"Authorization": f"Bearer {token}"})
        with opener.open(request) as response:
            return json.load(response)

    opener = build_opener(ProxyHandler({}))
    with scratch() as folder:
        ledgers.fill(folder / "ledger.db", operations)
        command = [ONCEWARD, "console", "--ledger", folder / "ledger.db"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
            try:
                address, token = console.stdout.readline().strip().split("#token=")
                rows = measure(ask, psutil.Process(console.pid), operations)
                table([f"On {operations:,} operations", "Wait, ms", "Processor, ms"], rows)
            finally:
                console.terminate()
        table(["", "Wait, ms"], measure_log(folder / "ledger.db"))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
