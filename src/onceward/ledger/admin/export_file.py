"""The format of an export: JSON, one object a line. docs/ledger.md describes it.

Each line opens with a checksum of itself and of all the lines before it. So the first line that is
changed, missing or out of place is the one at which the sums stop matching.
"""

import codecs
import zlib
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, BinaryIO

import msgspec
from msgspec import Raw, Struct

from onceward.ledger.admin import tables
from onceward.ledger.admin.tables import Contents, Table
from onceward.ledger.database import LedgerError, Row

VERSION = 1

_OPENING = b'{"sum":"%08x",'
_SUMMED_FROM = len(_OPENING % 0)
_MAX_HEADER = 4096  # The wrong file may be large, and have no line breaks.


class _Binary(Struct):
    """Bytes that are not UTF-8, such as a payload's part that ends in mid-character."""

    base64: bytes


class _Header(Struct):
    onceward_export: int
    ledger_format: int = 0


class _Line(Struct):
    row: Raw = Raw()
    table: str | None = None
    columns: list[str] = []
    end: bool = False


_TYPES = {"TEXT": str, "INTEGER": int, "REAL": float, "BOOLEAN": bool, "BLOB": str | _Binary}
_LINE = msgspec.json.Decoder(_Line)


def lines(contents: Contents) -> Iterator[bytes]:
    total = 0
    for entry in _entries(contents):
        rest = msgspec.json.encode(entry)[1:]
        total = zlib.crc32(rest, total)
        yield b"%b%b\n" % (_OPENING % total, rest)


def _entries(contents: Contents) -> Iterator[dict[str, Any]]:
    now = datetime.now(UTC).replace(microsecond=0)
    yield {"onceward_export": VERSION, "ledger_format": contents.format, "exported_at": now}
    for table, rows in contents.tables:
        yield {"table": table.name, "columns": table.names}
        convert = _converter(table, BOOLEAN=bool, BLOB=_as_text)
        for row in rows:
            yield {"row": convert(row)}
    yield {"end": True}


def _converter(table: Table, **by_type: Callable[[Any], Any]) -> Callable[[Row], Row]:
    steps = [
        (i, by_type[each.type]) for i, each in enumerate(table.columns) if each.type in by_type
    ]

    def convert(row: Row) -> Row:
        values = list(row)
        for index, step in steps:
            if values[index] is not None:
                values[index] = step(values[index])
        return tuple(values)

    return convert


def _as_text(data: bytes | str) -> str | _Binary:
    try:
        return data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError:
        return _Binary(data)  # type: ignore[arg-type]


def _as_bytes(value: str | _Binary) -> bytes:
    return value.encode() if isinstance(value, str) else value.base64


class Reader:
    """Going through its contents raises at the first fault, or if the end marker is missing."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._number, self._total = 1, 0
        self._line = _Line()

    def contents(self) -> Contents:
        first = self._file.readline(_MAX_HEADER).removeprefix(codecs.BOM_UTF8)
        try:
            header = msgspec.json.decode(first, type=_Header)
        except ValueError:
            raise self._fault(_what_it_is(first)) from None
        if header.onceward_export > VERSION or header.ledger_format > tables.latest_format():
            raise self._fault("it is from a newer Onceward: upgrade this one")
        self._verify(first)
        return Contents(header.ledger_format, self._tables(header.ledger_format))

    def _tables(self, version: int) -> Iterator[tuple[Table, Iterator[Row]]]:
        self._advance()
        for table in tables.lasting(version):
            if (self._line.table, self._line.columns) != (table.name, table.names):
                raise self._fault(f"expected the table {table.name}, as format {version} has it")
            yield table, self._rows(table)
        if not self._line.end:
            raise self._fault("expected the end marker")
        for line in self._file:
            self._number += 1
            if line.strip():
                raise self._fault("something follows the end marker")

    def _rows(self, table: Table) -> Iterator[Row]:
        types: dict[str, Any] = _TYPES
        kinds = [types[c.type] | None if c.is_optional else types[c.type] for c in table.columns]
        decoder = msgspec.json.Decoder(tuple[*kinds])  # type: ignore[valid-type]
        convert = _converter(table, BLOB=_as_bytes)
        while self._advance().row:
            try:
                yield convert(decoder.decode(self._line.row))
            except ValueError as fault:
                raise self._fault(f"this is no row of {table.name}: {fault}") from None

    def _advance(self) -> _Line:
        self._number += 1
        line = self._file.readline()
        self._verify(line)
        try:
            self._line = _LINE.decode(line)
        except ValueError as fault:
            raise self._fault(str(fault)) from None
        return self._line

    def _verify(self, line: bytes) -> None:
        self._total = zlib.crc32(line.rstrip(b"\r\n")[_SUMMED_FROM:], self._total)
        if line.startswith(_OPENING % self._total):
            return
        if not line.endswith(b"\n"):
            raise self._fault("it is cut short, before its end marker")
        raise self._fault(
            "the checksum is wrong: this line is damaged, or one before it is missing"
        )

    def _fault(self, cause: str) -> LedgerError:
        return LedgerError(f"Nothing was imported from {self._name}. Line {self._number}: {cause}")


def _what_it_is(start: bytes) -> str:
    if not start:
        return "it is empty"
    if start.startswith(b"SQLite format 3"):
        return "it is a SQLite file, and no export. Give it to `ledger export` as --ledger first"
    if start.startswith(b"\x1f\x8b"):
        return "it is compressed with gzip. Unpack it first"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "it was saved as UTF-16, and must be UTF-8"
    return "this is not the header that `onceward ledger export` writes"
