"""`onceward login` and `onceward logout`."""

import asyncio
import os
import threading
import webbrowser
from collections.abc import Sequence
from pathlib import Path

from msgspec import structs

from onceward import config
from onceward.cli.exits import Exit, Failure, require_new_sdk
from onceward.cli.ui import output
from onceward.config import ServerSettings
from onceward.config.clients.entries import Entry, wrapped_servers
from onceward.config.command_line import is_url
from onceward.config.errors import nearest
from onceward.core.text import printable
from onceward.upstream import logins
from onceward.upstream.logins import LoginError, LoginFile, has_own_credentials


async def login(
    file: Path | None,
    named: str,
    *,
    scope: str | None,
    client_id: str | None,
    port: int,
    opens_browser: bool,
    client_metadata: str | None = None,
) -> Exit:
    server = _remote_server(file, named)
    if has_own_credentials(server):
        cause = f"{server.name} has credentials of its own, so a login would not be used"
        raise Failure(f"{cause}. Remove its Authorization header, or its URL's user", Exit.USAGE)
    require_new_sdk("`onceward login`")
    from onceward.upstream.authorization import LoginOptions, authorize  # The SDK is slow to load.

    def visit(page: str) -> None:
        output.remark(f"To log in to {server.name}, open {page}")
        if opens_browser:  # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[page], daemon=True).start()

    secret = os.environ.get("ONCEWARD_CLIENT_SECRET") or None
    options = LoginOptions(
        scope=scope,
        client_id=client_id,
        client_secret=secret,
        client_metadata=client_metadata,
        port=port,
    )
    try:
        granted = await authorize(server, options, visit)
        await asyncio.to_thread(LoginFile(server.url or "").save, granted)
    except LoginError as fault:
        raise Failure(f"Cannot log in to {server.name}: {fault}") from None
    output.write(printable(f"Logged in to {server.name}.\n"))
    return Exit.OK


def logout(file: Path | None, named: str) -> None:
    server = _remote_server(file, named)
    stored = LoginFile(server.url or "")
    if not stored.path.exists():
        output.write(printable(f"There is no login to {server.name}.\n"))
        return
    try:
        removed = stored.remove()
    except LoginError as fault:
        raise Failure(f"Cannot log out of {server.name}: {fault}") from None
    try:
        if removed:
            logins.revoke(removed)
    except LoginError as fault:
        output.remark(f"The tokens are deleted here, but were not revoked: {fault}")
    output.write(printable(f"Logged out of {server.name}.\n"))


def _remote_server(file: Path | None, named: str) -> ServerSettings:
    """By its URL, its name in the configuration, or the name that a client wraps it under."""
    if is_url([named]):
        return _at(named, file)
    wrapped = wrapped_servers(Path.cwd())
    servers = {server.name: server for server in config.load(file, wrapped=wrapped).servers}
    if named not in (names := [*servers, *wrapped]):
        hint = f"The nearest is `{nearest(named, names)}`" if names else "Give its URL"
        raise Failure(f"No server `{named}` is configured. {hint}", Exit.USAGE)
    server = servers.get(named) or _behind(wrapped[named], named, file)
    if server is None or not server.url:
        raise Failure(f"{named} is a command. Only a server with a URL has a login", Exit.USAGE)
    return server


def _behind(entry: Entry, name: str, file: Path | None) -> ServerSettings | None:
    wrapping = entry.filled().wrapping
    if not (wrapping and wrapping.is_remote):
        return None
    headers = [f"{key}: {value}" for key, value in wrapping.headers.items()]
    return structs.replace(_at(wrapping.target[0], file, headers), name=name)


def _at(url: str, file: Path | None, headers: Sequence[str] = ()) -> ServerSettings:
    return config.load_wrapped(
        file, target=[url], name=None, headers=headers, answer_within=None, deadline=None
    ).servers[0]
