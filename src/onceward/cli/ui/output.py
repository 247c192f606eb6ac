"""Writes to stdout and stderr. Other people's text is never left able to steer a terminal."""

import contextlib
import json
import re
import select
import sys
from typing import Any

import msgspec

from onceward.cli.exits import Failure
from onceward.core.text import printable
from onceward.protocol.rawjson import encode

# What a terminal acts on, and what could hide or reorder text that a person is to judge.
_HIDDEN = re.compile(
    "[\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff\U000e0000-\U000e007f]"
)


class ReaderLeft(Exception):
    """Whoever read our stdout has closed it."""


def json_text(value: Any, *, indent: int = 0) -> str:
    """JSON with every number and escape as it came. It is one line, unless it is indented."""
    data = encode(value)
    try:
        data = msgspec.json.format(data, indent=indent)
    except msgspec.DecodeError:  # Half a surrogate pair. In JSON, these three are only spacing.
        data = re.sub(rb"[\t\r\n]", b" ", data)
    return _HIDDEN.sub(lambda found: json.dumps(found[0])[1:-1], data.decode(errors="replace"))


def write_json(value: Any) -> None:
    write(json_text(value) + "\n", "utf-8")


def write(text: str, encoding: str | None = None) -> None:
    """For text that is already harmless. When it returns, the text has left this process."""
    if sys.stdout is None:
        raise ReaderLeft
    data = memoryview(text.encode(encoding or sys.stdout.encoding, "backslashreplace"))
    try:
        # No buffer, which would fail once more when Python flushes it at exit.
        with open(sys.stdout.fileno(), "wb", buffering=0, closefd=False) as stdout:
            while data:
                data = data[stdout.write(data) :]
    except BrokenPipeError:
        raise ReaderLeft from None
    except OSError as fault:
        raise Failure(f"Cannot write the output: {fault.strerror}") from None


def check_reader() -> None:
    """Notices a closed pipe while there is nothing to write."""
    if sys.stdout and hasattr(select, "poll"):
        poll = select.poll()
        poll.register(sys.stdout, 0)
        if any(event & (select.POLLERR | select.POLLHUP) for _, event in poll.poll(0)):
            raise ReaderLeft


def remark(text: str) -> None:
    """One line on stderr."""
    if sys.stderr:
        with contextlib.suppress(OSError):
            print(f"onceward: {printable(' '.join(text.splitlines()))}", file=sys.stderr)
