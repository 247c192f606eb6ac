"""A durable `EventStore` for servers written with the official Python SDK."""

import asyncio
import contextlib
import hashlib
import inspect
import logging
import os
import re
import secrets
from collections.abc import Callable
from weakref import WeakKeyDictionary

from mcp.server import streamable_http as sdk
from mcp.server.streamable_http import StreamableHTTPServerTransport as Transport
from mcp.types import (
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCResponse,
    jsonrpc_message_adapter,
)

from onceward.concurrency import Wakeup
from onceward.ledger import Ledger, LedgerError, open_ledger
from onceward.ledger.database import Tx
from onceward.ledger.streams import streams
from onceward.ledger.streams.streams import Bounds, Kind
from onceward.protocol.mcp import PROGRESS

log = logging.getLogger(__name__)

_EVENT_ID = re.compile(r"([!-~]+)-([0-9]{1,18})")
_UNRESUMABLE = "unresumable"


class EventStore(sdk.EventStore):
    """Keeps each session's streams in the SQLite file at `path`, apart from other sessions'.

    A stream holds at most `max_events` events and `max_bytes` bytes, for `max_age` seconds.
    `new_id` names each stream, and an event's id is that name, a hyphen and a number.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        max_events: int = 1000,
        max_bytes: int = 8 * 2**20,
        max_age: float = 3600.0,
        new_id: Callable[[], str] = lambda: secrets.token_hex(16),
    ) -> None:
        if not (max_events > 0 and max_bytes > 0 and max_age > 0):
            raise ValueError("max_events, max_bytes and max_age must be above zero")
        self._path, self._max_age, self._new_id = os.fspath(path), max_age, new_id
        self._bounds = Bounds(max_events, max_bytes)
        self._opening = asyncio.Lock()
        self._opened: tuple[Ledger, asyncio.Task[None]] | None = None
        # Our name for each unanswered stream, by the SDK's. A request id may come again later.
        self._live: WeakKeyDictionary[Transport, dict[str, str]] = WeakKeyDictionary()

    async def store_event(self, stream_id: str, message: JSONRPCMessage | None) -> str:
        if (transport := _calling_transport()) is None:
            log.warning("An event was not stored, because its session cannot be told")
            return _UNRESUMABLE
        live = self._live.setdefault(transport, {})
        if message is None:  # The SDK primes a stream as its request arrives.
            live[stream_id] = await self._begin(transport)
            return f"{live[stream_id]}-0"
        name = live.get(stream_id)
        # A stream may have had no priming event, or have expired while it was silent.
        while name is None or not (number := await self._append(_key(transport, name), message)):
            name = live[stream_id] = await self._begin(transport)
        if _kind(message) is Kind.ANSWER and live.get(stream_id) == name:
            del live[stream_id]
        return f"{name}-{number}"

    async def replay_events_after(
        self, last_event_id: str, send_callback: sdk.EventCallback
    ) -> None:
        """Sends the rest of the stream, later events included, and returns when it has ended.

        Given a stream id, the SDK would send the later events itself. But it loses any that come
        while it takes over, the answer too.
        """
        transport, cursor = _calling_transport(), _EVENT_ID.fullmatch(last_event_id)
        if transport is None or cursor is None:
            return
        ledger, key = await self._ledger(), _key(transport, cursor[1])
        if await ledger.read(_is_recent, key, self._max_age):
            await self._follow(transport, cursor[1], int(cursor[2]), send_callback)

    async def aclose(self) -> None:
        """Closes the file. Nothing is lost if the process ends without this."""
        if self._opened:
            (ledger, expiry), self._opened = self._opened, None
            expiry.cancel()
            await ledger.aclose()

    async def _ledger(self) -> Ledger:
        """Opened on first use: a store is usually made before its event loop runs."""
        async with self._opening:
            if self._opened is None:
                ledger = await open_ledger(self._path)
                self._opened = ledger, asyncio.create_task(self._expire_for_ever(ledger))
            return self._opened[0]

    async def _begin(self, transport: Transport) -> str:
        ledger, name = await self._ledger(), self._new_id()
        if not _EVENT_ID.fullmatch(f"{name}-0"):
            raise ValueError(f"new_id must give visible ASCII characters, not {name!r}")
        if not await ledger.commit_with_retry(_create, _key(transport, name)):
            raise ValueError(f"new_id gave {name!r} twice in one session")
        return name

    async def _append(self, key: str, message: JSONRPCMessage) -> int:
        ledger, body = (
            await self._ledger(),
            message.model_dump_json(by_alias=True, exclude_unset=True),
        )
        events = [(_kind(message), body.encode())]
        # Raising would end the SDK's router, and with it every later answer in the session.
        return await ledger.commit_with_retry(streams.append, key, events, self._bounds)

    async def _follow(
        self, transport: Transport, name: str, sent: int, send: sdk.EventCallback
    ) -> None:
        ledger, key, changed = await self._ledger(), _key(transport, name), Wakeup()
        with ledger.signals.listening([key], changed.wake):
            while not transport.is_terminated:
                may_grow = name in self._live.get(transport, {}).values()
                stream, events = await ledger.read(streams.read, key, sent)
                if stream is None or not stream.lost <= sent <= stream.last:
                    return
                for number, body in events:
                    message = jsonrpc_message_adapter.validate_json(body, by_name=False)
                    await send(sdk.EventMessage(message, f"{name}-{number}"))
                    sent = number
                if not events:
                    if stream.finished or not may_grow:
                        return
                    await changed.wait(1.0)  # Nothing rings when the session ends.

    async def _expire_for_ever(self, ledger: Ledger) -> None:
        while True:
            before = ledger.world.now() - self._max_age
            with contextlib.suppress(LedgerError):
                while await ledger.commit(streams.expire, before, 0) is not None:
                    await asyncio.sleep(0.002)  # Other processes need the write lock too.
            await asyncio.sleep(min(60, self._max_age / 4))


def _calling_transport() -> Transport | None:
    """The transport of the session that called the store.

    The SDK passes no session and sets no context variable. But each session has one transport,
    and only that transport's own methods call the store, so it is the nearest one on the stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(caller := frame.f_locals.get("self"), Transport):
            return caller if caller.mcp_session_id else None
    return None


def _key(transport: Transport, name: str) -> str:
    """With the session in the key, another session's event id finds nothing."""
    return hashlib.sha256(f"{transport.mcp_session_id} {name}".encode()).hexdigest()


def _kind(message: JSONRPCMessage) -> Kind:
    # An error with no id goes on the session's own stream, and does not end it.
    if isinstance(message, JSONRPCResponse | JSONRPCError) and message.id is not None:
        return Kind.ANSWER
    is_progress = isinstance(message, JSONRPCNotification) and message.method == PROGRESS
    return Kind.PROGRESS if is_progress else Kind.MESSAGE


def _create(tx: Tx, key: str) -> bool:
    """No node owns the stream, so it expires even if this process dies before it ends."""
    sql = """INSERT INTO streams (id, session, updated_at) VALUES (?1, '', ?2)
             ON CONFLICT DO NOTHING RETURNING 1"""
    return bool(tx.rows(sql, key, tx.now))


def _is_recent(tx: Tx, key: str, max_age: float) -> bool:
    sql = "SELECT 1 FROM streams WHERE id = ?1 AND updated_at >= ?2"
    return bool(tx.rows(sql, key, tx.now - max_age))
