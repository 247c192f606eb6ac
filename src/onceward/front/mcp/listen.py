"""`subscriptions/listen`: one request that stays open and carries notifications."""

import asyncio
import contextlib

from onceward.concurrency import Wakeup
from onceward.engine import Engine, Waiter
from onceward.front.mcp.listeners import Listeners
from onceward.front.mcp.router import Router
from onceward.front.mcp.session import RequestContext
from onceward.front.mcp.tasks import Tasks, require_extension
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.mcp import Greeting
from onceward.protocol.rawjson import Fields, as_object, plain
from onceward.upstream.exchange import Unavailable


class Listen:
    def __init__(
        self,
        context: RequestContext,
        engine: Engine,
        router: Router,
        listeners: Listeners,
        tasks: Tasks,
    ) -> None:
        self.origin = context.origin
        self._context, self._ledger, self._tasks = context, engine.ledger, tasks
        self._router, self._listeners = router, listeners
        self._granted: Fields = {}
        self._early: list[tuple[str, Fields]] | None = []  # The acknowledgement must come first.

    @property
    def uris(self) -> list[str]:
        return list(self._granted.get("resourceSubscriptions", ()))

    async def run(self, stopping: asyncio.Event) -> Answer:
        asked = as_object(self._context.params.get("notifications"))
        wanted = plain(asked) or {}
        uris, task_ids = wanted.get("resourceSubscriptions") or [], wanted.get("taskIds") or []
        if asked is None or not all(_is_strings(names) for names in (uris, task_ids)):
            raise RpcError(INVALID_PARAMS, '"notifications" must be an object of flags and lists')
        if task_ids:
            require_extension(self.origin.client)
        with contextlib.ExitStack() as cleanup:
            self._listeners.add(self)
            cleanup.callback(self._listeners.remove, self)
            await self._grant(await self._router.greet(self.origin), wanted, uris, task_ids)
            early, self._early = self._early or [], None
            self._send(mcp.ACKNOWLEDGED, {"notifications": self._granted})
            for method, params in early:
                self.notify(method, params)
            for task_id in self._granted.get("taskIds", ()):
                cleanup.callback(asyncio.create_task(self._report_task(task_id)).cancel)
            await stopping.wait()
        return Answer({"_meta": {mcp.SUBSCRIPTION_ID: self._context.id}})

    async def _grant(
        self, greeting: Greeting, wanted: Fields, uris: list[str], task_ids: list[str]
    ) -> None:
        granted = self._granted
        for flag, capability in mcp.LIST_CHANGES.values():
            if wanted.get(flag) is True and greeting.offers(capability, "listChanged"):
                granted[flag] = True
        for uri in dict.fromkeys(uris):
            with contextlib.suppress(RpcError, Unavailable):
                if not (await self._listeners.subscribe(self, uri, {"uri": uri})).is_error:
                    granted.setdefault("resourceSubscriptions", []).append(uri)
        for task_id in dict.fromkeys(task_ids):
            if await self._tasks.find(task_id, self.origin.caller):
                granted.setdefault("taskIds", []).append(task_id)

    async def _report_task(self, task_id: str) -> None:
        wakeup, last = Wakeup(), None
        with self._ledger.signals.awaiting([task_id], wakeup.wake):
            while operation := await self._tasks.find(task_id, self.origin.caller):
                waiter = Waiter(self._ledger, self)
                task = await self._tasks.look(operation, waiter)
                if task and (gist := (task["status"], task.get("inputRequests"))) != last:
                    last = gist
                    self._send("notifications/tasks", task)
                waiter.delivered()
                if not task or task["status"] not in ("working", "input_required"):
                    return
                await wakeup.wait(1)

    def notify(self, method: str, params: Fields) -> None:
        flag = mcp.LIST_CHANGES[method][0] if method in mcp.LIST_CHANGES else None
        if self._early is not None:
            self._early.append((method, params))
        elif flag in self._granted or method == mcp.RESOURCE_UPDATED:
            self._send(method, params)

    def _send(self, method: str, params: Fields) -> None:
        self._context.notify(method, mcp.with_meta(params, {mcp.SUBSCRIPTION_ID: self._context.id}))

    async def ask(self, method: str, params: Fields) -> Answer:
        return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "A subscription takes no requests")


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)
