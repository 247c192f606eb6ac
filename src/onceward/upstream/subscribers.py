"""The clients that share one connection, and what the server is asked to tell them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from onceward.concurrency import Background, Wakeup
from onceward.core.callers import Caller
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, members, plain, string
from onceward.upstream.exchange import Exchange, Listener, Origin, Unavailable
from onceward.upstream.link import Link

CONFIRM_TIMEOUT = 5.0  # For a server to confirm a subscription or a log level.


class _Listen:
    """Our own `subscriptions/listen` to a new-era server."""

    def __init__(self, subscribers: "Subscribers", link: Link, wanted: Fields) -> None:
        self.origin = Origin(Caller(""), link.client)
        self.granted: Fields | None = None
        self.settled = Wakeup()
        self._subscribers = subscribers
        self.exchange: Exchange = link.send("subscriptions/listen", {"notifications": wanted}, self)

    def notify(self, method: str, params: Fields) -> None:
        if method == mcp.ACKNOWLEDGED:
            self.granted = members(params.get("notifications"))
            self._subscribers.switch_to(self)
            self.settled.wake()
        else:
            self._subscribers.notify(method, mcp.without_meta(params, mcp.SUBSCRIPTION_ID))

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A subscription takes no requests")


class Subscribers:
    """A subscriber is a session, or one `subscriptions/listen`."""

    def __init__(self, tasks: Background, on_tools_changed: Callable[[], None]) -> None:
        self._tasks, self._on_tools_changed = tasks, on_tools_changed
        self._uris: dict[Listener, set[str]] = {}
        self._link: Link | None = None
        self._listen: _Listen | None = None
        self._level: str | None = None  # As last set on an old-era link.
        self._lock = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._uris)

    @property
    def uris(self) -> set[str]:
        return set().union(*self._uris.values())

    def wants(self, subscriber: Listener, uri: str) -> bool:
        return uri in self._uris.get(subscriber, ())

    def add(self, subscriber: Listener) -> None:
        self._uris.setdefault(subscriber, set())

    def remove(self, subscriber: Listener) -> None:
        for uri in self._uris.pop(subscriber, ()):
            self._tasks.start(self._best_effort(self.unsubscribe(subscriber, uri, {"uri": uri})))

    def dismiss(self) -> None:
        self._uris.clear()

    def notify(self, method: str, params: Fields) -> None:
        if method == mcp.TOOLS_CHANGED:
            self._on_tools_changed()
        listeners = list(self._uris)
        if method == mcp.RESOURCE_UPDATED:
            uri = string(params.get("uri")) or ""
            # An update may name a sub-resource of a subscribed URI. If nobody has subscribed to
            # anything, old-era clients still get it, as they would from the server itself.
            listeners = [s for s in listeners if any(_covers(u, uri) for u in self._uris[s])] or [
                s for s in listeners if not s.origin.client.is_new and not self.uris
            ]
        for listener in listeners:
            listener.notify(method, params)

    def sole_listener(self) -> Listener | None:
        sessions = [s for s in self._uris if not s.origin.client.is_new]
        return sessions[0] if len(sessions) == 1 else None

    async def restore(self, link: Link) -> None:
        """Repeats the subscriptions and the log level on a new link."""
        self._link, self._listen, level, self._level = link, None, self._level, None
        if link.is_new:
            return await self._best_effort(self._relisten(link))
        for uri in self.uris:
            await self._best_effort(link.request("resources/subscribe", {"uri": uri}))
        if level:
            await self._best_effort(self.set_level(link, level))
        return None

    async def subscribe(self, link: Link, subscriber: Listener, uri: str, params: Fields) -> Answer:
        async with self._lock:
            is_first = uri not in self.uris
            mine = self._uris.get(subscriber, set())
            mine.add(uri)  # Before asking, for an update may come with the answer.
            answer = jsonrpc.error(jsonrpc.INVALID_PARAMS, f"The server sends no updates of {uri}")
            try:
                if not is_first:
                    answer = Answer({})
                elif not link.is_new:
                    answer = await link.request("resources/subscribe", params)
                elif uri in (
                    plain((await self._relisten(link)).get("resourceSubscriptions")) or ()
                ):
                    answer = Answer({})
            finally:
                if answer.is_error:
                    mine.discard(uri)
            return answer

    async def unsubscribe(self, subscriber: Listener, uri: str, params: Fields) -> Answer:
        async with self._lock:
            self._uris.get(subscriber, set()).discard(uri)
            link = self._link
            if link is None or link.fault or uri in self.uris:
                return Answer({})
            if not link.is_new:
                return await link.request("resources/unsubscribe", params)
            await self._relisten(link)
            return Answer({})

    def lacks_level(self, link: Link, level: str | None) -> bool:
        """Whether an old-era server must be told to say more, for a caller who wants `level`."""
        if level is None or link.is_new or not link.greeting.offers("logging"):
            return False
        return self._level is None or _verbosity(level) > _verbosity(self._level)

    async def set_level(self, link: Link, level: str) -> Answer:
        """Sets the most verbose level that anyone wants. Each client's own filter does the rest."""
        clients = [subscriber.origin.client for subscriber in self._uris]
        wanted = [client.log_level or "info" for client in clients if not client.is_new]
        level = max([level, *wanted], key=_verbosity)
        try:
            return await link.request("logging/setLevel", {"level": level})
        finally:
            self._level = level

    def switch_to(self, listen: _Listen) -> None:
        """The earlier stream closes only now, so that no change falls between the two."""
        if self._listen and self._link:
            self._listen.exchange.on_end = None
            self._link.cancel(self._listen.exchange, "Replaced by another subscription")
        self._listen = listen

    async def _relisten(self, link: Link) -> Fields:
        """Gives what the server granted."""
        wanted: Fields = {
            flag: True
            for flag, capability in mcp.LIST_CHANGES.values()
            if link.greeting.offers(capability, "listChanged")
        }
        if uris := sorted(self.uris):
            wanted["resourceSubscriptions"] = uris
        if not wanted and self._listen is None:
            return {}
        listen = _Listen(self, link, wanted)
        listen.exchange.on_end = lambda _: self._ended(link, listen)
        if listen.exchange.outcome is None:
            await listen.settled.wait(CONFIRM_TIMEOUT)
        return listen.granted or {}

    def _ended(self, link: Link, listen: _Listen) -> None:
        listen.settled.wake()
        if listen is self._listen and link.fault is None:
            self._tasks.start(self._listen_again(link, listen))

    async def _listen_again(self, link: Link, broken: _Listen) -> None:
        delay = 0.1
        while self._listen is broken and link.fault is None:
            await asyncio.sleep(delay)
            delay = min(2 * delay, 10)
            async with self._lock:
                await self._relisten(link)
        self._on_tools_changed()  # The tools may have changed while no stream was open.

    async def _best_effort(self, work: Awaitable[object]) -> None:
        with contextlib.suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(work, CONFIRM_TIMEOUT)


def _covers(subscribed: str, uri: str) -> bool:
    return uri == subscribed or uri.startswith(subscribed.rstrip("/") + "/")


def _verbosity(level: str) -> int:
    return -mcp.LOG_LEVELS.index(level)
