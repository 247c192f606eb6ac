"""Exact answers, from language servers. Each is started when it is first needed."""

import asyncio
import os
import shlex
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit
from urllib.request import url2pathname

from onceward.servers.code.index import Change
from onceward.servers.code.languages import FAMILIES, family_of, language_of
from onceward.servers.code.lsp import Connection, Unanswered
from onceward.servers.code.sources import Source
from onceward.servers.code.symbols import Place
from onceward.servers.root import OutsideRoot, Root

_REQUEST_TIMEOUT = 60
_CHANGES: dict[Change, int] = {"created": 1, "changed": 2, "deleted": 3}
_CAPABILITIES = {
    "window": {"workDoneProgress": True},
    "workspace": {"didChangeWatchedFiles": {"dynamicRegistration": True}},
    # A server that may be asked for diagnostics does not compute them unasked.
    "textDocument": {"diagnostic": {}, "definition": {}, "references": {}, "rename": {}},
}
_T = TypeVar("_T")


class Located(NamedTuple):
    places: list[Place]
    outside: int  # How many more lie outside the root.
    files: list[str]  # Those that are meant as a whole, as a module is.


class Edit(NamedTuple):
    start: Place
    end: Place
    text: str


def commands(settings: Sequence[str]) -> dict[str, list[str]]:
    """The command for each language, from settings of the form LANGUAGE=COMMAND."""
    chosen = {}
    for setting in settings:
        language, _, command = setting.partition("=")
        try:
            program, *arguments = shlex.split(command, posix=os.name == "posix")
        except ValueError:
            raise ValueError(f"--language-server takes LANGUAGE=COMMAND, not {setting!r}") from None
        if language not in FAMILIES:
            raise ValueError(f"--language-server: {language!r} is none of {', '.join(FAMILIES)}")
        if not (found := shutil.which(program)):
            raise ValueError(f"--language-server: the program {program!r} was not found")
        chosen[language] = [str(Path(found).absolute()), *arguments]
    if "python" not in chosen:
        from ty import find_ty_bin

        try:
            chosen["python"] = [find_ty_bin(), "server"]
        except FileNotFoundError:
            raise ValueError(
                "ty was not found: reinstall it, or use --no-language-server"
            ) from None
    return chosen


class LanguageServer:
    """The first of `sources` holds the place. All of them are sent as we read them."""

    def __init__(self, root: Root, command: Sequence[str]) -> None:
        self.name = Path(command[0]).name
        self._root, self._command = root, command
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._changes: dict[str, Change] = {}
        self._changes_lock = threading.Lock()

    def note_change(self, path: str, change: Change) -> None:
        with self._changes_lock:
            if self._connection and (self._changes.get(path), change) != ("created", "changed"):
                self._changes[path] = change

    async def definition(self, place: Place, sources: Sequence[Source]) -> Located:
        return await self._ask("definition", place, sources, {}, self._locations)

    async def references(self, place: Place, sources: Sequence[Source]) -> Located:
        context = {"context": {"includeDeclaration": True}}
        return await self._ask("references", place, sources, context, self._locations)

    async def rename(self, place: Place, sources: Sequence[Source], name: str) -> list[Edit]:
        return await self._ask("rename", place, sources, {"newName": name}, self._edits)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    async def _ask(
        self,
        method: str,
        place: Place,
        sources: Sequence[Source],
        extra: dict[str, Any],
        understand: Callable[[Any], _T],
    ) -> _T:
        position = {"line": place.line - 1, "character": place.column - 1}
        params = {"textDocument": {"uri": self._uri(place.path)}, "position": position, **extra}
        try:
            async with asyncio.timeout(_REQUEST_TIMEOUT), self._turn:
                result = await self._request(f"textDocument/{method}", params, sources)
            return understand(result)
        except TimeoutError:
            raise Unanswered(f"did not answer in {_REQUEST_TIMEOUT} s") from None
        except (AttributeError, LookupError, TypeError):
            raise Unanswered("gave an answer of the wrong shape") from None

    async def _request(self, method: str, params: object, sources: Sequence[Source]) -> Any:
        connection = await self._connect()
        with self._changes_lock:
            changes, self._changes = self._changes, {}
        if changes:
            events = [{"uri": self._uri(p), "type": _CHANGES[kind]} for p, kind in changes.items()]
            connection.notify("workspace/didChangeWatchedFiles", {"changes": events})
        documents = {self._uri(source.path): source for source in sources}
        for uri, source in documents.items():
            language = language_of(source.path)
            document = {"uri": uri, "version": 1, "text": source.decoded.text}
            document["languageId"] = language.protocol_id if language else "plaintext"
            connection.notify("textDocument/didOpen", {"textDocument": document})
        try:
            return await connection.request(method, params)
        finally:
            for uri in documents:
                connection.notify("textDocument/didClose", {"textDocument": {"uri": uri}})

    async def _connect(self) -> Connection:
        if self._connection and self._connection.is_open:
            return self._connection
        await self.close()
        connection = self._connection = await Connection.start(self._command, self._root.path)
        uri = self._root.path.as_uri()
        greeting = {
            "processId": os.getpid(),
            "rootUri": uri,
            "workspaceFolders": [{"uri": uri, "name": self._root.path.name}],
            "capabilities": _CAPABILITIES,
            "initializationOptions": {"logLevel": "error"} if self.name == "ty" else {},
        }
        try:
            await connection.request("initialize", greeting)
        except BaseException:
            await self.close()
            raise
        connection.notify("initialized", {})
        return connection

    def _uri(self, path: str) -> str:
        return (self._root.path / path).as_uri()

    def _path(self, uri: str) -> str | None:
        parts = urlsplit(uri)
        try:
            real = self._root.resolve(url2pathname(parts.path))
        except OutsideRoot:
            return None
        return self._root.relative(real) if parts.scheme == "file" else None

    def _locations(self, result: Any) -> Located:
        found = [result] if isinstance(result, dict) else result or []
        paths = {uri: self._path(uri) for uri in {each["uri"] for each in found}}
        inside = [(path, each["range"]) for each in found if (path := paths[each["uri"]])]
        places = {_place(path, span["start"]) for path, span in inside}
        files = [path for path, span in inside if _place(path, span["end"]) == (path, 1, 1)]
        return Located(sorted(places), len(found) - len(inside), files)

    def _edits(self, result: Any) -> list[Edit]:
        changes = list(((result or {}).get("changes") or {}).items())
        for change in (result or {}).get("documentChanges") or []:
            if "kind" in change:
                raise Unanswered(f"wants to {change['kind']} a file")
            changes.append((change["textDocument"]["uri"], change["edits"]))
        edits = set()
        for uri, listed in changes:
            if not (path := self._path(uri)):
                raise Unanswered("wants to change a file outside the root")
            for edit in listed:
                start, end = (_place(path, edit["range"][side]) for side in ("start", "end"))
                edits.add(Edit(start, end, edit["newText"]))
        return sorted(edits)


def _place(path: str, position: dict[str, int]) -> Place:
    return Place(path, position["line"] + 1, position["character"] + 1)


class LanguageServers:
    def __init__(self, root: Root, chosen: dict[str, list[str]]) -> None:
        self._servers = {name: LanguageServer(root, command) for name, command in chosen.items()}

    def serving(self, path: str) -> LanguageServer | None:
        """A server for C also serves C++, one for TypeScript also JavaScript, and the reverse."""
        language = language_of(path)
        if not language:
            return None
        kin = (
            server for name, server in self._servers.items() if FAMILIES[name] == family_of(path)
        )
        return self._servers.get(language.name) or next(kin, None)

    def note_change(self, path: str, change: Change) -> None:
        """Folders and project files concern every server."""
        for name, server in self._servers.items():
            if family_of(path) in (FAMILIES[name], None):
                server.note_change(path, change)

    async def close(self) -> None:
        for server in self._servers.values():
            await server.close()
