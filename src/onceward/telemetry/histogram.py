"""Counts durations, cheaply enough for the path of a call."""

from bisect import bisect_left


class Histogram:
    """`counts[n]` are those above `bounds[n - 1]`, up to `bounds[n]`. The last has the rest."""

    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, duration: float) -> None:
        self.counts[bisect_left(self.bounds, duration)] += 1
        if duration > 0:  # A clock can be set back, but a total must never fall.
            self.total += duration
