"""Everything that a run waits for in the ledger: answers, approval, predecessors and locks."""

from collections.abc import Callable

from msgspec import Raw

from onceward.concurrency import Wakeup
from onceward.core.operation import AttemptResult, Operation, Pause, Question, State, Transition
from onceward.core.text import printable
from onceward.engine.call import Abort, Call
from onceward.engine.describe import arguments_to_store
from onceward.engine.onlookers import Onlookers
from onceward.engine.stint import Stint
from onceward.ledger.database import Tx
from onceward.ledger.operations import locks, questions, records, transitions
from onceward.protocol.rawjson import Fields, encode, members, plain, string

TOKEN_PREFIX = "onceward:"
MAX_SHOWN = 16_000  # Longer arguments cannot be read in a dialog, so only a command approves them.

_REASONS = {
    Pause.APPROVAL: "It needs a person's approval",
    Pause.ROUND: "The server asked for input",
    Pause.INPUT: "The server asked for input, and holds the call open",
}


def state_digest(call: Call, state: str | None) -> str | None:
    return None if state is None else call.backend.digest(encode(state))


class Waits:
    def __init__(self, stint: Stint, onlookers: Onlookers) -> None:
        self._stint, self._onlookers, self._ledger = stint, onlookers, stint.ledger
        self.question: Question | None = None

    async def ask(self, call: Call, pause: Pause, body: Fields) -> None:
        stint = self._stint
        attempt = AttemptResult.ANSWERED if pause is Pause.ROUND else None
        change = Transition(State.WAITING, _REASONS[pause], attempt=attempt, pause=pause)
        token = TOKEN_PREFIX + self._ledger.world.token()
        state = state_digest(call, string(body.get("requestState")))
        stint.write_behind = False
        await stint.keep(
            self._ledger.commit(
                questions.ask, stint.id, stint.run, change, token, encode(body), state
            )
        )

    async def for_responses(self) -> Question:
        """The latest question, once it is closed or the operation no longer waits."""
        stint, wakeup = self._stint, Wakeup()
        try:
            with self._ledger.signals.awaiting([records.run_topic(stint.id)], wakeup.wake):
                while True:
                    await stint.refresh()
                    question = await stint.read(questions.latest, stint.id)
                    assert question is not None
                    if not question.is_open or stint.operation.state is not State.WAITING:
                        return question
                    self.question = question
                    self._onlookers.wake()
                    await wakeup.wait()
        finally:
            self.question = None
            self._onlookers.wake()

    async def for_approval(self, call: Call) -> None:
        stint = self._stint
        if stint.operation.pause is not Pause.APPROVAL:
            await self.ask(call, Pause.APPROVAL, _approval_request(call, stint.operation))
        self._onlookers.say(f"Waiting for a person's approval: onceward approve {stint.id}")
        question = await self.for_responses()
        response = plain(members(Raw(question.responses)).get("approval"))
        if stint.operation.pause is Pause.APPROVAL and (verdict := _verdict(response)) is not None:
            decide = transitions.decide_approval
            actor = call.origin.caller.actor("the client's user")
            self._ledger.defer(decide, stint.id, verdict, actor, "")
        await self._until_clear([], _approval_obstacle)

    async def for_predecessors(self) -> None:
        operation = self._stint.operation
        topics = [records.key_topic(operation.principal, key) for key in operation.after]
        await self._until_clear(topics, locks.predecessor_obstacle)

    async def for_locks(self, *, has_joined: bool) -> None:
        stint = self._stint
        if not has_joined:
            await stint.keep(self._ledger.commit(transitions.join_queues, stint.id, stint.run))
        await self._until_clear([], locks.obstacle)

    async def _until_clear(
        self, topics: list[str], look: Callable[[Tx, Operation], locks.Obstacle | None]
    ) -> None:
        stint, wakeup = self._stint, Wakeup()
        with self._ledger.signals.awaiting([records.run_topic(stint.id), *topics], wakeup.wake):
            while obstacle := await stint.read(look, stint.operation):
                if obstacle.code:
                    raise Abort(obstacle.code, obstacle.reason)
                self._onlookers.say(obstacle.reason)
                await wakeup.wait()
        await stint.refresh()


def _approval_obstacle(tx: Tx, operation: Operation) -> locks.Obstacle | None:
    stored = records.get(tx, operation.id)
    if stored is None or stored.pause is not Pause.APPROVAL:
        return None
    return locks.Obstacle(f"Waiting for a person's approval: onceward approve {operation.id}")


def _approval_request(call: Call, operation: Operation) -> Fields:
    arguments = printable(arguments_to_store(call)[0].decode())
    message = f"Allow {operation.tool} on {operation.server}, with these arguments?\n{arguments}"
    params = {"message": message, "requestedSchema": {"type": "object", "properties": {}}}
    request = {"method": "elicitation/create", "params": params}
    requests = {"approval": request} if len(arguments) <= MAX_SHOWN else {}
    return {"resultType": "input_required", "inputRequests": requests}


def _verdict(response: object) -> bool | None:
    """A dismissed dialog decides nothing."""
    if not isinstance(response, dict) or response.get("action") not in ("accept", "decline"):
        return None
    content = response.get("content")
    says_no = isinstance(content, dict) and any(value is False for value in content.values())
    return response["action"] == "accept" and not says_no
