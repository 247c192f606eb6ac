"""The ledger: operations, their history, locks and streams, shared by every node.

ledger.py groups changes into commits, and operations/batch.py runs them. A change or a query is a
plain function of a transaction, whose SQL both databases understand.
"""

from pathlib import Path

from onceward import system
from onceward.core.text import needs_extra
from onceward.ledger.database import LedgerError
from onceward.ledger.ledger import Ledger
from onceward.ledger.sqlite import Sqlite
from onceward.world import World

__all__ = ["Ledger", "LedgerError", "is_on_postgres", "open_ledger"]


async def open_ledger(location: str, *, may_create: bool = True) -> Ledger:
    if not is_on_postgres(location):
        return Ledger(Sqlite(Path(location), may_create=may_create), World())
    from onceward.ledger.postgres import Postgres

    return Ledger(await Postgres.open(location, may_create=may_create), World())


def is_on_postgres(location: str) -> bool:
    """False for a path. Raises for a URL that cannot be used."""
    scheme, is_url, _ = location.partition("://")
    if not is_url:
        return False
    if scheme not in ("postgresql", "postgres"):  # The rest of a URL may hold a password.
        raise LedgerError(f"Cannot use a {scheme}:// ledger: give a path, or a postgresql:// URL")
    if system.IS_WINDOWS:  # Its driver needs an event loop that cannot read a server's pipes.
        raise LedgerError(
            "A PostgreSQL ledger does not work on Windows: give a path, or run Onceward in WSL"
        )
    try:
        import onceward.ledger.postgres  # noqa: F401
    except ImportError:
        raise LedgerError(needs_extra("A PostgreSQL ledger", "postgres")) from None
    return True
