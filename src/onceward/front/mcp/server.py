"""An MCP server, whatever the transport: answers each message from a client."""

import asyncio
import contextlib
import logging
from collections.abc import Sequence

from msgspec import structs

from onceward.concurrency import Background
from onceward.core.text import one_line
from onceward.engine import Engine, Target
from onceward.engine.results import OPERATION_TOOL, Results
from onceward.engine.turnstile import Turnstile
from onceward.front import operation_tool
from onceward.front.calls import Calls
from onceward.front.listen import Listen
from onceward.front.listeners import Listeners
from onceward.front.merged import Merged
from onceward.front.relay import Relay
from onceward.front.router import Router, own_capabilities
from onceward.front.session import Inbound, Phase, Session
from onceward.front.tasks import Tasks
from onceward.ledger import LedgerError
from onceward.protocol import headers, jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, Answer, Notification, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, as_object, items, members, string
from onceward.upstream.audience import PATIENCE
from onceward.upstream.exchange import Origin, Unavailable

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


class Gateway:
    """`merges` is true for `serve`, which prefixes names. Otherwise it stands in for one server."""

    def __init__(self, engine: Engine, targets: Sequence[Target], *, merges: bool) -> None:
        self.engine, self.helpers = engine, Background()
        self.router = Merged(targets, self.helpers) if merges else Router(targets)
        self.stopping = asyncio.Event()
        settings = engine.settings
        self.results = Results(
            has_tool=settings.operation_tool, may_resolve=settings.model_may_resolve
        )
        self._tasks = Tasks(engine, self.results)
        self._calls = Calls(engine, self.router, self.results, self._tasks)
        self._relay = Relay(engine.ledger.world)
        self._listeners, self.merges = Listeners(self.router), merges
        self._offer = self._describe_offer(targets)

    def _describe_offer(self, targets: Sequence[Target]) -> object:
        """All that decides which tools are listed, apart from the servers' own lists."""
        settings = self.engine.settings
        servers = [(target, target.settings) for target in targets]
        return servers, settings.operation_tool, settings.model_may_resolve

    def reconfigure(self, targets: Sequence[Target]) -> None:
        """Follows the engine to its new settings, and tells clients which lists to read again."""
        settings = self.engine.settings
        self.results.configure(
            has_tool=settings.operation_tool, may_resolve=settings.model_may_resolve
        )
        before, self._offer = self._offer, self._describe_offer(targets)
        if before != self._offer:
            self._listeners.announce_changes()
        has_others = list(targets) != list(self.router.targets)
        self.router.retarget(targets)
        for subscriber in self._listeners.rejoin() if has_others else ():
            self.helpers.start(self._listeners.resubscribe(subscriber))

    async def answer(self, inbound: Inbound, turnstile: Turnstile | None = None) -> Answer | None:
        """Never raises. None if the request was cancelled, and so must get no answer."""
        task = inbound.task = asyncio.current_task()
        answer = None
        try:
            if not inbound.is_cancelled:
                self._identify(inbound)
                answer = await self._dispatch(inbound, turnstile)
        except RpcError as fault:
            answer = fault.answer
        except (Unavailable, LedgerError) as fault:
            answer = jsonrpc.error(INTERNAL_ERROR, str(fault))
        except MemoryError:
            inbound.written(False)
            answer = jsonrpc.OUT_OF_MEMORY
        except asyncio.CancelledError:
            if not inbound.is_cancelled or task is None or task.uncancel():
                raise
        except Exception:
            log.exception("Internal error in %s", one_line(inbound.method))
            answer = jsonrpc.error(INTERNAL_ERROR, "Internal error in Onceward: its log has more")
        finally:
            inbound.finish()
        if answer is None or inbound.is_cancelled:
            inbound.written(False)
            return None
        return self.translated(answer, inbound.method, inbound.origin)

    def translated(self, answer: Answer, method: str, origin: Origin) -> Answer:
        info = self.router.info(origin) if origin.client.is_new else None
        return translate.answer_for(origin.client, method, answer, info)

    def _identify(self, inbound: Inbound) -> None:
        """Settles which era a request is of, and whether the session may carry it."""
        session, meta, method = inbound.session, inbound.meta, inbound.method
        caller = inbound.origin.caller  # The session's may be that of a later request by now.
        if session.phase in (Phase.CLOSING, Phase.CLOSED):
            raise RpcError(jsonrpc.INVALID_REQUEST, f"The session is {session.phase}")
        is_old = session.phase is Phase.READY or (session.id and method in ("initialize", "ping"))
        if mcp.PROTOCOL_VERSION in meta or not is_old:
            revision = string(meta.get(mcp.PROTOCOL_VERSION))
            if inbound.headers is not None and revision is not None:
                headers.check(inbound.headers, method, inbound.params, revision)
            inbound.origin = Origin(caller, mcp.take_client(meta), session.id)
            if not meta:
                inbound.params = {n: value for n, value in inbound.params.items() if n != "_meta"}
        elif inbound.origin is not session.origin:
            inbound.origin = Origin(caller, session.origin.client, session.id)
        if method in (_OLD_ERA_ONLY if inbound.origin.client.is_new else _NEW_ERA_ONLY):
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {method}")

    async def _dispatch(self, inbound: Inbound, turnstile: Turnstile | None) -> Answer | None:
        if inbound.method in mcp.LISTS and self.router.answers_in_streams(inbound.origin):
            inbound.channel.server_streams()
        match inbound.method:
            case "tools/call":
                return await self._calls.call(inbound, turnstile)
            case "tools/list":
                return await self._list_tools(inbound)
            case "ping":
                return Answer({})
            case "initialize":
                return await self._initialize(inbound.session, inbound.params)
            case "server/discover":
                return await self._discover(inbound.origin)
            case "logging/setLevel":
                return await self._set_level(inbound.session, inbound.params)
            case "resources/subscribe" | "resources/unsubscribe":
                return await self._subscription(inbound)
            case "subscriptions/listen":
                listen = Listen(inbound, self.engine, self.router, self._listeners, self._tasks)
                return await listen.run(self.stopping)
            case method if method.startswith("tasks/"):
                return await self._tasks.handle(inbound)
        return await self._pass_on(inbound)

    async def _pass_on(self, inbound: Inbound) -> Answer:
        method, params, origin = inbound.method, inbound.params, inbound.origin
        is_list = method in mcp.LISTS
        if is_list and (merged := await self.router.list_others(method, params, origin)):
            return merged
        for target, routed in await self.router.route(method, params, origin):
            if not (answer := await self._relay.relay(inbound, target, routed)).is_error:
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

    async def _list_tools(self, inbound: Inbound) -> Answer:
        settings = self.engine.settings
        answer = await self.router.list_tools(inbound.params, inbound.origin)
        if answer.error_code == jsonrpc.METHOD_NOT_FOUND and settings.operation_tool:
            answer = Answer({"tools": []})
        if answer.is_error:
            return answer
        tools, client = items(answer.body.get("tools")), inbound.origin.client
        if client.revision == mcp.OLD and "tasks" in client.capabilities:
            tools = [_as_task_too(members(tool)) for tool in tools]
        if settings.operation_tool:
            tools = [tool for tool in tools if string(members(tool).get("name")) != OPERATION_TOOL]
            if string(answer.body.get("nextCursor")) is None:
                tools.append(operation_tool.definition(may_resolve=settings.model_may_resolve))
        body = {**answer.body, "tools": tools}
        if client.is_new and not inbound.origin.caller.is_local:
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
                    await asyncio.wait_for(connection.audience.set_level(link, level), PATIENCE)
        return Answer({})

    async def _subscription(self, inbound: Inbound) -> Answer:
        session, params = inbound.session, inbound.params
        if (uri := string(params.get("uri"))) is None:
            raise RpcError(INVALID_PARAMS, f'{inbound.method} needs a "uri"')
        answer = Answer({})
        if inbound.method == "resources/subscribe":
            answer = await self._listeners.subscribe(session, uri, params)
            session.uris |= set() if answer.is_error else {uri}
        else:
            session.uris.discard(uri)
            for connection in self.router.connections(session.origin):
                if connection.audience.wants(session, uri):
                    answer = await connection.audience.unsubscribe(session, uri, params)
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
            for target in self.router.targets:
                target.server.end_session(session)


def _as_task_too(tool: Fields) -> Fields:
    execution = members(tool.get("execution"))
    if string(execution.get("taskSupport")) != "required":
        execution["taskSupport"] = "optional"
    return {**tool, "execution": execution}
