"""A packet as ordinary Python data."""

import time
import uuid
from dataclasses import dataclass
from typing import Any

from onceward.core import envelope
from onceward.core.contract import Refusal
from onceward.core.envelope import Envelope
from onceward.core.text import timestamp
from onceward.protocol.rawjson import plain


@dataclass(frozen=True)
class Packet:
    context_id: str
    timestamp: str
    source: str
    payload: Any
    metadata: dict[str, Any]
    trace_context: dict[str, str]


@dataclass(frozen=True)
class Event:
    """One message of a stream. `kind` is "progress", "output" or, at the end, "answer"."""

    kind: str
    sequence: int
    packet: Packet


def opened(packet: Envelope) -> Packet:
    payload, metadata = plain(packet.payload), plain(packet.metadata)
    return Packet(
        packet.context_id, packet.timestamp, packet.source, payload, metadata, packet.trace_context
    )


def answer(asked: Envelope, source: str, result: Any) -> tuple[int, bytes]:
    """The status and the body that answer a packet with a payload, or with a Refusal."""
    is_refused = isinstance(result, Refusal)
    packet = Envelope(
        context_id=asked.context_id or str(uuid.uuid4()),
        timestamp=timestamp(time.time()),
        source=source,
        payload=None if is_refused else result,
        trace_context=asked.trace_context,
        error=result.error if is_refused else None,
    )
    return result.status if is_refused else 200, envelope.write(packet)
