"""An operation, and the one table of the states that it may pass through."""

from enum import StrEnum
from typing import Final

from msgspec import Struct, structs

from onceward.core.callers import Caller
from onceward.protocol.jsonrpc import Answer

PLAN_SERVER = "onceward-plans"
PLAN_TOOL = "onceward_plan"  # The tool of that server with which a model makes plans.


class State(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    ABORTED = "aborted"
    UNKNOWN = "unknown"


class Effect(StrEnum):
    READ = "read"
    IDEMPOTENT = "idempotent"
    WRITE = "write"
    SESSION = "session"  # A write whose effect lives and dies in its server's process.


class Code(StrEnum):
    """Why Onceward itself answered a call."""

    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"
    STILL_RUNNING = "STILL_RUNNING"
    KEY_REUSED = "KEY_REUSED"
    RESULT_EXPIRED = "RESULT_EXPIRED"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    CANCELLED = "CANCELLED"
    SERVER_UNAVAILABLE = "SERVER_UNAVAILABLE"
    LEDGER_UNAVAILABLE = "LEDGER_UNAVAILABLE"
    OVERLOADED = "OVERLOADED"
    INVALID_ARGUMENTS = "INVALID_ARGUMENTS"
    INVALID_RESULT = "INVALID_RESULT"
    PRECONDITION_FAILED = "PRECONDITION_FAILED"
    PREDECESSOR_FAILED = "PREDECESSOR_FAILED"
    RESOURCE_IN_DOUBT = "RESOURCE_IN_DOUBT"
    DENIED = "DENIED"
    POSSIBLE_REPEAT = "POSSIBLE_REPEAT"
    SERVER_RESTARTED = "SERVER_RESTARTED"
    BUDGET_EXCEEDED = "BUDGET_EXCEEDED"


# A call that ends with one of these was held once, and runs if it is made again.
HOLDS = frozenset({Code.POSSIBLE_REPEAT, Code.SERVER_RESTARTED})


class Delivery(StrEnum):
    """Whether a write's answer has reached a caller. The guard for keyless calls turns on it."""

    AWAITED = "awaited"  # A caller is there, or the answer is on its way out.
    MISSED = "missed"
    DONE = "done"  # Nothing is owed.


class Pause(StrEnum):
    """What a waiting operation waits for."""

    APPROVAL = "approval"
    ROUND = "round"  # The server answered with questions. Any node can send the next round.
    INPUT = "input"  # The server asked in mid-call, and the call is still open.


# Every call reads these. Before Python 3.12, a member is slow to reach through its class.
QUEUED: Final = State.QUEUED
RUNNING: Final = State.RUNNING
ABORTED: Final = State.ABORTED
READ: Final = Effect.READ
SESSION: Final = Effect.SESSION
AWAITED: Final = Delivery.AWAITED

NEXT_STATES = {
    State.QUEUED: {State.RUNNING, State.WAITING, State.ABORTED, State.UNKNOWN, State.FAILED},
    State.WAITING: {State.QUEUED, State.RUNNING, State.ABORTED, State.UNKNOWN, State.FAILED},
    State.RUNNING: set(State) - {State.RUNNING},
    State.SUCCEEDED: set(),
    State.FAILED: set(),
    State.ABORTED: {State.QUEUED},
    State.UNKNOWN: {State.SUCCEEDED, State.FAILED, State.ABORTED, State.QUEUED},
}
ACTIVE = frozenset({State.QUEUED, State.WAITING, State.RUNNING})
ANSWERED = frozenset({State.SUCCEEDED, State.FAILED})
_BETWEEN_ATTEMPTS = ACTIVE - {State.RUNNING}
# Nothing is owed for an aborted write, and the outcome of an unknown one has reached nobody.
_DELIVERY_IN = {State.ABORTED: Delivery.DONE, State.UNKNOWN: Delivery.MISSED}


class Lock(Struct, frozen=True, array_like=True, gc=False):
    name: str  # A keyed digest, since a name may hold a redacted argument.
    label: str
    declared: bool  # An inferred lock never fences.


class Moment(Struct, frozen=True, gc=False):
    """One instant, by the wall clock and by the steady clock that a ledger's nodes share.

    That is the boot's monotonic clock on SQLite, and the database's clock on PostgreSQL.
    """

    wall: float
    clock: str  # Names the steady clock. A reboot, or a restart of the database, starts another.
    uptime: float  # What the steady clock reads.


class Operation(Struct, frozen=True, gc=False):
    """One logical action. It outlives connections, sessions and processes."""

    id: str
    principal: str
    server: str
    server_fingerprint: str  # Tells apart servers that share a name.
    tool: str
    key: str | None
    source: str | None  # Who a packet says that it is from.
    digest: str  # Of the principal, the server, the tool and all the arguments.
    dedup_key: str  # The same, of only the arguments that `identity` names.
    redacted: bool
    created_at: float
    keep_for: float  # Its own node's `retention`, which no other node may cut short.

    effect: Effect
    key_argument: str | None
    definition: str | None  # A digest of the tool as the server listed it.
    locks: tuple[Lock, ...]
    after: tuple[str, ...]

    deadline_at: float
    state: State
    updated_at: float
    owner: str | None = None  # The node at work on it.
    fencing_token: str | None = (
        None  # Names its latest stint with an owner, unless that was taken over.
    )
    version: int = 0  # The number of its latest history entry.
    attempts: int = 0
    code: Code | None = None
    detail: str = ""
    pause: Pause | None = None
    approved: bool = False
    answered: bool = False  # The server's answer was stored, though it may be dropped since.
    lost_at: float | None = None  # Since when an attempt is in doubt.
    processes: str = ""  # Where attempts that may still land were sent.

    delivery: Delivery = Delivery.DONE
    delivery_node: str | None = None  # The node whose caller awaits the answer.
    claimed_at: float = 0.0  # When a later caller came for the answer.
    stopped_by: str | None = None  # Who asked for it to be cancelled.
    resume: str | None = None  # How any node can pick the attempt up.
    progress: str | None = None
    is_task: bool = False
    parent: str | None = None  # The run of a plan that it is a step of.
    scopes: str = ""  # Its caller's, with spaces between, so that any node applies the same rules.
    # The steady clock when it last changed, and how far the wall clock was ahead of that one.
    clock: str | None = None
    clock_offset: float = 0.0

    conversation: str | None = None  # Only if its caller named one.
    credentials: str | None = None  # A keyed digest of its server's. None matches any.
    # These are set only under the careful guard.
    listener: str | None = None  # Who hears notices: its conversation, or else its session.
    tool_use: str | None = None  # A digest of the client's own id for the call, and the call.
    bare_key: str | None = None  # The dedup key without request ids and the like, if it has any.
    # Its tool has `effect = "session"`. Its own `effect` is "write", which a node of format 1 can
    # read. Such a node takes it for an ordinary write, and so never resends it either.
    is_session: bool = False
    approvers: str | None = None  # JSON, which core/approvers.py reads.
    spent: str | None = None  # JSON: what it took of each budget, to give back if it is aborted.
    undoes: str | None = None  # The write that it takes back.

    def time_at(self, now: Moment) -> float:
        """The time to compare with its own: what the wall clock would show, had it not stepped."""
        return now.uptime + self.clock_offset if self.clock == now.clock else now.wall

    def time_left(self, now: Moment) -> float:
        return self.deadline_at - self.time_at(now)

    def in_doubt_for(self, now: Moment) -> float:
        """How long ago an attempt was lost. After a reboot, only the time since then is sure."""
        span = self.time_at(now) - (self.updated_at if self.lost_at is None else self.lost_at)
        return max(min(span, now.uptime), 0)

    @property
    def caller(self) -> Caller:
        return Caller.recalled(self.principal, self.scopes)

    @property
    def is_write(self) -> bool:
        return self.effect is not READ

    @property
    def is_plan_call(self) -> bool:
        """It is the call to a served plan, and not one of that plan's steps."""
        return self.server == PLAN_SERVER

    @property
    def shown_effect(self) -> Effect:
        return Effect.SESSION if self.is_session else self.effect

    @property
    def fails_if_lost(self) -> bool:
        """A session leaves nothing for a person to settle, unless a plan must know how to go on."""
        return self.is_session and self.parent is None

    @property
    def failed_in_doubt(self) -> bool:
        """It ended `failed` in a way that suggests an effect, such as a timeout at its server."""
        return self.state is State.FAILED and self.lost_at is not None

    def fits(self, credentials: str | None) -> bool:
        """Whether a server with these credentials acts on the account that it was meant for."""
        return self.credentials is None or self.credentials == credentials

    def is_owned_by(self, fencing_token: str | None) -> bool:
        return self.owner is not None and self.fencing_token == fencing_token

    @property
    def is_in_flight(self) -> bool:
        return self.state is State.RUNNING or self.pause is Pause.INPUT

    @property
    def may_have_landed(self) -> bool:
        """Whether, going by the record alone, it may have had an effect that nobody has seen."""
        was_sent = self.is_in_flight or self.pause is Pause.ROUND or self.lost_at is not None
        return self.is_write and was_sent


class AttemptResult(StrEnum):
    NOT_SENT = "not sent"
    ANSWERED = "answered"
    MAYBE_SENT = "maybe sent"


class Transition(Struct, frozen=True, gc=False):
    """A step from one state to the next."""

    state: State
    reason: str
    code: Code | None = None
    attempt: AttemptResult | None = None  # How the attempt that this step ends came out.
    pause: Pause | None = None
    process: str | None = None  # Where the attempt that this step begins is going.
    cleared: bool = False  # Evidence or a decision says that no attempt had an effect.
    leaves_doubt: bool = False  # For `failed`: the write may have taken effect all the same.
    # These are stored beside the operation, since neither is the server's word on its outcome.
    error: Answer | None = None  # It left the outcome open, or showed that there was no effect.
    result: Answer | None = None  # A reconcile rule or a person gave it for a lost one.

    @property
    def answer(self) -> Answer | None:
        """Which of the two the caller gets, if any."""
        return self.error if self.attempt is AttemptResult.ANSWERED else self.result


class Question(Struct, frozen=True):
    """What a waiting operation asks of its caller."""

    operation: str
    round: int
    token: str
    pause: Pause
    body: bytes  # An `input_required` result.
    responses: bytes
    is_open: bool


class IllegalTransition(Exception):
    pass


def apply(operation: Operation, transition: Transition, now: Moment) -> Operation:
    """The operation after a transition. Raises if that would break a promise."""
    state, process = transition.state, transition.process
    if state not in NEXT_STATES[operation.state]:
        raise IllegalTransition(f"An operation cannot go from {operation.state} to {state}")
    if operation.pause and operation.pause is Pause.APPROVAL and state is RUNNING:
        raise IllegalTransition("An operation cannot run before it is approved")
    lost_at = None
    if state not in ANSWERED and (operation.lost_at is not None or process is None):
        lost_at = _doubt_after(operation, transition, now)
        if state is State.ABORTED and lost_at is not None:
            raise IllegalTransition("A write that is in doubt cannot be called aborted")
    elif transition.leaves_doubt and state is State.FAILED and operation.is_write:
        lost_at = now.wall
    processes = operation.processes
    if process is not None:
        processes = process if lost_at is None else f"{processes} {process}"
    # If the wall clock has stepped, the times that spans are measured from move with it.
    offset = now.wall - now.uptime
    step = offset - operation.clock_offset if operation.clock == now.clock else 0
    if operation.claimed_at:
        operation = structs.replace(operation, claimed_at=operation.claimed_at + step)
    if operation.resume and process is not None:
        operation = structs.replace(operation, resume=None)
    return structs.replace(
        operation,
        state=state,
        updated_at=now.wall,
        deadline_at=operation.deadline_at + step,
        clock=now.clock,
        clock_offset=offset,
        owner=operation.owner if state in ACTIVE else None,
        version=operation.version + 1,
        attempts=operation.attempts + (process is not None),
        code=transition.code,
        detail=transition.reason,
        pause=transition.pause,
        lost_at=lost_at,
        processes=processes,
        delivery=_DELIVERY_IN.get(state, operation.delivery),
    )


def _doubt_after(operation: Operation, transition: Transition, now: Moment) -> float | None:
    """Doubt is never erased, except by an answer, by evidence or by a decision."""
    if transition.cleared or not operation.is_write:
        return None
    if transition.attempt is AttemptResult.MAYBE_SENT:
        return now.wall
    if operation.lost_at is not None:
        return now.wall - operation.in_doubt_for(now)
    return now.wall if transition.state is State.UNKNOWN else None


def as_it_ends(operation: Operation, transition: Transition) -> Transition:
    """A lost write to a session ends `failed` where any other would be `unknown`."""
    if transition.state is State.UNKNOWN and operation.fails_if_lost:
        return structs.replace(transition, state=State.FAILED, code=None, leaves_doubt=True)
    return transition


def give_up(in_doubt: bool, code: Code, reason: str, attempt: AttemptResult | None) -> Transition:
    """How an operation ends without an answer. `code` applies only if it had no effect."""
    if in_doubt:
        return Transition(State.UNKNOWN, reason, Code.OUTCOME_UNKNOWN, attempt)
    return Transition(State.ABORTED, reason, code, attempt, cleared=True)
