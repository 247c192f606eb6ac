"""One gateway process, and a client's connection to it."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

from onceward.front.mcp.duplex import Duplex
from onceward.front.mcp.outbox import report
from onceward.ledger import Ledger, LedgerError
from onceward.node import open_node
from simulation.disk import Database
from simulation.loop import Host

HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}}


@dataclass
class Request:
    id: int
    params: dict
    connection: "Connection"
    sent_at: float
    answers: list = field(default_factory=list)
    progress: list = field(default_factory=list)
    answered_at: float | None = None
    synced_state: str | None = None  # Of its operation, at the moment of the answer.
    is_cancelled: bool = False
    gave_up_at: float | None = None  # When it was cancelled, or its connection closed unanswered.
    timed_out_in_silence: bool = False
    was_stalled: bool = False
    over: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def result(self):
        return self.answers[0].get("result", {}) if self.answers else {}

    @property
    def error(self):
        return self.answers[0].get("error", {}) if self.answers else {}

    @property
    def tag(self):
        return self.result.get("_meta", {}).get("onceward/operation", {})

    @property
    def text(self):
        blocks = self.result.get("content", ())
        return self.error.get("message") or " ".join(block["text"] for block in blocks)

    @property
    def was_read(self):
        return bool(self.answers) and not self.is_cancelled


class Node(Host):
    def __init__(self, history):
        super().__init__()
        self.history, self.loop = history, history.loop
        self.on_death = self._died
        self.connections, self.was_frozen = [], False
        self.settings = history.settings
        self.gateway, self.stop = None, asyncio.Event()
        self.loop.create_task(self._serve(), context=self.context.copy())

    async def _serve(self):
        history = self.history
        self.ledger = Ledger(Database(history.disk, self), history.world)
        merges = history.settings.plans is not None or history.has_reloads
        opening = open_node(
            history.settings, self.ledger, "simulated", merges=merges, dialer=history.bank.dialer
        )
        with contextlib.suppress(LedgerError):
            async with opening as self.whole:
                self.whole.keep_house()
                self.gateway = self.whole.mcp_server
                await self.stop.wait()
                await self.whole.engine.drain()
                for connection in self.connections:
                    await connection.duplex.close(within=1)

    def reload(self, settings):
        def reload():
            self.settings = settings
            self.whole.reload(lambda: settings)

        self.loop.after(0, reload, host=self)

    @property
    def lacks_server(self):
        return self.gateway is not None and not self.gateway.engine.settings.servers

    def _died(self):
        self.history.log("node died")
        self.history.bank.host_died(self)
        for connection in self.connections:
            connection.hang_up()

    @property
    def is_serving(self):
        return self.gateway is not None and not self.is_dead and not self.stop.is_set()


class Connection:
    def __init__(self, node, name):
        self.node, self.loop = node, node.loop
        self.is_closed = self._is_stalled = False
        self.duplex = Duplex(node.gateway)
        self._requests = {}
        self._last_write = 0.0
        node.connections.append(self)
        self.loop.create_task(self._read(), context=node.context.copy())
        hello = {**HELLO, "clientInfo": {"name": name}}
        self._write({"id": 0, "method": "initialize", "params": hello})

    def _on_node(self, callback, *args):
        """Takes a moment, but keeps the order."""
        delay = self.node.history.dice.uniform(0, 0.002)
        self._last_write = max(self._last_write + 1e-6, self.loop.now + delay)
        self.loop.after(self._last_write - self.loop.now, callback, *args, host=self.node)

    def _write(self, message):
        self._on_node(self.duplex.receive, json.dumps({"jsonrpc": "2.0", **message}).encode())

    def call(self, params):
        request = Request(len(self._requests) + 1, params, self, self.loop.now)
        self._requests[request.id] = request
        requests = self.node.history.requests
        meta = {**params.get("_meta", {}), "progressToken": request.id, "number": len(requests)}
        requests.append(request)
        self._write({"id": request.id, "method": "tools/call", "params": {**params, "_meta": meta}})
        return request

    def cancel(self, request, reason):
        request.is_cancelled, request.gave_up_at = True, self.loop.now
        params = {"requestId": request.id, "reason": reason}
        self._write({"method": "notifications/cancelled", "params": params})

    def end_session(self):
        self._on_node(self.node.gateway.end, self.duplex.session)
        self.hang_up()

    def hang_up(self):
        self.is_closed = True
        for request in self._requests.values():
            if not request.answers and request.gave_up_at is None:
                request.gave_up_at = self.loop.now
            request.over.set()

    def stall(self):
        """The client stops reading, and the gateway cannot tell for a while."""
        self._is_stalled = True
        self.hang_up()

    async def _read(self):
        while messages := await self.duplex.outbox.take():
            if self._is_stalled:
                await asyncio.sleep(2)
            for message in messages if not self.is_closed else ():
                self._receive(json.loads(message.body))
            report(messages, written=not self.is_closed)

    def _receive(self, message):
        history = self.node.history
        if "progress" in message.get("params", {}):
            params = message["params"]
            self._requests[params["progressToken"]].progress.append(params["progress"])
        elif request := self._requests.get(message.get("id")):
            request.answers.append(message)
            request.answered_at = self.loop.now
            request.synced_state = history.disk.synced.get(request.tag.get("id"), [None])[0]
            history.log("answer", request.params["arguments"], request.tag or message)
            request.over.set()
