"""The ledger in a SQLite file."""

from onceward.ledger.sqlite.database import Sqlite

__all__ = ["Sqlite"]
