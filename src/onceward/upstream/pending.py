"""The requests that a server has yet to answer, and which of them a message may belong to."""

import asyncio
import itertools

from onceward.upstream.exchange import Exchange

LISTEN = "subscriptions/listen"
MAX_CANCELLED = 1000  # Cancelled requests that are kept for a late answer.
STILL_ACTIVE = 10.0  # How long a cancelled request may still be the source of a server's question.


class Pending:
    def __init__(self) -> None:
        self.open: dict[object, Exchange] = {}
        self.cancelled: dict[object, Exchange] = {}
        self.by_token: dict[int, Exchange] = {}
        self._now = asyncio.get_running_loop().time

    @property
    def is_idle(self) -> bool:
        return all(exchange.method == LISTEN for exchange in self.open.values())

    def cancel(self, exchange: Exchange) -> bool:
        """False if it was not open."""
        if self.open.pop(exchange.id, None) is None:
            return False
        exchange.cancelled_at = self._now()
        self.cancelled[exchange.id] = exchange
        return True

    def one_too_many(self) -> Exchange | None:
        is_full = len(self.cancelled) > MAX_CANCELLED
        return next(iter(self.cancelled.values())) if is_full else None

    def remove(self, exchange: Exchange) -> None:
        if self.open.pop(exchange.id, None) is None:
            self.cancelled.pop(exchange.id, None)
        if exchange.progress_token is not None:
            self.by_token.pop(exchange.progress_token, None)

    def of_clients(self) -> list[Exchange]:
        """Those that could be behind a message that names no parent."""
        since = self._now() - STILL_ACTIVE
        recent = (e for e in self.cancelled.values() if (e.cancelled_at or 0) > since)
        exchanges = itertools.chain(recent, self.open.values())
        return [e for e in exchanges if e.listener and e.method != LISTEN]

    def guess_parent(self) -> Exchange | None:
        """The latest open request, but only if no other client could be the one meant."""
        exchanges = self.of_clients()
        clients = {e.listener.origin.session or e.listener for e in exchanges if e.listener}
        return exchanges[-1] if len(clients) == 1 and exchanges[-1].cancelled_at is None else None
