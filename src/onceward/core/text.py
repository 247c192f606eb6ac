"""Keeps other people's text harmless, in a ledger, a log or a terminal."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime

MASK = "[redacted]"

# Control codes, marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """`text` with everything escaped that a terminal would act on, but for tabs and line ends."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str, limit: int = 500) -> str:
    if len(text) <= limit and text.isprintable() and " " not in text:
        return text
    text = printable(" ".join(text[: 4 * limit].split()))
    return text if len(text) <= limit else text[: limit - 1] + "…"


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text


def timestamp(time: float) -> str:
    return (
        datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    )


def seconds(duration: float) -> str:
    return f"{duration:.0f} s" if duration >= 10 else f"{duration:.2g} s"


def span(duration: float) -> str:
    """Rounded up, so that whoever waits that long has waited enough."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if duration >= 2 * size or duration == size:
            return f"{math.ceil(duration / size)} {unit}"
    return f"{math.ceil(duration)} s"


def needs_new_sdk(subject: str, installed: str) -> str | None:
    """Why the release of `mcp` that is `installed` will not do. None if it will."""
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) >= (2, 3):
        return None
    cure = "Install Onceward in an environment of its own, or: pip install 'mcp>=2.3'"
    return f"{subject} needs version 2.3 or later of the package `mcp`, not {installed}. {cure}"


def needs_extra(subject: str, extra: str) -> str:
    """Onceward is on no package index, where its bare name could fetch a stranger's package."""
    return f"{subject} needs the extra `{extra}`. In Onceward's folder: pip install '.[{extra}]'"
