"""One connection, on the event loop. Any number of statements share one round trip."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGresult

from onceward.concurrency import Wakeup
from onceward.ledger.database import Busy, LedgerError, Row
from onceward.ledger.postgres import dialect
from onceward.ledger.postgres.address import Address

Statement = tuple[str, list[bytes | None], Sequence[int]]  # SQL, values and their formats.

SILENCE_TIMEOUT = 10.0  # For a database that has gone silent.
MAX_PREPARED = 300
IS_READ_ONLY = "(pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool)"

_LOCK_NOT_AVAILABLE = "55P03"
_BAD_DATA = ("22", "23", "54")  # Classes of error: a value, a constraint or a limit.
_SYNC, _ERROR = pq.ExecStatus.PIPELINE_SYNC, pq.ExecStatus.FATAL_ERROR


class Dropped(LedgerError):
    """The connection ended. Another may work."""


class Rejected(LedgerError):
    """The fault of one statement, not of the database."""


class Silent(LedgerError):
    """No answer came, so the connection was closed."""


class HeldUp(LedgerError):
    """Commits wait for a synchronous standby. The connection stays open, with its answer due."""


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


@contextlib.contextmanager
def _connecting(address: Address) -> Iterator[None]:
    try:
        yield
    except (psycopg.Error, OSError, UnicodeError) as fault:
        raise LedgerError(address.explain(fault)) from None


class Session:
    """psycopg connects. The rest is libpq's pipeline, at a fraction of the cost of a cursor."""

    def __init__(self, address: Address, connection: psycopg.AsyncConnection[Any]) -> None:
        self.connection, self._pg, self._address = connection, connection.pgconn, address
        # A pooler hands each transaction to any session, so nothing may be left in one.
        self.is_pooled = True
        self.on_notice: Callable[[str], None] = lambda _: None
        # For a connection that commits: asks the server, over another, why there is no answer.
        self.is_standby_away: Callable[[], Awaitable[bool]] | None = None
        self.on_unreplicated: Callable[[], None] = lambda: None
        self.is_held_up = False
        self._prepared: dict[str, bytes] = {}
        self._wakeup = Wakeup()
        # Of the exchange under way.
        self._preparing: dict[int, str] = {}
        self._results: list[PGresult] = []
        self._is_unreplicated = False
        connection.add_notice_handler(self._note_warning)

    @classmethod
    async def open(cls, address: Address) -> "Session":
        """To the first of the address's servers that will do."""
        cause = ""
        with _connecting(address):
            servers = await address.servers()
        for server in servers:
            try:
                session = await cls._open(address, server)
            except LedgerError as fault:
                cause = str(fault)
            else:
                address.last_good = server
                return session
        raise LedgerError(cause)

    @classmethod
    async def _open(cls, address: Address, server: dict[str, Any]) -> "Session":
        with _connecting(address):
            connection = await psycopg.AsyncConnection.connect(
                **server, autocommit=True, prepare_threshold=None
            )
        session = cls(address, connection)
        connection.pgconn.enter_pipeline_mode()
        try:
            ((backend, is_read_only),) = await session.query(
                f"SELECT pg_backend_pid(), {IS_READ_ONLY}"
            )
            session.is_pooled = backend != connection.pgconn.backend_pid
            if is_read_only:
                await session.leave_read_only_server()
        except BaseException:
            session.close()
            raise
        return session

    async def leave_read_only_server(self) -> None:
        """If the primary is needed, closes the connection and raises Dropped."""
        if not self._address.needs_primary:
            return
        if self.is_pooled:  # Otherwise the pooler would keep its own connection to this server.
            with contextlib.suppress(LedgerError):
                await self.query("SELECT pg_terminate_backend(pg_backend_pid())")
        self.close()
        raise Dropped(self._address.explain("its server is read-only, as a standby is"))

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
        if self.is_held_up:
            await self._exchange(None)
            if self.is_in_transaction:  # Whoever began it has given up, so it must not commit.
                self.close()
                raise Dropped(self._address.explain("a transaction was left unfinished"))
        return await self._exchange(statements)

    async def _exchange(self, statements: Sequence[Statement] | None) -> list[PGresult]:
        """Without statements, it goes on with the exchange that was held up."""
        try:
            if statements is not None:
                self._preparing, self._is_unreplicated = self._send(statements), False
            await self._receive()
        except HeldUp:
            # Closing would not end the server's wait, so each new connection would be one more.
            self.is_held_up = True
            raise
        except psycopg.Error as fault:
            self.close()
            raise Dropped(self._address.explain(fault)) from None
        except BaseException:
            self.close()  # Its answers would be taken for those of the next exchange.
            raise
        preparing, results = self._preparing, self._results
        self._results, self.is_held_up = [], False
        if self._is_unreplicated:
            self.close()
            raise LedgerError(self._address.explain("a commit has not reached its standby"))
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

    async def _receive(self) -> None:
        pg, results = self._pg, self._results
        while True:
            if not await self._wait(SILENCE_TIMEOUT / 2, is_writing=bool(pg.flush())):
                await self._wait_longer()
            while not pg.is_busy():
                if (result := pg.get_result()) is None:
                    if self.is_closed:
                        raise psycopg.OperationalError(pg.get_error_message())
                elif result.status == _SYNC:
                    self._pass_on_notices()
                    return
                else:
                    results.append(result)

    async def _wait_longer(self) -> None:
        """Waits out the rest of the timeout, unless the server says that a standby is away."""
        loop = asyncio.get_running_loop()
        until = loop.time() + SILENCE_TIMEOUT / 2
        is_away = False
        with contextlib.suppress(LedgerError, TimeoutError):
            async with asyncio.timeout_at(until):
                is_away = self.is_standby_away is not None and await self.is_standby_away()
        if is_away:
            raise HeldUp(self._address.explain("its commits wait for a synchronous standby"))
        if not await self._wait(until - loop.time(), is_writing=bool(self._pg.flush())):
            raise Silent(self._address.explain(f"it was silent for {SILENCE_TIMEOUT:g} s"))

    def _note_warning(self, warning: psycopg.errors.Diagnostic) -> None:
        """A commit whose wait is cancelled reports success. Only this warning says otherwise."""
        if warning.source_function == "SyncRepWaitForLSN":  # Its text may be in any language.
            self._is_unreplicated = True
            self.on_unreplicated()

    async def _wait(self, seconds: float, *, is_writing: bool = False) -> bool:
        loop, socket = asyncio.get_running_loop(), self._pg.socket
        loop.add_reader(socket, self._wakeup.wake)
        if is_writing:
            loop.add_writer(socket, self._wakeup.wake)
        try:
            is_ready = await self._wakeup.wait(seconds)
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
