"""Admits one connection's calls in the order they were written, even while a server starts."""

import asyncio
from collections import OrderedDict
from collections.abc import Collection


class Ticket:
    def __init__(self, waiting: OrderedDict["Ticket", None], servers: Collection[str]) -> None:
        self._waiting, self._servers = waiting, servers
        self._passed: asyncio.Future[None] | None = None
        waiting[self] = None

    def ahead(self, server: str, takes_locks: bool) -> asyncio.Future[None] | None:
        """What must happen before this call is admitted, if anything.

        A call without locks need not wait for another server, which may never start.
        """
        for ticket in self._waiting if self in self._waiting else ():
            if ticket is self:
                break
            if takes_locks or server in ticket._servers:
                ticket._passed = ticket._passed or asyncio.get_running_loop().create_future()
                return ticket._passed
        return None

    def pass_through(self) -> None:
        if self._waiting.pop(self, False) is None and self._passed:
            self._passed.set_result(None)


class ArrivalOrder:
    def __init__(self) -> None:
        self._waiting: OrderedDict[Ticket, None] = OrderedDict()

    def ticket(self, servers: Collection[str]) -> Ticket:
        return Ticket(self._waiting, servers)
