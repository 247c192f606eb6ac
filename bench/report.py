"""Runs contenders in turns, and prints the medians of their figures as Markdown."""

import os
import platform
import statistics
import sys
from pathlib import Path

from bench import peers
from bench.checks import Failed

RATE = "Calls a second"  # More is better for figures that begin with this, and less for the rest.
failures = []


def set_up(options):
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    versions = peers.VERSIONS | peers.STDIO_VERSIONS
    names = [f"{n} {versions.get(n, '')}".strip() for n in options.gateways + options.stdio_peers]
    print(f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}", end=", ")
    print(f"Linux {platform.release()}, Python {platform.python_version()}.")
    print(f"{', '.join(names)}. Rounds: {options.rounds}. Each load: {options.seconds} s.")


def attempt(name, measure, *arguments):
    """Gives None if it fails, so that one contender's failure does not cost the whole run."""
    try:
        return measure(*arguments)
    except Failed as fault:
        failures.append(name)
        print(f"\n**{name} failed:** {' '.join(str(fault).split())}", flush=True)
        return None


def compare(contenders, measure, rounds):
    """`measure` takes a contender and gives its figures by name. The first is the subject."""
    medians = in_turns(contenders, measure, rounds)
    rows = []
    for figure in max(medians.values(), key=len):
        values = [medians[name].get(figure) for name in contenders]
        rows.append([figure, *values, *_ratio(figure, *values)])
    against = "the best of the rest" if len(contenders) > 2 else contenders[-1]
    ratio = [f"Ratio to {against}"] if len(contenders) > 1 else []
    table(["", *contenders, *ratio], rows)


def in_turns(contenders, measure, rounds):
    """Gives the medians of each contender's figures."""
    samples = {name: [] for name in contenders}
    for turn in range(rounds):
        shift = turn % len(contenders)  # Nobody always goes first.
        for name in contenders[shift:] + contenders[:shift]:
            if None not in samples[name]:
                samples[name].append(figures := attempt(name, measure, name))
                brief = " | ".join(map(cell, (figures or {}).values()))
                print(f"round {turn + 1}, {name}: {brief}", file=sys.stderr, flush=True)
    return {name: _medians(taken) for name, taken in samples.items()}


def _medians(rounds):
    if None in rounds:
        return {}
    return {name: statistics.median(figures[name] for figures in rounds) for name in rounds[0]}


def _ratio(figure, own, *others):
    if not others:
        return []
    choose = max if figure.startswith(RATE) else min
    best = choose((value for value in others if value is not None), default=None)
    return [f"{own / best:.2f}" if own is not None and best else ""]


def cell(value):
    if value is None:
        return "failed"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value


def table(head, rows):
    print(f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)
