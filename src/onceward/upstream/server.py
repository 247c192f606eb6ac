"""One configured server, and which of its connections each caller gets."""

import asyncio
from collections.abc import Callable, Hashable

from onceward.concurrency import Background
from onceward.config import ServerSettings
from onceward.core.callers import LOCAL_USER
from onceward.protocol import mcp
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import canonical
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import LOCAL, Listener, Origin
from onceward.upstream.handshake import OWN_INFO, Dialer

# For work that no client is waiting for.
HOUSEKEEPER = Origin(LOCAL_USER, Client(mcp.OLD, {}, OWN_INFO))
IDLE = 600.0  # An HTTP session or a principal's process that is unused for this long is ended.
LINGER = 5  # Tenths of a second. A call that is being recorded has chosen its link, unseen by it.


class Server:
    def __init__(
        self, settings: ServerSettings, dialer: Dialer, report: Callable[[str], None]
    ) -> None:
        self.settings, self.dialer = settings, dialer
        self._report = report
        self._connections: dict[Hashable, Connection] = {}
        self._closing = Background()
        self._is_retired = False
        self._used_at = 0.0

    @property
    def unused_for(self) -> float:
        """The time since it was retired and its last connection ended."""
        return 0 if self._connections else asyncio.get_running_loop().time() - self._used_at

    def configure(self, settings: ServerSettings) -> None:
        """For settings by which it is started just as before."""
        self.settings = settings
        self.dialer.configure(settings)
        for connection in self._connections.values():
            connection.configure(settings)

    def retire(self) -> None:
        """Each connection ends once its work is done, and so does any that a late call opens."""
        self._is_retired, self._used_at = True, asyncio.get_running_loop().time()
        for key, connection in self._connections.items():
            connection.subscribers.dismiss()
            self._closing.start(self._drop_when_spent(key, connection))

    async def _drop_when_spent(self, key: Hashable, connection: Connection) -> None:
        quiet = 0
        while self._connections.get(key) is connection:
            quiet = quiet + 1 if connection.is_spent else 0
            if quiet > LINGER:
                self._used_at = asyncio.get_running_loop().time()
                return self._drop(key)
            await asyncio.sleep(0.1)
        return None

    def _tell_health(self, health: str) -> None:
        if not self._is_retired:
            self._report(health)

    def connection(self, origin: Origin) -> Connection:
        key, is_chore = self._key(origin), origin.client is HOUSEKEEPER.client
        if is_chore and self.settings.is_remote and self.settings.isolate != "session":
            theirs = (k for k in self._connections if type(k) is tuple and k[0] == origin.principal)
            key = next(theirs, key)
        connection = self._connections.get(key)
        if connection and connection.client is HOUSEKEEPER.client and not is_chore:
            # The first real caller decides the era and the capabilities, if nothing is lost by it.
            connection.client = origin.client
            if not connection.is_busy:
                self._drop(key)
                connection = None
        if connection is None:
            connection = Connection(self.settings, self.dialer, origin.client, self._tell_health)
            self._connections[key] = connection
            if self._is_retired:
                self._closing.start(self._drop_when_spent(key, connection))
        return connection

    async def probe(self) -> None:
        connections = self._connections.values()
        await asyncio.gather(
            *(it.probe() for it in connections if it.is_unreachable or not it.link)
        )

    def forget_tools(self) -> None:
        for connection in self._connections.values():
            connection.forget_tools()

    def has_listed(self, tool: str, origin: Origin) -> bool:
        """Goes by the last list that this caller's connection read, and opens none."""
        connection = self._connections.get(self._key(origin))
        return bool(connection and connection.catalog and tool in connection.catalog.tools)

    def _key(self, origin: Origin) -> Hashable:
        if self.settings.isolate == "session" and origin.session:
            return origin.session
        if self.settings.is_remote:
            return origin.principal, origin.client.revision, canonical(origin.client.capabilities)
        is_shared = self.settings.isolate == "none" or origin.caller.principal == LOCAL
        return None if is_shared else (origin.principal,)

    def end_session(self, session: Listener) -> None:
        for connection in self._connections.values():
            connection.subscribers.remove(session)
        if (key := session.origin.session) is not None and key in self._connections:
            self._closing.start(self._drop_when_idle(key))

    async def _drop_when_idle(self, key: str) -> None:
        """Writes that were sent are left to finish."""
        while key in self._connections and self._connections[key].is_busy:
            await asyncio.sleep(0.1)
        if key in self._connections:
            await self._connections.pop(key).close()

    def drop_idle(self) -> None:
        long_ago = asyncio.get_running_loop().time() - IDLE
        for key, connection in list(self._connections.items()):
            is_unused = not connection.subscribers and not connection.is_busy
            if isinstance(key, tuple) and is_unused and connection.used_at < long_ago:
                self._drop(key)

    def _drop(self, key: Hashable) -> None:
        self._closing.start(self._connections.pop(key).close())

    async def close(self) -> None:
        for key in list(self._connections):
            self._drop(key)
        await self._closing.finish(None)
