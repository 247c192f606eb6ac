"""`--trace`: what crosses each hop, with secrets masked.

Callers test `trace.is_on` first, which is all that tracing costs a call while it is off.
"""

import logging
from collections.abc import Iterable

from onceward.config import Settings
from onceward.protocol.framing import Event, Oversized
from onceward.upstream.masking import Masker

log = logging.getLogger("onceward.trace")

CLIENT = "client"
# Each line starts with the peer's name, so "<-" is to the peer and "->" is from it.
SENT, RECEIVED = "<-", "->"
LONGEST = 64 * 1024

is_on = False
masker = Masker()


def switch_on(settings: Settings) -> None:
    global is_on
    masker.learn(settings)
    log.setLevel(logging.DEBUG)
    is_on = True


def message(peer: str, way: str, data: bytes | Oversized) -> None:
    if isinstance(data, Oversized):  # Its head could end in the middle of a secret.
        _write(peer, way, "(a message over max_message)")
    elif data.strip():
        _write(peer, way, masker.message(data.strip()))


def head(peer: str, way: str, first_line: str, headers: Iterable[tuple[str, str]]) -> None:
    """The start of an HTTP request or response."""
    shown = [f"{name}: {masker.header(name, value)}" for name, value in headers]
    _write(peer, way, " | ".join([masker.text(first_line), *shown]))


def event(peer: str, way: str, event: Event) -> None:
    if event.id or event.name != "message":
        _write(peer, way, masker.text(f"event: {event.name} | id: {event.id or ''}"))
    message(peer, way, event.data)


def _write(peer: str, way: str, text: str) -> None:
    if len(text) > LONGEST:
        text = f"{text[:LONGEST]}… ({len(text) - LONGEST} more characters)"
    log.debug("%s %s %s", peer, way, " ".join(text.splitlines()))
