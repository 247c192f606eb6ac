"""Every MCP method but `tools/call`."""

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

from msgspec import structs

from onceward.engine import Engine
from onceward.engine.results import operation_tool_name
from onceward.front.mcp import apps, operation_tool
from onceward.front.mcp.listen import Listen
from onceward.front.mcp.listeners import Listeners
from onceward.front.mcp.relay import Relay
from onceward.front.mcp.router import Router, own_capabilities
from onceward.front.mcp.session import RequestContext, Session
from onceward.front.mcp.tasks import Tasks
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import INVALID_PARAMS, METHOD_NOT_FOUND, Answer, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, as_object, items, members, string
from onceward.upstream.exchange import Origin, Unavailable
from onceward.upstream.subscribers import CONFIRM_TIMEOUT

_OLD_ERA_ONLY = (
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)
_NEW_ERA_ONLY = ("server/discover", "subscriptions/listen")
_HELLO = ("protocolVersion", "capabilities", "clientInfo")


class Methods:
    def __init__(
        self,
        engine: Engine,
        router: Router,
        listeners: Listeners,
        tasks: Tasks,
        stopping: asyncio.Event,
    ) -> None:
        self._engine, self._router, self._listeners = engine, router, listeners
        self._tasks, self._stopping = tasks, stopping
        self._relay = Relay(engine.ledger.world)

    def begin(self, context: RequestContext) -> Answer | Coroutine[Any, Any, Answer | None]:
        """The answer, or the work that will give it.

        A change to the session is made here and not in that work, because a client may send its
        next request without waiting, and a tool call is taken up at once.
        """
        method, session, origin = context.method, context.session, context.origin
        if method in (_OLD_ERA_ONLY if origin.client.is_new else _NEW_ERA_ONLY):
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {method}")
        if method in mcp.LISTS and self._router.answers_in_streams(origin):
            context.channel.server_streams()
        match method:
            case "tools/list":
                return self._list_tools(context)
            case "ping":
                return Answer({})
            case "initialize":
                session.begin(_client_of(context.params))
                self._listeners.add(session)
                return self._greet(session)
            case "server/discover":
                return self._discover(origin)
            case "logging/setLevel":
                level = _level_in(context.params)
                session.describe(structs.replace(session.origin.client, log_level=level))
                return self._pass_level_on(session, level)
            case "resources/subscribe" | "resources/unsubscribe":
                return self._subscription(context)
            case "subscriptions/listen":
                listen = Listen(context, self._engine, self._router, self._listeners, self._tasks)
                return listen.run(self._stopping)
            case _ if method.startswith("tasks/"):
                return self._tasks.handle(context)
        return self._pass_on(context)

    async def _pass_on(self, context: RequestContext) -> Answer:
        method, params, origin = context.method, context.params, context.origin
        is_list = method in mcp.LISTS
        if is_list and (merged := await self._router.list_others(method, params, origin)):
            return merged
        for backend, routed in await self._router.route(method, params, origin):
            if not (answer := await self._relay.relay(context, backend, routed)).is_error:
                return apps.readdressed(answer, routed, params)
        return answer

    async def _greet(self, session: Session) -> Answer:
        greeting = await self._router.greet(session.origin)
        session.is_greeted = True
        capabilities = own_capabilities(greeting.capabilities, greeting.revision)
        hello = {"protocolVersion": greeting.revision, "capabilities": capabilities}
        rest = {n: value for n, value in greeting.rest.items() if n not in ("ttlMs", "cacheScope")}
        return Answer({**hello, "serverInfo": greeting.info, **rest})

    async def _discover(self, origin: Origin) -> Answer:
        greeting = await self._router.greet(origin)
        capabilities = own_capabilities(greeting.capabilities, mcp.NEW)
        versions = list(reversed(mcp.REVISIONS))
        return Answer(
            {"supportedVersions": versions, "capabilities": capabilities, **greeting.rest}
        )

    async def _list_tools(self, context: RequestContext) -> Answer:
        settings = self._engine.settings
        answer = await self._router.list_tools(context.params, context.origin)
        added = operation_tool_name(settings)
        if answer.error_code == METHOD_NOT_FOUND and added:
            answer = Answer({"tools": []})
        if answer.is_error:
            return answer
        tools, client = items(answer.body.get("tools")), context.origin.client
        if client.revision == mcp.OLD and "tasks" in client.capabilities:
            tools = [_as_task_too(members(tool)) for tool in tools]
        if added:
            tools = [tool for tool in tools if string(members(tool).get("name")) != added]
            if string(answer.body.get("nextCursor")) is None:
                tools.append(
                    operation_tool.definition(added, may_resolve=settings.model_may_resolve)
                )
        body = {**answer.body, "tools": tools}
        if client.is_new and not context.origin.caller.is_local:
            body["cacheScope"] = "private"  # The rules may show the next caller other tools.
        return Answer(body)

    async def _pass_level_on(self, session: Session, level: str) -> Answer:
        await session.changed()
        for connection in self._router.connections(session.origin):
            if (link := connection.link) and not link.is_new and link.greeting.offers("logging"):
                with contextlib.suppress(Unavailable, TimeoutError):
                    await asyncio.wait_for(
                        connection.subscribers.set_level(link, level), CONFIRM_TIMEOUT
                    )
        return Answer({})

    async def _subscription(self, context: RequestContext) -> Answer:
        session, params = context.session, context.params
        if (uri := string(params.get("uri"))) is None:
            raise RpcError(INVALID_PARAMS, f'{context.method} needs a "uri"')
        answer = Answer({})
        if context.method == "resources/subscribe":
            answer = await self._listeners.subscribe(session, uri, params)
            session.uris |= set() if answer.is_error else {uri}
        else:
            session.uris.discard(uri)
            for connection in self._router.connections(session.origin):
                if connection.subscribers.wants(session, uri):
                    answer = await connection.subscribers.unsubscribe(session, uri, params)
        await session.changed()
        return answer


def _client_of(params: Fields) -> Client:
    asked = string(params.get("protocolVersion"))
    capabilities = as_object(params.get("capabilities", {}))
    if asked is None or capabilities is None:
        raise RpcError(INVALID_PARAMS, "initialize needs a protocolVersion and capabilities")
    rest = {name: value for name, value in params.items() if name not in _HELLO}
    revision = asked if asked in mcp.OLD_REVISIONS else mcp.OLD
    return Client(revision, capabilities, params.get("clientInfo"), rest=rest)


def _level_in(params: Fields) -> str:
    if (level := string(params.get("level"))) is None or level not in mcp.LOG_LEVELS:
        raise RpcError(INVALID_PARAMS, f'"level" must be one of {", ".join(mcp.LOG_LEVELS)}')
    return level


def _as_task_too(tool: Fields) -> Fields:
    execution = members(tool.get("execution"))
    if string(execution.get("taskSupport")) != "required":
        execution["taskSupport"] = "optional"
    return {**tool, "execution": execution}
