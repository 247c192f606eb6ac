"""A server's lists, and what its tool list says about each tool."""

import hashlib
from typing import Any

from msgspec import Struct

from onceward.core.operation import Effect
from onceward.protocol import headers, mcp
from onceward.protocol.jsonrpc import INTERNAL_ERROR, Answer, RpcError
from onceward.protocol.rawjson import Fields, canonical, items, members, plain, string
from onceward.upstream.link import Link

MAX_PAGES = 1000


class Tool(Struct, frozen=True):
    name: str
    fields: Fields
    hint: Effect
    definition: str  # A digest of all that the list says of it.
    mirrors: headers.Mirrors | None  # None if its x-mcp-header annotations are invalid.
    task_support: str | None
    required: frozenset[str]  # The arguments that its schema requires.


def read_tool(entry: Any) -> Tool:
    fields = members(entry)
    hints, schema = members(fields.get("annotations")), members(fields.get("inputSchema"))
    hint = Effect.WRITE
    if plain(hints.get("readOnlyHint")) is True:
        hint = Effect.READ
    elif plain(hints.get("idempotentHint")) is True:
        hint = Effect.IDEMPOTENT
    try:
        mirrors = headers.mirrors_of(plain(fields.get("inputSchema")))
    except ValueError:
        mirrors = None
    return Tool(
        name=string(fields.get("name")) or "",
        fields=fields,
        hint=hint,
        definition=hashlib.blake2b(canonical(entry), digest_size=8).hexdigest(),
        mirrors=mirrors,
        task_support=string(members(fields.get("execution")).get("taskSupport")),
        required=frozenset(filter(None, map(string, items(schema.get("required"))))),
    )


class Catalog:
    """The tools of one server, and the pages that they came in."""

    def __init__(self, pages: dict[str | None, Fields], fault: Answer | None = None) -> None:
        self.pages, self.fault = pages, fault
        tools = (read_tool(entry) for entry in entries(pages, "tools/list"))
        self.tools = {tool.name: tool for tool in tools}


def entries(pages: dict[str | None, Fields], method: str) -> list[Any]:
    return [entry for page in pages.values() for entry in items(page.get(mcp.LISTS[method][0]))]


async def read_pages(link: Link, method: str, params: Fields) -> dict[str | None, Fields]:
    """Every page of a list, by its cursor. Raises RpcError, or Unavailable."""
    pages: dict[str | None, Fields] = {}
    cursor = None
    while cursor not in pages and len(pages) < MAX_PAGES:
        answer = await link.request(
            method, params if cursor is None else {**params, "cursor": cursor}
        )
        if answer.is_error:
            raise RpcError.carrying(answer)
        pages[cursor] = answer.body
        if (cursor := string(answer.body.get("nextCursor"))) is None:
            return pages
    cause = f"{method} was cut off after {len(pages)} pages, because its pages never end"
    raise RpcError(INTERNAL_ERROR, f"Server {link.settings.name}: {cause}")
