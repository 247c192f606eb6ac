"""Messages on their way to a client. For a slow reader it thins them, but never an answer."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from onceward.concurrency import Bell
from onceward.ledger.streams import Kind
from onceward.protocol import jsonrpc, mcp
from onceward.protocol.jsonrpc import Notification, Request
from onceward.protocol.rawjson import encode


class Channel:
    """Where the messages that go with a request are sent. Only a stored stream needs the hints."""

    def send(self, message: Notification | Request) -> None:
        raise NotImplementedError

    def follows(self, operation_id: str) -> None:
        """The request turned out to be about this operation."""

    def server_streams(self) -> None:
        """Without us, the answer would come as a stream."""

    def server_polls(self) -> None:
        """Without us, the stream would close now, for the client to resume."""


class Letter(Struct):
    kind: Kind
    body: bytes
    subject: bytes | None = None  # In a backlog, only the latest letter on a subject is kept.
    on_written: Callable[[bool], None] | None = None
    event_id: str | None = None


def letter(message: Notification | Request) -> Letter:
    body = jsonrpc.serialize(message)
    if message.method == mcp.PROGRESS:
        return Letter(Kind.PROGRESS, body, encode([message.params.get("progressToken")]))
    if isinstance(message, Request) or message.method == mcp.CANCELLED:
        return Letter(Kind.MESSAGE, body)
    about = [message.method, message.params.get("uri"), message.params.get("taskId")]
    return Letter(Kind.MESSAGE, body, encode(about))


class Outbox:
    def __init__(self, limit: int) -> None:
        self.size = 0
        self.is_closed = False
        self.limit = limit
        self._letters: deque[Letter] = deque()
        self._thinned: dict[bytes, Letter] = {}
        self._bell = Bell()

    def put(self, letter: Letter) -> None:
        if self.is_closed:
            return letter.on_written(False) if letter.on_written else None
        if self.size > self.limit and letter.subject is not None:
            if stale := self._thinned.get(letter.subject):
                self.size += len(letter.body) - len(stale.body)
                stale.body, stale.event_id = letter.body, None
                return None
            if len(self._thinned) > 1000:
                return None
            self._thinned[letter.subject] = letter
        self._letters.append(letter)
        self.size += len(letter.body)
        return self._bell.ring()

    async def take(self, timeout: float | None = None) -> list[Letter]:
        """All that is waiting. Nothing, if the time passes or the outbox is closed and empty."""
        while not self._letters and not self.is_closed and await self._bell.wait(timeout):
            pass
        letters = list(self._letters)
        self._letters.clear()
        self._thinned.clear()
        self.size = 0
        return letters

    def close(self) -> None:
        self.is_closed = True
        self._bell.ring()

    def discard(self) -> None:
        """Its reader has gone."""
        self.close()
        report(list(self._letters), written=False)
        self._letters.clear()


def report(letters: list[Letter], *, written: bool) -> None:
    for letter in letters:
        if letter.on_written:
            letter.on_written(written)
