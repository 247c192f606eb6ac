"""Subscribes clients to their servers' notifications, and keeps them so across reloads."""

import contextlib
from collections.abc import Collection
from typing import Protocol

from onceward.front.mcp.router import Router
from onceward.protocol.jsonrpc import Answer, RpcError
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import Listener, Unavailable


class Subscriber(Listener, Protocol):
    """A session, or one `subscriptions/listen`."""

    @property
    def uris(self) -> Collection[str]: ...


class Listeners:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._all: dict[Subscriber, None] = {}

    def add(self, subscriber: Subscriber) -> None:
        self._all[subscriber] = None
        for connection in self._router.connections(subscriber.origin):
            connection.subscribers.add(subscriber)

    def forget(self, subscriber: Subscriber) -> None:
        self._all.pop(subscriber, None)

    def remove(self, subscriber: Subscriber) -> None:
        self.forget(subscriber)
        for connection in self._router.connections(subscriber.origin):
            connection.subscribers.remove(subscriber)

    def rejoin(self) -> list[Subscriber]:
        """Adds everyone to servers that are new. Gives those who must subscribe again."""
        for subscriber in self._all:
            self.add(subscriber)
        return [subscriber for subscriber in self._all if subscriber.uris]

    def announce_changes(self) -> None:
        for subscriber in list(self._all):
            for method in self._router.list_changes(subscriber.origin):
                subscriber.notify(method, {})

    async def subscribe(self, subscriber: Subscriber, uri: str, params: Fields) -> Answer:
        origin, backends = subscriber.origin, list(self._router.backends)
        for backend, routed in await self._router.route("resources/subscribe", params, origin):
            connection = backend.server.connection(origin)
            link = await connection.open()
            answer = await connection.subscribers.subscribe(link, subscriber, uri, routed)
            if not answer.is_error:
                break
        if list(self._router.backends) != backends:  # A reload came between.
            return await self.subscribe(subscriber, uri, params)
        return answer

    async def resubscribe(self, subscriber: Subscriber) -> None:
        for uri in list(subscriber.uris):
            with contextlib.suppress(RpcError, Unavailable):
                await self.subscribe(subscriber, uri, {"uri": uri})
