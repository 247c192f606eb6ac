"""Cuts a document's sections into passages that are short enough to embed and to read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

LONGEST = 1200
# Where to cut, best first: after a paragraph, a sentence, a line or a word.
_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n[ \t]*\n", r"[.!?][\"')\]]?\s|[\u3002\uff01\uff1f\uff1b]", r"\n", r"\s")
]


@dataclass(frozen=True, slots=True)
class Chunk:
    text: str
    heading: str | None = None
    page: int | None = None

    @property
    def searchable(self) -> str:
        return f"{self.heading}\n{self.text}" if self.heading else self.text


def split(text: str) -> Iterator[str]:
    start, text = 0, text.rstrip()
    while start < len(text):
        end = _cut(text, start)
        if piece := text[start:end].strip():
            yield piece
        start = end


def _cut(text: str, start: int) -> int:
    if len(text) - start <= LONGEST:
        return len(text)
    # Leave enough for the last piece to make sense alone.
    first, last = start + LONGEST // 3, min(start + LONGEST, len(text) - LONGEST // 3)
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, first, last)]:
            return ends[-1]
    return last


def storable(text: str) -> str:
    """Half of a surrogate pair, which PDF, YAML and file names can hold, has no UTF-8."""
    return text.encode(errors="backslashreplace").decode()
