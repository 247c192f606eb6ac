"""Messages on their way to a client. A slow reader loses stale notifications, but no answer."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from onceward.concurrency import Wakeup
from onceward.ledger.streams.streams import Kind
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Notification, Request
from onceward.protocol.rawjson import encode


class OutboundMessage(Struct):
    kind: Kind
    body: bytes
    subject: bytes | None = None  # In a backlog, only the latest message on a subject is kept.
    on_written: Callable[[bool], None] | None = None
    event_id: str | None = None


class Channel:
    """Where the messages that go with a request are sent. Only a stored stream needs the hints."""

    wants_operation = True  # Whether `follows` is to be called.

    def send(self, message: Notification | Request) -> None:
        raise NotImplementedError

    def reply(self, message: OutboundMessage | None) -> None:
        """The end of an Intake: its answer, or None if all its requests were cancelled."""
        raise NotImplementedError

    def follows(self, operation_id: str) -> None:
        """The request turned out to be about this operation."""

    def server_streams(self) -> None:
        """Talking to the server directly, the client would get its answer as a stream."""

    def server_polls(self) -> None:
        """Talking to the server directly, the client would now have to resume its stream."""


def outbound(message: Notification | Request) -> OutboundMessage:
    body = jsonrpc.serialize(message)
    if message.method == mcp.PROGRESS:
        return OutboundMessage(Kind.PROGRESS, body, encode([message.params.get("progressToken")]))
    if isinstance(message, Request) or message.method == mcp.CANCELLED:
        return OutboundMessage(Kind.MESSAGE, body)
    about = [message.method, message.params.get("uri"), message.params.get("taskId")]
    return OutboundMessage(Kind.MESSAGE, body, encode(about))


class Outbox:
    def __init__(self, limit: int) -> None:
        self.size = 0
        self.is_closed = False
        self.limit = limit
        self._messages: deque[OutboundMessage] = deque()
        self._thinned: dict[bytes, OutboundMessage] = {}
        self._wakeup = Wakeup()
        self.on_put: Callable[[], None] = self._wakeup.wake  # A reader with no task sets its own.

    def put(self, message: OutboundMessage) -> None:
        if self.is_closed:
            return message.on_written(False) if message.on_written else None
        if self.size > self.limit and message.subject is not None:
            if stale := self._thinned.get(message.subject):
                self.size += len(message.body) - len(stale.body)
                stale.body, stale.event_id = message.body, None
                return None
            if len(self._thinned) > 1000:
                return None
            self._thinned[message.subject] = message
        self._messages.append(message)
        self.size += len(message.body)
        return self.on_put()

    async def take(self, timeout: float | None = None) -> list[OutboundMessage]:
        """All that is waiting. Nothing, if the time passes or the outbox is closed and empty."""
        while not self._messages and not self.is_closed and await self._wakeup.wait(timeout):
            pass
        return self.take_now()

    def take_now(self) -> list[OutboundMessage]:
        messages = list(self._messages)
        self._messages.clear()
        self._thinned.clear()
        self.size = 0
        return messages

    def close(self) -> None:
        self.is_closed = True
        self._wakeup.wake()

    def discard(self) -> None:
        """Its reader has gone."""
        self.close()
        report(self.take_now(), written=False)


def report(messages: list[OutboundMessage], *, written: bool) -> None:
    for message in messages:
        if message.on_written:
            message.on_written(written)
