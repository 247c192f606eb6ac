"""Adds the servers that only a client's file knows of, for a command that must reach them."""

import contextlib
from collections.abc import AsyncIterator, Collection, Iterator
from pathlib import Path

from msgspec import structs

from onceward import config
from onceward.config import ConfigError, ServerSettings, Settings
from onceward.config.clients.entries import Entry, read_entries, wrapped_servers
from onceward.config.clients.files import find_files
from onceward.doctor import entries, launches
from onceward.engine.servers import fingerprint_of
from onceward.library.client import LocalClient, open_client


@contextlib.asynccontextmanager
async def connected_to(
    file: Path | None, location: str | None, role: str, secret: bytes, wanted: Collection[str]
) -> AsyncIterator[LocalClient]:
    """A node with the configured servers, and the wrapped ones that have these fingerprints.

    A fingerprint shows that this very command has run here before, so even a project's file is
    trusted with it.
    """
    settings = _configured(file)
    servers = {each.name: each for each in settings.servers}
    missing = set(wanted) - {fingerprint_of(each, secret) for each in settings.servers}
    found: dict[str, list[ServerSettings]] = {}
    for server in _wrapped(with_projects=True) if missing else ():
        # Unless its entry says, a client starts a server in a folder of its own choice.
        for folder in dict.fromkeys([server.cwd, str(Path.cwd()), str(Path.home()), "/"]):
            placed = structs.replace(server, cwd=folder)
            if (fingerprint := fingerprint_of(placed, secret)) in missing:
                found.setdefault(fingerprint, []).append(placed)
    for first, *others in found.values():
        if any((it.env, it.headers) != (first.env, first.headers) for it in others):
            cause = f"Several clients' entries start {first.name} alike, with other variables"
            raise ConfigError(f"{cause}. Give the right one as [servers.{first.name}] in --config")
        servers[first.name] = first
    settings = structs.replace(settings, servers=tuple(servers.values()))
    async with open_client(settings, config.ledger_location(location), role) as client:
        yield client


def with_every_server(file: Path | None) -> Settings:
    """A wrapped server's tools get its name for a prefix. No project's file is read."""
    settings = _configured(file)
    servers = {each.name: each for each in settings.servers}
    for server in _wrapped(with_projects=False):
        servers.setdefault(server.name, server)
    return structs.replace(settings, servers=tuple(servers.values()))


def _configured(file: Path | None) -> Settings:
    """It serves no plans, so that a faulty one does not stop the command."""
    return structs.replace(config.load(file, wrapped=wrapped_servers(Path.cwd())), plans=None)


def _wrapped(*, with_projects: bool) -> Iterator[ServerSettings]:
    for file in (it for it in find_files(Path.cwd()) if with_projects or it.project is None):
        with contextlib.suppress(ConfigError):  # `doctor` tells of those.
            for entry in (it.filled() for it in read_entries(file) if it.is_wrapped):
                yield from _servers_of(entry)


def _servers_of(entry: Entry) -> Iterator[ServerSettings]:
    with contextlib.suppress(ConfigError):
        for launch in [] if entries.obstacle(entry) else launches.from_entry(entry)[0]:
            server = launch.server
            env = {**entry.env, **server.env} if server.command else server.env
            yield structs.replace(server, env=env, prefix=f"{server.name}__")
