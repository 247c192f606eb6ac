"""Prints the first seed whose history breaks the promise named, such as P1."""

import logging
import sys

from simulation.kinds import history_of

logging.getLogger("onceward").propagate = False
for seed in range(3000):
    try:
        history_of(seed).play()
    except AssertionError as fault:
        if str(fault).startswith(sys.argv[1]):
            print(f"seed {seed}: {fault}")
            break
