"""Keeps what commands print, within bounds, and cuts it into pieces that fit an answer.

`ID.STREAM` holds the start of a stream. If that is not all of it, `ID.STREAM.tail` holds the
offset of its last part in eight bytes, and then that part.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onceward.servers.shell.shapes import STREAMS, OutputPage, ReadOutput, Refusal, Stream

SHOWN = 8 * 1024  # Of each end of a stream, in the answer.
KEPT_HEAD = 64 * 1024 * 1024
KEPT_TAIL = 1024 * 1024
KEPT_IN_ALL = 1024**3
KEPT_SECONDS = 7 * 86_400


@dataclass(frozen=True, slots=True)
class Ends:
    """The first `SHOWN` bytes of a stream, and at most as many of those that end it."""

    head: bytes
    tail: bytes
    size: int

    @property
    def is_whole(self) -> bool:
        return len(self.head) + len(self.tail) == self.size

    def text(self) -> str:
        if self.is_whole:
            return (self.head + self.tail).decode(errors="replace")
        head, tail = whole_characters(self.head), from_a_character(self.tail)
        gap = f"\n[{self.size - len(head) - len(tail)} bytes left out, from offset {len(head)}]\n"
        return head.decode(errors="replace") + gap + tail.decode(errors="replace")


def whole_characters(data: bytes) -> bytes:
    """Without a last UTF-8 character that is cut short."""
    for back, byte in enumerate(reversed(data[-3:]), 1):
        if byte >> 6 != 0b10:
            length = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
            return data[:-back] if length > back else data
    return data


def from_a_character(data: bytes) -> bytes:
    """Without the rest of a UTF-8 character that began earlier."""
    return data[:3].lstrip(bytes(range(0x80, 0xC0))) + data[3:]


class Capture:
    """One stream of a running command. A full disk costs its pages, but not its ends."""

    def __init__(self, path: Path, secrets: Sequence[bytes]) -> None:
        self._path, self._secrets = path, secrets
        self._overlap = b""  # The last bytes that were stored, in which a secret may have begun.
        self._head, self._tail = b"", bytearray()
        self._file: int | None = None
        self._stored = self.size = 0

    def add(self, data: bytes) -> None:
        if self._stored == self.size < KEPT_HEAD:
            with suppress(OSError):
                if self._file is None:
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
                piece = self._masked(self._overlap + data[: KEPT_HEAD - self._stored])
                start = self._stored - len(self._overlap)
                self._stored = max(start + os.pwrite(self._file, piece, start), self._stored)
                self._overlap = piece[-len(self._secrets[0]) :] if self._secrets else b""
        self.size += len(data)
        self._head += data[: SHOWN - len(self._head)]
        self._tail += data
        del self._tail[:-KEPT_TAIL]

    def _masked(self, data: bytes) -> bytes:
        """Each byte is replaced by one, so that offsets hold. The longest secret comes first."""
        for secret in self._secrets:
            data = data.replace(secret, b"*" * len(secret))
        return data

    def ends(self) -> Ends:
        rest = min(SHOWN, self.size - len(self._head))
        return Ends(self._head, bytes(self._tail[len(self._tail) - rest :]), self.size)

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
        if missing := self.size - self._stored:
            tail = self._masked(bytes(self._tail))[-missing:]
            with suppress(OSError):
                _tail_path(self._path).write_bytes((self.size - len(tail)).to_bytes(8) + tail)


class _Stored:
    """One stream as it is on disk."""

    def __init__(self, path: Path) -> None:
        self._path, self._head_size, tail = path, 0, b""
        with suppress(FileNotFoundError):
            self._head_size = path.stat().st_size
        with suppress(FileNotFoundError):
            tail = _tail_path(path).read_bytes()
        self._tail = tail[8:]
        self._tail_at = int.from_bytes(tail[:8]) if self._tail else self._head_size
        self.size = self._tail_at + len(self._tail)

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """The first bytes that were kept from `offset` on, and where they start."""
        if offset >= self._head_size:
            skip = max(0, offset - self._tail_at)
            return self._tail_at + skip, self._tail[skip : skip + limit]
        with self._path.open("rb") as file:
            file.seek(offset)
            data = file.read(limit)
        if self._tail_at == self._head_size:
            data += self._tail[: limit - len(data)]
        return offset, data


class Outputs:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder = folder

    def capture(self, output_id: str, stream: Stream, secrets: Sequence[bytes] = ()) -> Capture:
        return Capture(self._path(output_id, stream), secrets)

    def ends(self, output_id: str, stream: Stream) -> Ends:
        stored = _Stored(self._path(output_id, stream))
        start, head = stored.read(0, SHOWN)
        head = b"" if start else head
        return Ends(head, stored.read(max(len(head), stored.size - SHOWN), SHOWN)[1], stored.size)

    def page(self, request: ReadOutput) -> OutputPage:
        streams = {stream: _Stored(self._path(request.output_id, stream)) for stream in STREAMS}
        if not any(stored.size for stored in streams.values()):
            raise Refusal(f"no output is kept under {request.output_id}. It may have expired")
        stored = streams[request.stream]
        offset, data = stored.read(request.offset, request.limit)
        if offset + len(data) < stored.size:
            data = whole_characters(data) or data
        end = offset + len(data)
        return OutputPage(
            text=data.decode(errors="replace"),
            offset=offset,
            next_offset=end if end < stored.size else None,
            total_bytes=stored.size,
        )

    def discard(self, output_id: str) -> None:
        for stream in STREAMS:
            with suppress(OSError):
                self._path(output_id, stream).unlink()

    def prune(self) -> None:
        """Removes what is too old, and then the oldest until the rest fits."""
        files = []
        for path in self._folder.glob("*"):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
        total, too_old = 0, time.time() - KEPT_SECONDS
        for changed, size, path in sorted(files, reverse=True):
            total += size
            if changed < too_old or total > KEPT_IN_ALL:
                with suppress(OSError):
                    path.unlink()

    def _path(self, output_id: str, stream: Stream) -> Path:
        return self._folder / f"{output_id}.{stream}"


def _tail_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.tail")
