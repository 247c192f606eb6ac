"""Makes a database ready to be a ledger, however many replicas try at once."""

import logging
import secrets
from typing import Any

import psycopg

from onceward.ledger import schema
from onceward.ledger.database import LedgerError, NoLedger
from onceward.ledger.postgres import dialect
from onceward.ledger.postgres.address import Address
from onceward.ledger.postgres.wire import Wire

log = logging.getLogger(__name__)

WRITE_LOCK = 0x4F4E4345  # "ONCE"

Session = psycopg.AsyncConnection[Any]


async def prepare(address: Address, wire: Wire, may_create: bool) -> bytes:
    """Gives the ledger's secret."""
    session, scripts = wire.connection, schema.migrations("postgres")
    try:
        session.pgconn.exit_pipeline_mode()  # A pipeline takes no scripts.
        await _check_settings(address, session)
        version = await _version(address, session, len(scripts))
        if not (version or may_create):
            raise NoLedger(address)
        if version < len(scripts):
            async with session.transaction():
                await _migrate(address, session, scripts)
        secret = await _value(session, "SELECT value FROM onceward.secrets WHERE name = 'digest'")
        session.pgconn.enter_pipeline_mode()
    except psycopg.Error as fault:
        raise LedgerError(address.explain(fault)) from None
    return bytes.fromhex(secret)


async def _value(session: Session, sql: str) -> Any:
    return (await (await session.execute(sql)).fetchall())[0][0]


def refuse_encoding(address: Address, encoding: str) -> None:
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise LedgerError(address.explain(f"its encoding is {encoding}, and must be UTF8"))


async def _check_settings(address: Address, session: Session) -> None:
    refuse_encoding(address, await _value(session, "SHOW server_encoding"))
    for setting in ("synchronous_commit", "fsync"):
        if await _value(session, f"SHOW {setting}") == "off":
            log.warning(
                "The ledger %s has %s off. If it crashes, it can forget writes that were sent, "
                "and they can then run again",
                *(address, setting),
            )


async def _version(address: Address, session: Session, latest: int) -> int:
    sql = "SELECT array_agg(tablename::text) FROM pg_tables WHERE schemaname = 'onceward'"
    if not (tables := await _value(session, sql)):
        return 0
    if "format" not in tables:
        raise LedgerError(f"The schema onceward of {address} holds some other program's tables")
    version: int = await _value(session, "SELECT version FROM onceward.format")
    schema.refuse_newer(address, version, latest)
    return version


async def _migrate(address: Address, session: Session, scripts: list[str]) -> None:
    await session.execute(
        f"""SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            SET LOCAL search_path = onceward;
            SET LOCAL lock_timeout = '60s';
            SET LOCAL idle_in_transaction_session_timeout = '10s';
            SELECT pg_advisory_xact_lock({WRITE_LOCK})"""
    )
    version = await _version(address, session, len(scripts))  # Another may have been quicker.
    # IF NOT EXISTS would need the right to create one, even where an administrator already has.
    if not await _value(session, "SELECT count(*) FROM pg_namespace WHERE nspname = 'onceward'"):
        await session.execute("CREATE SCHEMA onceward")
    for script in scripts[version:]:
        await session.execute(dialect.migration(script))
    sql = "INSERT INTO secrets VALUES ('digest', %s) ON CONFLICT DO NOTHING"
    await session.execute(sql, [secrets.token_hex()])
    await session.execute("UPDATE format SET version = %s", [len(scripts)])
