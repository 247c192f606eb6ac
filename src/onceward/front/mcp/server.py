"""An MCP server, whatever the transport: answers each message from a client."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from msgspec import structs

from onceward.concurrency import Background
from onceward.core.text import one_line
from onceward.engine import Backend, Engine
from onceward.engine.arrivals import ArrivalOrder
from onceward.engine.results import OPERATION_TOOL, Results
from onceward.front.mcp import operation_tool
from onceward.front.mcp.calls import Calls
from onceward.front.mcp.listen import Listen
from onceward.front.mcp.listeners import Listeners
from onceward.front.mcp.merged import Merged
from onceward.front.mcp.relay import Relay
from onceward.front.mcp.router import Router, own_capabilities
from onceward.front.mcp.session import Phase, RequestContext, Session
from onceward.front.mcp.tasks import Tasks
from onceward.ledger import LedgerError
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, Answer, Notification, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, as_object, items, members, string
from onceward.upstream.exchange import Origin, Unavailable
from onceward.upstream.subscribers import CONFIRM_TIMEOUT

log = logging.getLogger(__name__)

_OLD_ERA_ONLY = (
    "initialize",
    "ping",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
)
_NEW_ERA_ONLY = ("server/discover", "subscriptions/listen")
_HELLO = ("protocolVersion", "capabilities", "clientInfo")


class McpServer:
    """`merges` is true for `serve`, which prefixes names. Otherwise it stands in for one server."""

    def __init__(self, engine: Engine, backends: Sequence[Backend], *, merges: bool) -> None:
        self.engine, self.helpers = engine, Background()
        self.router = Merged(backends, self.helpers) if merges else Router(backends)
        self.stopping = asyncio.Event()
        settings = engine.settings
        self.results = Results(
            has_tool=settings.operation_tool, may_resolve=settings.model_may_resolve
        )
        self._tasks = Tasks(engine, self.results)
        self._calls = Calls(engine, self.router, self.results, self._tasks)
        self._relay = Relay(engine.ledger.world)
        self._listeners, self.merges = Listeners(self.router), merges
        self._offer = self._describe_offer(backends)

    def _describe_offer(self, backends: Sequence[Backend]) -> object:
        """All that decides which tools are listed, apart from the servers' own lists."""
        settings = self.engine.settings
        servers = [(backend, backend.settings) for backend in backends]
        return servers, settings.operation_tool, settings.model_may_resolve

    def reconfigure(self, backends: Sequence[Backend]) -> None:
        """Follows the engine to its new settings, and tells clients which lists to read again."""
        settings = self.engine.settings
        self.results.configure(
            has_tool=settings.operation_tool, may_resolve=settings.model_may_resolve
        )
        before, self._offer = self._offer, self._describe_offer(backends)
        if before != self._offer:
            self._listeners.announce_changes()
        has_others = list(backends) != list(self.router.backends)
        self.router.retarget(backends)
        for subscriber in self._listeners.rejoin() if has_others else ():
            self.helpers.start(self._listeners.resubscribe(subscriber))

    async def answer(
        self, context: RequestContext, arrivals: ArrivalOrder | None = None
    ) -> Answer | None:
        """Never raises. None if the request was cancelled, and so must get no answer."""
        task = context.task = asyncio.current_task()
        answer = None
        try:
            if not context.is_cancelled:
                self._identify(context)
                answer = await self._dispatch(context, arrivals)
        except RpcError as fault:
            answer = fault.answer
        except (Unavailable, LedgerError) as fault:
            answer = jsonrpc.error(INTERNAL_ERROR, str(fault))
        except MemoryError:
            context.written(False)
            answer = jsonrpc.OUT_OF_MEMORY
        except asyncio.CancelledError:
            if not context.is_cancelled or task is None or task.uncancel():
                raise
        except Exception:
            log.exception("Internal error in %s", one_line(context.method))
            answer = jsonrpc.error(INTERNAL_ERROR, "Internal error in Onceward: its log has more")
        finally:
            context.finish()
        if answer is None or context.is_cancelled:
            context.written(False)
            return None
        return self.translated(answer, context.method, context.origin)

    def translated(self, answer: Answer, method: str, origin: Origin) -> Answer:
        info = self.router.info(origin) if origin.client.is_new else None
        return translate.answer_for(origin.client, method, answer, info)

    def _identify(self, context: RequestContext) -> None:
        """Settles which era a request is of, and whether the session may carry it."""
        session, meta, method = context.session, context.meta, context.method
        caller = context.origin.caller  # The session's may be that of a later request by now.
        if session.phase in (Phase.CLOSING, Phase.CLOSED):
            raise RpcError(jsonrpc.INVALID_REQUEST, f"The session is {session.phase}")
        is_old = session.phase is Phase.READY or (session.id and method in ("initialize", "ping"))
        if mcp.PROTOCOL_VERSION in meta or not is_old:
            revision = string(meta.get(mcp.PROTOCOL_VERSION))
            if context.headers is not None and revision is not None:
                headers.check(context.headers, method, context.params, revision)
            context.origin = Origin(caller, mcp.take_client(meta), session.id)
            if not meta:
                context.params = {n: value for n, value in context.params.items() if n != "_meta"}
        elif context.origin is not session.origin:
            context.origin = Origin(caller, session.origin.client, session.id)
        if method in (_OLD_ERA_ONLY if context.origin.client.is_new else _NEW_ERA_ONLY):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method}")

    async def _dispatch(
        self, context: RequestContext, arrivals: ArrivalOrder | None
    ) -> Answer | None:
        if context.method in mcp.LISTS and self.router.answers_in_streams(context.origin):
            context.channel.server_streams()
        match context.method:
            case "tools/call":
                return await self._calls.call(context, arrivals)
            case "tools/list":
                return await self._list_tools(context)
            case "ping":
                return Answer({})
            case "initialize":
                return await self._initialize(context.session, context.params)
            case "server/discover":
                return await self._discover(context.origin)
            case "logging/setLevel":
                return await self._set_level(context.session, context.params)
            case "resources/subscribe" | "resources/unsubscribe":
                return await self._subscription(context)
            case "subscriptions/listen":
                listen = Listen(context, self.engine, self.router, self._listeners, self._tasks)
                return await listen.run(self.stopping)
            case method if method.startswith("tasks/"):
                return await self._tasks.handle(context)
        return await self._pass_on(context)

    async def _pass_on(self, context: RequestContext) -> Answer:
        method, params, origin = context.method, context.params, context.origin
        is_list = method in mcp.LISTS
        if is_list and (merged := await self.router.list_others(method, params, origin)):
            return merged
        for backend, routed in await self.router.route(method, params, origin):
            if not (answer := await self._relay.relay(context, backend, routed)).is_error:
                break
        return answer

    async def _initialize(self, session: Session, params: Fields) -> Answer:
        asked = string(params.get("protocolVersion"))
        capabilities = as_object(params.get("capabilities", {}))
        if asked is None or capabilities is None:
            raise RpcError(INVALID_PARAMS, "initialize needs a protocolVersion and capabilities")
        rest = {name: value for name, value in params.items() if name not in _HELLO}
        revision = asked if asked in mcp.OLD_REVISIONS else mcp.OLD
        session.begin(Client(revision, capabilities, params.get("clientInfo"), rest=rest))
        self.join(session)
        greeting = await self.router.greet(session.origin)
        session.is_greeted = True
        capabilities = own_capabilities(greeting.capabilities, greeting.revision)
        hello = {"protocolVersion": greeting.revision, "capabilities": capabilities}
        rest = {n: value for n, value in greeting.rest.items() if n not in ("ttlMs", "cacheScope")}
        return Answer({**hello, "serverInfo": greeting.info, **rest})

    async def _discover(self, origin: Origin) -> Answer:
        greeting = await self.router.greet(origin)
        capabilities = own_capabilities(greeting.capabilities, mcp.NEW)
        versions = list(reversed(mcp.REVISIONS))
        return Answer(
            {"supportedVersions": versions, "capabilities": capabilities, **greeting.rest}
        )

    async def _list_tools(self, context: RequestContext) -> Answer:
        settings = self.engine.settings
        answer = await self.router.list_tools(context.params, context.origin)
        if answer.error_code == jsonrpc.METHOD_NOT_FOUND and settings.operation_tool:
            answer = Answer({"tools": []})
        if answer.is_error:
            return answer
        tools, client = items(answer.body.get("tools")), context.origin.client
        if client.revision == mcp.OLD and "tasks" in client.capabilities:
            tools = [_as_task_too(members(tool)) for tool in tools]
        if settings.operation_tool:
            tools = [tool for tool in tools if string(members(tool).get("name")) != OPERATION_TOOL]
            if string(answer.body.get("nextCursor")) is None:
                tools.append(operation_tool.definition(may_resolve=settings.model_may_resolve))
        body = {**answer.body, "tools": tools}
        if client.is_new and not context.origin.caller.is_local:
            body["cacheScope"] = "private"  # The rules may show the next caller other tools.
        return Answer(body)

    async def _set_level(self, session: Session, params: Fields) -> Answer:
        if (level := string(params.get("level"))) is None or level not in mcp.LOG_LEVELS:
            raise RpcError(INVALID_PARAMS, f'"level" must be one of {", ".join(mcp.LOG_LEVELS)}')
        session.describe(structs.replace(session.origin.client, log_level=level))
        await session.changed()
        for connection in self.router.connections(session.origin):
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
            for connection in self.router.connections(session.origin):
                if connection.subscribers.wants(session, uri):
                    answer = await connection.subscribers.unsubscribe(session, uri, params)
        await session.changed()
        return answer

    def notified(self, session: Session, notification: Notification) -> None:
        if notification.method == mcp.CANCELLED:
            session.take(notification)
        elif notification.method == "notifications/initialized":
            session.initialized()
        elif session.phase is Phase.READY:
            is_old_era_only = notification.method.startswith("notifications/roots/")
            for connection in self.router.connections(session.origin):
                if (link := connection.link) and not (link.is_new and is_old_era_only):
                    link.tell(notification.method, notification.params)

    def join(self, session: Session) -> None:
        """From now on the session hears what its servers say unprompted."""
        self._listeners.add(session)

    async def resubscribe(self, session: Session) -> None:
        await self._listeners.resubscribe(session)

    def end(self, session: Session) -> None:
        if session.phase is not Phase.CLOSED:
            session.close()
            self._listeners.forget(session)
            for backend in self.router.backends:
                backend.server.end_session(session)


def _as_task_too(tool: Fields) -> Fields:
    execution = members(tool.get("execution"))
    if string(execution.get("taskSupport")) != "required":
        execution["taskSupport"] = "optional"
    return {**tool, "execution": execution}
