"""Remembers which process took each model's writes, to tell it once if that process is replaced.

This is kept in memory, since the processes end with their node.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable

from msgspec import Struct

from onceward.core.hold_wording import RESTARTED
from onceward.core.operation import Operation
from onceward.engine.call import Call, Outcome

REMEMBERED = 4096  # Pairs of a caller and a server.


class _Known(Struct):
    process: str | None = None  # The one that the caller counts on.
    told_at: float = -math.inf


class Restarts:
    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, _Known] = OrderedDict()

    def answered(self, call: Call, operation: Operation) -> None:
        """A resend that a new process answers does not tell the caller that the first is gone."""
        if call.backend.settings.command is None or not operation.is_write:
            return
        known = self._known.setdefault(key := _key(call), _Known())
        known.process = known.process or operation.processes.rpartition(" ")[2]
        self._known.move_to_end(key)
        if len(self._known) > REMEMBERED:
            self._known.popitem(last=False)

    def is_untold(self, call: Call, process: str, arrived_at: float) -> bool:
        """A call that arrived before the news went out was written without it."""
        known = self._known.get(_key(call))
        if known is None:
            return False
        return known.process not in (None, process) or arrived_at < known.told_at

    def heard(self, call: Call, outcome: Outcome, now: float) -> None:
        """For each answer of Onceward's own. A hold for another cause may end with the news."""
        is_news = outcome.detail.endswith(RESTARTED) and not outcome.replayed
        if is_news and (known := self._known.get(_key(call))) and known.process:
            known.process, known.told_at = None, now


def _key(call: Call) -> Hashable:
    origin, settings = call.origin, call.backend.settings
    own_process = origin.session if settings.isolate == "session" else None
    return settings.name, origin.principal, own_process, call.listener
