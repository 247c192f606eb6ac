"""Tasks, in the form of 2025-11-25 and of the extension. A task is a view of an operation."""

from msgspec import Raw, structs

from onceward.core.callers import Caller
from onceward.core.operation import ACTIVE, Code, Operation, Question, State
from onceward.core.text import timestamp
from onceward.engine import Engine, Outcome, Waiter, decisions
from onceward.engine.results import OPERATION, Results
from onceward.front.mcp.session import RequestContext
from onceward.ledger.operations import questions, records
from onceward.ledger.reports import reports
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import INVALID_PARAMS, Answer, RpcError
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields, as_object, members, plain, string
from onceward.upstream.exchange import Origin

POLL_INTERVAL = 500  # Milliseconds.
PAGE = 100
ACTOR = "its caller"


class Tasks:
    def __init__(self, engine: Engine, results: Results) -> None:
        self._engine, self._ledger, self._results = engine, engine.ledger, results

    async def hand_out(self, context: RequestContext, waiter: Waiter, outcome: Outcome) -> Answer:
        """The handle is stored before it is given, so it can be polled at once, on any node."""
        operation, client = outcome.operation, context.origin.client
        waiter.missed()  # A handle is not the answer.
        if outcome.code in (Code.KEY_REUSED, Code.LEDGER_UNAVAILABLE):
            raise RpcError(INVALID_PARAMS, self._results.explain(outcome))
        async with waiter.in_time():
            await self._engine.make_task(operation)
        task = self._describe(
            Outcome(operation, code=Code.STILL_RUNNING, detail=outcome.detail), client
        )
        task["status"] = "working"
        tag = {"id": operation.id, "state": operation.state, "replayed": outcome.replayed}
        body = {"resultType": "task", **task} if client.is_new else {"task": task}
        return Answer({**body, "_meta": {OPERATION: tag}})

    async def handle(self, context: RequestContext) -> Answer | None:
        client, verb = context.origin.client, context.method.removeprefix("tasks/")
        verbs = (
            ("get", "cancel", "update") if client.is_new else ("get", "cancel", "result", "list")
        )
        if verb not in verbs:
            raise RpcError(jsonrpc.METHOD_NOT_FOUND, f"Method not found: {context.method}")
        require_extension(client)
        if verb == "list":
            return await self._list(context)
        operation = await self.find(string(context.params.get("taskId")), context.origin.caller)
        if operation is None:
            raise RpcError(INVALID_PARAMS, "No task has this taskId, or it has expired")
        if verb == "update":
            return await self._update(context, operation)
        if verb == "cancel":
            return await self._cancel(context.origin, operation)
        waiter = context.watching(self._ledger)
        waiter.listener = operation.listener  # Whoever has the handle was given it.
        if verb == "result":
            return await self._result(context, waiter, operation)
        task = await self.look(operation, waiter)
        return Answer(task) if task else None

    async def find(self, task_id: str | None, caller: Caller) -> Operation | None:
        is_plausible = task_id is not None and task_id.isascii()
        operation = await self._ledger.read(records.get, task_id or "") if is_plausible else None
        if operation is None or operation.principal != caller.principal:
            return None
        return operation if operation.is_task and caller.reaches(operation.server) else None

    async def look(self, operation: Operation, waiter: Waiter) -> Fields | None:
        """The task as it stands. Looking also sets off any recovery that it needs."""
        waiter.receipt_at, waiter.may_be_asked = waiter.arrived_at + _patience(operation), False
        outcome = await self._engine.attend(operation, waiter)
        if outcome is None:
            return None
        if outcome.question:  # The latest responses may be only in the ledger yet.
            outcome = await self._with_stored_question(outcome, outcome.question.token)
        task = self._describe(outcome, waiter.client)
        if not waiter.client.is_new:
            # Only tasks/result delivers a server's answer. Our own is in the status message, and
            # a client may never ask for the result of a task that has failed.
            if waiter.owes:
                waiter.missed()
        elif outcome.question:
            task["inputRequests"] = _open_requests(outcome.question)
        elif task["status"] in ("completed", "failed"):
            answer = self._results.render(outcome, None)
            complete = {} if answer.is_error else {"resultType": "complete"}
            task["error" if answer.is_error else "result"] = answer.body | complete
        return task

    async def _with_stored_question(self, outcome: Outcome, token: str) -> Outcome:
        question = await self._ledger.read(questions.by_token, token)
        if question and question.is_open:
            return structs.replace(outcome, question=question)
        return structs.replace(outcome, question=None, code=Code.STILL_RUNNING)

    def _describe(self, outcome: Outcome, client: Client) -> Fields:
        operation = outcome.operation
        life = int(1000 * (operation.updated_at - operation.created_at + operation.keep_for))
        task = {
            "taskId": operation.id,
            "status": _status(outcome, client),
            "createdAt": timestamp(operation.created_at),
            "lastUpdatedAt": timestamp(operation.updated_at),
            "ttlMs" if client.is_new else "ttl": life,
            "pollIntervalMs" if client.is_new else "pollInterval": POLL_INTERVAL,
        }
        is_told = outcome.code not in (None, Code.STILL_RUNNING)
        if message := self._results.explain(outcome) if is_told else outcome.detail:
            task["statusMessage"] = message
        return task

    async def _result(
        self, context: RequestContext, waiter: Waiter, operation: Operation
    ) -> Answer | None:
        context.related_task = operation.id
        outcome = await self._engine.attend(operation, waiter)
        if outcome is None:
            return None
        answer = self._results.render(outcome, None)
        related = {mcp.RELATED_TASK: {"taskId": operation.id}}
        return answer if answer.is_error else Answer(mcp.with_meta(answer.body, related))

    async def _update(self, context: RequestContext, operation: Operation) -> Answer:
        given = as_object(context.params.get("inputResponses"))
        if given is None:
            raise RpcError(INVALID_PARAMS, "tasks/update needs inputResponses, an object")
        question = await self._ledger.read(questions.latest, operation.id)
        if question and context.watching(self._ledger).can_answer(question):
            keys = _keys(question)
            responses = {keys[key]: response for key, response in given.items() if key in keys}
            await self._ledger.commit(questions.respond, question.token, responses, False)
        return Answer({})

    async def _cancel(self, origin: Origin, operation: Operation) -> Answer:
        client, actor = origin.client, origin.caller.actor(ACTOR)
        if operation.state in ACTIVE and not operation.stopped_by:
            operation = await decisions.cancel(self._ledger, operation, actor, within=1)
        elif not client.is_new:
            raise RpcError(INVALID_PARAMS, "The task has already ended")
        return Answer({} if client.is_new else self._describe(_as_it_stands(operation), client))

    async def _list(self, context: RequestContext) -> Answer:
        cursor, caller = plain(context.params.get("cursor")), context.origin.caller
        if cursor is not None and not (type(cursor) is str and await self.find(cursor, caller)):
            raise RpcError(INVALID_PARAMS, "Unknown cursor")
        found = await self._ledger.read(reports.tasks, caller, cursor, PAGE)
        tasks = [self._describe(_as_it_stands(each), context.origin.client) for each in found]
        return Answer(
            {"tasks": tasks} | ({"nextCursor": found[-1].id} if len(found) == PAGE else {})
        )


def require_extension(client: Client) -> None:
    if client.is_new and not client.takes_tasks:
        raise mcp.missing_capability({"extensions": {mcp.TASKS: {}}})


def _patience(operation: Operation) -> float:
    """An ended task must stay ended, so a write in doubt gets a moment to be reconciled."""
    return 0 if operation.owner else 0.05


def _as_it_stands(operation: Operation) -> Outcome:
    code = Code.STILL_RUNNING if operation.state in ACTIVE else operation.code
    return Outcome(operation, code=code, detail=operation.detail)


def _status(outcome: Outcome, client: Client) -> str:
    operation = outcome.operation
    if operation.stopped_by and not (client.is_new and (operation.answered or operation.owner)):
        return "cancelled"
    if outcome.question:
        return "input_required"
    if outcome.code is Code.STILL_RUNNING:
        return "working"
    if client.is_new:
        return "failed" if outcome.answer and outcome.answer.is_error else "completed"
    return "completed" if operation.state is State.SUCCEEDED and not outcome.code else "failed"


def _keys(question: Question) -> dict[str, str]:
    """A task never uses a key twice, though a server may in each round."""
    suffix = f"-{question.round}" if question.round > 1 else ""
    return {key + suffix: key for key in members(members(Raw(question.body)).get("inputRequests"))}


def _open_requests(question: Question) -> Fields:
    requests = members(members(Raw(question.body)).get("inputRequests"))
    answered = members(Raw(question.responses))
    return {key: requests[own] for key, own in _keys(question).items() if own not in answered}
