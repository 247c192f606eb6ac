"""A source file as it is on disk now."""

import io
import re
from dataclasses import dataclass
from functools import cached_property

from onceward.servers.root import Root
from onceward.servers.text import Decoded, decode

LARGEST = 2 * 1024 * 1024
_WIDEST = 200
_WORD = re.compile(r"#?(?:[\w$]|[^\s\x00-\x7f])+")  # Names hold marks that `\w` leaves out.


@dataclass(frozen=True)
class Source:
    path: str
    data: bytes
    decoded: Decoded

    @classmethod
    def read(cls, root: Root, path: str) -> "Source":
        data = root.read_bytes(path, LARGEST)
        return cls(path, data, decode(data))

    @property
    def is_plain(self) -> bool:
        """Whether a language server can be trusted to read the file by itself."""
        return self.decoded.text.encode() == self.data

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.decoded.text)

    def line(self, number: int) -> str:
        return self.lines[number - 1].rstrip("\r\n") if number <= len(self.lines) else ""

    def offset(self, line: int, column: int) -> int:
        """How many of the line's characters stand before this column."""
        units = self.line(line).encode("utf-16-le")[: 2 * (column - 1)]
        return len(units.decode("utf-16-le", "ignore"))

    def words(self, line: int) -> list[tuple[int, str]]:
        """Each word of the line, with its column."""
        text, words, column, seen = self.line(line), [], 1, 0
        for word in _WORD.finditer(text):
            column += len(text[seen : word.start()].encode("utf-16-le")) // 2
            seen = word.start()
            words.append((column, word[0]))
        return words

    def excerpt(self, line: int, column: int = 1) -> str:
        """The line, or the part around the column if it is long."""
        text = self.line(line)
        if len(text.strip()) <= _WIDEST:
            return text.strip()
        start = max(0, self.offset(line, column) - _WIDEST // 2)
        end = start + _WIDEST
        return ("…" if start else "") + text[start:end].strip() + ("…" if text[end:] else "")


def split_lines(text: str) -> list[str]:
    """With their ends. Unlike in `str.splitlines`, a form feed ends no line."""
    return io.StringIO(text, newline="").readlines()
