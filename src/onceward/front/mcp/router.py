"""Which server a request is for: `wrap` stands in for one, and `serve` merges several."""

import asyncio
from collections.abc import Sequence
from typing import Any

from onceward.core import permission
from onceward.core.callers import Caller
from onceward.engine import Backend
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.mcp import Greeting
from onceward.protocol.rawjson import Fields, as_object, items, members, string
from onceward.upstream.catalog import Catalog, Tool
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import Origin, Unavailable
from onceward.upstream.handshake import OWN_INFO

RELIST_WITHIN = 2.0  # If a server takes longer to list its tools, its last list is used.

# What is promised while it is not known what the servers can do.
EVERYTHING = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "logging": {},
    "completions": {},
}


class Router:
    """This base stands in for one server, with its names unchanged."""

    def __init__(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        # Of its servers, and of those that a reload has since replaced.
        self.fingerprints = [backend.fingerprint for backend in backends]

    def retarget(self, backends: Sequence[Backend]) -> None:
        self.backends = backends
        fresh = [backend.fingerprint for backend in backends]
        self.fingerprints += [each for each in fresh if each not in self.fingerprints]

    def connections(self, origin: Origin) -> list[Connection]:
        return [backend.server.connection(origin) for backend in self.backends]

    def info(self, origin: Origin) -> Any:
        link = self.backends[0].server.connection(origin).link
        return (link and link.greeting.info) or OWN_INFO

    async def greet(self, origin: Origin) -> Greeting:
        """A dead server does not fail the handshake, as stored answers can still be given."""
        connection, revision = self.connections(origin)[0], origin.client.revision
        try:
            link = await connection.open()
        except Unavailable:
            connection.is_missed = True
            return Greeting(revision, EVERYTHING, OWN_INFO)
        theirs = link.greeting
        was_asked_the_same = revision == connection.client.revision and not link.settings.revision
        if was_asked_the_same and not origin.client.is_new and theirs.revision in mcp.OLD_REVISIONS:
            revision = theirs.revision
        return Greeting(revision, theirs.capabilities, theirs.info or OWN_INFO, theirs.rest)

    def list_changes(self, origin: Origin) -> list[str]:
        """The notifications that tell this client to read its lists again."""
        link = self.connections(origin)[0].link
        return [
            method
            for method, (_, kind) in mcp.LIST_CHANGES.items()
            if link is None or kind == "tools" or link.greeting.offers(kind)
        ]

    def answers_in_streams(self, origin: Origin) -> bool:
        links = [connection.link for connection in self.connections(origin)]
        return all(link and link.transport.answers_in_streams for link in links)

    def may_have(self, name: str) -> Sequence[Backend]:
        return self.backends

    def known_tool(self, name: str, origin: Origin) -> tuple[Backend, str] | None:
        """The server and its own name for a tool, if that can be told without asking."""
        return self.backends[0], name

    async def find_tool(self, name: str, origin: Origin) -> tuple[Backend, str]:
        return self.backends[0], name

    async def list_tools(self, params: Fields, origin: Origin) -> Answer:
        backend, connection = self.backends[0], self.connections(origin)[0]
        cursor = string(params.get("cursor"))
        catalog = connection.catalog if cursor is not None else await tools_of(connection, params)
        if catalog and catalog.fault and cursor is None:
            return catalog.fault
        if catalog and cursor in catalog.pages:
            page = catalog.pages[cursor]
        elif (answer := await (await connection.open()).request("tools/list", params)).is_error:
            return answer
        else:
            page = answer.body
        known = catalog.tools.values() if catalog else ()
        hidden = {
            tool.name for tool in known if not is_shown(backend, connection, tool, origin.caller)
        }
        listed = items(page.get("tools"))
        named = ((string(members(tool).get("name")) or "", tool) for tool in listed)
        tools = [as_shown(backend, name, it, origin) for name, it in named if name not in hidden]
        return Answer({**page, "tools": tools})

    async def list_others(self, method: str, params: Fields, origin: Origin) -> Answer | None:
        """A list of prompts, resources or templates. None if the request can just be passed on."""
        return None

    async def route(
        self, method: str, params: Fields, origin: Origin
    ) -> list[tuple[Backend, Fields]]:
        """The servers to try in turn, each with the params to send it."""
        return [(self.backends[0], params)]


async def tools_of(connection: Connection, params: Fields) -> Catalog:
    known, listing = connection.catalog, connection.list_tools(params)
    await asyncio.wait([listing], timeout=RELIST_WITHIN if known and not known.fault else None)
    return known if known and not listing.done() else listing.result()


def is_shown(backend: Backend, connection: Connection, tool: Tool, caller: Caller) -> bool:
    link = connection.link
    if tool.mirrors is None and backend.settings.url and link and link.is_new:
        return False  # It could not be called with the headers that it asks for.
    effect = backend.effect(tool.name, tool)
    return not permission.is_always_denied(backend.policy(tool.name), tool.name, effect, caller)


def as_shown(backend: Backend, name: str, definition: Any, origin: Origin) -> Any:
    """Under the careful guard, only Onceward fills in a tool's `key_argument`."""
    policy = backend.policy(name)
    if policy.key_argument is None or policy.guard not in origin.careful_guards:
        return definition
    fields = members(definition)
    schema = members(fields.get("inputSchema"))
    if (properties := members(schema.get("properties"))).pop(policy.key_argument, None):
        schema["properties"] = properties
    if required := items(schema.get("required")):
        schema["required"] = [each for each in required if string(each) != policy.key_argument]
    return {**fields, "inputSchema": schema} if schema else definition


def own_capabilities(capabilities: Fields, revision: str) -> Fields:
    """Adds what Onceward itself brings: one tool, and tasks in the form of the client's era."""
    declared = {"tools": {}, **capabilities}
    theirs = as_object(declared.pop("tasks", None)) or {}
    extensions = members(declared.pop("extensions", None))
    extensions.pop(mcp.TASKS, None)
    if revision >= mcp.NEW:
        extensions[mcp.TASKS] = {}
    elif revision == mcp.OLD or theirs:
        declared["tasks"] = theirs | {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
    return declared | ({"extensions": extensions} if extensions else {})
