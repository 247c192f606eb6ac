"""Files and folders under the root, and the machine's load, as resources."""

import base64
import json
import mimetypes
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from mcp import MCPError, types

from onceward.servers.root import OutsideRoot, Root
from onceward.servers.shell import machine
from onceward.servers.shell.shapes import printable
from onceward.servers.text import NotText, decode

FILE_LIMIT = 1024 * 1024
PAGE = 500
_JSON = "application/json"
_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}
_FILE_URI = re.compile(r"file://(?:localhost)?(/[^?#]*)(?:\?offset=([0-9]{1,9}))?")


class Resources:
    def __init__(self, root: Root) -> None:
        self._root = root
        self.gauges: dict[str, tuple[Callable[[], object], str]] = {
            "system://cpu": (machine.cpu, "Use of each core in percent, and the load average."),
            "system://memory": (machine.memory, "Memory and swap, in bytes."),
            "system://disk": (partial(machine.disk, root.path), "The root's disk, in bytes."),
            "system://processes": (machine.processes, "The processes that hold the most memory."),
        }

    def templates(self) -> types.ListResourceTemplatesResult:
        template = types.ResourceTemplate(
            name="file",
            uri_template=self._root.path.as_uri().removesuffix("/") + "/{+path}",
            description="A file under the root, or the entries of a folder.",
        )
        return types.ListResourceTemplatesResult(resource_templates=[template])

    def listing(self, cursor: str | None) -> types.ListResourcesResult:
        """The root's own entries. The template reaches those further down."""
        if not re.fullmatch("[0-9]{0,9}", cursor or ""):
            raise MCPError(types.INVALID_PARAMS, f"{cursor!r} is not a cursor of this server")
        offset, root = int(cursor or 0), self._root.path
        with _explained(root.as_uri()):
            page = _folder(root, offset)
        found = [] if offset else self._fixed()
        for entry in page["entries"]:
            with suppress(OutsideRoot):
                self._locate(entry["uri"])
                found.append(types.Resource(name=entry["name"], uri=entry["uri"]))
        following = str(offset + PAGE) if page["next"] else None
        return types.ListResourcesResult(resources=found, next_cursor=following)

    def read(self, uri: str) -> types.TextResourceContents | types.BlobResourceContents:
        with _explained(uri):
            if uri in self.gauges:
                return _as_json(uri, self.gauges[uri][0]())
            path, offset = self._locate(uri)
            if path.is_dir():
                return _as_json(uri, _folder(path, offset))
            data = self._root.read_bytes(path, FILE_LIMIT)
        kind = mimetypes.guess_type(path.name)[0]
        try:
            text = decode(data).text
        except NotText:
            kind, blob = kind or "application/octet-stream", base64.b64encode(data).decode()
            return types.BlobResourceContents(uri=uri, mime_type=kind, blob=blob)
        return types.TextResourceContents(uri=uri, mime_type=kind or "text/plain", text=text)

    def check(self, uri: str) -> None:
        """Refuses what can never be read. A file that does not exist yet is fine."""
        if uri not in self.gauges:
            with _explained(uri):
                self._locate(uri)

    def version(self, uri: str) -> object:
        """A value that changes when the resource does."""
        try:
            if uri in self.gauges:
                return self.gauges[uri][0]()
            path, offset = self._locate(uri)
            if path.is_dir():
                return _folder(path, offset)
            status = path.stat()
        except (OSError, OutsideRoot):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _fixed(self) -> list[types.Resource]:
        described = [(uri.rpartition("/")[2], uri, text) for uri, (_, text) in self.gauges.items()]
        described.append(("root", self._root.path.as_uri(), "The entries of the root folder."))
        return [
            types.Resource(name=name, uri=uri, description=text, mime_type=_JSON)
            for name, uri, text in described
        ]

    def _locate(self, uri: str) -> tuple[Path, int]:
        if not (match := _FILE_URI.fullmatch(uri)):
            raise OutsideRoot("there is no such resource")
        return self._root.resolve(os.fsdecode(unquote_to_bytes(match[1]))), int(match[2] or 0)


@contextmanager
def _explained(uri: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OutsideRoot) as fault:
        reason = fault.strerror if isinstance(fault, OSError) else printable(str(fault))
        raise MCPError(types.INVALID_PARAMS, f"{uri}: {reason}", {"uri": uri}) from None


def _as_json(uri: str, value: object) -> types.TextResourceContents:
    text = json.dumps(value, ensure_ascii=False)
    return types.TextResourceContents(uri=uri, mime_type=_JSON, text=text)


def _folder(folder: Path, offset: int) -> dict[str, Any]:
    """Links are not followed, so nothing is told of what lies outside the root."""
    names, entries, end = sorted(os.listdir(folder)), [], offset + PAGE  # noqa: PTH208
    for name in names[offset:end]:
        with suppress(OSError):
            status = (folder / name).lstat()
            entries.append(
                {
                    "name": printable(name),
                    "uri": (folder / name).as_uri(),
                    "kind": _KINDS.get(stat.S_IFMT(status.st_mode), "other"),
                    "size": status.st_size,
                    "modified": status.st_mtime,
                }
            )
    following = f"{folder.as_uri()}?offset={end}" if end < len(names) else None
    return {"entries": entries, "total": len(names), "next": following}
