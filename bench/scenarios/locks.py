"""What locks cost, alone, in a crowd and between nodes."""

import random
import statistics
import time

from bench.checks import check
from bench.clients import Http, Stdio
from bench.report import compare
from bench.rig import new_rig
from bench.scenarios.speed import first_answer, under_load

LOCKED = {"onceward/locks": ["one"]}
TRACED_CALLS = 300
DECLARED = '[servers.bench]\nlocks = ["account:{{ args.ref }}"]'
# The configuration, and the argument that holds a path. Each kind sends the same bytes.
KINDS = {"a declared lock": (DECLARED, "note"), "a path": ("", "path"), "no lock": ("", "note")}


def cost(options):
    """Writes that each take a lock of their own, against writes with no lock."""

    def measure(kind):
        config, argument = KINDS[kind]
        with new_rig(config) as rig:
            path = {argument: f"{rig.folder}/@REF@"}
            figures = under_load(rig, Http(rig.http()), options.seconds, **path)
        return figures | {"Syncs for a lone write": _syncs_per_call(config, argument)}

    compare(list(KINDS), measure, options.rounds)


def _syncs_per_call(config, argument):
    """Has a gateway of its own, since tracing slows it."""
    with new_rig(config) as rig:
        trace = rig.folder / "trace"
        strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=fsync,fdatasync", "-o", trace]
        client, _ = first_answer(rig.http(prefix=strace))
        before = trace.read_text().count("sync(")
        for ref in range(TRACED_CALLS):
            client.call("write", ref, **{argument: f"{rig.folder}/{ref}"})
        syncs = trace.read_text().count("sync(") - before
        check(syncs >= TRACED_CALLS, f"only {syncs} syncs for {TRACED_CALLS} writes")
        return syncs / TRACED_CALLS


def waiters(options):
    """The cost of each call when many wait for one lock, with `max_queued` raised to let them."""
    counts = {f"{count:,} waiters": count for count in (10_000, 1000, 100)}

    def measure(name):
        count = counts[name]
        with new_rig('answer_within = "off"\n[servers.bench]\nmax_queued = 20000') as rig:
            gateway = rig.stdio()
            client = Stdio(gateway)
            client.start("hold", 0, LOCKED)
            rig.await_effect(0)
            cpu_before, began = gateway.cpu_seconds(), time.monotonic()
            for ref in range(1, count + 1):
                client.start("write", ref, LOCKED)
            client.call("write", -1)  # Calls are admitted in order, so now all the others wait.
            queued = time.monotonic()
            rig.release(0)
            for _ in range(count + 1):
                client.finish()
            drained = time.monotonic()
            check(rig.effects() == [0, -1, *range(1, count + 1)], "the calls ran out of turn")
            return {
                "Joining the queue, ms a call": 1000 * (queued - began) / count,
                "Taking its turn, ms a call": 1000 * (drained - queued) / count,
                "CPU for both, ms a call": 1000 * (gateway.cpu_seconds() - cpu_before) / count,
            }

    compare(list(counts), measure, options.rounds)


def handover(options):
    """From one server's answer until the next server gets its call, by the servers' own clocks."""

    def measure(kind):
        with new_rig() as rig:
            holder = Stdio(rig.stdio())
            waiter = Stdio(rig.stdio()) if kind == "two nodes" else holder
            waiter.call("write", -1)
            refs = range(0, 20 * options.seconds, 2)
            for ref in refs:
                holder.start("hold", ref, LOCKED)
                rig.await_effect(ref)
                waiter.start("write", ref + 1, LOCKED)
                time.sleep(random.uniform(0.03, 0.06))  # Never in step with a node's polling.
                rig.release(ref)
                holder.finish()
                waiter.finish()
            released, began = dict(rig.noted("released")), dict(rig.noted("effect"))
            gaps = [1000 * (began[str(ref + 1)] - released[str(ref)]) for ref in refs]
            check(min(gaps) > 0, "two calls held the lock at once")
            return {"Median, ms": statistics.median(gaps), "Worst, ms": max(gaps)}

    compare(["two nodes", "one node"], measure, options.rounds)


def idle(options):
    """The share of a core that a gateway uses while its one session is silent."""

    def measure(name):
        with new_rig() as rig:
            gateway = rig.http(name)
            first_answer(gateway)
            time.sleep(2)  # Start-up chores are no part of idling.
            before, seconds = gateway.cpu_seconds(), 2 * options.seconds
            time.sleep(seconds)
            check(gateway.is_listening(), "the gateway stopped listening")
            return {"CPU, % of a core": 100 * (gateway.cpu_seconds() - before) / seconds}

    compare(options.gateways, measure, options.rounds)
