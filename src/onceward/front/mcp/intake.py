"""Takes in one line or one body: a message, or a batch of them."""

import asyncio
from collections.abc import Mapping

from onceward.engine.turnstile import Turnstile
from onceward.front.gateway import Gateway
from onceward.front.outbox import Channel, Letter
from onceward.front.session import Inbound, Session
from onceward.ledger.streams import Kind
from onceward.protocol import jsonrpc
from onceward.protocol.jsonrpc import Answer, Incoming, Malformed, Notification, Request, Response

BATCHES = "2025-03-26"  # The one revision that has them.


class Intake:
    """Notifications and responses take effect at once. Requests wait for `reply`."""

    def __init__(
        self,
        gateway: Gateway,
        session: Session,
        channel: Channel,
        parsed: Incoming | list[Incoming],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(parsed, list) and session.origin.client.revision != BATCHES:
            parsed = Malformed(jsonrpc.INVALID_REQUEST, f"Only revision {BATCHES} has batches")
        self._gateway, self.is_batch = gateway, isinstance(parsed, list)
        self.requests: list[Inbound] = []
        self.responses: list[Response] = []
        for message in parsed if isinstance(parsed, list) else [parsed]:
            if isinstance(message, Request):
                self.requests.append(Inbound(message, session, channel, headers))
            elif isinstance(message, Notification):
                gateway.notified(session, message)
            elif isinstance(message, Response):
                session.take(message)
            else:
                self.responses.append(message.refusal())
                if message.is_response:  # Or the server that asked would wait for ever.
                    session.take(Response(message.id, message.refusal().answer))

    @property
    def expects_reply(self) -> bool:
        return bool(self.requests or self.responses)

    async def reply(self, turnstile: Turnstile | None = None) -> Letter | None:
        """None if every request was cancelled."""
        answer = self._gateway.answer
        answers: list[Answer | None]
        if len(self.requests) == 1:
            answers = [await answer(self.requests[0], turnstile)]
        else:
            answers = await asyncio.gather(*(answer(each, turnstile) for each in self.requests))
        for inbound, given in zip(self.requests, answers, strict=True):
            if given:
                self.responses.append(Response(inbound.id, given))
        if not self.responses:
            return None
        try:
            body = self._serialize()
        except MemoryError:
            self._written(False)  # So that a retry gets the stored answer, and is not run again.
            self.responses = [Response(each.id, jsonrpc.OUT_OF_MEMORY) for each in self.responses]
            body = self._serialize()
        return Letter(Kind.ANSWER, body, on_written=self._written)

    def _serialize(self) -> bytes:
        bodies = [jsonrpc.serialize(response) for response in self.responses]
        return b"[%b]" % b",".join(bodies) if self.is_batch else bodies[0]

    def _written(self, has_arrived: bool) -> None:
        for inbound in self.requests:
            inbound.written(has_arrived)
