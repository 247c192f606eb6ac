"""What the tools give: a structure for programs, and the same as short text for models."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, Field

from onceward.servers.code.symbols import Kind


class Definition(BaseModel):
    name: str
    kind: Kind
    path: str
    line: int
    column: int
    end_line: int
    source: str = Field(description="The line that holds the name.")

    def row(self) -> str:
        span = f"{self.line}-{self.end_line}" if self.end_line > self.line else self.line
        return f"{span} {self.kind} {self.name}: {self.source}"


class Reference(BaseModel):
    path: str
    line: int
    column: int
    role: Literal["definition", "call", "use"]
    source: str
    likely: bool = False

    def row(self) -> str:
        return f"{self.line}{'?' * self.likely}: {self.source}"


class Call(BaseModel):
    caller: str | None = Field(description="Null at the top level of a file.")
    path: str
    line: int
    column: int
    source: str
    likely: bool = False

    def row(self) -> str:
        return f"{self.line}{'?' * self.likely} in {self.caller or 'the top level'}: {self.source}"


class Passage(BaseModel):
    name: str
    path: str
    start_line: int
    end_line: int
    source: str


class Answer(BaseModel):
    exact: bool = Field(description="False if any symbol was matched by name alone.")
    total: int
    next_offset: int | None = None
    notes: list[str] = []
    skipped: dict[str, int] = Field({}, description="How many files are not indexed, by cause.")

    def rows(self) -> Iterator[str]:
        raise NotImplementedError

    def summary(self) -> str:
        return f"{self.total} found"

    def text(self) -> str:
        lines = [f"{self.summary()}, {'exact' if self.exact else 'by name'}.", *self.notes]
        lines += self.rows()
        if self.next_offset is not None:
            lines.append(f"More: offset={self.next_offset}")
        if self.skipped:
            counts = (f"{cause} {count}" for cause, count in sorted(self.skipped.items()))
            lines.append(f"Files not indexed: {', '.join(counts)}.")
        return "\n".join(lines)


class Definitions(Answer):
    results: list[Definition]

    def rows(self) -> Iterator[str]:
        return _by_file(self.results)


class References(Answer):
    results: list[Reference]

    def rows(self) -> Iterator[str]:
        return _by_file(self.results)


class Calls(Answer):
    results: list[Call]

    def rows(self) -> Iterator[str]:
        return _by_file(self.results)


class Passages(Answer):
    results: list[Passage]

    def summary(self) -> str:
        return f"{self.total} lines"

    def rows(self) -> Iterator[str]:
        for each in self.results:
            yield f"{each.path}:{each.start_line}-{each.end_line} {each.name}\n{each.source}"


class Renamed(Answer):
    applied: bool
    confirm: str = Field(description="Send this with the same arguments to apply the diff.")
    files: int
    edits: int
    diff: str

    def summary(self) -> str:
        state = "Applied" if self.applied else f'Not applied until confirm="{self.confirm}"'
        return f"{state}: {self.edits} edits in {self.files} files"

    def rows(self) -> Iterator[str]:
        yield self.diff.rstrip("\n")


def _by_file(results: Sequence[Definition | Reference | Call]) -> Iterator[str]:
    for path, in_file in groupby(results, key=lambda result: result.path):
        yield path
        yield from dict.fromkeys(f" {result.row()}" for result in in_file)
