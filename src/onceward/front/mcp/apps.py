"""MCP Apps behind `serve`: a page that a server brings, and that calls that server's tools.

The page knows nothing of a gateway. It uses its server's own names for tools, and its host asks for
it by a `ui://` address that another server may use too.
"""

from collections.abc import Iterable, Sequence
from urllib.parse import quote

from onceward.engine import Backend
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, items, members, string
from onceward.upstream.catalog import Tool

EXTENSION = "io.modelcontextprotocol/ui"
SCHEME = "ui://"
_OLDER_KEY = "ui/resourceUri"


def is_host(client: Client) -> bool:
    return EXTENSION in members(client.capabilities.get("extensions"))


def is_for(audience: str, tool: Tool) -> bool:
    """Whether the "model" or an "app" may call it. Unless the tool says otherwise, both may."""
    visibility = _ui(tool).get("visibility")
    return visibility is None or audience in map(string, items(visibility))


def page_of(tool: Tool) -> str | None:
    older = members(tool.fields.get("_meta")).get(_OLDER_KEY)
    return string(_ui(tool).get("resourceUri")) or string(older)


def for_apps_only(definition: Fields) -> Fields:
    """A tool's second entry, under its own name. A host looks there before it lets a page call."""
    meta = members(definition.get("_meta"))
    meta.pop(_OLDER_KEY, None)
    return {**definition, "_meta": {**meta, "ui": {"visibility": ["app"]}}}


def readdressed(answer: Answer, sent: Fields, asked: Fields) -> Answer:
    """Gives a page that was read the address by which it was asked for."""
    own, public = string(sent.get("uri")), string(asked.get("uri"))
    if own == public or "contents" not in answer.body:
        return answer
    contents = map(members, items(answer.body.get("contents")))
    moved = [{**it, "uri": public} if string(it.get("uri")) == own else it for it in contents]
    return Answer({**answer.body, "contents": moved})


class Apps:
    """Whose page an address means, and whose tool a page means."""

    def __init__(self, tools: Sequence[tuple[Backend, Tool]] = ()) -> None:
        pages = list(dict.fromkeys((backend, page_of(tool)) for backend, tool in tools))
        owners = _grouped((page, backend) for backend, page in pages if page)
        self._addresses = {
            (backend, page): page if len(backends) == 1 else _distinct(page, backend)
            for page, backends in owners.items()
            for backend in backends
        }
        self.pages = {public: page for page, public in self._addresses.items()}
        have_pages = {backend for backend, _ in self._addresses}
        self._servers = _grouped(
            (tool.name, backend)
            for backend, tool in tools
            if backend in have_pages and is_for("app", tool)
        )

    def server_of(self, name: str) -> Backend | None:
        """Raises RpcError if several have it, since a guess could send a write to the wrong one."""
        backends = self._servers.get(name, [])
        if len(backends) > 1:
            cause = f"The apps of {' and '.join(each.name for each in backends)} may mean {name}"
            raise RpcError(INVALID_PARAMS, f"{cause}. Give each its own `onceward wrap`")
        return backends[0] if backends else None

    def knows(self, backend: Backend, name: str) -> bool:
        return self._servers.get(name) == [backend]

    def with_address(self, backend: Backend, tool: Tool, definition: Fields) -> Fields:
        page = page_of(tool)
        if page is None or (public := self._addresses[backend, page]) == page:
            return definition
        meta = members(definition.get("_meta"))
        meta |= {_OLDER_KEY: public} if _OLDER_KEY in meta else {}
        return {**definition, "_meta": {**meta, "ui": {**_ui(tool), "resourceUri": public}}}


def _ui(tool: Tool) -> Fields:
    return members(members(tool.fields.get("_meta")).get("ui"))


def _distinct(page: str, backend: Backend) -> str:
    return f"{SCHEME}onceward/{quote(backend.name, safe='')}/{page.removeprefix(SCHEME)}"


def _grouped(pairs: Iterable[tuple[str, Backend]]) -> dict[str, list[Backend]]:
    groups: dict[str, list[Backend]] = {}
    for name, backend in pairs:
        groups.setdefault(name, []).append(backend)
    return groups
