"""Whoever measures or logs calls, whichever way they came in."""

from typing import Protocol

from onceward.engine.call import Call, Outcome
from onceward.engine.watch import Waiter


class Observer(Protocol):
    """It runs on the path of every call, so it must neither wait nor raise."""

    def begin(self, call: Call, waiter: Waiter) -> Call:
        """Gives the call that is to be made, which may have more in its `_meta`."""

    def end(self, call: Call, waiter: Waiter, outcome: Outcome | None) -> None:
        """Without an outcome, the caller left or the request was at fault."""
