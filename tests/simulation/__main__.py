"""Plays many seeds, or one with its trace."""

import collections
import logging
import multiprocessing
import sys
import warnings

from simulation.kinds import history_of


def tally(seed):
    try:
        history = history_of(seed).play()
    except Exception as fault:
        return seed, f"{type(fault).__name__}: {fault}", {}
    counts = collections.Counter(event[1] for event in history.trace)
    counts.update(
        f"told {r.tag.get('code') or r.tag.get('state')}" for r in history.requests if r.tag
    )
    return seed, None, counts


def main(first, count=1):
    logging.getLogger("onceward").propagate = False
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")  # On a node that died.
    if count == 1:
        history_of(first, echo=print).play()
        return 0
    totals, failures = collections.Counter(), 0
    with multiprocessing.get_context("fork").Pool() as pool:
        for seed, fault, counts in pool.imap(tally, range(first, first + count), chunksize=20):
            totals.update(counts)
            if fault:
                failures += 1
                print(f"seed {seed}: {fault[:300]}", flush=True)
    print(f"{count} histories, {failures} failed", dict(totals.most_common()))
    return min(failures, 1)


sys.exit(main(*map(int, sys.argv[1:])))
