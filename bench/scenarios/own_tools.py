"""A program's own tools: functions, and a REST API's document."""

import json
import subprocess
import sys

from bench import peers
from bench.checks import check
from bench.report import RATE, compare
from bench.rig import new_rig

OPENING = """
import time
began = time.perf_counter()
import onceward
with onceward.BlockingGateway(ledger="ledger.db"):
    print(time.perf_counter() - began)
"""
LISTING = """
import json, resource, time, onceward
with onceward.BlockingGateway("github.toml", ledger="ledger.db") as gateway:
    began = time.perf_counter()
    count = len(gateway.tools())
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([count, time.perf_counter() - began, memory]))
"""


def functions(options):
    """Calls to a function that does nothing: decorated, and as a DBOS step on SQLite."""

    def measure(name):
        is_ours = name == "onceward"
        python = sys.executable if is_ours else peers.HOME / "dbos" / "bin" / "python"
        program = [python, peers.BENCH / "function_calls.py"]
        engine, seconds = "onceward" if is_ours else "dbos", str(options.seconds)
        return {
            f"{RATE}, blocking": _printed([*program, engine, seconds, "1"]),
            f"{RATE}, async": _printed([*program, f"{engine}-async", seconds, "1"]),
            f"{RATE}, 32 async callers": _printed([*program, f"{engine}-async", seconds, "32"]),
        }

    compare(["onceward", f"DBOS {peers.DBOS}"], measure, options.rounds)
    opening = [sys.executable, "-c", OPENING]
    compare(["onceward"], lambda _: {"Import and open, s": _printed(opening)}, options.rounds)


def openapi(options):
    """GitHub's OpenAPI document, from its file to the list of tools."""
    document = json.dumps(str(peers.HOME / "github" / peers.GITHUB_DOCUMENT))

    def measure(_):
        files = {"github.toml": f"[servers.github]\nopenapi = {document}"}
        figures = _printed([sys.executable, "-c", LISTING], files)
        return dict(zip(["Tools", "Time, s", "Peak memory, MB"], figures, strict=True))

    compare(["onceward"], measure, options.rounds)


def _printed(command, files=()):
    with new_rig() as rig:
        for name, text in {"onceward.toml": "", **dict(files)}.items():
            (rig.folder / name).write_text(text)
        ran = subprocess.run(command, cwd=rig.folder, capture_output=True, text=True)
    check(ran.returncode == 0, f"it exited with {ran.returncode}: {ran.stderr[-300:]}")
    return json.loads(ran.stdout)
