"""What a step of a plan costs, as plans grow and beside a workflow engine."""

import json
import subprocess

from bench import peers
from bench.checks import check
from bench.report import RATE, compare
from bench.rig import ONCEWARD, new_rig

DBOS = f"DBOS {peers.DBOS}"


def plans(options):
    """A chain of writes, each reading the one before: at two lengths, and beside DBOS on SQLite."""

    def by_length(name):
        return {"Cost of a step, ms": 1000 / _rate(_onceward, lengths[name])}

    def by_engine(name):
        return {f"{RATE}, one a step": _rate(_dbos if name == DBOS else _onceward, 1000)}

    lengths = {"1,000 steps": 1000, "100 steps": 100}
    compare(list(lengths), by_length, options.rounds)
    compare(["onceward", DBOS], by_engine, options.rounds)


def items(options):
    """A step with `for_each`, at two lengths."""

    def measure(name):
        return {"Cost of an item, ms": 1000 / _rate(_for_each, lengths[name])}

    lengths = {"10,000 items": 10_000, "500 items": 500}
    compare(list(lengths), measure, options.rounds)


def _rate(command, steps):
    """By the server's clock, from its first effect to its last. So start-up counts for neither."""
    with new_rig() as rig:
        ran = subprocess.run(command(rig, steps), cwd=rig.folder, capture_output=True, text=True)
        check(ran.returncode == 0, f"it exited with {ran.returncode}: {ran.stderr[-300:]}")
        check(rig.effects() == list(range(steps)), "the steps did not each run once, in order")
        times = [time for _, time in rig.noted("effect")]
    return (steps - 1) / (times[-1] - times[0])


def _onceward(rig, steps):
    def step(ref):
        after = f"{{{{ steps.s{ref - 1}.result.content[0].text }}}}" if ref else ""
        return {"id": f"s{ref}", "tool": "bench__write", "arguments": {"ref": ref, "after": after}}

    return _running(rig, {"steps": [step(ref) for ref in range(steps)]})


def _for_each(rig, count):
    """Its expression is more than a path, and reads the input that holds the list."""
    arguments = {"ref": "{{ item + inputs.job.offset }}"}
    step = {"id": "each", "for_each": "inputs.job.refs", "tool": "bench__write"}
    inputs = {"job": {"default": {"refs": list(range(count)), "offset": 0}}}
    return _running(rig, {"inputs": inputs, "steps": [{**step, "arguments": arguments}]})


def _running(rig, plan):
    server = {"command": rig.server[0], "args": rig.server[1:]}
    (rig.folder / "servers.json").write_text(json.dumps({"mcpServers": {"bench": server}}))
    (rig.folder / "plan.json").write_text(json.dumps({"name": "bench", **plan}))
    files = "--config", "servers.json", "--ledger", rig.ledger
    return [ONCEWARD, "plan", "run", "plan.json", *files]


def _dbos(rig, steps):
    python = peers.HOME / "dbos" / "bin" / "python"
    return [python, peers.BENCH / "dbos_chain.py", str(steps), *rig.server]
