"""Takes in one line or one body: a message, or a batch of them."""

import asyncio
from collections.abc import Mapping

from onceward.engine.arrivals import ArrivalOrder
from onceward.front.mcp.outbox import Channel, OutboundMessage
from onceward.front.mcp.server import McpServer
from onceward.front.mcp.session import RequestContext, Session
from onceward.ledger.streams.streams import Kind
from onceward.protocol import jsonrpc
from onceward.protocol.jsonrpc import Answer, Incoming, Malformed, Notification, Request, Response

BATCHES = "2025-03-26"  # The one revision that has them.


class Intake:
    """Notifications and responses take effect at once. Requests wait for `reply`."""

    def __init__(
        self,
        mcp_server: McpServer,
        session: Session,
        channel: Channel,
        parsed: Incoming | list[Incoming],
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(parsed, list) and session.origin.client.revision != BATCHES:
            parsed = Malformed(jsonrpc.INVALID_REQUEST, f"Only revision {BATCHES} has batches")
        self._mcp_server, self.is_batch = mcp_server, isinstance(parsed, list)
        self.requests: list[RequestContext] = []
        self.responses: list[Response] = []
        for message in parsed if isinstance(parsed, list) else [parsed]:
            if isinstance(message, Request):
                self.requests.append(RequestContext(message, session, channel, headers))
            elif isinstance(message, Notification):
                mcp_server.notified(session, message)
            elif isinstance(message, Response):
                session.take(message)
            else:
                self.responses.append(message.refusal())
                if message.is_response:  # Or the server that asked would wait for ever.
                    session.take(Response(message.id, message.refusal().answer))

    @property
    def expects_reply(self) -> bool:
        return bool(self.requests or self.responses)

    async def reply(self, arrivals: ArrivalOrder | None = None) -> OutboundMessage | None:
        """None if every request was cancelled."""
        answer = self._mcp_server.answer
        answers: list[Answer | None]
        if len(self.requests) == 1:
            answers = [await answer(self.requests[0], arrivals)]
        else:
            answers = await asyncio.gather(*(answer(each, arrivals) for each in self.requests))
        for context, given in zip(self.requests, answers, strict=True):
            if given:
                self.responses.append(Response(context.id, given))
        if not self.responses:
            return None
        try:
            body = self._serialize()
        except MemoryError:
            self._written(False)  # So that a retry gets the stored answer, and is not run again.
            self.responses = [Response(each.id, jsonrpc.OUT_OF_MEMORY) for each in self.responses]
            body = self._serialize()
        return OutboundMessage(Kind.ANSWER, body, on_written=self._written)

    def _serialize(self) -> bytes:
        bodies = [jsonrpc.serialize(response) for response in self.responses]
        return b"[%b]" % b",".join(bodies) if self.is_batch else bodies[0]

    def _written(self, has_arrived: bool) -> None:
        for context in self.requests:
            context.written(has_arrived)
