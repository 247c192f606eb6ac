"""Looks for a proxy that buffers. Behind one, not even the start of an open stream arrives."""

import asyncio

from onceward.core.text import seconds
from onceward.doctor.findings import Finding, warning
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields
from onceward.upstream.link import Link
from onceward.upstream.pending import LISTEN
from onceward.upstream.server import HOUSEKEEPER
from onceward.upstream.streamable import Streamable

STREAM_TIMEOUT = 4.0
UNBUFFER = (
    "Turn buffering off in the proxy (nginx: `proxy_buffering off`), "
    "or have the server send `X-Accel-Buffering: no`"
)


class _Subscriber:
    origin = HOUSEKEEPER

    def __init__(self) -> None:
        self.has_heard = asyncio.Event()

    def notify(self, method: str, params: Fields) -> None:
        self.has_heard.set()

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A subscription takes no requests")


async def buffering(link: Link) -> Finding | None:
    if not isinstance(link.transport, Streamable):  # An HTTP+SSE handshake is proof enough.
        return None
    has_heard = link.transport.has_heard_get
    if link.revision >= mcp.NEW:
        subscriber = _Subscriber()
        has_heard = subscriber.has_heard
        exchange = link.send(LISTEN, {"notifications": {"toolsListChanged": True}}, subscriber)
        exchange.on_end = lambda _: has_heard.set()
    try:
        await asyncio.wait_for(has_heard.wait(), STREAM_TIMEOUT)
    except TimeoutError:
        cause = f"An open stream brought nothing in {seconds(STREAM_TIMEOUT)}"
        harm = "If a proxy buffers it, progress and questions come late or never"
        return warning("buffering", f"{cause}. {harm}", UNBUFFER)
    return None
