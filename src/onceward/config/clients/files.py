"""Finds the clients' files on this machine."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from onceward.config.clients.known import CLIENTS, OTHER, Client
from onceward.config.clients.source import Source
from onceward.config.locations import expand_home


class ClientFile(Struct, frozen=True):
    path: Path
    clients: tuple[Client, ...]  # Several read `.mcp.json`.
    project: Path | None = None  # The folder of a project, whose files other people share.

    @property
    def title(self) -> str:
        return " and ".join(client.title for client in self.clients)


def find_files(folder: Path, only: Iterable[str] = ()) -> list[ClientFile]:
    """The user's files, then those of the project in `folder`. `only` has names of clients."""
    found: dict[Path, ClientFile] = {}
    for file in _candidates(folder.absolute()):
        real = file.path.resolve()
        first = found.setdefault(real, file)
        if file.clients[0] not in first.clients:
            found[real] = ClientFile(first.path, first.clients + file.clients, first.project)
    names = set(only)
    return [f for f in found.values() if not names or names & {c.name for c in f.clients}]


def identify(path: Path, client: Client | None = None, source: Source | None = None) -> ClientFile:
    """Whose file this is: by its place, else its name, else its tables. Raises ConfigError."""
    path = Path(expand_home(str(path))).absolute()
    for folder in path.parents[:3]:
        for file in find_files(folder, [client.name] if client else []):
            if file.path.resolve() == path.resolve():
                return file
    return ClientFile(path, (client or _by_name(path) or by_tables(source or Source(path)),))


def _candidates(folder: Path) -> Iterator[ClientFile]:
    for client in CLIENTS.values():
        for pattern in client.user_files:
            start, _, rest = pattern.partition("/")
            if base := _base(start):
                yield from (ClientFile(path, (client,)) for path in _matches(Path(base), rest))
    for client in CLIENTS.values():
        for pattern in client.project_files:
            yield from (ClientFile(path, (client,), folder) for path in _matches(folder, pattern))


def _matches(base: Path, pattern: str) -> list[Path]:
    paths = sorted(base.glob(pattern)) if "*" in pattern else [base / pattern]
    return [path.absolute() for path in paths if os.path.isfile(path)]  # noqa: PTH113


def _base(start: str) -> str | None:
    home = Path(expand_home("~"))
    config = os.environ.get("XDG_CONFIG_HOME") or str(home / ".config")
    apps = {"darwin": f"{home}/Library/Application Support", "win32": os.environ.get("APPDATA")}
    own = {"~": str(home), "$CONFIG": config, "$APP": apps.get(sys.platform, config)}
    return own[start] if start in own else os.environ.get(start[1:])


def _by_name(path: Path) -> Client | None:
    """A copy may keep a name that only one client uses."""
    names = {"claude_desktop_config.json": "claude-desktop", "cline_mcp_settings.json": "cline"}
    names |= {".claude.json": "claude-code", "mcp_config.json": "windsurf"}
    return CLIENTS.get(names.get(path.name, ""))


def by_tables(source: Source) -> Client:
    if source.syntax == "json" and "projects" in source.data:
        return CLIENTS["claude-code"]
    if "mcpServers" in source.data:
        return CLIENTS["continue"] if source.syntax == "yaml" else OTHER
    return next((c for c in CLIENTS.values() if c.tables[0][0] in source.data), OTHER)
