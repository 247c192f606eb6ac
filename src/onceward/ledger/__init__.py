"""The ledger: operations, their history, locks and streams, shared by every node."""

from pathlib import Path

from onceward.ledger.database import LedgerError
from onceward.ledger.ledger import Ledger
from onceward.ledger.sqlite import Sqlite
from onceward.world import World

__all__ = ["Ledger", "LedgerError", "open_ledger"]


async def open_ledger(location: str) -> Ledger:
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return Ledger(Sqlite(Path(location)), World())
    if scheme not in ("postgresql", "postgres"):  # The rest of a URL may hold a password.
        raise LedgerError(f"Cannot use a {scheme}:// ledger: give a path, or a postgresql:// URL")
    try:
        from onceward.ledger.postgres import Postgres
    except ImportError:
        raise LedgerError(
            "A PostgreSQL ledger needs the postgres extra: pip install 'onceward[postgres]'"
        ) from None
    return Ledger(await Postgres.open(location), World())
