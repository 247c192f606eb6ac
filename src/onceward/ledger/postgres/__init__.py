"""The ledger in a PostgreSQL database, shared by replicas on any number of machines."""

from onceward.ledger.postgres.database import Postgres

__all__ = ["Postgres"]
