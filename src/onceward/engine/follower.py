"""Carries what a server says in mid-call to the call's watchers, and their answers back."""

import asyncio
from typing import Any

from msgspec import Raw

from onceward.core.operation import Pause, State, Transition
from onceward.engine.call import Abort, Call
from onceward.engine.onlookers import Onlookers
from onceward.engine.stint import Stint
from onceward.engine.waits import Waits
from onceward.ledger.operations import transitions
from onceward.protocol import jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, members

REFUSAL = "onceward/error"  # Marks a response that is the client's error rather than its result.

_BACK_TO_WORK = Transition(State.RUNNING, "The question is closed")


class Follower:
    """Lives as long as one attempt."""

    def __init__(self, call: Call, stint: Stint, onlookers: Onlookers, waits: Waits) -> None:
        self.origin = call.origin
        self.notify, self.bookmark = onlookers.notify, onlookers.note_bookmark
        self._call, self._stint, self._onlookers, self._waits = call, stint, onlookers, waits
        self._asking: list[asyncio.Task[Any]] = []
        self._one_at_a_time: asyncio.Lock | None = None
        self._is_over = False

    def may_send(self) -> bool:
        try:
            self._stint.check_lease()
        except Abort:
            return False
        return True

    async def ask(self, method: str, params: Fields) -> Answer:
        task = asyncio.current_task()
        assert task is not None
        self._asking.append(task)
        try:
            return await self._ask(method, params)
        except Abort as stop:
            return jsonrpc.error(jsonrpc.INTERNAL_ERROR, stop.reason)
        finally:
            self._asking.remove(task)

    async def _ask(self, method: str, params: Fields) -> Answer:
        for watcher in list(self._onlookers.watchers):
            is_the_caller = watcher.can_be_asked and watcher.session == self.origin.session
            if is_the_caller and (answer := await watcher.ask(method, params)):
                return answer
        if mcp.INPUT_METHODS.get(method) not in self.origin.client.capabilities:
            return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"The client cannot be asked {method}")
        key = mcp.INPUT_METHODS[method]
        response = members(
            (await self.ask_all({key: translate.input_request(method, params)}))[key]
        )
        return Answer(members(response[REFUSAL]), True) if REFUSAL in response else Answer(response)

    async def ask_all(self, requests: Fields) -> Fields:
        """Asks through the ledger, so that the caller can answer later and on any node."""
        self._one_at_a_time = self._one_at_a_time or asyncio.Lock()
        responses: Fields = {}
        async with self._one_at_a_time:
            while missing := {
                key: entry for key, entry in requests.items() if key not in responses
            }:
                body = {"resultType": "input_required", "inputRequests": missing}
                try:
                    await self._waits.ask(self._call, Pause.INPUT, body)
                    given = members(Raw((await self._waits.for_responses()).responses))
                except asyncio.CancelledError:
                    self._withdraw_question()
                    raise
                responses |= {key: given[key] for key in missing if key in given}
                await self._stint.advance(_BACK_TO_WORK)
        return responses

    def _withdraw_question(self) -> None:
        if not self._is_over:
            stint = self._stint
            stint.ledger.defer(transitions.advance, stint.id, stint.run, _BACK_TO_WORK)

    def finish(self) -> None:
        """Questions end with their attempt."""
        if self._one_at_a_time and self._one_at_a_time.locked():
            self._withdraw_question()
        self._is_over = True
        for task in self._asking:
            task.cancel()
