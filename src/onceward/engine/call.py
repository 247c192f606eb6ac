"""What is asked of the engine, and what comes of it."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Raw, Struct

from onceward.core import approvers
from onceward.core.approvers import Approvers
from onceward.core.holds import History, listener_of
from onceward.core.limits import Permit
from onceward.core.operation import Code, Operation, Question, State
from onceward.core.policy import Policy
from onceward.ledger.operations.records import Stored
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, members, plain
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import Origin

if TYPE_CHECKING:
    from onceward.engine.servers import Backend, Route

NO_ARGUMENTS = Raw(b"{}")
_TRUE = Raw(b"true")


class Parent(Struct, frozen=True):
    """The run of a plan that a call is a step of."""

    id: str
    locks: frozenset[str]  # Those that it holds, by their names in the ledger.
    wants_approval: bool = False  # For this step, whatever the tool's own rule says.
    approvers: Approvers | None = None  # The step's own, beside its tool's.
    undoes: str | None = None  # The write that this step takes back.
    requirement: bytes | None = None  # What must hold for that, as JSON.
    replaces: str | None = None  # The key of the poll before this one.


class Call(Struct, frozen=True, dict=True):
    backend: Backend
    tool: str  # The server's own name for it.
    params: Fields  # Of `tools/call`, as they are to go upstream.
    origin: Origin
    key: str | None = None
    deadline: float | None = None  # Shorter than the tool's own.
    locks: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    headers: Mapping[str, str] | None = None  # `Mcp-Param-*`, from a caller that must send them.
    as_task: bool = False  # The caller asked for a task, in the manner of 2025-11-25.
    is_whole: bool = True  # False if it lacks some arguments or its credentials, so cannot be sent.
    parent: Parent | None = None
    source: str | None = None  # Of the packet that asked for it, or the id that a model gave it.
    conversation: str | None = None
    history: History | None = None  # If a framework holds the conversation, and shows it to us.
    enclosing: Parent | None = None  # The operation of the function that makes this call.

    @property
    def arguments(self) -> Any:
        return self.params.get("arguments", NO_ARGUMENTS)

    def arguments_for(self, operation: Operation) -> Any:
        """As they go to the server: with the operation's id as `key_argument`, if that has none."""
        arguments, name = members(self.arguments), operation.key_argument
        if name is None or plain(arguments.get(name)) is not None:
            return self.arguments
        return {**arguments, name: operation.id}

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """What a rule's expressions see."""
        return {"args": plain(self.arguments)}

    @property
    def listener(self) -> str:
        return listener_of(self.conversation, self.origin.session)

    @property
    def has_careful_guard(self) -> bool:
        return self.policy.guard in self.origin.careful_guards and not self.parent

    @property
    def approvers(self) -> str | None:
        """As its operation stores them."""
        return approvers.as_stored(
            self.policy.approvers, self.parent.approvers if self.parent else None
        )

    @property
    def route(self) -> Route:
        return self.backend.route(self.tool, self.origin.caller.principal)

    @property
    def policy(self) -> Policy:
        return self.backend.policy(self.tool)

    @property
    def connection(self) -> Connection:
        return self.backend.server.connection(self.origin)


class Outcome(Struct, frozen=True, gc=False):
    """Where an operation stands, for one caller.

    It holds the server's answer, a question, or a code for Onceward's own answer. With none of
    the three, the write is known to have happened, though its answer was lost.
    """

    operation: Operation
    answer: Answer | None = None
    question: Question | None = None
    code: Code | None = None
    detail: str = ""
    replayed: bool = False


def outcome_of(stored: Stored, *, replayed: bool) -> Outcome:
    operation, answer = stored.operation, stored.answer
    if operation.code is None and operation.answered and answer is None:
        detail = "Its answer was dropped to keep the ledger small"
        return Outcome(operation, code=Code.RESULT_EXPIRED, detail=detail, replayed=replayed)
    if answer and operation.state is State.ABORTED:  # The error that showed it had no effect.
        return Outcome(operation, answer, replayed=replayed)
    answer = None if operation.code else answer
    return Outcome(operation, answer, None, operation.code, operation.detail, replayed)


def is_failure(answer: Answer) -> bool:
    flag = answer.body.get("isError")
    return answer.is_error or flag is True or flag == _TRUE


class Abort(Exception):
    """Ends an execution without an answer. The code applies only if the call had no effect."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code, self.reason = code, reason


class Overdue(Abort):
    def __init__(self) -> None:
        super().__init__(Code.DEADLINE_EXCEEDED, "Its deadline passed")


class Closing(Abort):
    def __init__(self) -> None:
        super().__init__(Code.SERVER_UNAVAILABLE, "Onceward was stopped")


class Removed(Abort):
    def __init__(self, server: str) -> None:
        super().__init__(Code.DENIED, f"Server {server} was removed from the configuration")


class Overloaded(Abort):
    def __init__(self, permit: Permit) -> None:
        limiter = permit.refused_by
        assert limiter is not None
        reason = f"The queue of {limiter.name} is full (max_queued = {limiter.limits.max_queued})"
        super().__init__(Code.OVERLOADED, f"{reason}. Retry after 1 s")


class Disowned(Abort):
    """Someone else has ended the operation, or taken it over."""

    def __init__(self) -> None:
        super().__init__(Code.CANCELLED, "It was ended elsewhere")
