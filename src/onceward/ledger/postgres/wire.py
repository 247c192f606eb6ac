"""One connection, on the event loop. Any number of statements share one round trip."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from onceward.concurrency import Bell
from onceward.ledger.database import Busy, LedgerError, Row
from onceward.ledger.postgres import dialect
from onceward.ledger.postgres.address import Address

Statement = tuple[str, list[bytes | None], Sequence[int]]  # SQL, values and their formats.

PATIENCE = 10.0  # For a database that has gone silent.
MAX_PREPARED = 300

_LOCK_NOT_AVAILABLE = "55P03"
_BAD_DATA = ("22", "23", "54")  # Classes of error: a value, a constraint or a limit.
_SYNC, _ERROR = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR


class Dropped(LedgerError):
    """The connection ended. Another may work."""


class Rejected(LedgerError):
    """The fault of one statement, not of the database."""


def statement(sql: str, *parameters: Any) -> Statement:
    return sql, dialect.encode(parameters), [type(each) is bytes for each in parameters]


def rows_of(result: PGresult) -> list[Row]:
    if not result.ntuples:
        return []
    get = result.get_value
    decoders = [(column, dialect.decoder(result.ftype(column))) for column in range(result.nfields)]
    return [
        tuple([None if (v := get(row, column)) is None else read(v) for column, read in decoders])
        for row in range(result.ntuples)
    ]


class Wire:
    """psycopg connects. The rest is libpq's pipeline, at a fraction of the cost of a cursor."""

    def __init__(self, address: Address, connection: psycopg.AsyncConnection[Any]) -> None:
        self.connection, self._pg, self._address = connection, connection.pgconn, address
        # A pooler hands each transaction to any session, so nothing may be left in one.
        self.is_pooled = True
        self.on_notice: Callable[[str], None] = lambda _: None
        self._prepared: dict[str, bytes] = {}
        self._bell = Bell()

    @classmethod
    async def open(cls, address: Address) -> "Wire":
        parameters: dict[str, Any] = address.parameters
        try:
            connection = await psycopg.AsyncConnection.connect(
                **parameters, autocommit=True, prepare_threshold=None
            )
        except (psycopg.Error, OSError, UnicodeError) as fault:
            raise LedgerError(address.explain(fault)) from None
        wire = cls(address, connection)
        connection.pgconn.enter_pipeline_mode()
        ((backend,),) = await wire.query("SELECT pg_backend_pid()")
        wire.is_pooled = backend != connection.pgconn.backend_pid
        return wire

    @property
    def is_closed(self) -> bool:
        return self._pg.status != pq.ConnStatus.OK

    @property
    def is_in_transaction(self) -> bool:
        return not self.is_closed and self._pg.transaction_status != pq.TransactionStatus.IDLE

    def close(self) -> None:
        self._pg.finish()

    async def query(self, sql: str, *parameters: Any) -> list[Row]:
        return rows_of((await self.exchange([statement(sql, *parameters)]))[0])

    async def exchange(self, statements: Sequence[Statement]) -> list[PGresult]:
        """Raises the first error, after which no statement has run."""
        try:
            preparing = self._send(statements)
            results = await self._receive()
        except psycopg.Error as fault:
            self.close()
            raise Dropped(self._address.explain(fault)) from None
        except BaseException:
            self.close()  # Its answers would be taken for those of the next exchange.
            raise
        for index, result in enumerate(results):
            if result.status == _ERROR:
                for sql in (sql for place, sql in preparing.items() if place >= index):
                    del self._prepared[sql]
                raise self._explain(result)
        if preparing:
            return [result for index, result in enumerate(results) if index not in preparing]
        return results

    def _send(self, statements: Sequence[Statement]) -> dict[int, str]:
        """Gives the statements that it prepared, by the place of that step among the results."""
        pg, prepared = self._pg, self._prepared
        preparing: dict[int, str] = {}
        for index, (sql, values, formats) in enumerate(statements):
            if (name := prepared.get(sql)) is None:
                if self.is_pooled or len(prepared) >= MAX_PREPARED:
                    pg.send_query_params(dialect.statement(sql), values, None, formats)
                    continue
                name = prepared[sql] = b"s%d" % len(prepared)
                pg.send_prepare(name, dialect.statement(sql))
                preparing[index + len(preparing)] = sql
            pg.send_query_prepared(name, values, formats)
        pg.pipeline_sync()
        return preparing

    async def _receive(self) -> list[PGresult]:
        pg = self._pg
        results: list[PGresult] = []
        while True:
            if not await self._wait(PATIENCE, is_writing=bool(pg.flush())):
                raise LedgerError(self._address.explain(f"it was silent for {PATIENCE:g} s"))
            while not pg.is_busy():
                if (result := pg.get_result()) is None:
                    if self.is_closed:
                        raise psycopg.OperationalError(pg.get_error_message())
                elif result.status == _SYNC:
                    self._pass_on_notices()
                    return results
                else:
                    results.append(result)

    async def _wait(self, seconds: float, *, is_writing: bool = False) -> bool:
        loop, socket = asyncio.get_running_loop(), self._pg.socket
        loop.add_reader(socket, self._bell.ring)
        if is_writing:
            loop.add_writer(socket, self._bell.ring)
        try:
            is_ready = await self._bell.wait(seconds)
        finally:
            loop.remove_reader(socket)
            if is_writing:
                loop.remove_writer(socket)
        self._pg.consume_input()
        return is_ready or not self._pg.is_busy()

    async def listen(self, seconds: float) -> None:
        """Passes on notifications for this long."""
        loop = asyncio.get_running_loop()
        until = loop.time() + seconds
        try:
            while (remaining := until - loop.time()) > 0:
                await self._wait(remaining)
                self._pass_on_notices()
        except psycopg.Error as fault:
            self.close()
            raise Dropped(self._address.explain(fault)) from None

    def _pass_on_notices(self) -> None:
        while notice := self._pg.notifies():
            self.on_notice(notice.extra.decode(errors="replace"))

    def _explain(self, result: PGresult) -> LedgerError:
        state = (result.error_field(pq.DiagnosticField.SQLSTATE) or b"").decode()
        # The rest of an error may quote a row.
        cause = result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message
        if state == _LOCK_NOT_AVAILABLE:
            return Busy(f"Another process holds the write lock of the ledger {self._address}")
        kind = Rejected if state.startswith(_BAD_DATA) else LedgerError
        return kind(self._address.explain(cause.decode(errors="replace")))
