"""The context packet: Onceward's own envelope for plain HTTP, which is no part of MCP."""

import itertools
import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from msgspec import Raw, Struct

from onceward import __version__
from onceward.core.schemas import Fault, step
from onceward.core.trace_context import PATTERNS
from onceward.protocol.rawjson import Fields, as_object, encode, plain, string

VERSION = "1.2"
SUPPORTED_VERSIONS = ("1.0", "1.1", "1.2")
OWN_SOURCE = f"onceward-{__version__}"
MAX_SOURCE = 255
# Where a packet's metadata goes in the `_meta` of a tool call.
METADATA = "onceward/metadata"

UUID = "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"

_UUID = re.compile(UUID)
_TIME = re.compile(
    r"(\d{4}-\d\d-\d\d)[Tt]([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?"
    r"([Zz]|[+-]([01]\d|2[0-3]):[0-5]\d)",
    re.ASCII,
)
_TRACE = {name: re.compile(pattern) for name, pattern in PATTERNS.items()}
_STEPS_UP = frozenset([*itertools.pairwise("0123456789abcdef0"), ("9", "0")])
_STEPS_DOWN = frozenset((high, low) for low, high in _STEPS_UP)
# An id is taken as typed by hand if this many of its 31 pairs of adjacent digits count up, or down.
# A random one does so less than once in 10^18.
_RUN = 22


class Envelope(Struct, frozen=True):
    """A field that is missing or faulty is empty. Values are raw, as they were on the wire."""

    context_id: str = ""
    timestamp: str = ""
    source: str = ""
    payload: Any = None
    metadata: Fields = {}
    trace_context: dict[str, str] = {}
    error: Fields | None = None


def read(fields: Fields) -> tuple[Envelope, list[Fault]]:
    """Unknown fields are ignored, and a null is the same as no field."""
    faults: list[Fault] = []

    def text(name: str, fault_in: Callable[[str], str | None]) -> str:
        value, cause = string(fields.get(name)), None
        if value is None:
            cause = "must be a string" if is_given(fields.get(name)) else "is required"
        elif (cause := fault_in(value)) is None:
            return value
        faults.append(Fault(f"$.{name}", cause))
        return ""

    def table(name: str) -> Fields | None:
        if not is_given(value := fields.get(name)):
            return None
        if (found := as_object(value)) is None:
            faults.append(Fault(f"$.{name}", "must be an object"))
        return found

    payload = fields.get("payload")
    envelope = Envelope(
        text("context_id", fault_in_id),
        text("timestamp", _fault_in_time),
        text("source", _fault_in_source),
        payload if is_given(payload) else None,
        table("metadata") or {},
        dict(_trace(table("trace_context") or {}, fields.get("trace_parent"), faults)),
        table("error"),
    )
    if envelope.payload is None and envelope.error is None:
        faults.append(Fault("$.payload", "is required"))
    for name in envelope.metadata:
        if name.startswith("mcp_"):
            faults.append(Fault(f"$.metadata{step(name)}", "no key may start with mcp_"))
    return envelope, faults


def write(envelope: Envelope) -> bytes:
    fields = {
        "context_id": envelope.context_id,
        "timestamp": envelope.timestamp,
        "source": envelope.source,
    }
    optional = {
        "payload": envelope.payload,
        "error": envelope.error,
        "metadata": envelope.metadata or None,
        "trace_context": envelope.trace_context or None,
    }
    return encode(fields | {name: value for name, value in optional.items() if value is not None})


def key_of(context_id: str, server: str, tool: str) -> str:
    """The idempotency key. One id can travel through several tools."""
    return f"{key_prefix(context_id)}{server}/{tool}"


def key_prefix(context_id: str) -> str:
    return f"packet:{context_id.lower()}:"


def context_id_in(key: str | None) -> str | None:
    found = re.match(f"packet:({UUID}):", key or "")
    return found[1] if found else None


def fault_in_id(context_id: str) -> str | None:
    """Why a context id is unfit, or None. Unrelated calls would share an id typed by hand."""
    if not _UUID.fullmatch(context_id):
        return "must be a UUID, in five groups of hexadecimal digits"
    digits = context_id.replace("-", "").lower()
    but_version_and_variant = digits[:12] + digits[13:16] + digits[17:]
    steps = list(itertools.pairwise(digits))
    is_run = any(sum(map(way.__contains__, steps)) >= _RUN for way in (_STEPS_UP, _STEPS_DOWN))
    if is_run or len(set(but_version_and_variant)) == 1:
        return "is nil, one repeated digit or a plain run: generate a random UUID"
    return None


def _fault_in_time(text: str) -> str | None:
    if found := _TIME.fullmatch(text):
        try:
            datetime.fromisoformat(found[1])
        except ValueError:
            return "names a day that does not exist"
        return None
    return "must be an RFC 3339 time with an offset or Z, such as 2026-05-06T14:23:18Z"


def _fault_in_source(source: str) -> str | None:
    if source.strip() and len(source) <= MAX_SOURCE and source.isprintable():
        return None
    return f"must name the sender in 1 to {MAX_SOURCE} printable characters"


def _trace(context: Fields, outer_parent: Any, faults: list[Fault]) -> Iterator[tuple[str, str]]:
    for name, pattern in _TRACE.items():
        path, given = f"$.trace_context.{name}", context.get(name)
        if name == "traceparent" and not is_given(given):
            path, given = "$.trace_parent", outer_parent
        if not is_given(given):
            continue
        if type(value := plain(given)) is str and pattern.fullmatch(value):
            yield name, value
        else:
            faults.append(Fault(path, f"must be a W3C {name}"))


def is_given(value: Any) -> bool:
    if type(value) is Raw:
        return len(value) != 4 or bytes(value) != b"null"
    return value is not None
