"""`onceward_operation`, the one tool that Onceward adds."""

from onceward.core.callers import Caller
from onceward.core.holds import listener_of
from onceward.core.operation import ACTIVE, Code, Operation, State
from onceward.core.text import timestamp
from onceward.engine import Engine, Outcome, Waiter, decisions
from onceward.engine.call import outcome_of
from onceward.engine.decisions import Refused
from onceward.engine.questions import forged, is_further_round, read_round
from onceward.engine.results import OPERATION, Results
from onceward.front.mcp.conversations import conversation_in
from onceward.front.mcp.router import Router
from onceward.front.mcp.session import RequestContext
from onceward.ledger import nodes
from onceward.ledger.operations import questions, records
from onceward.ledger.reports import reports
from onceward.protocol import mcp
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, encode, members, plain

LISTED = 20
ACTOR = "the model"
_UNSETTLED = (State.UNKNOWN, State.WAITING, State.RUNNING, State.QUEUED)


def definition(name: str, *, may_resolve: bool) -> Fields:
    description = (
        "Follows up tool calls that went through Onceward, which runs each write at most once. "
        "list: unsettled and recent operations. wait: the result of one that is STILL_RUNNING. "
        "cancel: stops one."
    )
    properties: Fields = {
        "action": {"type": "string", "enum": ["list", "wait", "cancel"]},
        "operation": {"type": "string", "description": "The operation's id. Not needed for list."},
    }
    if may_resolve:
        description += " resolve: settles an OUTCOME_UNKNOWN, once you have checked what happened."
        properties["action"]["enum"].append("resolve")
        properties["outcome"] = {
            "type": "string",
            "enum": ["done", "not_done"],
            "description": "For resolve: whether the write took effect.",
        }
        properties["note"] = {"type": "string", "description": "For resolve: what you checked."}
    schema = {"type": "object", "properties": properties, "required": ["action"]}
    return {"name": name, "description": description, "inputSchema": schema}


class OperationTool:
    def __init__(self, engine: Engine, router: Router, results: Results) -> None:
        self._engine, self._ledger, self._results = engine, engine.ledger, results
        self._router = router

    async def call(self, context: RequestContext, waiter: Waiter) -> Answer | None:
        arguments = plain(members(context.params.get("arguments")))
        action, caller = arguments.get("action"), context.origin.caller
        conversation = conversation_in(context.meta, context.headers)
        waiter.listener = listener_of(conversation, context.origin.session)
        try:
            if action == "list":
                async with waiter.in_time():
                    return await self._list(caller)
            if action not in ("wait", "cancel", "resolve"):
                raise Refused('"action" must be list, wait, cancel or resolve')
            if not isinstance(part := arguments.get("operation"), str):
                raise Refused(f'{action} needs the id of an "operation"')
            async with waiter.in_time():
                operation = await decisions.find(
                    self._ledger, part, caller.confined_to, caller.server, self._router.fingerprints
                )
            if action == "wait" and operation.principal != caller.principal:
                return await self._look_on(waiter, operation)
            if action == "wait":
                return await self._wait(context, waiter, operation)
            actor = caller.actor(ACTOR)
            async with waiter.in_time():
                if action == "cancel":
                    within = min(decisions.CANCEL_WITHIN, waiter.patience(0))
                    operation = await decisions.cancel(self._ledger, operation, actor, within)
                else:
                    decisions.require_right(caller, operation)
                    operation = await self._resolve(operation, arguments, actor)
            if operation.is_write and operation.state not in (*ACTIVE, State.ABORTED):
                waiter.will_tell_of(operation)
            return self._report(operation)
        except Refused as refusal:
            return Answer({"content": [mcp.text_block(f"{refusal}.")], "isError": True})

    async def _list(self, caller: Caller) -> Answer:
        ledger, principal = self._ledger, caller.principal
        fingerprints = list(self._router.fingerprints)
        await nodes.reap(ledger)
        found = await ledger.read(reports.for_principal, principal, fingerprints, LISTED)
        for state in _UNSETTLED if caller.is_operator else ():
            everyones = await ledger.read(reports.oldest, state, LISTED)
            found += [
                o
                for o in everyones
                if o.principal != principal and o.server_fingerprint in fingerprints
            ]
        lines = [
            encode(
                {
                    "id": o.id,
                    "state": o.state,
                    "server": o.server,
                    "tool": o.tool,
                    "at": timestamp(o.created_at),
                }
                | ({"principal": o.principal} if caller.is_operator else {})
            ).decode()
            for o in found
        ]
        return Answer({"content": [mcp.text_block("\n".join(lines) or "There are none.")]})

    async def _wait(
        self, context: RequestContext, waiter: Waiter, operation: Operation
    ) -> Answer | None:
        if is_further_round(context.params):
            token, responses = read_round(context.params)
            async with waiter.in_time():
                question = await self._ledger.read(questions.latest, operation.id)
                if question is None or question.token != token:
                    raise forged()
                await waiter.respond(question.token, responses)
        outcome = await self._engine.attend(operation, waiter)
        return self._results.render(outcome, None) if outcome else None

    async def _look_on(self, waiter: Waiter, operation: Operation) -> Answer | None:
        """An operator's wait. It resends nothing, and the answer is still owed to its caller."""
        ledger, until = self._ledger, min(waiter.answer_by, self._ledger.deadline_of(operation))
        with ledger.signals.awaiting([operation.id], waiter.wake):
            while not waiter.has_left:
                async with waiter.in_time():
                    stored = await ledger.read(records.load, operation.id)
                if stored is None:
                    raise Refused(f"Operation {operation.id} is no longer kept")
                if stored.operation.state not in ACTIVE:
                    return self._results.render(outcome_of(stored, replayed=True), None)
                if ledger.world.monotonic() >= until or self._engine.is_draining:
                    receipt = Outcome(stored.operation, code=Code.STILL_RUNNING, replayed=True)
                    return self._results.render(receipt, None)
                await waiter.sleep(min(until, ledger.world.monotonic() + 1))
        return None

    async def _resolve(self, operation: Operation, arguments: Fields, actor: str) -> Operation:
        outcome, note = arguments.get("outcome"), arguments.get("note")
        if not self._engine.settings.model_may_resolve:
            raise Refused(
                f"Only a person may: ask the user to run `onceward resolve {operation.id}`"
            )
        if outcome not in ("done", "not_done") or not isinstance(note, str) or not note.strip():
            raise Refused(
                'resolve needs an "outcome", done or not_done, and a "note" of what you checked'
            )
        return await decisions.resolve(self._ledger, operation, outcome == "done", actor, note)

    def _report(self, operation: Operation) -> Answer:
        text = f"Operation {operation.id} is now {operation.state}. {operation.detail}."
        if operation.lost_at is not None:
            text += " It may have taken effect all the same."
        tag = {"id": operation.id, "state": operation.state, "replayed": True}
        return Answer({"content": [mcp.text_block(text)], "_meta": {OPERATION: tag}})
