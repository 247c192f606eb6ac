"""The ledger: operations, their history, locks and streams, shared by every node."""

from pathlib import Path

from onceward.ledger.database import LedgerError
from onceward.ledger.ledger import Ledger
from onceward.ledger.sqlite import Sqlite
from onceward.world import World

__all__ = ["Ledger", "LedgerError", "open_ledger"]


async def open_ledger(location: str) -> Ledger:
    scheme, is_url, _ = location.partition("://")
    if is_url:  # The rest of a URL may hold a password.
        raise LedgerError(f"Cannot use a {scheme}:// ledger: give the path of an SQLite file")
    return Ledger(Sqlite(Path(location)), World())
