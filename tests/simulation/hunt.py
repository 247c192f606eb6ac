"""Prints the first seed, from the one given, whose history breaks a promise such as P1."""

import logging
import sys

from simulation.kinds import history_of

logging.getLogger("onceward").propagate = False
promise, first = sys.argv[1], int(sys.argv[2])
for seed in range(first, first + 3000):
    try:
        history_of(seed).play()
    except AssertionError as fault:
        if str(fault).startswith(promise):
            print(f"seed {seed}: {fault}")
            break
