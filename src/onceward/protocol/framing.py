"""Cuts byte streams into messages: lines for stdio, events for SSE. Memory stays bounded."""

from codecs import BOM_UTF8

from msgspec import Struct

EDGE = 4096  # How much of each end of an unreadable message is kept, to search for its id.
LARGE, HEADROOM = 1 << 20, 4 << 20  # A large message must leave this much memory free as it grows.


class Oversized(Struct, frozen=True):
    """The two ends of something that was too large to keep. The middle is gone."""

    head: bytes
    tail: bytes
    lacked_memory: bool = False  # It was within the limit, but memory ran out.


class Collector:
    """Gathers the pieces of one message, and keeps only its ends once it is too large."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._buffer = bytearray()
        self._head: bytes | None = None
        self._lacked_memory = False

    def __bool__(self) -> bool:
        return bool(self._buffer)

    @property
    def overflowed(self) -> bool:
        return self._head is not None

    def add(self, piece: bytes | Oversized) -> None:
        if isinstance(piece, Oversized):
            self._drop_middle(piece.head, lacked_memory=piece.lacked_memory)
            self._buffer = bytearray(piece.tail)
        elif self._head is not None or len(self._buffer) + len(piece) > self._limit:
            self._drop_middle(piece, lacked_memory=False)
        else:
            try:
                capacity = self._buffer.__alloc__()
                self._buffer += piece
                if len(self._buffer) > LARGE and self._buffer.__alloc__() != capacity:
                    bytes(HEADROOM)  # Or the next read could be what fails, and end the gateway.
            except MemoryError:
                self._drop_middle(piece, lacked_memory=True)

    def _drop_middle(self, piece: bytes, *, lacked_memory: bool) -> None:
        if self._head is None:
            self._head = bytes(self._buffer[:EDGE] + piece[:EDGE])[:EDGE]
            self._lacked_memory = lacked_memory
        self._buffer = (self._buffer[-EDGE:] + piece[-EDGE:])[-EDGE:]

    def take(self) -> bytes | Oversized:
        try:
            data = bytes(self._buffer)
        except MemoryError:
            self._drop_middle(b"", lacked_memory=True)
            data = bytes(self._buffer)
        head, self._buffer, self._head = self._head, bytearray(), None
        return data if head is None else Oversized(head, data, self._lacked_memory)


class LineReader:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = Collector(limit)

    def feed(self, data: bytes) -> list[bytes | Oversized]:
        *complete, rest = data.split(b"\n")
        lines: list[bytes | Oversized] = []
        for line in complete:
            if (not lines and self._partial) or len(line) > self._limit:
                self._partial.add(line)
                lines.append(self._partial.take())
            else:
                lines.append(line)
        if rest:
            self._partial.add(rest)
        return lines

    def finish(self) -> list[bytes | Oversized]:
        """The last line, if the stream ended without a line end."""
        return [self._partial.take()] if self._partial else []


class Event(Struct, frozen=True):
    data: bytes | Oversized
    name: str = "message"
    id: str | None = None


class EventReader:
    """Reads `text/event-stream`. An event that the stream cuts short is never given out."""

    def __init__(self, limit: int) -> None:
        self.retry: float | None = None  # The server's wish for the wait before resuming.
        self._lines = LineReader(limit + len(b"data: "))
        self._data = Collector(limit)
        self._fields: dict[bytes, str] = {}
        self._after_return = self._has_begun = self._has_data_line = False

    def feed(self, data: bytes) -> list[Event]:
        # CR, LF and CRLF all end a line, and a CRLF may straddle two chunks.
        straddles = self._after_return and data.startswith(b"\n")
        if data:
            self._after_return = data.endswith(b"\r")
        data = data[straddles:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        for line in self._lines.feed(data):
            if not self._has_begun:
                self._has_begun, line = True, _without_bom(line)
            if line:
                self._read_field(line)
                continue
            self._has_data_line = False
            if self._data or self._fields:
                name = self._fields.get(b"event") or "message"
                events.append(Event(self._data.take(), name, self._fields.get(b"id")))
                self._fields = {}
        return events

    def _read_field(self, line: bytes | Oversized) -> None:
        try:
            name, _, value = (line.head if isinstance(line, Oversized) else line).partition(b":")
            value = value.removeprefix(b" ")
        except MemoryError:
            assert isinstance(line, bytes)
            self._read_field(Oversized(line[:EDGE], line[-EDGE:], lacked_memory=True))
            return
        if name == b"data":
            if self._has_data_line:
                self._data.add(b"\n")
            self._has_data_line = True
            if isinstance(line, Oversized):  # Its tail may reach back into the field's name.
                self._data.add(Oversized(value, line.tail[-len(value) :], line.lacked_memory))
            else:
                self._data.add(value)
        elif name in (b"event", b"id") and b"\0" not in value:
            self._fields[name] = value.decode(errors="replace")
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000


def _without_bom(line: bytes | Oversized) -> bytes | Oversized:
    if isinstance(line, Oversized):
        return Oversized(line.head.removeprefix(BOM_UTF8), line.tail, line.lacked_memory)
    return line.removeprefix(BOM_UTF8)


def event(data: bytes, event_id: str | None = None, name: bytes = b"message") -> bytes:
    """One SSE event. `data` must be a single line."""
    identity = b"id: %b\n" % event_id.encode() if event_id else b""
    return b"%bevent: %b\ndata: %b\n\n" % (identity, name, data)
