"""Load from wrk, checked against the server's record."""

import itertools
import json
import subprocess
from typing import NamedTuple

from bench.checks import check
from bench.peers import BENCH

SPAN = 10**8  # Each load has its own range of ids, so that none is used twice in a session.
first_ids = itertools.count(SPAN, SPAN)


class Load(NamedTuple):
    rate: float
    p50: float  # Milliseconds, like the next two.
    p99: float
    worst: float


def load(rig, client, connections, seconds, tool="write", keys=None, meta=None, **arguments):
    """With `keys`, it asks again for the calls that had the keys 0 to `keys` - 1."""
    form = client.form(tool, {"onceward/key": "@REF@"} if keys else meta or {}, **arguments)
    first, mark = next(first_ids), rig.mark()
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "20s"]
    command += [f"-H{name}: {value}" for name, value in form.headers.items()]
    command += ["-s", BENCH / "load.lua", f"http://127.0.0.1:{client.port}{form.path}"]
    command += ["--", form.body, str(first), str(keys or 2**52), form.id_pattern]
    wrk = subprocess.run(command, capture_output=True, text=True, errors="replace")
    check(wrk.returncode == 0 and not wrk.stderr, f"wrk failed: {wrk.stderr[-300:]}")
    *_, example, summary = wrk.stdout.splitlines()
    seen = json.loads(summary)

    check(not seen["wrong"], f"{seen['wrong']} wrong answers, such as {example}")
    check(not seen["broken"], f"{seen['broken']} calls timed out or lost their connection")
    check(seen["calls"], "no call was answered")
    # wrk builds one request that it never sends, and stops with a call on each connection.
    check(len(seen["unanswered"]) <= connections + 1, "some calls were never answered")
    if keys:
        check(not rig.effects(mark), "a replay reached the server")
    else:
        _check_effects(rig.effects(mark), range(first, seen["next_id"]), seen["unanswered"])
    latencies = (seen[name] / 1000 for name in ("p50", "p99", "worst"))
    return Load(seen["calls"] / seen["micros"] * 1e6, *latencies)


def _check_effects(effects, sent, unanswered):
    repeated = len(effects) - len(set(effects))
    check(not repeated, f"{repeated} calls reached the server twice")
    missing = set(sent) - set(unanswered) - set(effects)
    check(not missing, f"{len(missing)} calls were answered but never reached the server")
