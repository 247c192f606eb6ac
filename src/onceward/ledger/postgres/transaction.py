"""Runs the ledger's plain functions against a database that is a round trip away.

A function runs in a greenlet, which pauses while its rows are on their way. A statement that gives
no rows is held back, and travels with the next query or with the commit.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from greenlet import greenlet
from psycopg.pq.abc import PGresult

from onceward.ledger.database import Connection, LedgerError, Row, T
from onceward.ledger.postgres import lease
from onceward.ledger.postgres.batch import POSTGRES
from onceward.ledger.postgres.session import (
    IS_READ_ONLY,
    Rejected,
    Session,
    Statement,
    rows_of,
    statement,
)

MAX_HELD_BACK = 2000  # Statements, so that a long change does not fall silent for long.

# Asked in every transaction, since behind a pooler each may go to another server.
ABOUT_SERVER = f"{IS_READ_ONLY}, current_setting('synchronous_standby_names') != ''"
# A change may have read a commit that the standby lacks. Its own commit waits until the standby has
# all earlier ones, but only if it wrote something.
_WRITE_SOMETHING = statement(
    "UPDATE format SET version = version WHERE txid_current_if_assigned() IS NULL"
)


class Transaction:
    batch_sql = POSTGRES

    def __init__(
        self,
        session: Session,
        opening: Iterable[Statement],
        on_begin: Callable[[Row], None] | None = None,
    ) -> None:
        """`opening` is a BEGIN, then a query that starts with ABOUT_SERVER, then any others.

        It travels with the first query. `on_begin` is then given the row of its last statement.
        """
        self.is_evicted = False
        self.is_careful = False  # Sends each statement by itself, to see which one is at fault.
        self._session, self._unsent = session, list(opening)
        self._opening_size, self._on_begin = len(self._unsent), on_begin
        self._has_begun = self._has_standby = False
        self._live: set[str] | None = None

    async def perform(self, work: Callable[[Connection], T]) -> T:
        worker = greenlet(work)
        outcome = worker.switch(self)
        while not worker.dead:
            try:
                results = await self._flush()
            except LedgerError as fault:
                is_its_own = self.is_careful and isinstance(fault, Rejected)
                outcome = worker.throw(ValueError(str(fault)) if is_its_own else fault)
            else:
                outcome = worker.switch(results[-1])
        result: T = outcome
        return result

    async def begin(self) -> None:
        """For work that asked nothing. The opening must not travel with the commit."""
        if not self._has_begun:
            await self._flush()

    async def commit(self) -> None:
        if self._has_standby:
            self._unsent.append(_WRITE_SOMETHING)
        self._unsent.append(statement("COMMIT"))
        await self._flush()

    async def _flush(self) -> list[PGresult]:
        statements, self._unsent = self._unsent, []
        results = await self._session.exchange(statements)
        if not self._has_begun:
            self._has_begun, self._has_standby = True, results[1].get_value(0, 1) == b"t"
            if results[1].get_value(0, 0) == b"t":
                await self._session.leave_read_only_server()
            if self._on_begin:
                self._on_begin(rows_of(results[self._opening_size - 1])[0])
        return results

    def _last_result(self) -> PGresult:
        loop = greenlet.getcurrent().parent
        assert loop is not None
        result: PGresult = loop.switch()
        return result

    def was_evicted(self) -> bool:
        if not self._has_begun:
            self._last_result()
        return self.is_evicted

    def hold_back(self, sql: str, *parameters: Any) -> None:
        self._unsent.append(statement(sql, *parameters))

    def run(self, sql: str, *parameters: Any) -> None:
        self._unsent.append(statement(sql, *parameters))
        if self.is_careful or len(self._unsent) >= MAX_HELD_BACK:
            self._last_result()

    def run_many(self, sql: str, rows: Sequence[Row]) -> None:
        self.run(sql, POSTGRES.as_json(rows))

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]:
        self._unsent.append(statement(sql, *parameters))
        return rows_of(self._last_result())

    def is_alive(self, node: str) -> bool:
        if self._live is None:
            self._live = {live for (live,) in self.rows("SELECT node FROM live_nodes")}
        return node in self._live

    def is_present(self, node: str) -> bool:
        return self.is_alive(node) and bool(
            self.rows(lease.IS_PRESENT, node, lease.number_of(node))
        )

    def evict(self, node: str) -> bool:
        """A renewal locks the same row, so either it counts or it finds the row gone."""
        self.rows("SELECT 1 FROM leases WHERE node = ?1 FOR UPDATE", node)
        self._live = None
        if self.is_alive(node):
            return False
        self.run("DELETE FROM leases WHERE node = ?1", node)
        return True
