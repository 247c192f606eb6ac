"""SSE streams, kept whole so that they can be resumed."""

import itertools
import threading

NUMBERS = itertools.count(1)


class Stream:
    def __init__(self):
        self.number, self.events = next(NUMBERS), []
        self.ended, self.sent = False, 0
        self.changed = threading.Condition()

    def send(self, data):
        with self.changed:
            self.events.append(data)
            self.changed.notify_all()

    def end(self, data):
        with self.changed:
            self.send(data)
            self.ended = True

    def follow(self, position, wanted):
        """Yields (position, data) after `position`, until the end or until `wanted()` is false."""
        while wanted():
            with self.changed:
                if position == len(self.events):
                    if self.ended:
                        return
                    self.changed.wait(0.02)
                fresh = self.events[position:]
            for data in fresh:
                position += 1
                yield position, data
                self.sent = position
