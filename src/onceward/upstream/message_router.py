"""Routes a server's notifications and requests to the right client, and to no other."""

import asyncio
from typing import Protocol

from onceward.concurrency import Background
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Answer, Request, Response
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.exchange import Exchange, Listener
from onceward.upstream.pending import Pending
from onceward.upstream.transport import Transport


class SubscriberSink(Protocol):
    """Receives the messages that belong to no request."""

    def notify(self, method: str, params: Fields) -> None: ...

    def sole_listener(self) -> Listener | None: ...


class MessageRouter:
    """Decides which client a server's message is for.

    `parent` is the exchange on whose stream the message came, if any. Without one, it goes to a
    client only if no other could be meant, so one caller never sees another's log or question.
    """

    def __init__(self, pending: Pending, transport: Transport, subscribers: SubscriberSink) -> None:
        self._pending, self._transport, self._subscribers = pending, transport, subscribers
        self._questions: dict[object, asyncio.Task[None]] = {}
        self._tasks = Background()

    def notify(self, method: str, params: Fields, parent: Exchange | None) -> None:
        pending = self._pending
        subscription = plain(members(params.get("_meta")).get(mcp.SUBSCRIPTION_ID))
        is_for_all = False
        if method == mcp.PROGRESS:
            token = plain(params.get("progressToken"))
            parent = pending.by_token.get(token) if type(token) is int else None
        elif subscription is not None:
            parent = pending.open.get(subscription) if type(subscription) is int else None
        elif method in mcp.LIST_CHANGES or method == mcp.RESOURCE_UPDATED:
            parent, is_for_all = None, True  # Whichever call caused it.
        elif parent is None:
            parent = pending.guess_parent()
            # A log message may be about one client's call, and must not reach another.
            is_for_all = method != mcp.LOG or not pending.of_clients()
        if parent and parent.listener:
            if parent.cancelled_at is None:
                parent.listener.notify(method, params)
        elif is_for_all or (parent and method != mcp.PROGRESS):
            self._subscribers.notify(method, params)

    def ask(self, request: Request, parent: Exchange | None) -> None:
        if request.method == "ping":
            self._reply(request, Answer({}))
        elif listener := self._whom_to_ask(parent):
            self._questions[request.id] = self._tasks.start(self._ask(request, listener))
        else:
            cause = "Cannot tell which client to ask"
            self._reply(request, jsonrpc.error(jsonrpc.INTERNAL_ERROR, cause))

    def withdraw(self, request_id: object) -> bool:
        """False if the server has no such question open."""
        if question := self._questions.get(request_id):
            question.cancel()
        return question is not None

    async def close(self) -> None:
        await self._tasks.cancel()

    def _whom_to_ask(self, parent: Exchange | None) -> Listener | None:
        parent = parent if parent and parent.listener else self._pending.guess_parent()
        if parent:
            return parent.listener if parent.cancelled_at is None else None
        return None if self._pending.of_clients() else self._subscribers.sole_listener()

    async def _ask(self, request: Request, listener: Listener) -> None:
        try:
            answer = await listener.ask(request.method, request.params)
        finally:
            self._questions.pop(request.id, None)
        self._reply(request, answer)

    def _reply(self, request: Request, answer: Answer) -> None:
        self._transport.send(Response(request.id, answer), None)
