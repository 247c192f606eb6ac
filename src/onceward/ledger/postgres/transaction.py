"""Runs the ledger's plain functions against a database that is a round trip away.

A function runs in a greenlet, which stands aside while rows are on their way. Two things keep the
trips few. A statement that gives no rows waits for the next one that does. And the lookups that a
batch is expected to make are all fetched as it begins.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from greenlet import greenlet
from psycopg.pq.abc import PGresult

from onceward.ledger.database import Connection, LedgerError, Lookup, Narrow, Row, T
from onceward.ledger.postgres import dialect, lease
from onceward.ledger.postgres.backlog import Backlog
from onceward.ledger.postgres.wire import (
    IS_READ_ONLY,
    Rejected,
    Statement,
    Wire,
    rows_of,
    statement,
)
from onceward.protocol.rawjson import encode

MAX_HELD_BACK = 2000  # Statements, so that a long change does not fall silent for long.

# Asked in every transaction, since behind a pooler each may go to another server.
ABOUT_SERVER = f"{IS_READ_ONLY}, current_setting('synchronous_standby_names') != ''"
# What a change found may be a commit that the standby lacks. A commit waits for the standby to
# have all before it, but only if it wrote something itself.
_WRITE_SOMETHING = statement(
    "UPDATE format SET version = version WHERE txid_current_if_assigned() IS NULL"
)


@functools.lru_cache(1000)
def _table_read(sql: str) -> str:
    return str(re.findall(r"\bFROM (\w+)", sql)[0])


@functools.lru_cache(1000)
def _table_written(sql: str) -> str | None:
    found = re.search(r"\b(?:UPDATE|INSERT INTO|DELETE FROM)\s+(\w+)", sql, re.IGNORECASE)
    return found[1] if found else None


_for_each = functools.lru_cache(100)(dialect.for_each)


class Foresight:
    """The rows of lookups, for as long as no write can have changed them."""

    def __init__(self) -> None:
        self.rows: dict[Lookup, Sequence[Row]] = {}
        self._by_subject: dict[str, dict[Any, list[Lookup]]] = {}  # For each table.

    def keep(self, lookup: Lookup, rows: Sequence[Row]) -> None:
        sql, parameters = lookup
        self.rows[lookup] = rows
        by_subject = self._by_subject.setdefault(_table_read(sql), {})
        for subject in (parameters[-1], *(row[0] for row in rows)):
            by_subject.setdefault(subject, []).append(lookup)

    def forget(self, sql: str, parameters: Sequence[Any]) -> None:
        if by_subject := self._by_subject.get(_table_written(sql) or ""):
            is_narrow = isinstance(sql, Narrow)
            for subject in by_subject.keys() & parameters if is_narrow else list(by_subject):
                for lookup in by_subject.pop(subject):
                    self.rows.pop(lookup, None)


class Transaction:
    def __init__(self, wire: Wire, opening: Iterable[Statement]) -> None:
        """`opening` is a BEGIN, then a query that starts with ABOUT_SERVER, then any others."""
        self.was_evicted = False
        self.has_standby: bool | None = None  # A synchronous one. Known after the first trip.
        self.is_careful = False  # Sends each statement by itself, to see which one is at fault.
        self._wire, self._backlog = wire, Backlog()
        for each in opening:
            self._backlog.add(each)
        self._foresight = Foresight()
        self._live: set[str] | None = None

    async def begin(self, lookups: Iterable[Lookup]) -> list[Row]:
        """Gives the rows of the opening's last statement."""
        wanted: dict[str, list[tuple[str, ...]]] = defaultdict(list)
        for sql, parameters in dict.fromkeys(lookups):
            wanted[sql].append(parameters)
        opened = self._backlog.size
        for sql, each in wanted.items():
            texts = [list(map(dialect.escape, parameters)) for parameters in each]
            self._backlog.add(statement(_for_each(sql), encode(texts).decode()))
        results = await self._flush()
        for (sql, each), result in zip(wanted.items(), results[opened:], strict=True):
            found: list[list[Row]] = [[] for _ in each]
            for row in rows_of(result):
                found[row[0]].append(row[1:])
            for parameters, rows in zip(each, found, strict=True):
                self._foresight.keep((sql, parameters), rows)
        return rows_of(results[opened - 1])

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

    async def commit(self) -> None:
        if self.has_standby:
            self._backlog.add(_WRITE_SOMETHING)
        self._backlog.add(statement("COMMIT"))
        await self._flush()

    async def _flush(self) -> list[PGresult]:
        results = await self._wire.exchange(self._backlog.take())
        if self.has_standby is None:
            self.has_standby = results[1].get_value(0, 1) == b"t"
            if results[1].get_value(0, 0) == b"t":
                await self._wire.leave_read_only_server()
        return results

    def _last_result(self) -> PGresult:
        loop = greenlet.getcurrent().parent
        assert loop is not None
        result: PGresult = loop.switch()
        return result

    def run(self, sql: str, *parameters: Any) -> None:
        self._backlog.add(statement(sql, *parameters))
        self._foresight.forget(sql, parameters)
        if self.is_careful or self._backlog.size >= MAX_HELD_BACK:
            self._last_result()

    def rows(self, sql: str, *parameters: Any) -> Sequence[Row]:
        if (foreseen := self._foresight.rows.get((sql, parameters))) is not None:
            return foreseen
        self._backlog.add(statement(sql, *parameters))
        self._foresight.forget(sql, parameters)
        return rows_of(self._last_result())

    def expect(self, lookup: Lookup, rows: Sequence[Row]) -> None:
        self._foresight.keep(lookup, rows)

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
