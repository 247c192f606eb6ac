"""A whole ledger in a PostgreSQL database."""

import contextlib
from collections.abc import Iterator
from typing import Any

import psycopg

from onceward.ledger import schema
from onceward.ledger.admin.access import Access
from onceward.ledger.admin.tables import Table, latest_format
from onceward.ledger.database import LedgerError, NoLedger, Row
from onceward.ledger.postgres import dialect, migration
from onceward.ledger.postgres.address import Address

# A limit that suits a gateway's short transactions may be set for its role.
_SETTINGS = """SET LOCAL search_path = onceward; SET LOCAL extra_float_digits = 3;
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0"""
_COUNTERS = """SELECT table_name, column_name,
        pg_get_serial_sequence(quote_ident(table_name), column_name)
    FROM information_schema.columns WHERE table_schema = 'onceward' AND is_identity = 'YES'"""


def _escaped(row: Row) -> list[Any]:
    return [dialect.escape(value) if isinstance(value, str) else value for value in row]


class _Database(Access):
    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self._connection = connection
        self.streams = contextlib.ExitStack()  # One that is left open would block the rollback.

    def stream(self, sql: str, *parameters: Any) -> Iterator[Row]:
        self.streams.close()
        rows = self._connection.cursor().stream(dialect.statement(sql), _escaped(parameters))
        for row in self.streams.enter_context(contextlib.closing(rows)):  # type: ignore[type-var]
            yield tuple([dialect.unescape(v) if type(v) is str else v for v in row])

    def run(self, sql: str, *parameters: Any) -> None:
        self._connection.execute(dialect.statement(sql), _escaped(parameters) or None)

    def table_names(self) -> list[str]:
        sql = "SELECT tablename FROM pg_tables WHERE schemaname = 'onceward'"
        return [name for (name,) in self.stream(sql)]

    def migrate(self, version: int) -> None:
        for script in schema.migrations("postgres")[self.format : version]:
            self.run(dialect.migration(script))
        self.run("UPDATE format SET version = ?1", version)
        self.format = version

    def load(self, table: Table, rows: Iterator[Row]) -> None:
        sql = f"COPY {table.name} ({', '.join(table.names)}) FROM STDIN"
        with self._connection.cursor().copy(sql.encode()) as copy:
            for row in rows:
                copy.write_row(_escaped(row))
        for name, column, counter in self.rows(f"{_COUNTERS} AND table_name = ?1", table.name):
            self.run(f"SELECT setval('{counter}', max({column})) FROM {name}")
        self.run(f"ANALYZE {table.name}")

    def parts(self) -> set[str]:
        sql = """SELECT relname::text FROM pg_index JOIN pg_class ON oid = indexrelid
                 WHERE relnamespace = 'onceward'::regnamespace AND indisvalid UNION
                 SELECT viewname::text FROM pg_views WHERE schemaname = 'onceward' UNION
                 SELECT table_name || '.' || column_name FROM information_schema.columns
                 WHERE table_schema = 'onceward'"""
        return {name for (name,) in self.stream(sql)}

    def damage(self) -> Iterator[str]:
        for table, column, counter in self.rows(_COUNTERS):
            last = f"(SELECT last_value - (NOT is_called)::int FROM {counter})"
            if self.count(f"{table} WHERE {column} > {last}"):
                yield f"the sequence {counter} is behind its table"
        for (table,) in self.rows(
            """SELECT relname FROM pg_class WHERE relkind = 'r' AND relpersistence != 'p'
               AND relnamespace = 'onceward'::regnamespace"""
        ):
            yield f"the table {table} is unlogged, so a crash empties it"

    def exposed_files(self) -> list[str]:
        return []


@contextlib.contextmanager
def _transaction(address: Address, mode: str) -> Iterator[_Database]:
    parameters: dict[str, Any] = address.parameters
    try:
        with psycopg.connect(
            **parameters, prepare_threshold=None, cursor_factory=psycopg.RawCursor
        ) as connection:
            database = _Database(connection)
            database.run(f"SET TRANSACTION ISOLATION LEVEL {mode}; {_SETTINGS}")
            with database.streams:
                yield database
    except psycopg.Error as fault:
        raise LedgerError(address.explain(fault)) from None


@contextlib.contextmanager
def snapshot(url: str) -> Iterator[Access]:
    address = Address(url)
    with _transaction(address, "REPEATABLE READ READ ONLY") as database:
        if "format" not in database.table_names():
            raise NoLedger(address)
        ((database.format,),) = database.rows("SELECT version FROM format")
        schema.refuse_newer(address, database.format, latest_format())
        yield database


@contextlib.contextmanager
def creation(url: str) -> Iterator[Access]:
    address = Address(url)
    with _transaction(address, "READ COMMITTED") as database:
        migration.refuse_encoding(address, database.rows("SHOW server_encoding")[0][0])
        database.run(f"SELECT pg_advisory_xact_lock({migration.WRITE_LOCK})")
        if database.table_names():
            raise LedgerError(
                f"{address} has a ledger already, which is never overwritten. "
                "Give another database, or drop the schema onceward if nothing in it matters"
            )
        if not database.count("pg_namespace WHERE nspname = 'onceward'"):
            database.run("CREATE SCHEMA onceward")
        yield database
