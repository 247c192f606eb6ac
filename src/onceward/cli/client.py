"""A client in this process, which reaches the configured servers as any other client does."""

import contextlib
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from msgspec import structs

from onceward import __version__, config
from onceward.cli.logs import log_to_stderr
from onceward.cli.serving import load_servers
from onceward.engine import Engine
from onceward.front.gateway import Gateway
from onceward.front.outbox import Channel
from onceward.front.session import Inbound, Session
from onceward.ledger import open_ledger
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Notification, Request, Response
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import LOCAL


class Client(Channel):
    def __init__(self, gateway: Gateway) -> None:
        ledger = gateway.engine.ledger
        self.gateway = gateway
        self.on_progress: Callable[[Fields], None] | None = None
        self.operation_id: str | None = None  # Of the latest call that was admitted.
        self.session = Session(ledger.world.token(), LOCAL, ledger, self)
        # No handshake, which would start every server for a call that needs one.
        self.session.begin(mcp.Client(mcp.OLD, {}, {"name": "onceward", "version": __version__}))
        self.session.initialized()
        self._ids = itertools.count(1)

    def request(self, method: str, params: Fields) -> Inbound:
        return Inbound(Request(next(self._ids), method, params), self.session, self)

    def follows(self, operation_id: str) -> None:
        self.operation_id = operation_id

    def send(self, message: Notification | Request) -> None:
        if isinstance(message, Request):
            refusal = jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A command line cannot be asked")
            self.session.take(Response(message.id, refusal))
        elif message.method == mcp.PROGRESS and self.on_progress:
            self.on_progress(message.params)


@contextlib.asynccontextmanager
async def connected(file: Path | None, location: str | None, role: str) -> AsyncIterator[Client]:
    # A shell does not time out, so it needs no receipts, nor the tool that goes with them.
    settings = structs.replace(load_servers(file), answer_within=None, operation_tool=False)
    log_to_stderr(logging.WARNING)
    async with (
        contextlib.aclosing(await open_ledger(config.ledger_location(location))) as ledger,
        Engine(settings, ledger, role).running() as engine,
    ):
        client = Client(Gateway(engine, list(engine.targets.values()), merges=True))
        try:
            yield client
        finally:
            await engine.drain()
            client.gateway.end(client.session)
