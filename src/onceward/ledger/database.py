"""What the ledger needs from a database."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Row = tuple[Any, ...]


class LedgerError(Exception):
    """The ledger cannot be used just now. The text names the cause, on one line."""


class Busy(LedgerError):
    """Another process holds the write lock."""


class Connection(Protocol):
    """Runs SQL, whose parameters are written ?1, ?2 and so on."""

    def run(self, sql: str, *parameters: Any) -> None: ...

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]: ...


class Tx:
    """One transaction, as a query or a change sees it."""

    def __init__(
        self, connection: Connection, node: str, now: float, is_alive: Callable[[str], bool]
    ) -> None:
        self.run, self.rows = connection.run, connection.rows
        self.node, self.now, self.is_alive = node, now, is_alive
        self.topics: dict[str, None] = {}

    def row(self, sql: str, *parameters: Any) -> Row | None:
        rows = self.rows(sql, *parameters)
        return rows[0] if rows else None

    def column(self, sql: str, *parameters: Any) -> list[Any]:
        return [row[0] for row in self.rows(sql, *parameters)]

    def signal(self, topic: str) -> None:
        """Once this is committed, wakes whoever listens to `topic`, on any node."""
        self.topics[topic] = None


class Database(Protocol):
    secret: bytes  # Keys the digests, so that a digest alone does not give its text away.

    async def write(self, work: Callable[[Connection], T], *, sync: bool) -> T:
        """Runs `work` while no other node writes, and commits. Raises Busy rather than wait."""

    async def read(self, work: Callable[[Connection], T]) -> T:
        """Runs `work` on one snapshot."""

    async def size(self) -> int: ...

    def hold(self, node: str) -> None:
        """Shows other nodes that `node` lives, until it closes or dies."""

    def is_alive(self, node: str) -> bool: ...

    async def close(self) -> None: ...
