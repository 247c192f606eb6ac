"""What is asked of the engine, and what comes of it."""

from collections.abc import Mapping
from typing import Any

from msgspec import Raw, Struct

from onceward.core.limits import Permit
from onceward.core.operation import Code, Operation, Question
from onceward.core.policy import Policy
from onceward.engine.target import Backend
from onceward.protocol.jsonrpc import Answer
from onceward.protocol.rawjson import Fields, plain
from onceward.upstream.catalog import Tool
from onceward.upstream.connection import Connection
from onceward.upstream.exchange import Origin

NO_ARGUMENTS = Raw(b"{}")


class Parent(Struct, frozen=True):
    """The run of a plan that a call is a step of."""

    id: str
    locks: frozenset[str]  # Those that it holds, by their names in the ledger.
    wants_approval: bool = False  # For this step, whatever the tool's own rule says.


class Call(Struct, frozen=True):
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
    is_whole: bool = True  # False if it was read back from the ledger without all its arguments.
    parent: Parent | None = None
    source: str | None = None  # Of the packet that asked for it.

    @property
    def arguments(self) -> Any:
        return self.params.get("arguments", NO_ARGUMENTS)

    @property
    def variables(self) -> dict[str, Any]:
        return {"args": plain(self.arguments)}

    @property
    def policy(self) -> Policy:
        return self.backend.policy(self.tool)

    @property
    def connection(self) -> Connection:
        return self.backend.server.connection(self.origin)

    def listed(self, connection: Connection) -> Tool | None:
        """The tool as the server lists it now. A list that is out of date is not believed."""
        catalog = connection.current_catalog
        return catalog.tools.get(self.tool) if catalog else None


class Outcome(Struct, frozen=True):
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


class Abort(Exception):
    """Ends a run without an answer. The code applies only if the call had no effect."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code, self.reason = code, reason


class Overdue(Abort):
    def __init__(self) -> None:
        super().__init__(Code.DEADLINE_EXCEEDED, "Its deadline passed")


class Closing(Abort):
    def __init__(self) -> None:
        super().__init__(Code.SERVER_UNAVAILABLE, "The gateway stopped")


class Removed(Abort):
    def __init__(self, backend: Backend) -> None:
        super().__init__(Code.DENIED, f"Server {backend.name} was removed from the configuration")


class Overloaded(Abort):
    def __init__(self, permit: Permit) -> None:
        limiter = permit.refused_by
        assert limiter is not None
        reason = f"The queue of {limiter.name} is full (max_queued = {limiter.limits.max_queued})"
        super().__init__(Code.OVERLOADED, f"{reason}. Retry after 1 s")
