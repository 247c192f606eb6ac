"""Tells subscribers when a resource has changed, in both eras of the protocol.

It looks at each one in turn instead of asking the system for events. That works on any file
system, for files that are replaced or do not exist yet, and however large the root is.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus
from anyio.to_thread import run_sync
from mcp import MCPError, types
from mcp.server.context import ServerRequestContext
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ResourceUpdated

from onceward.servers.shell.resources import Resources

_FILE_PACE = 0.25
_GAUGE_PACE = 2.0


class Subscriptions:
    def __init__(self, resources: Resources, tasks: TaskGroup) -> None:
        self._resources, self._tasks = resources, tasks
        self._watches: dict[str, anyio.CancelScope] = {}
        self._one_thread = anyio.CapacityLimiter(1)

    async def subscribe(
        self, context: ServerRequestContext[Any], params: types.SubscribeRequestParams
    ) -> types.EmptyResult:
        uri = params.uri
        self._resources.check(uri)
        if uri not in self._watches:
            scope = self._watches[uri] = anyio.CancelScope()
            tell = partial(context.session.send_resource_updated, uri)
            with anyio.CancelScope(shield=True):
                await self._tasks.start(self._watch, uri, tell, scope)
        return types.EmptyResult()

    async def unsubscribe(
        self, context: ServerRequestContext[Any], params: types.UnsubscribeRequestParams
    ) -> types.EmptyResult:
        if scope := self._watches.pop(params.uri, None):
            scope.cancel()
        return types.EmptyResult()

    async def listen(
        self, context: ServerRequestContext[Any], params: types.SubscriptionsListenRequestParams
    ) -> types.SubscriptionsListenResult:
        """The acknowledgement leaves out what cannot be watched."""
        bus, watched = InMemorySubscriptionBus(), []
        async with anyio.create_task_group() as tasks:
            for uri in dict.fromkeys(params.notifications.resource_subscriptions or ()):
                with suppress(MCPError):
                    self._resources.check(uri)
                    tell = partial(bus.publish, ResourceUpdated(uri=uri))
                    await tasks.start(self._watch, uri, tell, anyio.CancelScope())
                    watched.append(uri)
            params.notifications.resource_subscriptions = watched
            result = await ListenHandler(bus)(context, params)
            tasks.cancel_scope.cancel()
        return result

    async def _watch(
        self,
        uri: str,
        tell: Callable[[], Awaitable[None]],
        scope: anyio.CancelScope,
        task_status: TaskStatus[None],
    ) -> None:
        look = partial(run_sync, self._resources.version, uri, limiter=self._one_thread)
        seen = await look()
        task_status.started()
        with scope:
            while True:
                await anyio.sleep(_GAUGE_PACE if uri in self._resources.gauges else _FILE_PACE)
                if (version := await look()) != seen:
                    seen = version
                    await tell()
