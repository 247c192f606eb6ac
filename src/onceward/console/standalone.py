"""The console on its own, for the one person who holds its token."""

import secrets
import socket
from collections.abc import Callable

import uvicorn

from onceward.console import access
from onceward.console.app import Console
from onceward.ledger import Ledger


async def serve(
    ledger: Ledger, listener: socket.socket, user: str, announce: Callable[[str], None]
) -> None:
    """Serves until a signal comes. `announce` is given the address to open."""
    token = secrets.token_urlsafe(32)
    settings = uvicorn.Config(
        Console(ledger, access.only(token, user)),
        interface="asgi3",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    host, port = listener.getsockname()
    announce(f"http://{host}:{port}/#token={token}")  # A browser sends no fragment to anyone.
    await uvicorn.Server(settings).serve([listener])
