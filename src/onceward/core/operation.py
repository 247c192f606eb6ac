"""An operation, and the one table of the states that it may pass through."""

from enum import StrEnum

from msgspec import Struct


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
