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
    """Every page of a list, by its cursor. Raises RpcError, or Unavailable.

    Some servers put a cursor on their last page too. It leads to a page that was seen before, or it
    is empty and refused. The list ends there, and its last page loses that cursor.
    """
    member = mcp.LISTS[method][0]
    pages: dict[str | None, Fields] = {}
    seen: set[bytes] = set()
    cursor = None
    for _ in range(MAX_PAGES):
        answer = await link.request(
            method, params if cursor is None else {**params, "cursor": cursor}
        )
        if answer.is_error and cursor != "":
            raise RpcError.carrying(answer)
        listed = [] if answer.is_error else items(answer.body.get(member))
        content = b",".join(map(canonical, listed))
        if answer.is_error or (content in seen if listed else cursor in pages):
            return _ended(pages)
        seen.add(content)
        if cursor in pages:  # The server keeps the place itself, and gives one cursor throughout.
            last = next(reversed(pages))
            pages[last] = {**answer.body, member: [*items(pages[last].get(member)), *listed]}
        else:
            pages[cursor] = answer.body
        if (cursor := string(answer.body.get("nextCursor"))) is None:
            return pages
    cause = f"{method} was cut off after {MAX_PAGES} pages, because its pages never end"
    raise RpcError(INTERNAL_ERROR, f"Server {link.settings.name}: {cause}")


def _ended(pages: dict[str | None, Fields]) -> dict[str | None, Fields]:
    last = next(reversed(pages))
    return {**pages, last: {name: it for name, it in pages[last].items() if name != "nextCursor"}}
