"""Passes on every request that is no tool call, and translates requests for input between eras."""

import asyncio
from collections import deque

from onceward.concurrency import Wakeup
from onceward.engine import Backend
from onceward.engine.questions import (
    MAX_ROUNDS,
    ROUND_FIELDS,
    TOKEN_PREFIX,
    forged,
    is_further_round,
    read_round,
)
from onceward.front.mcp.session import RequestContext
from onceward.protocol import jsonrpc, mcp, translate
from onceward.protocol.jsonrpc import INTERNAL_ERROR, Answer, RpcError
from onceward.protocol.rawjson import Fields, canonical, members, string
from onceward.upstream.exchange import Exchange, NotSent, Outcome, Unavailable
from onceward.upstream.link import Link
from onceward.world import World

HOLD_FOR = 600.0  # How long a server's request waits for a new-era client to come back.
_READS = (*mcp.LISTS, "prompts/get", "resources/read", "completion/complete")


class _Relayed:
    """One request to a server. If the server asks a new-era client for input, it is held open."""

    def __init__(self, context: RequestContext, link: Link, params: Fields) -> None:
        self.context, self.origin, self.link = context, context.origin, link
        self.subject = _subject(context)
        self.questions: deque[tuple[Fields, asyncio.Future[Answer]]] = deque()
        self._wakeup = Wakeup()
        self.exchange: Exchange = link.send(context.method, params, self)
        self.exchange.on_end = self._wakeup.wake

    def notify(self, method: str, params: Fields) -> None:
        if method != mcp.PROGRESS:
            self.context.notify(method, params)
        elif "progressToken" in self.context.meta:
            self.context.notify(
                method, {**params, "progressToken": self.context.meta["progressToken"]}
            )

    async def ask(self, method: str, params: Fields) -> Answer:
        client = self.origin.client
        if not client.is_new:
            return await self.context.ask(method, params)
        may_ask = self.context.method in mcp.MAY_ASK_FOR_INPUT
        if not may_ask or mcp.INPUT_METHODS.get(method) not in client.capabilities:
            return jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, f"The client cannot be asked {method}")
        response: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self.questions.append((translate.input_request(method, params), response))
        self._wakeup.wake()
        return await response

    async def next(self) -> Outcome | None:
        """None if there is a question for the client first."""
        try:
            while self.exchange.outcome is None and not self.questions:
                await self._wakeup.wait()
        except asyncio.CancelledError:
            self.give_up("The caller cancelled it, or its deadline passed")
            raise
        return self.exchange.outcome

    def give_up(self, reason: str) -> None:
        for _, response in self.questions:
            response.cancel()
        self.link.cancel(self.exchange, reason)


class Relay:
    def __init__(self, world: World) -> None:
        self._world = world
        self._held: dict[str, _Relayed] = {}

    async def relay(self, context: RequestContext, backend: Backend, params: Fields) -> Answer:
        try:
            async with asyncio.timeout(backend.settings.defaults.deadline):
                return await self._rounds(context, backend, params)
        except TimeoutError:
            cause = f"Server {backend.name} did not answer {context.method} by its deadline"
            raise RpcError(INTERNAL_ERROR, cause) from None

    async def _rounds(self, context: RequestContext, backend: Backend, params: Fields) -> Answer:
        """An old-era client cannot take an `input_required`, so we go through the rounds for it."""
        extra: Fields = {}
        for number in range(MAX_ROUNDS):
            answer = await self._exchange(context, backend, params | extra)
            if context.origin.client.is_new or mcp.result_type(answer) != "input_required":
                return answer
            extra = {name: answer.body[name] for name in ["requestState"] if name in answer.body}
            for key, entry in members(answer.body.get("inputRequests")).items():
                name = f"{self._world.token(6)}-{number}"
                if (response := await context.ask(*translate.server_request(entry, name))).is_error:
                    return response
                extra.setdefault("inputResponses", {})[key] = response.body
        raise RpcError(INTERNAL_ERROR, f"Server {backend.name} asked for input {MAX_ROUNDS} times")

    async def _exchange(self, context: RequestContext, backend: Backend, params: Fields) -> Answer:
        client, method = context.origin.client, context.method
        reason = ""
        for _ in range(1 + max(backend.settings.defaults.retries, 1)):
            link = await backend.server.connection(context.origin).open(client)
            relayed = self._start(context, link, params)
            outcome = await relayed.next()
            if outcome is None:
                return self._hold(relayed)
            if isinstance(outcome, Answer):
                if client.is_new and method in mcp.MAY_ASK_FOR_INPUT:
                    return translate.url_elicitations_as_input(outcome)
                if link.is_new and not client.is_new and method == "resources/read":
                    return translate.missing_resource_for_old_client(outcome)
                return outcome
            reason = outcome.reason
            # A method that we do not know may be a write.
            if not (outcome.stale if isinstance(outcome, NotSent) else method in _READS):
                break
        raise Unavailable(f"Server {backend.name} gave no answer: {reason}")

    def _start(self, context: RequestContext, link: Link, params: Fields) -> _Relayed:
        may_be_held = not link.is_new and context.method in mcp.MAY_ASK_FOR_INPUT
        if not (may_be_held and is_further_round(params)):
            return _Relayed(context, link, params)
        state, responses = read_round(params)
        if state is None:
            first = {name: value for name, value in params.items() if name not in ROUND_FIELDS}
            return _Relayed(context, link, first)
        if state not in self._held or self._held[state].subject != _subject(context):
            raise forged()
        relayed = self._held.pop(state)
        relayed.context = context
        if (key := _key(relayed.questions[0][0])) in responses:
            response = relayed.questions.popleft()[1]
            if not response.done():
                response.set_result(Answer(members(responses[key])))
        return relayed

    def _hold(self, relayed: _Relayed) -> Answer:
        def expire() -> None:
            if self._held.pop(state, None):
                relayed.give_up("The client did not come back")

        state, request = TOKEN_PREFIX + self._world.token(), relayed.questions[0][0]
        self._held[state] = relayed
        asyncio.get_running_loop().call_later(HOLD_FOR, expire)
        body = {"inputRequests": {_key(request): request}, "requestState": state}
        return Answer({"resultType": "input_required", **body})


def _key(request: Fields) -> str:
    return mcp.INPUT_METHODS[string(request["method"]) or ""]


def _subject(context: RequestContext) -> bytes:
    """What a held request is about. Only the same request may continue it."""
    about = [context.params.get(name) for name in ("name", "uri", "arguments")]
    return canonical([context.origin.principal, context.method, *about])
