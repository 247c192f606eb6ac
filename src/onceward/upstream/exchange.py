"""One request to a server, and the three ways in which it can end."""

import asyncio
import functools
from collections.abc import Callable, Mapping
from typing import Protocol

from msgspec import Struct

from onceward.core.attempts import Failure
from onceward.core.callers import LOCAL_USER, Caller
from onceward.core.model_clients import Habits, habits_of
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.mcp import Client
from onceward.protocol.rawjson import Fields

LOCAL = LOCAL_USER.principal
OPERATION_ID = "onceward/operationId"  # In the `_meta` of each call, the same on every attempt.
# Passed to a listener like a notification, but never sent as one: the server has closed the
# request's stream on purpose, and wants to be polled.
POLLING = "onceward/polling"


class NotSent(Struct, frozen=True):
    """The server certainly did not act on it."""

    reason: str
    stale: bool = False  # Only our connection was at fault, so a new one may well work.
    status: int | None = None
    is_forbidden: bool = False  # `Exchange.may_leave` said no.
    is_unreachable: bool = False  # No connection to it could be made.
    is_busy: bool = False  # The server asked for it to be sent again later.

    @property
    def kind(self) -> Failure:
        if self.is_busy:
            return Failure.BUSY
        return Failure.STALE if self.stale else Failure.REFUSED


class MaybeSent(Struct, frozen=True):
    reason: str
    unreadable: bool = False  # An answer came, and asking again would bring the same one.
    status: int | None = None

    @property
    def kind(self) -> Failure:
        return Failure.UNREADABLE if self.unreadable else Failure.LOST


Outcome = Answer | NotSent | MaybeSent


class Unavailable(Exception):
    """A server cannot be reached. The text names the cause, and holds no secret."""


class Origin(Struct, frozen=True, dict=True):
    """Who a request is from."""

    caller: Caller
    client: Client
    session: str | None = None  # A stdio connection, or an HTTP session of the old era.

    @property
    def principal(self) -> str:
        return self.caller.principal

    @functools.cached_property
    def share(self) -> str:
        """Whose share of a server's limits its calls count against."""
        if self.caller.principal != LOCAL:  # Or opening more sessions would win a larger share.
            return self.caller.principal
        return self.session or f"{LOCAL} {self.client.name}"

    @functools.cached_property
    def careful_guards(self) -> tuple[str, ...]:
        """The values of the setting `guard` under which its calls get the careful one."""
        return ("careful", "auto") if habits_of(self.client.name) else ("careful",)

    @functools.cached_property
    def habits(self) -> Habits | None:
        """None unless its client is an application that a model drives."""
        return habits_of(self.client.name)

    def on_behalf_of(self, caller: Caller) -> "Origin":
        if caller.principal == self.principal:
            return Origin(caller, self.client, self.session)
        return Origin(caller, self.client)  # Our session may have a process of its own.


class Listener(Protocol):
    """Hears what a server says besides its answer."""

    @property
    def origin(self) -> Origin: ...

    def notify(self, method: str, params: Fields) -> None: ...

    async def ask(self, method: str, params: Fields) -> Answer: ...


class Insight(Struct, frozen=True):
    """What a transport that makes a call's answer itself knows, beyond what that answer says."""

    had_no_effect: bool = False  # These two are of an error.
    leaves_doubt: bool = False
    lost_result: str | None = None  # The call succeeded, and this is why its result is missing.
    retry_after: float | None = None  # The server asked for this long a pause.


class Exchange(Struct, eq=False):
    id: int
    method: str
    listener: Listener | None
    headers: Mapping[str, str]
    # Cancelling a wait for this leaves the exchange open, so that a late answer still counts.
    ended: asyncio.Future[Outcome]
    outcome: Outcome | None = None
    status: int | None = None  # Of its HTTP response.
    insight: Insight | None = None
    is_held: bool = False  # The transport has yet to let it go, so the server cannot act on it.
    may_leave: Callable[[], bool] | None = None  # Asked last, just before it is written.
    cancelled_at: float | None = None
    progress_token: int | None = None
    on_end: Callable[[Outcome], None] | None = None
    # Set while this process itself runs the call. It asks the call to stop, and a thread cannot.
    stop: Callable[[], object] | None = None
    # Told, each time it changes, how another process could pick this exchange up.
    on_bookmark: Callable[[Fields], None] | None = None
