"""Opens the ledger for a command that needs no configuration."""

import contextlib
from collections.abc import AsyncIterator

from onceward import config
from onceward.cli.output import remark
from onceward.ledger import Ledger, LedgerError, nodes, open_ledger


@contextlib.asynccontextmanager
async def ledger_at(location: str | None) -> AsyncIterator[Ledger]:
    """The ledger, after any takeover that is due, so that no dead node's call looks alive."""
    async with contextlib.aclosing(await open_ledger(config.ledger_location(location))) as ledger:
        try:
            await nodes.reap(ledger)
        except LedgerError as fault:  # A ledger that cannot be written may still be read.
            remark(f"{fault}. A dead node's calls may still be shown as running")
        yield ledger
