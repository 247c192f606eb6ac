"""The ledger's format: the migrations that both databases share, and each one's additions."""

from pathlib import Path

from onceward.ledger.database import LedgerError

MIGRATIONS = Path(__file__).parent / "migrations"


def migrations(dialect: str) -> list[str]:
    """Each raises the format's version by one. The dialect "shared" has no additions."""
    return [
        "\n".join(
            path.read_text()
            for path in (shared, MIGRATIONS / dialect / shared.name)
            if path.exists()
        )
        for shared in sorted(MIGRATIONS.glob("*.sql"))
    ]


def refuse_newer(ledger: object, version: int, latest: int) -> None:
    if version > latest:
        raise LedgerError(
            f"The ledger {ledger} has format {version}, from a newer Onceward. "
            f"This one reads up to format {latest}: upgrade it"
        )
