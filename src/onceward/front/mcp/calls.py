"""`tools/call`: from the wire to the engine, and back."""

import asyncio
import math
from typing import Any

from onceward.core.operation import Code
from onceward.engine import Backend, Call, Engine, Waiter
from onceward.engine.arrivals import ArrivalOrder
from onceward.engine.results import OPERATION_TOOL, Results
from onceward.front.mcp.operation_tool import OperationTool
from onceward.front.mcp.router import Router
from onceward.front.mcp.session import RequestContext
from onceward.front.mcp.tasks import Tasks
from onceward.protocol import headers, mcp
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.rawjson import Fields, as_object, plain, string
from onceward.upstream.exchange import Unavailable

MAX_NAMES = 1000  # Locks or predecessors on one call.


class Calls:
    def __init__(self, engine: Engine, router: Router, results: Results, tasks: Tasks) -> None:
        self._engine, self._router, self._results = engine, router, results
        self._tasks = tasks
        self._operation_tool = OperationTool(engine, router, results)

    async def call(self, context: RequestContext, arrivals: ArrivalOrder | None) -> Answer | None:
        name, arguments = string(context.params.get("name")), context.params.get("arguments")
        if name is None:
            raise RpcError(INVALID_PARAMS, 'tools/call needs a "name" that is a string')
        if arguments is not None and as_object(arguments) is None:
            if plain(arguments) is not None:
                raise RpcError(INVALID_PARAMS, '"arguments" must be an object')
            context.params = {n: value for n, value in context.params.items() if n != "arguments"}
        settings, waiter = self._engine.settings, context.watching(self._engine.ledger)
        waiter.answer_within(settings.answer_within)
        if name == OPERATION_TOOL and settings.operation_tool:
            waiter.deadline_at = waiter.arrived_at + deadline_in(context.meta)
            return await self._operation_tool.call(context, waiter)
        router = self._router
        ticket = arrivals.ticket([t.name for t in router.may_have(name)]) if arrivals else None
        try:
            found = router.known_tool(name, context.origin)
            found = found or await self._find(name, context, waiter)
            call = _read_call(context, *found)
            _set_patience(waiter, call)
            outcome = await self._engine.call(call, waiter, ticket)
        finally:
            if ticket:
                ticket.pass_through()
        if outcome is None:
            return None
        if call.as_task or (waiter.takes_task and outcome.code is Code.STILL_RUNNING):
            async with waiter.in_time():
                return await self._tasks.hand_out(context, outcome)
        catalog = call.connection.catalog if outcome.replayed or outcome.answer is None else None
        tool = catalog.tools.get(call.tool) if catalog else None
        return self._results.render(
            outcome, tool, with_notice=outcome.replayed and call.key is None
        )

    async def _find(
        self, name: str, context: RequestContext, waiter: Waiter
    ) -> tuple[Backend, str]:
        backends = self._router.may_have(name)
        guesses = [(backend, name.removeprefix(backend.settings.prefix)) for backend in backends]
        deadline = min(
            deadline_in(context.meta),
            max((backend.policy(tool).deadline for backend, tool in guesses), default=math.inf),
        )
        finding = asyncio.ensure_future(self._router.find_tool(name, context.origin))
        if await waiter.until(finding, min(waiter.admit_by, waiter.arrived_at + deadline)):
            return finding.result()
        finding.cancel()
        if len(guesses) == 1:  # The call can wait in the ledger.
            return guesses[0]
        raise Unavailable(f"No server has listed {name} yet. Nothing was sent")


def _set_patience(waiter: Waiter, call: Call) -> None:
    waiter.takes_task = call.as_task or waiter.client.takes_tasks
    if call.as_task:
        waiter.wants_task, waiter.may_be_asked = True, False
    elif call.key is not None and not waiter.takes_task:
        waiter.receipt_at = math.inf  # A caller with a key can safely time out and ask again.


def _read_call(context: RequestContext, backend: Backend, tool: str) -> Call:
    params, meta = {**context.params, "name": tool}, context.meta
    ours = {name: plain(meta.pop(name)) for name in list(meta) if name.startswith("onceward/")}
    if not meta:
        params.pop("_meta", None)
    task = params.pop("task", None)
    given = context.headers or {}
    mirrors = None
    if context.headers is not None and context.origin.client.is_new:
        mirrors = {name: value for name, value in given.items() if name.startswith(headers.PARAM)}
    return Call(
        backend,
        tool,
        params,
        context.origin,
        key=_key(ours.get("onceward/key"), given.get("idempotency-key")),
        deadline=_deadline(ours.get("onceward/deadlineMs")),
        locks=_names("onceward/locks", ours.get("onceward/locks")),
        after=_names("onceward/after", ours.get("onceward/after")),
        headers=mirrors,
        as_task=as_object(task) is not None and context.origin.client.revision == mcp.OLD,
    )


def _is_name(value: Any) -> bool:
    return (
        type(value) is str
        and 0 < len(value) <= 255
        and value.encode(errors="replace").decode() == value
        and "\0" not in value
    )


def _key(in_meta: Any, in_header: str | None) -> str | None:
    if in_header is not None and len(in_header) > 1 and in_header[0] == in_header[-1] == '"':
        in_header = in_header[1:-1]  # The header's draft standard quotes it.
    if in_meta is not None and in_header not in (None, in_meta):
        raise RpcError(INVALID_PARAMS, "onceward/key and the Idempotency-Key header differ")
    key = in_header if in_meta is None else in_meta
    if key is not None and not _is_name(key):
        raise RpcError(INVALID_PARAMS, "onceward/key must be a string of 1 to 255 characters")
    return key


def deadline_in(meta: Fields) -> float:
    """The seconds that a call's `_meta` allows it."""
    return _deadline(plain(meta.get("onceward/deadlineMs"))) or math.inf


def _deadline(milliseconds: Any) -> float | None:
    if milliseconds is None:
        return None
    if type(milliseconds) not in (int, float) or not milliseconds > 0:
        raise RpcError(INVALID_PARAMS, "onceward/deadlineMs must be a number above 0")
    return float(min(milliseconds, 1e15)) / 1000


def _names(setting: str, names: Any) -> tuple[str, ...]:
    if names is None:
        return ()
    if type(names) is not list or len(names) > MAX_NAMES or not all(map(_is_name, names)):
        cause = f"must be a list of at most {MAX_NAMES} strings, each of 1 to 255 characters"
        raise RpcError(INVALID_PARAMS, f"{setting} {cause}")
    return tuple(dict.fromkeys(names))
