"""Remembers the reads that a model got a receipt for, so that the same call goes on waiting.

The ledger does this for writes. For reads memory will do: one that is forgotten merely runs again.
"""

from collections import OrderedDict

from onceward.core.operation import Operation

REMEMBERED = 1024


class SlowReads:
    def __init__(self) -> None:
        self._reads: OrderedDict[str, tuple[str, Operation, float]] = OrderedDict()

    def remember(self, listener: str, read: Operation, until: float) -> None:
        self._reads[read.id] = listener, read, until
        if len(self._reads) > REMEMBERED:
            self._reads.popitem(last=False)

    def forget(self, operation_id: str) -> None:
        self._reads.pop(operation_id, None)

    def take(self, listener: str, call: Operation, now: float) -> Operation | None:
        """The read that a new call repeats.

        After a write there is none, since a read that began earlier may not show that write.
        """
        for owner, read, until in list(self._reads.values()):
            is_own = owner == listener and read.principal == call.principal
            if now > until or (is_own and call.is_write):
                self.forget(read.id)
            elif (
                is_own
                and call.key is None
                and read.digest == call.digest
                and read.fits(call.credentials)
            ):
                self.forget(read.id)
                return read
        return None
