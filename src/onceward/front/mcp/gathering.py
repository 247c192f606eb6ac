"""Asks several servers for one list, and goes without those that are late or down."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from onceward.concurrency import Background
from onceward.core.text import masked, one_line
from onceward.engine import Backend
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.rawjson import Fields, plain, string
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import Unavailable

T = TypeVar("T")
Pages = dict[str | None, Fields]

log = logging.getLogger(__name__)

LIST_WITHIN = 4.0


async def gather(
    method: str,
    connections: Mapping[Backend, Connection],
    read: Callable[[Connection], Awaitable[Pages]],
    tasks: Background,
) -> dict[Backend, Pages]:
    """Fails only if no server answers."""
    asked = {backend: tasks.start(quietly(read(each))) for backend, each in connections.items()}
    if hopeful := [task for backend, task in asked.items() if not connections[backend].is_missed]:
        await asyncio.wait(hopeful, timeout=LIST_WITHIN)
    while True:
        results = {backend: task.result() for backend, task in asked.items() if task.done()}
        pages = {backend: got for backend, got in results.items() if isinstance(got, dict)}
        if pages or len(results) == len(asked):
            break
        late = [task for task in asked.values() if not task.done()]
        await asyncio.wait(late, return_when=asyncio.FIRST_COMPLETED)
    faults = [result for result in results.values() if isinstance(result, Exception)]
    if faults and not pages:
        raise faults[0] if len(faults) == 1 else Unavailable(". ".join(map(str, faults)))
    for backend in asked.keys() - pages.keys():
        _leave_out(method, connections[backend], asked[backend])
    return pages


def _leave_out(method: str, connection: Connection, asking: asyncio.Task[Any]) -> None:
    """Clients hear that the list has changed once the server does answer."""

    def announce(_: object) -> None:
        if not asking.cancelled() and isinstance(asking.result(), dict):
            connection.subscribers.notify(f"notifications/{mcp.LISTS[method][1]}/list_changed", {})

    cause = asking.result() if asking.done() else "it has not answered yet"
    said = one_line(masked(str(cause), connection.settings.secrets))
    log.warning("%s goes without server %s: %s", method, connection.settings.name, said)
    if connection.link is None:
        connection.is_missed = True
    elif not asking.done():
        asking.add_done_callback(announce)


def caching(parts: list[Fields]) -> Fields:
    """A merged list may be kept only as long, and shared only as widely, as every part."""
    lives = [plain(page.get("ttlMs")) for page in parts]
    is_public = all(string(page.get("cacheScope")) == "public" for page in parts)
    life = min(life if type(life) is int else 0 for life in lives)
    return {"ttlMs": life, "cacheScope": "public" if is_public else "private"}


async def quietly(work: Awaitable[T]) -> T | Exception:
    try:
        return await work
    except (Unavailable, RpcError) as fault:
        return fault
