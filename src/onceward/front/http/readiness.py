"""`/readyz`: whether a load balancer should send calls here."""

import asyncio
import logging
import time

from onceward.front.http.exchange import HttpExchange
from onceward.ledger import Ledger, LedgerError
from onceward.protocol.rawjson import encode

log = logging.getLogger(__name__)

PROBE_TIMEOUT = 3.0  # Longer than a frozen replica can keep the write lock from the others.
FRESH_FOR = 1.0  # Anyone may ask, so asking more often must cost the ledger nothing.


class Readiness:
    def __init__(self, ledger: Ledger) -> None:
        self.is_stopping = False
        self._ledger = ledger
        self._trial: asyncio.Task[bool] | None = None
        self._fresh_until = 0.0
        self._fault: str | None = None

    async def answer(self, exchange: HttpExchange) -> None:
        status = await self._status()
        exchange.response_headers.append((b"cache-control", b"no-store"))
        await exchange.reply(200 if status == "ready" else 503, encode({"status": status}))

    async def _status(self) -> str:
        has_ledger = self.is_stopping or await self._has_ledger()
        if self.is_stopping:
            return "stopping"
        return "ready" if has_ledger else "ledger unavailable"

    def _has_ledger(self) -> asyncio.Future[bool]:
        if self._trial is None or (self._trial.done() and time.monotonic() > self._fresh_until):
            self._trial = asyncio.create_task(self._try_ledger())
        return asyncio.shield(self._trial)

    async def _try_ledger(self) -> bool:
        """Stores a signal that nobody awaits. A read would pass on a full disk, or a standby."""
        fault = None
        try:
            await asyncio.wait_for(
                self._ledger.commit(lambda tx: tx.signal("ready")), PROBE_TIMEOUT
            )
        except LedgerError as error:
            fault = str(error)
        except TimeoutError:
            fault = f"The ledger stored nothing within {PROBE_TIMEOUT:g} s"
        if fault and not self._fault:  # The cause names hosts and paths, so only the log has it.
            log.warning("Not ready. %s", fault)
        elif self._fault and not fault:
            log.info("Ready again")
        self._fault, self._fresh_until = fault, time.monotonic() + FRESH_FOR
        return fault is None
