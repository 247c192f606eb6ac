"""What a link and its transport need from each other."""

from typing import Protocol

from onceward.config import ServerSettings
from onceward.protocol.framing import Oversized
from onceward.protocol.jsonrpc import Message
from onceward.protocol.rawjson import Fields
from onceward.upstream.exchange import Exchange, Outcome


class Receiver(Protocol):
    revision: str

    def receive(self, data: bytes | Oversized, parent: Exchange | None) -> None:
        """`parent` is the exchange on whose own stream the data came, if it has one."""

    def release(self, exchange: Exchange) -> bool:
        """Whether a held request may still leave. If so, it counts as sent from now on."""

    def end(self, exchange: Exchange, outcome: Outcome) -> None: ...

    def retire(self, cause: str) -> None:
        """Nothing more can be sent, though open exchanges may still be answered."""

    def lose(self, cause: str) -> None:
        """Nothing more will be answered."""

    async def answers_ping(self) -> bool: ...


class Transport:
    mark: str  # Names the processes behind it, for `system.has_ended`.
    answers_in_streams = False  # Its latest answer came as a stream of its own.

    def __init__(self, settings: ServerSettings, max_message: int) -> None:
        self._settings, self.max_message = settings, max_message

    def configure(self, settings: ServerSettings) -> None:
        self._settings = settings

    async def open(self, receiver: Receiver) -> None:
        """Raises Unavailable."""
        raise NotImplementedError

    def send(self, message: Message, exchange: Exchange | None) -> None:
        """If a request cannot go, its exchange is ended. Raises only MemoryError, before it goes.

        A transport that does not send a request at once sets `exchange.is_held`, and later asks
        `Receiver.release`, with no wait between that and the write that completes the request.
        """
        raise NotImplementedError

    def withdraw(self, exchange: Exchange) -> None:
        """The exchange ended while it was held. Frees whatever was kept for sending it."""

    async def close(self, *, at_once: bool) -> None:
        raise NotImplementedError

    async def confirm(self, message: Message) -> None:
        """Sends `notifications/initialized`. No later request may overtake it."""
        self.send(message, None)

    def hang_up(self, exchange: Exchange) -> bool:
        """Closes the exchange's own stream. False if it has none."""
        return False

    def bookmark(self) -> Fields:
        """What another process would need, to go on with this connection's session."""
        return {}

    def resume(self, exchange: Exchange, cursor: str) -> None:
        raise NotImplementedError

    def last_words(self) -> str:
        """What the server last wrote to stderr, to append to an error."""
        return ""
