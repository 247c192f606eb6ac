"""The clock, the dice and the process table. A simulation can pass in its own."""

import os
import time

from onceward import system


class World:
    # For times that people read. It can step either way, so no span is measured with it.
    now = staticmethod(time.time)
    # For spans within one process. It stands still while the machine sleeps.
    monotonic = staticmethod(time.monotonic)
    random_bytes = staticmethod(os.urandom)

    def has_ended(self, mark: str) -> bool:
        return system.has_ended(mark)

    def token(self, size: int = 16) -> str:
        """`size` unguessable bytes, in hexadecimal."""
        return self.random_bytes(size).hex()

    def jitter(self, delay: float) -> float:
        """Between half of `delay` and all of it."""
        return delay * (0.5 + int(self.token(1), 16) / 510)

    def uuid(self) -> str:
        """A version 7 UUID: it begins with the time, so an index of them grows at one end."""
        stamp, dice = f"{int(self.now() * 1000):012x}", self.random_bytes(10).hex()
        variant = "89ab"[int(dice[0], 16) % 4]
        return f"{stamp[:8]}-{stamp[8:]}-7{dice[1:4]}-{variant}{dice[4:7]}-{dice[7:19]}"
