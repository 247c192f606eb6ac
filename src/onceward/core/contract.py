"""What a packet must satisfy before anything runs, and how a refusal is worded.

The gateway, a decorated service and the test double all decide here, so they answer alike.
"""

import itertools
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Any

from onceward.core import envelope, schemas
from onceward.core.envelope import Envelope
from onceward.core.schemas import Fault
from onceward.core.text import one_line
from onceward.protocol import rawjson
from onceward.protocol.jsonrpc import MAX_DEPTH
from onceward.protocol.rawjson import Fields

MAX_PAYLOAD = 1_000_000
ENVELOPE_ROOM = 1 << 16  # What a body may hold beside its payload.
MAX_FAULTS = 1000

VERSION_HEADER = "X-MCP-Version"
# Says that the same packet may be sent again: it is deduplicated, or repeating it does no harm.
RESEND_HEADER = "X-Onceward-Resend"
INDEX = "/schemas/index.json"

STATUS = {
    "STILL_RUNNING": 202,
    "INVALID_JSON": 400,
    "INVALID_PACKET": 400,
    "INVALID_PAYLOAD_SCHEMA": 400,
    "INVALID_ARGUMENTS": 400,
    "UNSUPPORTED_VERSION": 400,
    "UNAUTHENTICATED": 401,
    "DENIED": 403,
    "NOT_FOUND": 404,
    "METHOD_NOT_ALLOWED": 405,
    "REQUEST_TIMEOUT": 408,
    "KEY_REUSED": 409,
    "CANCELLED": 409,
    "POSSIBLE_REPEAT": 409,
    "SERVER_RESTARTED": 409,
    "RESULT_EXPIRED": 410,
    "RESULT_LOST": 410,
    "CURSOR_EXPIRED": 410,
    "PRECONDITION_FAILED": 412,
    "PAYLOAD_TOO_LARGE": 413,
    "UNSUPPORTED_MEDIA_TYPE": 415,
    "TOOL_ERROR": 422,
    "INPUT_REQUIRED": 422,
    "RESOURCE_IN_DOUBT": 423,
    "PREDECESSOR_FAILED": 424,
    "OVERLOADED": 429,
    "BUDGET_EXCEEDED": 429,
    "INTERNAL_ERROR": 500,
    "INVALID_RESULT": 502,
    "OUTCOME_UNKNOWN": 502,
    "SERVER_UNAVAILABLE": 503,
    "LEDGER_UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}


class Refusal(Exception):
    """Becomes the `error` of an answer. A code of a service's own has the status 422."""

    def __init__(
        self,
        code: str,
        message: str,
        details: Mapping[str, Any] | None = None,
        *,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status or STATUS.get(code, 422)
        self.error: Fields = {"code": code, "message": message, "details": dict(details or {})}


def check_version(version: str | None) -> None:
    if version is not None and not re.fullmatch(r"1(\.[0-9]+)*", version):
        message = f"{VERSION_HEADER} {one_line(version, 40)} is not supported. Any 1.x is"
        raise Refusal("UNSUPPORTED_VERSION", message, {"supported": envelope.SUPPORTED_VERSIONS})


def check_media_type(content_type: str | None, *wanted: str) -> None:
    """Guards against cross-site requests: an HTML form cannot send any of the wanted types."""
    if (content_type or "").partition(";")[0].strip().lower() not in wanted:
        raise Refusal("UNSUPPORTED_MEDIA_TYPE", f"The Content-Type must be {wanted[0]}")


def check_length(content_length: str | None, max_payload: int) -> None:
    """Refuses a body that says it is too large, before any of it is read."""
    length = content_length or ""
    if length.isdecimal() and (len(length) > 18 or int(length) > max_payload + ENVELOPE_ROOM):
        raise too_large(max_payload)


def too_large(max_payload: int) -> Refusal:
    message = f"A payload may have {max_payload} bytes, and its envelope {ENVELOPE_ROOM} more"
    return Refusal("PAYLOAD_TOO_LARGE", message, {"max_payload": max_payload})


def out_of_memory() -> Refusal:
    return Refusal("PAYLOAD_TOO_LARGE", "The packet does not fit in memory")


def parse(data: bytes) -> Fields:
    try:
        return _parse(data)
    except MemoryError:
        raise out_of_memory() from None


def _parse(data: bytes) -> Fields:
    if rawjson.nests_deeper_than(data, MAX_DEPTH):
        raise Refusal("INVALID_JSON", f"The JSON is nested more than {MAX_DEPTH} levels deep")
    try:
        if not data.isascii():
            data = data.removeprefix(BOM_UTF8)
            data.decode()
        fields = rawjson.split(data)
    except ValueError as fault:
        raise Refusal("INVALID_JSON", f"This is not JSON: {one_line(str(fault), 200)}") from None
    if not isinstance(fields, dict):
        raise with_faults("INVALID_PACKET", "The packet", [Fault("$", "must be an object")])
    return fields


def vet(packet: Envelope, faults: list[Fault], schema: Any, max_payload: int) -> None:
    """Raises unless the packet may run. `faults` are its envelope's.

    If the payload is invalid too, the refusal has the payload's code.
    """
    if packet.payload is None:
        needed = [Fault("$.payload", "is required in a call")] if packet.error is not None else []
        raise with_faults("INVALID_PACKET", "The packet", faults + needed)
    if len(packet.payload) > max_payload:
        raise too_large(max_payload)
    if bytes(memoryview(packet.payload)[:1]) != b"{":
        wrong = [Fault("$.payload", "must be an object")]
    else:
        wrong = payload_faults(schema, packet.payload)
    refuse_faults(wrong, faults)


def payload_faults(schema: Any, payload: Any) -> list[Fault]:
    found = () if schema is None else schemas.find(schema, payload, "$.payload")
    return list(itertools.islice(found, MAX_FAULTS))


def refuse_faults(of_payload: list[Fault], of_envelope: list[Fault]) -> None:
    if of_payload:
        raise with_faults("INVALID_PAYLOAD_SCHEMA", "The payload", of_payload + of_envelope)
    if of_envelope:
        raise with_faults("INVALID_PACKET", "The packet", of_envelope)


def invalid_result(faults: list[Fault]) -> Refusal:
    return with_faults("INVALID_RESULT", "The call ran, but its result", faults)


def with_faults(code: str, subject: str, faults: Iterable[Fault]) -> Refusal:
    listed = [{"path": fault.path, "message": fault.message} for fault in faults]
    first = f"{listed[0]['path']}: {listed[0]['message']}"
    more = f" (and {len(listed) - 1} more)" if len(listed) > 1 else ""
    return Refusal(code, f"{subject} is invalid. {first}{more}", {"faults": listed})


def schema_name(server: str, tool: str, side: str) -> str:
    return f"{server}_{tool}_{side}.json"
