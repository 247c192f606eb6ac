"""Tests wait for things to happen, and fail if they never do."""

import time

PATIENCE = 15


def until(condition, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def let_pass(seconds):
    """Only for a rule that is itself about elapsed time, such as an expiry."""
    time.sleep(seconds)
