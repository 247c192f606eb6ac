"""One live connection to a server: sends requests, and pairs answers with them."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Mapping

from onceward.config import ServerSettings
from onceward.core import trace_context
from onceward.core.text import masked, one_line
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.framing import EDGE, Oversized
from onceward.protocol.jsonrpc import Answer, Malformed, Notification, Request, Response
from onceward.protocol.mcp import Client, Greeting
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.exchange import Exchange, Listener, MaybeSent, NotSent, Outcome, Unavailable
from onceward.upstream.message_router import MessageRouter, SubscriberSink
from onceward.upstream.pending import LISTEN, Pending
from onceward.upstream.transport import Transport

log = logging.getLogger(__name__)

OWN_REQUEST_TIMEOUT = 60.0  # For what we ask on our own account, such as a list.


class Link:
    def __init__(
        self,
        settings: ServerSettings,
        transport: Transport,
        client: Client,
        subscribers: SubscriberSink,
    ) -> None:
        self.settings, self.transport, self.client = settings, transport, client
        self.revision = client.revision
        self.greeting = Greeting(self.revision, {}, None)  # Until the handshake is done.
        self.fault: str | None = None  # Why it takes no more requests.
        self.on_retire: Callable[[], None] | None = None
        self.ids = itertools.count(1)
        self._pending, self._new_future = Pending(), asyncio.get_running_loop().create_future
        self._router = MessageRouter(self._pending, transport, subscribers)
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
        return self._pending.is_idle

    @property
    def may_answer_late(self) -> bool:
        return bool(self._pending.of_clients())

    def configure(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.transport.configure(settings)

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
        meta = params.get("_meta")
        meta = meta.copy() if type(meta) is dict else members(meta)
        if self.revision >= mcp.NEW:
            meta |= self._stamp(listener.origin.client if listener else self.client)
            routing = {**(passed_headers or {}), **headers.build(method, params, mirrors or {})}
        if trace_context.PARENT in meta:  # For whatever reads only HTTP, such as a proxy.
            routing |= trace_context.found_in(meta)
        exchange = Exchange(next(self.ids), method, listener, routing, self._new_future())
        self._pending.open[exchange.id] = exchange
        if "progressToken" in meta:
            meta["progressToken"] = exchange.id
            self.route_progress(exchange.id, exchange)
        if self.fault is None:
            params = {**params, "_meta": meta} if meta else params
            try:
                self.transport.send(Request(exchange.id, method, params), exchange)
            except MemoryError:
                self.end(exchange, NotSent("the request does not fit in the gateway's memory"))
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

    def expect(self, request_id: int, method: str, listener: Listener) -> Exchange:
        """For a request that another process sent."""
        exchange = Exchange(request_id, method, listener, {}, self._new_future())
        self._pending.open[request_id] = exchange
        return exchange

    def route_progress(self, token: int, exchange: Exchange) -> None:
        exchange.progress_token = token
        self._pending.by_token[token] = exchange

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
            async with asyncio.timeout(min(self.settings.defaults.deadline, OWN_REQUEST_TIMEOUT)):
                outcome = await exchange.ended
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
            return isinstance(await asyncio.wait_for(exchange.ended, 2), Answer)
        except TimeoutError:
            self.end(exchange, MaybeSent("it is busy"))
            return True

    def tell(self, method: str, params: Fields) -> None:
        if self.fault is None:
            self.transport.send(Notification(method, params), None)

    def release(self, exchange: Exchange) -> bool:
        if exchange.is_held and exchange.may_leave and not exchange.may_leave():
            self.end(exchange, NotSent("Onceward lost the right to send it", is_forbidden=True))
        if exchange.outcome is not None or exchange.cancelled_at is not None:
            return False
        exchange.is_held = False
        return True

    def cancel(self, exchange: Exchange, reason: str) -> None:
        """Withdraws a request that has not left, or else asks the server to stop.

        In the second case the exchange stays open where a late answer could come.
        """
        if exchange.is_held:
            self.end(exchange, NotSent("it was withdrawn before it left"))
        if not self._pending.cancel(exchange):
            return
        if self.settings.send_cancels or exchange.method == LISTEN:
            if self.is_new and self.transport.hang_up(exchange):
                self.end(exchange, MaybeSent("it was cancelled"))
            else:
                self.tell(mcp.CANCELLED, {"requestId": exchange.id, "reason": reason})
        if oldest := self._pending.one_too_many():
            self.transport.hang_up(oldest)
            self.end(oldest, MaybeSent("it was cancelled"))
        self._close_if_spent()

    def end(self, exchange: Exchange, outcome: Outcome) -> None:
        if exchange.outcome is not None:
            return
        if exchange.is_held:  # However an exchange ends, its request must not leave afterwards.
            exchange.is_held = False
            self.transport.withdraw(exchange)
            if isinstance(outcome, MaybeSent) and not (outcome.status or outcome.unreadable):
                outcome = NotSent(outcome.reason, stale=self.fault is not None)
        exchange.outcome = outcome
        self._pending.remove(exchange)
        if not exchange.ended.done():
            exchange.ended.set_result(outcome)
        on_end, exchange.on_end = exchange.on_end, None  # A cycle would keep the call in memory.
        if on_end:
            on_end(outcome)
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
        for exchange in [*self._pending.open.values(), *self._pending.cancelled.values()]:
            self.end(exchange, MaybeSent(cause))

    def _close_if_spent(self) -> None:
        if self.fault is not None and self.is_idle:
            self._begin_closing(self.fault, at_once=False)

    async def close(self, cause: str = "it was stopped", *, at_once: bool = False) -> None:
        self._ended_by = cause if self.fault is None else None
        await asyncio.shield(self._begin_closing(cause, at_once=at_once))

    def _begin_closing(self, cause: str, *, at_once: bool) -> asyncio.Task[None]:
        async def close() -> None:
            await self._router.close()
            await self.transport.close(at_once=at_once)
            self.lose(self.fault or cause)

        if self._closing is None:
            self._closing = asyncio.create_task(close())
            self.retire(cause)
            for exchange in [each for each in self._pending.open.values() if each.is_held]:
                self.end(exchange, NotSent(cause, stale=True))
        return self._closing

    def receive(self, data: bytes | Oversized, parent: Exchange | None) -> None:
        parsed = jsonrpc.parse(data) if isinstance(data, bytes) else None
        if parsed is None or isinstance(parsed, Malformed):
            parsed = self._salvage(data, parsed)
        for message in parsed if isinstance(parsed, list) else (parsed,):
            if isinstance(message, Response):
                pending = self._pending
                if exchange := pending.open.get(message.id) or pending.cancelled.get(message.id):
                    self.end(exchange, message.answer)
                else:
                    said = f": {message.answer.error_message}" if message.answer.is_error else ""
                    self._warn(f"answered with id {message.id!r}, which no open request has{said}")
            elif isinstance(message, Malformed):
                self._garbled(message, data, parent)
            elif isinstance(message, Request):
                self._router.ask(message, parent)
            elif message.method == mcp.CANCELLED:
                self._withdrawn(plain(message.params.get("requestId")))
            else:
                self._router.notify(message.method, message.params, parent)

    def _salvage(
        self, data: bytes | Oversized, fault: Malformed | None
    ) -> jsonrpc.Incoming | list[jsonrpc.Incoming]:
        """Whatever can be told of a message that is too large, or is not valid as it stands."""
        if isinstance(data, Oversized) or fault is None:
            return jsonrpc.read(data, self.transport.max_message)
        if data.isascii():
            return fault
        try:
            parsed = jsonrpc.parse(data.decode(errors="replace").encode())
        except MemoryError:
            return self._salvage(Oversized(data[:EDGE], data[-EDGE:], lacked_memory=True), None)
        if not isinstance(parsed, Malformed):
            self._warn("sent bytes that are not UTF-8, which became U+FFFD")
        return parsed

    def _garbled(
        self, message: Malformed, data: bytes | Oversized, parent: Exchange | None
    ) -> None:
        if message.is_response and (exchange := self._pending.open.get(message.id, parent)):
            self.end(exchange, MaybeSent(f"its answer is unusable. {message.cause}", True))
        elif isinstance(data, Oversized) or message.cause == jsonrpc.NO_MEMORY:
            self._warn(f"sent a message that was dropped. {message.cause}")
        elif data.strip():
            self._warn(f"wrote something that is not MCP: {data.decode(errors='replace')}")

    def _withdrawn(self, request_id: object) -> None:
        if isinstance(request_id, int | str) and not self._router.withdraw(request_id):
            listen = self._pending.open.get(request_id)
            if listen and listen.method == LISTEN:
                self.end(listen, MaybeSent("it ended the subscription"))

    def _warn(self, text: str) -> None:
        log.warning("%s %s", self.settings.name, one_line(masked(text, self.settings.secrets)))
