"""Opens a link, finding out on the way which transport and era the server speaks."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from msgspec import structs

import onceward
from onceward.config import ServerSettings
from onceward.core.text import masked, seconds
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer, Notification
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, members, plain, string
from onceward.upstream.exchange import Exchange, NotSent, Outcome, Unavailable
from onceward.upstream.link import Link
from onceward.upstream.message_router import SubscriberSink
from onceward.upstream.stdio import Stdio
from onceward.upstream.transport import Transport

if TYPE_CHECKING:
    from onceward.upstream.rest.transport import ApiSource

OWN_INFO = {"name": "onceward", "version": onceward.__version__}
SILENCE = 2.0  # An old server may never answer `server/discover`.


class _Declined(Unavailable):
    """The server is there, but may want another era or transport."""


class Dialer:
    """Makes links to one server, and remembers what worked."""

    def __init__(self, settings: ServerSettings, max_message: int) -> None:
        self._settings, self._max_message = settings, max_message
        self._declined: set[str] = set()
        self.api: ApiSource | None = None  # All links to a REST API share its document.

    def configure(self, settings: ServerSettings) -> None:
        self._settings = settings

    def has_tool(self, name: str, definition: str | None) -> bool:
        """Whether a stored call can be made here. Only programs differ in their own tools."""
        return True

    async def dial(self, client: Client, subscribers: SubscriberSink) -> Link:
        """Connects and shakes hands, trying each era and transport that the server may speak.

        Only the link that worked stays open. The others are closed even on a timeout or a cancel,
        so no server process is left behind.
        """
        links: list[Link] = []
        limit = asyncio.timeout(self._settings.start_within)

        async def connect(transport: Transport) -> Link:
            if links and self._settings.command:  # Our probe has cost it a start, so it gets more.
                limit.reschedule(asyncio.get_running_loop().time() + self._settings.start_within)
            links.append(Link(self._settings, transport, client, subscribers))
            await transport.open(links[-1])
            return links[-1]

        working = None
        try:
            async with limit:
                working = await self._try_each_way(client, connect)
                return working
        except TimeoutError:
            wait = seconds(self._settings.start_within)
            last_words = links[-1].transport.last_words()
            raise TimeoutError(f"it did not answer the handshake in {wait}{last_words}") from None
        finally:
            for link in links:
                if link is not working:
                    await link.close(at_once=True)

    async def _try_each_way(
        self, client: Client, connect: Callable[[Transport], Awaitable[Link]]
    ) -> Link:
        link: Link | None = None
        faults: dict[str, _Declined] = {}
        for way in self._ways(client):
            try:
                if link is None or link.fault or way == "sse":
                    link = await connect(self.transport(way))
                await self._greet(link, way, client)
            except _Declined as fault:
                faults[way] = fault
            except Unavailable:
                if way != "sse" or not faults:
                    raise
            else:
                self._declined = (self._declined | faults.keys()) - {way}
                return link
        self._declined.clear()
        raise faults.get("old") or next(iter(faults.values()))

    def _ways(self, client: Client) -> list[str]:
        """The caller's own era comes first, unless it is known not to work."""
        is_adapted = self._settings.protocol == "packet" or self._settings.openapi
        revision = mcp.NEW if is_adapted else self._settings.revision
        ways = ["new", "old"] if client.is_new else ["old", "new"]
        if revision:
            ways = ["new" if revision >= mcp.NEW else "old"]
        if self._settings.transport == "sse":
            return ["sse"]
        if self._settings.url and "old" in ways and not self._settings.transport:
            ways.append("sse")
        return sorted(ways, key=self._declined.__contains__)

    def transport(self, way: str, bookmark: Fields | None = None) -> Transport:
        if not self._settings.is_remote:
            return Stdio(self._settings, self._max_message)
        # aiohttp takes longer to import than all the rest, and most servers are local.
        from onceward.upstream.packets import Packets
        from onceward.upstream.rest.transport import ApiSource, Rest
        from onceward.upstream.sse import Sse
        from onceward.upstream.streamable import Streamable

        if self._settings.openapi:
            self.api = self.api or ApiSource(self._settings, self._max_message)
            return Rest(self._settings, self._max_message, self.api)
        if self._settings.protocol == "packet":
            return Packets(self._settings, self._max_message)
        if way == "sse":
            return Sse(self._settings, self._max_message)
        return Streamable(self._settings, self._max_message, bookmark or {})

    async def rejoin(self, bookmark: Fields, client: Client, subscribers: SubscriberSink) -> Link:
        """A link into an HTTP session that another process began."""
        link = Link(self._settings, self.transport("old", bookmark), client, subscribers)
        link.revision = string(bookmark.get("revision")) or mcp.OLD
        link.ids = itertools.count(time.time_ns() // 1000)  # Ids may not repeat in a session.
        await link.transport.open(link)
        return link

    async def _greet(self, link: Link, way: str, client: Client) -> None:
        old = self._settings.revision or (mcp.OLD if client.is_new else client.revision)
        if way != "new":
            return await self._accept_old(link, await _initialize(link, old).ended)
        link.revision = mcp.NEW
        link.client = structs.replace(client, info=client.info or OWN_INFO)
        probe = link.send("server/discover", {})
        if not self._settings.revision and self._settings.command:
            await asyncio.wait([probe.ended], timeout=SILENCE)
            if probe.outcome is None:  # Old and silent, or just slow to start: ask both ways.
                outcome = await _initialize(link, old).ended
                if not isinstance(outcome, Answer):  # It may have exited at the probe.
                    raise _Declined(outcome.reason)
                if not _is_result(probe.outcome) or _is_result(outcome):
                    link.end(probe, NotSent("it is of the old era"))
                    return await self._accept_old(link, outcome)
        result = self._result(await probe.ended, "server/discover")
        if mcp.NEW not in (plain(result.get("supportedVersions")) or ()):
            raise _Declined(f"it does not support revision {mcp.NEW}")
        link.revision, link.greeting = mcp.NEW, mcp.read_greeting(result, mcp.NEW)
        return None

    async def _accept_old(self, link: Link, outcome: Outcome) -> None:
        result = self._result(outcome, "initialize")
        revision = string(result.get("protocolVersion"))
        if revision is None or revision >= mcp.NEW:
            raise _Declined(f"it answered initialize with the revision {revision!r}")
        link.revision, link.greeting = revision, mcp.read_greeting(result, revision)
        await link.transport.confirm(Notification("notifications/initialized", {}))

    def _result(self, outcome: Outcome, method: str) -> Fields:
        if isinstance(outcome, Answer):
            if outcome.is_error:
                said = masked(outcome.error_message, self._settings.secrets)
                raise _Declined(f"it refused {method}: {said}")
            return outcome.body
        if self._settings.is_remote:
            shows_era = not isinstance(outcome, NotSent) and 200 <= (outcome.status or 0) < 500
        else:  # Some old servers exit at any first message but `initialize`.
            shows_era = method != "initialize"
        raise (_Declined if shows_era else Unavailable)(outcome.reason)


def _initialize(link: Link, revision: str) -> Exchange:
    client = link.client
    capabilities = dict(client.capabilities)
    if client.takes_tasks:  # That extension belongs to the new era.
        extensions = members(capabilities.pop("extensions"))
        del extensions[mcp.TASKS]
        capabilities |= {"extensions": extensions} if extensions else {}
    link.revision = revision
    hello = {"protocolVersion": revision, "capabilities": capabilities}
    return link.send("initialize", {**client.rest, **hello, "clientInfo": client.info or OWN_INFO})


def _is_result(outcome: Outcome | None) -> bool:
    return isinstance(outcome, Answer) and not outcome.is_error
