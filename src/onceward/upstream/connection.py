"""Keeps a link to a server alive: starts it, restarts it with backoff, and knows its tools."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from onceward.concurrency import Background
from onceward.config import ServerSettings
from onceward.core.text import one_line
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, plain
from onceward.upstream.catalog import Catalog, Tool, read_pages
from onceward.upstream.exchange import Unavailable
from onceward.upstream.handshake import Dialer
from onceward.upstream.link import Link
from onceward.upstream.subscribers import CONFIRM_TIMEOUT, Subscribers

log = logging.getLogger(__name__)

STEADY = 10.0  # A server that lived this long was not in a crash loop.
FAIL_FAST_AFTER = 3  # Failed starts in a row.
TOOL_LIST_TIMEOUT = 10.0  # A call waits this long for the tool list, then goes as a write.
FOR_EVER = float("inf")


class Connection:
    def __init__(
        self,
        settings: ServerSettings,
        dialer: Dialer,
        client: Client,
        report: Callable[[str], None],
    ) -> None:
        self.settings, self.client = settings, client
        self._dialer, self._report = dialer, report
        self._loop = asyncio.get_running_loop()
        self._tasks = Background()
        self.subscribers = Subscribers(self._tasks, self.forget_tools)
        self.link: Link | None = None
        self.catalog: Catalog | None = None  # The last known, which may be out of date.
        self.is_missed = False  # A client was given a list without this server.
        self.is_unreachable = False  # Its link stands, since HTTP has no connection to lose.
        self.used_at = self._loop.time()
        self.executions = 0  # Operations that count on it, even between their requests.
        self._catalog_until = 0.0
        self._changes = 0
        self._starting: asyncio.Task[Link | None] | None = None
        self._listing: asyncio.Task[Catalog] | None = None
        self._links: set[Link] = set()
        self._fault = ""
        self._failures = self._crashes = 0
        self._next_start = self._fail_fast_until = 0.0
        self._is_closed = False

    @property
    def current_catalog(self) -> Catalog | None:
        return self.catalog if self._loop.time() < self._catalog_until else None

    @property
    def is_busy(self) -> bool:
        return self.executions > 0 or (self.link is not None and not self.link.is_idle)

    @property
    def is_spent(self) -> bool:
        """Whether nobody waits for anything of it: not for a start, a list or a late answer."""
        is_preparing = any(task and not task.done() for task in (self._starting, self._listing))
        return not (self.is_busy or is_preparing or (self.link and self.link.may_answer_late))

    def configure(self, settings: ServerSettings) -> None:
        self.settings = settings
        for link in self._links:
            link.configure(settings)

    def ready_catalog(self, client: Client) -> Catalog | None:
        """The current catalog, if `prepare` would have nothing to wait for."""
        self.used_at = now = self._loop.time()
        if self.link is None or now >= self._catalog_until:
            return None
        if client.log_level and self.subscribers.lacks_level(self.link, client.log_level):
            return None
        return self.catalog

    def listed(self, name: str) -> Tool | None:
        """The tool as the server lists it now. A list that is out of date is not believed."""
        catalog = self.current_catalog
        return catalog.tools.get(name) if catalog else None

    async def prepare(self, client: Client) -> Link:
        """Everything that a tool call needs first. Raises Unavailable."""
        link = await self.open(client)
        give_up_at = self._loop.time() + TOOL_LIST_TIMEOUT
        for _ in range(3):  # The list may change while it is being read.
            if self.current_catalog is None and link.fault is None:
                await asyncio.wait([self.list_tools({})], timeout=give_up_at - self._loop.time())
        return self.link or link

    async def open(self, client: Client | None = None) -> Link:
        """Raises Unavailable."""
        self.used_at = self._loop.time()
        link = self.link or await self._await_start()
        if client and client.log_level and self.subscribers.lacks_level(link, client.log_level):
            with contextlib.suppress(Unavailable, TimeoutError):
                await asyncio.wait_for(
                    self.subscribers.set_level(link, client.log_level), CONFIRM_TIMEOUT
                )
        return link

    @contextlib.asynccontextmanager
    async def rejoined(self, bookmark: Fields) -> AsyncIterator[Link]:
        """A link on which an attempt that another process began can be followed."""
        if not plain(bookmark.get("session")) and "cursor" not in bookmark:
            yield await self.open()
            return
        link = await self._dialer.rejoin(bookmark, self.client, self.subscribers)
        self._links.add(link)
        try:
            yield link
        finally:
            self._loop.call_later(1, link.retire, "it is no longer needed")  # After any cancel.

    async def _await_start(self) -> Link:
        if not self._is_closed and self._loop.time() >= self._fail_fast_until:
            starting = self._start()
            # Once it has failed again and again, a caller only sets off a probe.
            await asyncio.wait([starting], timeout=1 if self._failures >= FAIL_FAST_AFTER else None)
            if starting.done() and not starting.cancelled() and (link := starting.result()):
                return link
        raise Unavailable(self._fault or f"Server {self.settings.name} was stopped")

    def _start(self) -> asyncio.Task[Link | None]:
        if self._starting is None or self._starting.done():
            self._starting = self._tasks.start(self._connect())
        return self._starting

    async def _connect(self) -> Link | None:
        await asyncio.sleep(self._next_start - self._loop.time())
        try:
            link = await self._dialer.dial(self.client, self.subscribers)
        except (Unavailable, TimeoutError) as fault:
            self._failed(one_line(str(fault), 2000), was_slow=isinstance(fault, TimeoutError))
            return None
        self._links.add(link)
        await self.subscribers.restore(link)
        if link.fault is not None:
            self._failed(link.fault, was_slow=False)
            return None
        began = self._loop.time()
        link.configure(self.settings)  # They may have changed while it started.
        link.on_retire = lambda: self._retired(link, began)
        self.link, self._fault, self._failures = link, "", 0
        self._report(f"up, revision {link.revision}")
        if self.is_missed:
            self.is_missed = False
            for method, (_, capability) in mcp.LIST_CHANGES.items():
                if link.greeting.offers(capability):
                    self.subscribers.notify(method, {})
        return link

    def _failed(self, cause: str, *, was_slow: bool) -> None:
        fault = f"Server {self.settings.name} is unavailable: {cause}"
        if fault != self._fault:
            log.warning("%s", fault)
        self._fault, self._failures = fault, self._failures + 1
        self._report(f"down: {cause}")
        pause = min(0.125 * 2 ** min(self._failures, 10), 60)
        if was_slow or self._failures >= FAIL_FAST_AFTER:
            pause = max(pause, 2) if was_slow else pause
            self._fail_fast_until = self._loop.time() + min(pause, 5)
        self._revive_after(max(pause, 1))

    def _retired(self, link: Link, began: float) -> None:
        self.link = None
        self.forget_tools()
        self._links = {other for other in self._links if not other.is_closed}
        self._report("stopped")
        now = self._loop.time()
        self._crashes = 0 if now - began > STEADY else min(self._crashes + 1, 10)
        self._next_start = now + min(0.02 * (2**self._crashes - 1), 5)
        if self.settings.url or self.subscribers.uris:
            self._revive_after(0)

    def _revive_after(self, delay: float) -> None:
        """Those who wait for a server's notifications make no call that would restart it."""

        def revive() -> None:
            if self.link is None and self.subscribers and not self._is_closed:
                self._start()

        self._loop.call_later(delay, revive)

    def note_unreachable(self, cause: str) -> None:
        self.is_unreachable = True
        self._report(f"down: {cause}")

    def note_reached(self) -> None:
        self.is_unreachable = False
        if self.link:
            self._report(f"up, revision {self.link.revision}")

    async def probe(self) -> None:
        """For a server that is down and that nobody calls, whose health would never change."""
        is_local_list = self.settings.openapi and self.link
        if not is_local_list and (await asyncio.shield(self.list_tools({}))).fault is None:
            self.note_reached()

    def forget_tools(self) -> None:
        self._catalog_until = 0
        self._changes += 1
        self._listing = None

    def list_tools(self, params: Fields) -> asyncio.Task[Catalog]:
        """Reads the tool list afresh. A failure gives an empty catalog that carries the fault."""
        if self._listing is None or self._listing.done():
            self._listing = self._tasks.start(self._read_catalog(params))
        return self._listing

    async def _read_catalog(self, params: Fields, *, may_retry: bool = True) -> Catalog:
        try:
            link = await self.open()
            changes = self._changes
            catalog = Catalog(await read_pages(link, "tools/list", params))
        except Unavailable as fault:
            if may_retry and self.link is None and not self._failures:  # The link had gone stale.
                return await self._read_catalog(params, may_retry=False)
            return Catalog({}, jsonrpc.error(jsonrpc.INTERNAL_ERROR, str(fault)))
        except RpcError as fault:
            self.catalog, self._catalog_until = Catalog({}, fault.answer), self._loop.time() + 5
            return self.catalog
        self.catalog = catalog
        if changes == self._changes:
            # A new-era server may be replaced without any sign of it.
            ttl = plain(catalog.pages[None].get("ttlMs"))
            life = max(ttl / 1000 if type(ttl) is int else 0, 30) if link.is_new else FOR_EVER
            self._catalog_until = self._loop.time() + life
        return catalog

    async def close(self) -> None:
        self._is_closed = True
        await self._tasks.cancel()
        await asyncio.gather(*(link.close() for link in self._links))
