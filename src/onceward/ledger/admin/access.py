"""What the jobs on a whole ledger need from a database."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from onceward.ledger.admin.tables import Table
from onceward.ledger.database import Row
from onceward.ledger.operations import batch


class Access(ABC):
    """One transaction. It is also a `Connection`, on which no node is alive."""

    batch_sql = batch.SQLITE
    format = 0

    @abstractmethod
    def stream(self, sql: str, *parameters: Any) -> Iterator[Row]:
        """Nothing else may be asked until its last row has been read."""

    @abstractmethod
    def run(self, sql: str, *parameters: Any) -> None: ...

    @abstractmethod
    def migrate(self, version: int) -> None:
        """Raises the format to this version."""

    @abstractmethod
    def load(self, table: Table, rows: Iterator[Row]) -> None: ...

    @abstractmethod
    def parts(self) -> set[str]:
        """The names of its indexes and views, and of its columns as `table.column`."""

    @abstractmethod
    def damage(self) -> Iterator[str]:
        """What the database itself finds wrong."""

    @abstractmethod
    def exposed_files(self) -> list[str]:
        """Those that others than their owner may use."""

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]:
        return list(self.stream(sql, *parameters))

    def count(self, source: str) -> int:
        return int(self.rows(f"SELECT count(*) FROM {source}")[0][0])

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        for row in rows:
            self.run(sql, *row)

    def was_evicted(self) -> bool:
        return False

    def is_alive(self, node: str) -> bool:
        return False

    is_present = is_alive

    def evict(self, node: str) -> bool:
        return True
