"""`onceward console`, and the same page at /console for `--http`."""

import contextlib
import logging
import os
import secrets
import shlex
import socket
from collections.abc import AsyncIterator, Collection
from pathlib import Path

from onceward import config
from onceward.cli import run_async
from onceward.cli.exits import Failure
from onceward.cli.opening import actor, ledger_at
from onceward.cli.ui import output
from onceward.console import access
from onceward.console.access import Rejected
from onceward.core.callers import Caller
from onceward.front.http.app import App
from onceward.front.http.exchange import HttpError
from onceward.front.http.mount import Application, Mount
from onceward.front.http.routes import Route
from onceward.node import Node

log = logging.getLogger(__name__)

PREFIX = "/console"


def mount_console(node: Node, location: str | None, app: App, address: str) -> None:
    """It takes the callers' tokens. Where there are none, it gets one of its own."""
    authenticator, own_token = app.authenticator, secrets.token_urlsafe(32)

    flags = _flags(location)

    async def as_caller(token: str) -> Caller:
        try:
            return await authenticator.caller({"authorization": f"Bearer {token}"})
        except HttpError as fault:
            # Another token mends a missing scope, so the page is to ask for one.
            raise Rejected(401 if fault.status == 403 else fault.status, str(fault)) from None

    def load(prefix: str) -> Application:
        from onceward.console.app import Console
        from onceward.console.jobs import Jobs

        authorize = as_caller if authenticator.is_on else access.only(own_token, actor())
        jobs = Jobs(lambda _: contextlib.nullcontext(node))
        # The gateway has checked the Host by then.
        return Console(
            node.ledger, authorize, jobs, flags=flags, prefix=prefix, allows_host=lambda _: True
        )

    app.routes.add_prefix(PREFIX, Route(Mount(lambda: load(PREFIX)), is_public=True))
    app.routes.add_prefix("/api/v1", Route(Mount(lambda: load("")), is_public=True))
    node.notifications.console = f"{address}{PREFIX}/"
    fragment = "" if authenticator.is_on else f"#token={own_token}"
    log.info("The console is at %s%s/%s", address, PREFIX, fragment)


def serve(file: Path | None, location: str | None, port: int) -> None:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as fault:
        cause = os.strerror(fault.errno) if fault.errno else fault
        raise Failure(f"Cannot listen on 127.0.0.1:{port}: {cause}") from None
    with listener:
        run_async(_serve(file, location, listener))


async def _serve(file: Path | None, location: str | None, listener: socket.socket) -> None:
    from onceward.cli import wrapped
    from onceward.console import app
    from onceward.console.jobs import Jobs

    @contextlib.asynccontextmanager
    async def open_node(servers: Collection[str]) -> AsyncIterator[Node]:
        """Only while it has a run to make, so the console itself needs no configuration."""
        secret = ledger.database.secret
        async with wrapped.connected_to(file, location, "console", secret, servers) as client:
            yield client.node

    def announce() -> None:
        host, port = listener.getsockname()
        output.remark(
            "Open this address. Whoever has it can settle, approve and undo. Ctrl-C stops"
        )
        output.write(f"http://{host}:{port}/#token={token}\n")  # A browser sends no fragment.

    token = secrets.token_urlsafe(32)
    async with ledger_at(location) as ledger, contextlib.aclosing(Jobs(open_node)) as jobs:
        console = app.Console(ledger, access.only(token, actor()), jobs, flags=_flags(location))
        await app.serve(console, listener, announce)


def _flags(location: str | None) -> str:
    """A URL is left out, since it may hold a password."""
    is_file = location is not None and "://" not in location
    return f" --ledger {shlex.quote(config.ledger_location(location))}" if is_file else ""
