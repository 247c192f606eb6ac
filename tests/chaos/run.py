"""One run: writes and faults in step, then calm and a call for every key, then the evidence."""

import asyncio
import collections
import random
import time

import ledger_sql

from chaos import checks, evidence, processes
from chaos.callers import FAULTS_PASS_WITHIN, Callers

GATHERING = 30  # After a flood, events wait to be sent as one summary.


async def within(seconds, condition, pause=0.01):
    """Whether the condition came true in time."""
    end = time.monotonic() + seconds
    while not (is_true := condition()) and time.monotonic() < end:
        await asyncio.sleep(pause)
    return is_true


async def run(fleet, faults, writes, seed, bound):
    """Gives the evidence, and the figures to report. `bound` is how long an outcome may take."""
    chance = random.Random(seed)
    try:
        async with asyncio.TaskGroup() as tasks:
            await fleet.start(tasks)
            callers = Callers(fleet, tasks, seed, faults.habits, bound)
            plan = faults.plan(fleet, callers, tasks, chance)
            await _nodes_up(fleet, len(fleet.ports))
            for number, fault in enumerate(plan, 1):
                await _nodes_up(fleet, fleet.quorum)
                await callers.begin_up_to(writes * number // len(plan))
                await asyncio.sleep(chance.uniform(0, 0.01))
                await fault()
            is_calm = await within(FAULTS_PASS_WITHIN, lambda: not faults.lasting)
            assert is_calm, "a fault was never lifted"
            await _nodes_up(fleet, len(fleet.ports))
            await callers.finish()
            await callers.ask_for_every_key()
            leftovers = await _settle(fleet, bound)
    finally:
        (fleet.home / "gateways.log").write_text("\n".join(fleet.log))
    found = evidence.Evidence(
        writes=callers.writes,
        effects=evidence.read_effects(fleet.record),
        told=callers.told,
        last_told=callers.last_told,
        entries=evidence.read_entries(fleet.ledger),
        leftovers=leftovers + evidence.read_leftovers(fleet.ledger),
        log=[*fleet.log, *callers.errors],
        unended=callers.unended,
        crashes=fleet.crashes,
        ever_unknown=evidence.read_ever_unknown(fleet.ledger),
        reported=fleet.reported(),
        is_orderly=faults.is_orderly,
    )
    return found, _figures(found, callers, faults) | fleet.figures()


async def _nodes_up(fleet, count):
    is_up = await within(60, lambda: len(fleet.up()) >= count and fleet.ways_in())
    assert is_up, f"fewer than {count} gateways came up: {fleet.log[-5:]}"


async def _settle(fleet, bound):
    """Lets the nodes finish and stops them. Gives what they should not have left."""

    def unsettled(*queries):
        return [row for sql in queries for row in ledger_sql.rows(fleet.ledger, sql)]

    await within(bound, lambda: len(unsettled(evidence.NODES)) <= len(fleet.ports), pause=0.25)
    await within(bound, lambda: not unsettled(evidence.OPEN, evidence.UNRECONCILED), pause=0.25)
    unknown = evidence.read_ever_unknown(fleet.ledger)
    await within(bound + GATHERING, lambda: unknown <= fleet.reported(), pause=0.25)
    # Stopping would tidy these away, so they are looked for first.
    left = [f"before the stop: {row}" for row in unsettled(evidence.OPEN, evidence.QUEUED)]
    for node in fleet.up():
        if len(children := processes.children(node.pid)) > 2:
            left.append(f"more than one server and its watchdog: {children}")
    await fleet.stop()
    await within(5, lambda: not fleet.processes(), pause=0.1)
    return left + [f"a process: {process}" for process in fleet.processes()]


def _figures(found, callers, faults):
    entries = found.entries.values()
    unknown = collections.Counter(entry.tool for entry in entries if entry.state == "unknown")
    excuses = collections.Counter(excuse for _, excuse in checks.repeats(found) if excuse)
    return {
        "writes": callers.begun,
        "writes without a key": sum(not write.has_key for write in found.writes.values()),
        "effects": len(found.effects),
        "repeats that the guard cannot see": _spell(excuses) or 0,
        "keys asked for at the end": callers.keys_asked_for,
        "longest wait for an outcome": "{:.1f} s, by {}".format(*callers.longest_wait),
        **dict(sorted(faults.counts.items())),
        "unknown with a reconcile rule": unknown["pay"],
        "unknown without": unknown["send"],
        "unknowns reported": len(found.reported),
        "final states": _spell(collections.Counter(entry.state for entry in entries)),
        "callers heard": _spell(callers.heard),
        "answers by way": _spell(callers.ways),
    }


def _spell(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())
