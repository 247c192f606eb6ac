"""Makes a database ready to be a ledger, however many replicas try at once."""

import asyncio
import logging
import secrets
import time
from typing import Any

import psycopg

from onceward.ledger import schema
from onceward.ledger.database import LedgerError, NoLedger
from onceward.ledger.postgres import dialect
from onceward.ledger.postgres.address import Address
from onceward.ledger.postgres.session import Session

log = logging.getLogger(__name__)

WRITE_LOCK = 0x4F4E4345  # "ONCE"
MIGRATION_TIMEOUT = 60.0  # For the locks that a migration needs.

AsyncConnection = psycopg.AsyncConnection[Any]


async def prepare(address: Address, session: Session, may_create: bool) -> bytes:
    """Gives the ledger's secret."""
    connection, scripts = session.connection, schema.migrations("postgres")
    try:
        connection.pgconn.exit_pipeline_mode()  # A pipeline takes no scripts.
        await _check_settings(address, connection)
        version = await _version(address, connection, len(scripts))
        if not (version or may_create):
            raise NoLedger(address)
        if version < len(scripts):
            await _migrate_when_free(address, connection, scripts)
        secret = await _value(
            connection, "SELECT value FROM onceward.secrets WHERE name = 'digest'"
        )
        connection.pgconn.enter_pipeline_mode()
    except psycopg.Error as fault:
        raise LedgerError(address.explain(fault)) from None
    return bytes.fromhex(secret)


async def _value(connection: AsyncConnection, sql: str) -> Any:
    return (await (await connection.execute(sql)).fetchall())[0][0]


def refuse_encoding(address: Address, encoding: str) -> None:
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(address.explain(f"its encoding is {encoding}, and must be UTF8"))


async def _check_settings(address: Address, connection: AsyncConnection) -> None:
    refuse_encoding(address, await _value(connection, "SHOW server_encoding"))
    for setting in ("synchronous_commit", "fsync"):
        if await _value(connection, f"SHOW {setting}") == "off":
            log.warning(
                "The ledger %s has %s off. If it crashes, it can forget writes that were sent, "
                "and they can then run again",
                *(address, setting),
            )


async def _version(address: Address, connection: AsyncConnection, latest: int) -> int:
    sql = "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'onceward'"
    if not (tables := await _value(connection, sql)):
        return 0
    if "format" not in tables:
        raise LedgerError(f"The schema onceward of {address} holds some other program's tables")
    version: int = await _value(connection, "SELECT version FROM onceward.format")
    schema.refuse_newer(address, version, latest)
    return version


async def _migrate_when_free(
    address: Address, connection: AsyncConnection, scripts: list[str]
) -> None:
    """To alter a table it must wait for every reader, such as a backup, and meanwhile all running
    replicas wait behind it. So it waits only briefly, lets them go on, and tries again."""
    give_up_at = time.monotonic() + MIGRATION_TIMEOUT
    while True:
        try:
            async with connection.transaction():
                return await _migrate(address, connection, scripts)
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            if time.monotonic() > give_up_at:
                cause = (
                    "it must be migrated, but another session holds its tables, as a backup does"
                )
                raise LedgerError(address.explain(cause)) from None
            await asyncio.sleep(1)


async def _migrate(address: Address, connection: AsyncConnection, scripts: list[str]) -> None:
    await connection.execute(
        f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            SET LOCAL search_path = onceward;
            SET LOCAL statement_timeout = 0;
            SET LOCAL lock_timeout = '{MIGRATION_TIMEOUT:g}s';
            SET LOCAL idle_in_transaction_session_timeout = '10s';
            SELECT pg_advisory_xact_lock({WRITE_LOCK});
            SET LOCAL lock_timeout = '1500ms'"""  # Autovacuum gives way after one second.
    )
    version = await _version(address, connection, len(scripts))  # Another may have been quicker.
    # IF NOT EXISTS would need the right to create one, even where an administrator already has.
    if not await _value(connection, "SELECT count(*) FROM pg_namespace WHERE nspname = 'onceward'"):
        await connection.execute("CREATE SCHEMA onceward")
    for script in scripts[version:]:
        await connection.execute(dialect.migration(script))
    sql = "INSERT INTO secrets VALUES ('digest', %s) ON CONFLICT DO NOTHING"
    await connection.execute(sql, [secrets.token_hex()])
    await connection.execute("UPDATE format SET version = %s", [len(scripts)])
