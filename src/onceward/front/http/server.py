"""Listens for HTTP, and stops in good order. uvicorn accepts the connections."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import uvicorn

from onceward.config import Settings
from onceward.core.contract import ENVELOPE_ROOM
from onceward.core.hosts import is_loopback
from onceward.front.http import tls
from onceward.front.http.app import App, Endpoints
from onceward.front.http.connection import HttpConnection
from onceward.front.http.exchange import Asgi, Receive, Send
from onceward.front.http.readiness import Readiness
from onceward.front.http.routes import Route
from onceward.front.http.scraping import Scraping
from onceward.front.http.watchdog import KEEP_IDLE
from onceward.front.mcp.server import McpServer
from onceward.front.packets.api import PacketApi
from onceward.front.reloads import Prepare

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The node decides when to stop, since writes must finish first.


async def serve_http(
    mcp_server: McpServer,
    listener: socket.socket,
    stop: asyncio.Event,
    mount: Callable[[App, str], None],
    on_reload: Callable[[Prepare], None],
) -> None:
    """`mount` is given the application and its address, to add routes of its own."""
    engine = mcp_server.engine
    host, port = listener.getsockname()[:2]
    app = App(engine.settings, is_local=is_loopback(host))
    endpoints = Endpoints(mcp_server, app.routes)
    PacketApi(mcp_server, app.authenticator).add_to(app.routes)
    readiness = Readiness(engine.ledger)
    app.routes.add("/readyz", Route(readiness.answer, is_public=True, takes_any_host=True))
    # Where a token is needed, a web page gains nothing by pointing its own name at this machine.
    metrics = Route(Scraping(engine).answer, takes_any_host=app.authenticator.is_on)
    app.routes.add("/metrics", metrics)
    context = tls.context(engine.settings.tls) if engine.settings.tls else None

    def connect(**options: Any) -> HttpConnection:
        return HttpConnection(app.serve, engine.settings.request_within, **options)

    async def application(scope: Asgi, receive: Receive, send: Send) -> None:
        """For HTTP/2 and WebSockets."""
        await scope["state"]["exchange"](scope, receive, send).serve(app.serve)

    server = _Server(
        uvicorn.Config(
            application,
            interface="asgi3",
            http=cast(Any, connect),
            ssl_context_factory=(lambda *_: context) if context else None,
            ws="none",
            ws_per_message_deflate=False,
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=KEEP_IDLE,
        )
    )
    _set_limits(server.config, engine.settings)
    on_reload(app.prepare)
    on_reload(lambda _: endpoints.follow_servers)
    on_reload(partial(_prepare, server.config, context))
    serving = asyncio.create_task(server.serve([listener]))
    scheme, host = "https" if context else "http", f"[{host}]" if ":" in host else host
    address = f"{scheme}://{host}:{port}"
    log.info("Listening on %s/mcp", address)
    mount(app, address)
    await stop.wait()
    readiness.is_stopping, app.keeps_connections = True, False
    await _linger(engine.settings.stop_delay, stop)
    server.should_exit = True
    mcp_servers = [endpoint.mcp_server for endpoint in endpoints]
    for each in mcp_servers:
        each.stopping.set()
    await engine.drain()
    await asyncio.gather(*(endpoint.close() for endpoint in endpoints))
    await asyncio.wait([serving], timeout=1)
    # What is still open waits for a server that will not answer now.
    for connection in list(server.server_state.connections):
        connection.transport.close()
    for task in list(server.server_state.tasks):
        task.cancel()
    server.force_exit = True
    await serving
    for each in mcp_servers:
        await each.cancel_tasks()


def _set_limits(config: uvicorn.Config, settings: Settings) -> None:
    config.ws_max_size = 2 * (settings.max_payload + ENVELOPE_ROOM)
    config.timeout_graceful_shutdown = int(settings.stop_within) + 3


def _prepare(
    config: uvicorn.Config, listening: ssl.SSLContext | None, settings: Settings
) -> Callable[[], None]:
    renewed = tls.context(settings.tls) if settings.tls else None

    def apply() -> None:
        _set_limits(config, settings)
        if listening and renewed:
            tls.renew(listening, renewed)
            log.info("Read the TLS certificate again")

    return apply


async def _linger(delay: float, stop: asyncio.Event) -> None:
    """A balancer sends calls here until it has seen `/readyz` fail. A second signal ends this."""
    if delay:
        log.info("Stopping in %g s (stop_delay), or at a second signal", delay)
        stop.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), delay)
        stop.set()
