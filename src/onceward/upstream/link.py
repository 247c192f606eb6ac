"""One live connection to a server: pairs answers with requests, and routes all else it says."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Protocol

from onceward.concurrency import Background
from onceward.config import ServerSettings
from onceward.core.text import masked, one_line
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Answer, Malformed, Notification, Request, RequestId, Response
from onceward.protocol.mcp import Client, Greeting
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.exchange import Exchange, Listener, MaybeSent, NotSent, Outcome, Unavailable
from onceward.upstream.transport import Transport

log = logging.getLogger(__name__)

REQUEST_PATIENCE = 60.0  # For what we ask on our own account, such as a list.
MAX_CANCELLED = 1000  # Cancelled requests that are kept for a late answer.
STILL_ACTIVE = 10.0  # How long a cancelled request may still be the source of a server's question.


class Bystanders(Protocol):
    """Those who hear what belongs to no request."""

    def notify(self, method: str, params: Fields) -> None: ...

    def sole_listener(self) -> Listener | None: ...


class Link:
    def __init__(
        self, settings: ServerSettings, transport: Transport, client: Client, bystanders: Bystanders
    ) -> None:
        self.settings, self.transport, self.client = settings, transport, client
        self.revision = client.revision
        self.greeting = Greeting(self.revision, {}, None)  # Until the handshake is done.
        self.fault: str | None = None  # Why it takes no more requests.
        self.on_retire: Callable[[], None] | None = None
        self._bystanders = bystanders
        self._loop = asyncio.get_running_loop()
        self.ids = itertools.count(1)
        self._open: dict[RequestId | None, Exchange] = {}
        self._cancelled: dict[RequestId | None, Exchange] = {}
        self._by_token: dict[int, Exchange] = {}
        self._questions: dict[RequestId, asyncio.Task[None]] = {}
        self._tasks = Background()
        self._ended_by: str | None = None  # Our own reason explains more than an exit status.
        self._closing: asyncio.Task[None] | None = None

    @property
    def is_new(self) -> bool:
        return self.revision >= mcp.NEW

    @property
    def is_closed(self) -> bool:
        return self._closing is not None and self._closing.done()

    @property
    def is_idle(self) -> bool:
        return all(exchange.method == "subscriptions/listen" for exchange in self._open.values())

    def send(
        self,
        method: str,
        params: Fields,
        listener: Listener | None = None,
        *,
        mirrors: headers.Mirrors | None = None,
        passed_headers: Mapping[str, str] | None = None,
    ) -> Exchange:
        routing: dict[str, str] = {}
        meta = members(params.get("_meta"))
        if self.is_new:
            meta |= self._stamp(listener.origin.client if listener else self.client)
            routing = {**(passed_headers or {}), **headers.build(method, params, mirrors or {})}
        exchange = self.expect(next(self.ids), method, listener, routing)
        if "progressToken" in meta:
            meta["progressToken"] = exchange.id
            self.route_progress(exchange.id, exchange)
        if self.fault is None:
            params = {**params, "_meta": meta} if meta else params
            self.transport.send(Request(exchange.id, method, params), exchange)
        else:
            self.end(exchange, NotSent(self.fault, stale=True))
        return exchange

    def _stamp(self, client: Client) -> Fields:
        meta = translate.stamp(client)
        if not client.is_new and mcp.TASKS in members(self.greeting.capabilities.get("extensions")):
            # We follow the server's tasks on behalf of a client that cannot know of them.
            declared = meta[mcp.CLIENT_CAPABILITIES]
            declared["extensions"] = members(declared.get("extensions")) | {mcp.TASKS: {}}
        return meta

    def expect(
        self, request_id: int, method: str, listener: Listener | None, routing: Mapping[str, str]
    ) -> Exchange:
        exchange = self._open[request_id] = Exchange(request_id, method, listener, routing)
        return exchange

    def route_progress(self, token: int, exchange: Exchange) -> None:
        exchange.progress_token = token
        self._by_token[token] = exchange

    async def request(
        self,
        method: str,
        params: Fields,
        listener: Listener | None = None,
        *,
        mirrors: headers.Mirrors | None = None,
    ) -> Answer:
        """For requests that change nothing. Raises Unavailable if no answer comes."""
        exchange = self.send(method, params, listener, mirrors=mirrors)
        try:
            async with asyncio.timeout(min(self.settings.defaults.deadline, REQUEST_PATIENCE)):
                outcome = await exchange.wait()
        except TimeoutError:
            outcome = MaybeSent(f"{method} took too long")
        finally:
            self.cancel(exchange, "No longer needed")
        if isinstance(outcome, Answer):
            return outcome
        raise Unavailable(f"Server {self.settings.name} did not answer: {outcome.reason}")

    async def answers_ping(self) -> bool:
        exchange = self.send("ping", {})
        try:
            return isinstance(await asyncio.wait_for(exchange.wait(), 2), Answer)
        except TimeoutError:
            self.end(exchange, MaybeSent("it is busy"))
            return True

    def tell(self, method: str, params: Fields) -> None:
        if self.fault is None:
            self.transport.send(Notification(method, params), None)

    def cancel(self, exchange: Exchange, reason: str) -> None:
        """Asks the server to stop. The exchange stays open where a late answer could come."""
        if self._open.pop(exchange.id, None) is None:
            return
        exchange.cancelled_at = self._loop.time()
        self._cancelled[exchange.id] = exchange
        if self.settings.send_cancels or exchange.method == "subscriptions/listen":
            if self.is_new and self.transport.hang_up(exchange):
                self.end(exchange, MaybeSent("it was cancelled"))
            else:
                self.tell(mcp.CANCELLED, {"requestId": exchange.id, "reason": reason})
        if len(self._cancelled) > MAX_CANCELLED:
            oldest = next(iter(self._cancelled.values()))
            self.transport.hang_up(oldest)
            self.end(oldest, MaybeSent("it was cancelled"))
        self._close_if_spent()

    def end(self, exchange: Exchange, outcome: Outcome) -> None:
        if exchange.outcome is not None:
            return
        exchange.outcome = outcome
        if self._open.pop(exchange.id, None) is None:
            self._cancelled.pop(exchange.id, None)
        if exchange.progress_token is not None:
            self._by_token.pop(exchange.progress_token, None)
        if exchange.on_end:
            exchange.on_end(outcome)
        if self.fault is not None:
            self._close_if_spent()

    def retire(self, cause: str) -> None:
        if self.fault is None:
            self.fault = cause
            if self.on_retire:
                self.on_retire()
            self._close_if_spent()

    def lose(self, cause: str) -> None:
        cause = self._ended_by or cause
        self.retire(cause)
        self.fault = cause
        for exchange in [*self._open.values(), *self._cancelled.values()]:
            self.end(exchange, MaybeSent(cause))

    def _close_if_spent(self) -> None:
        if self.fault is not None and self.is_idle:
            self._begin_closing(self.fault, at_once=False)

    async def close(self, cause: str = "it was stopped", *, at_once: bool = False) -> None:
        self._ended_by = cause if self.fault is None else None
        await asyncio.shield(self._begin_closing(cause, at_once=at_once))

    def _begin_closing(self, cause: str, *, at_once: bool) -> asyncio.Task[None]:
        async def close() -> None:
            await self._tasks.cancel()
            await self.transport.close(at_once=at_once)
            self.lose(self.fault or cause)

        if self._closing is None:
            self._closing = self._loop.create_task(close())
            self.retire(cause)
        return self._closing

    def receive(self, data: bytes | Oversized, parent: Exchange | None) -> None:
        parsed = self._parse(data)
        for message in parsed if isinstance(parsed, list) else [parsed]:
            if isinstance(message, Response):
                self._answered(message)
            elif isinstance(message, Notification):
                self._notified(message.method, message.params, parent)
            elif isinstance(message, Request):
                self._asked(message, parent)
            else:
                self._garbled(message, data, parent)

    def _parse(self, data: bytes | Oversized) -> jsonrpc.Incoming | list[jsonrpc.Incoming]:
        if isinstance(data, Oversized):
            return jsonrpc.read(data, self.transport.max_message)
        parsed = jsonrpc.parse(data)
        if (
            isinstance(parsed, Malformed)
            and (text := data.decode(errors="replace").encode()) != data
        ):
            parsed = jsonrpc.parse(text)
            if not isinstance(parsed, Malformed):
                self._warn("sent bytes that are not UTF-8, which became U+FFFD")
        return parsed

    def _answered(self, response: Response) -> None:
        if exchange := self._open.get(response.id) or self._cancelled.get(response.id):
            self.end(exchange, response.answer)
        else:
            said = f": {response.answer.error_message}" if response.answer.is_error else ""
            self._warn(f"answered with id {response.id!r}, which no open request has{said}")

    def _garbled(
        self, message: Malformed, data: bytes | Oversized, parent: Exchange | None
    ) -> None:
        exchange = self._open.get(message.id) if message.is_response else None
        if exchange := exchange or (parent if message.is_response else None):
            self.end(exchange, MaybeSent(f"its answer is unusable. {message.cause}", True))
        elif isinstance(data, Oversized):
            self._warn(f"sent a message that was dropped. {message.cause}")
        elif data.strip():
            self._warn(f"wrote something that is not MCP: {data.decode(errors='replace')}")

    def _notified(self, method: str, params: Fields, parent: Exchange | None) -> None:
        if method == mcp.PROGRESS:
            token = plain(params.get("progressToken"))
            parent = self._by_token.get(token) if type(token) is int else None
            if parent is None:
                return
        elif method == mcp.CANCELLED:
            self._withdrawn(plain(params.get("requestId")))
            return
        elif (listen := plain(members(params.get("_meta")).get(mcp.SUBSCRIPTION_ID))) is not None:
            parent = self._open.get(listen) if type(listen) is int else None
            if parent is None:
                return
        elif method in mcp.LIST_CHANGES or method == mcp.RESOURCE_UPDATED:
            parent = None  # These concern every client, whichever call caused them.
        elif parent is None:
            parent = self._guess_parent()
            if parent is None and method == mcp.LOG and self._callers():
                return  # It may be about one client's call, and must not reach another.
        if parent is None or parent.listener is None:
            self._bystanders.notify(method, params)
        elif parent.cancelled_at is None:
            parent.listener.notify(method, params)

    def _withdrawn(self, request_id: object) -> None:
        if not isinstance(request_id, int | str):
            return
        if question := self._questions.get(request_id):
            question.cancel()
        elif (listen := self._open.get(request_id)) and listen.method == "subscriptions/listen":
            self.end(listen, MaybeSent("it ended the subscription"))

    def _callers(self) -> list[Exchange]:
        """The clients' requests that could be behind a message that names no parent."""
        since = self._loop.time() - STILL_ACTIVE
        recent = (e for e in self._cancelled.values() if (e.cancelled_at or 0) > since)
        exchanges = itertools.chain(recent, self._open.values())
        return [e for e in exchanges if e.listener and e.method != "subscriptions/listen"]

    def _guess_parent(self) -> Exchange | None:
        """The latest open request, but only if no other client could be the one meant."""
        callers = self._callers()
        clients = {e.listener.origin.session or e.listener for e in callers if e.listener}
        return callers[-1] if len(clients) == 1 and callers[-1].cancelled_at is None else None

    def _asked(self, request: Request, parent: Exchange | None) -> None:
        if request.method == "ping":
            self.transport.send(Response(request.id, Answer({})), None)
            return
        parent = parent if parent and parent.listener else self._guess_parent()
        listener = parent.listener if parent and parent.cancelled_at is None else None
        if parent is None and not self._callers():
            listener = self._bystanders.sole_listener()
        if listener is None:
            refusal = jsonrpc.error(jsonrpc.INTERNAL_ERROR, "Cannot tell which client to ask")
            self.transport.send(Response(request.id, refusal), None)
        else:
            self._questions[request.id] = self._tasks.start(self._ask(request, listener))

    async def _ask(self, request: Request, listener: Listener) -> None:
        try:
            answer = await listener.ask(request.method, request.params)
        finally:
            self._questions.pop(request.id, None)
        self.transport.send(Response(request.id, answer), None)

    def _warn(self, text: str) -> None:
        log.warning("%s %s", self.settings.name, one_line(masked(text, self.settings.secrets)))
