"""Prints a seed whose history shows the mutation named."""

import itertools
import logging
import sys

from simulation.errors import Erring
from simulation.kinds import history_of
from simulation.models import ModelHistory
from simulation.mutations import LIKELY_SEEDS, MUTATIONS
from simulation.plans import PlanHistory
from simulation.undoing import UndoHistory


def can_show(history, file, right, promise):
    """Most histories lack what a mutation needs, and playing them would only take time."""
    if promise in ("Doubt", "Errors", "Result", "Session") or "error" in file or "erred" in right:
        return isinstance(history, Erring)
    if promise in ("P8", "Held", "Through"):
        return isinstance(history, ModelHistory)
    if promise == "Plans":
        return isinstance(history, PlanHistory)
    if promise == "Undo":
        return isinstance(history, UndoHistory)
    if promise == "Stale":
        return history.is_crowded
    return history.has_clock_steps or "clock" not in right


logging.getLogger("onceward").propagate = False
file, right, _, promise = MUTATIONS[sys.argv[1]]
seeds = itertools.chain([LIKELY_SEEDS.get(sys.argv[1], 0)], itertools.count())
histories = ((seed, history_of(seed)) for seed in seeds)
suited = (each for each in histories if can_show(each[1], file, right, promise))
for seed, history in itertools.islice(suited, 3000):
    try:
        history.play()
    except AssertionError as fault:
        if str(fault).startswith(promise):
            print(f"seed {seed}: {fault}")
            break
