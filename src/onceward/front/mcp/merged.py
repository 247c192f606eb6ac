"""Serves several servers as one: prefixes their names, merges their lists and routes to them."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from onceward.concurrency import Background
from onceward.engine import Backend
from onceward.engine.results import OPERATION_TOOL
from onceward.front.mcp import apps, gathering, names
from onceward.front.mcp.gathering import Pages
from onceward.front.mcp.router import EVERYTHING, Router, as_shown, is_shown, tools_of
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.mcp import Greeting
from onceward.protocol.rawjson import Fields, members, plain, string
from onceward.upstream.catalog import Catalog, entries, read_pages
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import Origin
from onceward.upstream.handshake import OWN_INFO

GREET_WITHIN = 2.0  # Some clients give a server three seconds to start.
REMEMBERED = 1024  # Principals whose lists are kept.


class _View:
    """What the servers last listed for one principal, which may be for its eyes only."""

    def __init__(self) -> None:
        self.catalogs: list[Catalog | None] = []
        self.tools: dict[str, tuple[Backend, str]] = {}
        self.apps = apps.Apps()
        self.lists: dict[tuple[str, Backend], list[Fields]] = {}


class Merged(Router):
    def __init__(self, backends: Sequence[Backend], tasks: Background) -> None:
        super().__init__(backends)
        self._tasks = tasks
        self._view = functools.lru_cache(REMEMBERED)(lambda principal: _View())

    def retarget(self, backends: Sequence[Backend]) -> None:
        super().retarget(backends)
        self._view.cache_clear()

    def info(self, origin: Origin) -> Any:
        return OWN_INFO

    async def greet(self, origin: Origin) -> Greeting:
        connections = self.connections(origin)
        if opening := [self._tasks.start(gathering.quietly(c.open())) for c in connections]:
            await asyncio.wait(opening, timeout=GREET_WITHIN)
        instructions = "\n\n".join(
            f"Server {c.settings.name}: {text}" if len(connections) > 1 else text
            for c in connections
            if c.link and (text := string(c.link.greeting.rest.get("instructions")))
        )
        rest = {"instructions": instructions} if instructions else {}
        return Greeting(origin.client.revision, EVERYTHING, OWN_INFO, rest)

    def list_changes(self, origin: Origin) -> list[str]:
        return list(mcp.LIST_CHANGES)

    def may_have(self, name: str) -> Sequence[Backend]:
        return [t for t in self.backends if name.startswith(_stem(t.settings.prefix))]

    def known_tool(self, name: str, origin: Origin) -> tuple[Backend, str] | None:
        view = self._current_view(origin)
        if (found := view.tools.get(name)) or not apps.is_host(origin.client):
            return found
        return (backend, name) if (backend := view.apps.server_of(name)) else None

    def _current_view(self, origin: Origin) -> _View:
        catalogs = [backend.server.connection(origin).catalog for backend in self.backends]
        view = self._view(origin.caller.principal)
        if catalogs != view.catalogs:
            pairs = zip(self.backends, catalogs, strict=True)
            listed = [(t, it) for t, catalog in pairs if catalog for it in catalog.tools.values()]
            view.catalogs, view.apps = catalogs, apps.Apps(listed)
            view.tools = _public_names((backend, tool.name) for backend, tool in listed)
        return view

    async def find_tool(self, name: str, origin: Origin) -> tuple[Backend, str]:
        backends, candidates = self.backends, self.may_have(name)
        if not candidates and apps.is_host(origin.client):  # A page's call has no prefix.
            await self._read_tools({}, origin)
        listings = [backend.server.connection(origin).list_tools({}) for backend in candidates]
        pending = set(listings)
        while pending and not self.known_tool(name, origin):
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if found := self.known_tool(name, origin):
            return found
        if self.backends is not backends:  # A reload came between, so others may have to be asked.
            return await self.find_tool(name, origin)
        # The tool may be on a server that is down, and the ledger may still hold its answer.
        for backend, listing in zip(candidates, listings, strict=True):
            if listing.result().fault:
                return backend, name.removeprefix(backend.settings.prefix)
        raise RpcError(INVALID_PARAMS, f"Unknown tool: {name}")

    async def _read_tools(self, params: Fields, origin: Origin) -> dict[Backend, Pages]:
        async def read(connection: Connection) -> Pages:
            catalog = await tools_of(connection, params)
            if catalog.fault and catalog.fault.error_code != jsonrpc.METHOD_NOT_FOUND:
                raise RpcError.carrying(catalog.fault)
            return catalog.pages

        return await self._gather("tools/list", params, origin, read)

    async def list_tools(self, params: Fields, origin: Origin) -> Answer:
        pages, tools = await self._read_tools(params, origin), []
        view, is_host = self._current_view(origin), apps.is_host(origin.client)
        for name, (backend, own_name) in view.tools.items():
            connection = backend.server.connection(origin)
            assert connection.catalog is not None
            tool = connection.catalog.tools[own_name]
            if not is_shown(backend, connection, tool, origin.caller):
                continue
            shown = as_shown(backend, own_name, tool.fields, origin)
            if is_host or apps.is_for("model", tool):  # Any other client shows a model all it gets.
                tools.append({**view.apps.with_address(backend, tool, shown), "name": name})
            if is_host and own_name not in view.tools and view.apps.knows(backend, own_name):
                tools.append(apps.for_apps_only(shown))
        return Answer({"tools": tools, **self._caching(pages, origin)})

    async def list_others(self, method: str, params: Fields, origin: Origin) -> Answer:
        member, capability = mcp.LISTS[method]

        async def read(connection: Connection) -> Pages:
            link = await connection.open()
            if not link.greeting.offers(capability):
                return {}
            try:
                return await read_pages(link, method, params)
            except RpcError as fault:
                if fault.answer.error_code != jsonrpc.METHOD_NOT_FOUND:
                    raise
                return {}

        pages = await self._gather(method, params, origin, read)
        lists = self._view(origin.principal).lists
        for backend, its_pages in pages.items():
            lists[method, backend] = [members(entry) for entry in entries(its_pages, method)]
        merged = [entry for _, entry in self._listed(method, origin)]
        if method == "prompts/list":
            by_name = {
                (t, string(entry.get("name"))): entry for t, entry in self._listed(method, origin)
            }
            merged = [
                {**by_name[owner], "name": name}
                for name, owner in self._prompt_names(origin).items()
            ]
        return Answer({member: merged, **self._caching(pages, origin)})

    async def _gather(
        self,
        method: str,
        params: Fields,
        origin: Origin,
        read: Callable[[Connection], Awaitable[Pages]],
    ) -> dict[Backend, Pages]:
        if plain(params.get("cursor")) is not None:
            raise RpcError(INVALID_PARAMS, "Unknown cursor: this list has only one page")
        while True:
            connections = dict(zip(self.backends, self.connections(origin), strict=True))
            pages = await gathering.gather(method, connections, read, self._tasks)
            if list(connections) == list(self.backends):  # Or a reload came between.
                return pages

    def _caching(self, pages: dict[Backend, Pages], origin: Origin) -> Fields:
        parts = [page for its_pages in pages.values() for page in its_pages.values()]
        is_complete = parts and len(pages) == len(self.backends)
        return gathering.caching(parts) if is_complete and origin.client.is_new else {}

    def _listed(self, method: str, origin: Origin) -> list[tuple[Backend, Fields]]:
        lists = self._view(origin.principal).lists
        return [(t, entry) for t in self.backends for entry in lists.get((method, t), ())]

    def _prompt_names(self, origin: Origin) -> dict[str, tuple[Backend, str]]:
        listed = self._listed("prompts/list", origin)
        return _public_names(
            (t, name) for t, entry in listed if (name := string(entry.get("name")))
        )

    async def route(
        self, method: str, params: Fields, origin: Origin
    ) -> list[tuple[Backend, Fields]]:
        reference = members(params.get("ref")) if method == "completion/complete" else None
        if method == "prompts/get" or (reference and "name" in reference):
            public = string((reference or params).get("name"))
            backend, name = await self._find_prompt(public, origin)
            change = {"ref": {**reference, "name": name}} if reference else {"name": name}
            return [(backend, params | change)]
        if len(self.backends) == 1:
            return [(self.backends[0], params)]
        if reference is not None or method.startswith("resources/"):
            uri = string((reference or params).get("uri")) or ""
            if not reference and (page := await self._find_page(uri, origin)):
                return [(page[0], {**params, "uri": page[1]})]
            return [(backend, params) for backend in await self._find_resource(uri, origin)]
        raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method}")

    async def _find_prompt(self, name: str | None, origin: Origin) -> tuple[Backend, str]:
        if name not in self._prompt_names(origin):
            await self.list_others("prompts/list", {}, origin)
        if (found := self._prompt_names(origin).get(name or "")) is None:
            raise RpcError(INVALID_PARAMS, f"Unknown prompt: {name}")
        return found

    async def _find_page(self, uri: str, origin: Origin) -> tuple[Backend, str] | None:
        """An app's page need not be among the resources, but one of its server's tools names it."""
        if uri.startswith(apps.SCHEME) and uri not in self._current_view(origin).apps.pages:
            await self._read_tools({}, origin)
        return self._current_view(origin).apps.pages.get(uri)

    async def _find_resource(self, uri: str, origin: Origin) -> list[Backend]:
        """A resource need not be listed, so if no server claims it, all are asked."""
        if not self._claimants(uri, origin):
            methods = ("resources/list", "resources/templates/list")
            await asyncio.gather(*(self.list_others(method, {}, origin) for method in methods))
        links = zip(self.backends, (c.link for c in self.connections(origin)), strict=True)
        able = [backend for backend, link in links if link and link.greeting.offers("resources")]
        if not (backends := self._claimants(uri, origin) or able):
            raise RpcError(mcp.RESOURCE_NOT_FOUND, "Resource not found", {"uri": uri})
        return backends

    def _claimants(self, uri: str, origin: Origin) -> list[Backend]:
        exact = [
            t
            for t, entry in self._listed("resources/list", origin)
            if string(entry.get("uri")) == uri
        ]
        stems = [
            (backend, (string(entry.get("uriTemplate")) or "").partition("{")[0])
            for backend, entry in self._listed("resources/templates/list", origin)
        ]
        stems.sort(key=lambda pair: -len(pair[1]))
        return list(dict.fromkeys([*exact, *(t for t, stem in stems if uri.startswith(stem))]))


def _stem(prefix: str) -> str:
    return names.tidy(prefix)[: names.STEM]


def _public_names(listed: Iterable[tuple[Backend, str]]) -> dict[str, tuple[Backend, str]]:
    table: dict[str, tuple[Backend, str]] = {}
    for backend, name in listed:
        public = names.public_name(backend.name, backend.settings.prefix, name, table)
        if public != OPERATION_TOOL:
            table[public] = backend, name
    return table
