"""Reads what came back, and decides whether to ask again."""

import random
from typing import Any

from onceward.core import contract, envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.packets.errors import ConnectError, OutcomeUnknown, PacketError, ValidationError
from onceward.protocol.rawjson import Fields, plain

FIRST_PAUSE, LONGEST_PAUSE = 0.2, 5.0

_INVALID = ("INVALID_PACKET", "INVALID_PAYLOAD_SCHEMA", "INVALID_ARGUMENTS", "INVALID_RESULT")
_TRANSIENT = ("SERVER_UNAVAILABLE", "LEDGER_UNAVAILABLE", "OVERLOADED")
_UNKNOWN = ("OUTCOME_UNKNOWN", "INTERNAL_ERROR")
# These refusals may come before the ledger is consulted, so they say nothing about an earlier try.
_BEFORE_THE_LEDGER = (
    *_TRANSIENT,
    *("UNAUTHENTICATED", "DENIED", "NOT_FOUND", "METHOD_NOT_ALLOWED", "REQUEST_TIMEOUT"),
    *("PAYLOAD_TOO_LARGE", "UNSUPPORTED_VERSION", None),
)


def read(status: int | None, body: bytes, context_id: str) -> Envelope:
    """The packet in an answer, which has a payload. Anything else is raised."""
    try:
        packet, faults = envelope.read(contract.parse(body))
    except Refusal:
        raise not_a_packet(status or 200) from None
    if packet.error is not None:
        error = error_of(packet.error, status)
        error._is_on_record = "operation" in packet.metadata and error.code != "LEDGER_UNAVAILABLE"
        raise error
    if not packet.context_id or (status or 200) >= 300:
        raise not_a_packet(status or 200)
    if packet.context_id.lower() != context_id.lower():
        raise OutcomeUnknown("The answer has another context_id", status=status)
    if faults:
        raise error_of(contract.invalid_result(faults).error, status)
    return packet


def error_of(error: Fields, status: int | None) -> PacketError:
    code, message, details = (plain(error.get(name)) for name in ("code", "message", "details"))
    kind = PacketError
    if code in _INVALID:
        kind = ValidationError
    elif code in _UNKNOWN:
        kind = OutcomeUnknown
    return kind(f"{code}: {message}", code=code, status=status, details=details)


def not_a_packet(status: int) -> PacketError:
    """The error for an answer that is no packet. A proxy's 5xx may come after it passed the call
    on.
    """
    kind = PacketError if 300 <= status < 500 else OutcomeUnknown
    return kind(f"The answer, HTTP {status}, is no packet", status=status)


def check_payload(schema: Any, packet: Envelope) -> ValidationError | None:
    if faults := contract.payload_faults(schema, packet.payload):
        error = error_of(contract.invalid_result(faults).error, 200)
        assert isinstance(error, ValidationError)
        return error
    return None


class RetryState:
    """Decides whether one call is tried again, and remembers whether any try may have run."""

    def __init__(self, retries: int) -> None:
        self._retries, self._failures = retries, 0
        self._may_have_run = False

    def began(self) -> None:
        """The other side has said that it has the call."""
        self._may_have_run = True

    def got_through(self) -> None:
        self._failures = 0

    def pause_after(self, fault: PacketError, *, may_resend: bool) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        is_lost = isinstance(fault, OutcomeUnknown) and fault.code is None
        self._may_have_run |= is_lost
        may_pass = is_lost or fault.code in _TRANSIENT or fault.status == 429
        self._failures += 1
        if self._failures > self._retries or not (
            isinstance(fault, ConnectError) or (may_pass and may_resend)
        ):
            raise self._final_error(fault)
        longest = min(FIRST_PAUSE * 2.0 ** (self._failures - 1), LONGEST_PAUSE)
        return random.uniform(longest / 2, longest)

    def _final_error(self, fault: PacketError) -> PacketError:
        """The error to raise. A refused retry does not prove that an earlier try had no effect."""
        is_refused = fault.code in _BEFORE_THE_LEDGER and not isinstance(fault, OutcomeUnknown)
        if not (self._may_have_run and is_refused) or fault._is_on_record:
            return fault
        doubt = OutcomeUnknown(f"The call may have run, and asking again failed. {fault}")
        doubt.__cause__ = fault
        return doubt
