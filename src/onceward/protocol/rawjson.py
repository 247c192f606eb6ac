"""JSON that is opened one level at a time, so that whatever we do not touch passes unchanged.

A value is either `Raw` bytes from the wire or an ordinary Python value, and containers may mix
the two. msgspec does the work. It refuses half a surrogate pair, which real tools do emit, so
each function falls back on the standard library's laxer parser.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

Fields = dict[str, Any]

# The canonical form of a whole number spells out its final zeros. Stored digests depend on these.
FEW_ZEROS = 20  # A run up to this long is always spelt out.
MOST_ZEROS = 4300  # A run longer than this never is.
ZERO_BUDGET = 1 << 16  # Runs in between are spelt out only if one value's add up to no more.
_MANY_ZEROS = re.compile(b"0" * (FEW_ZEROS + 1))

_USUAL_SIZE = 400  # Room for most messages, so that their buffer need not grow.

_OBJECT = msgspec.json.Decoder(dict[str, Raw])
_ARRAY = msgspec.json.Decoder(list[Raw])
_ANY = msgspec.json.Decoder()
_ENCODER = msgspec.json.Encoder()
_SORTING_ENCODER = msgspec.json.Encoder(order="sorted")
_SEPARATORS = re.compile(r"[\s,:]*")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def _marked_number(text: str) -> str:
    """One spelling for each number, exact at any precision: 100, 100.0 and 1e2 are the same.

    A run of many zeros is given as its length between two NULs, which JSON never holds.
    """
    try:
        magnitude = Decimal(text).adjusted()
    except ArithmeticError:
        return text
    significant = text.lower().partition("e")[0].replace(".", "").lstrip("-0").rstrip("0")
    if not significant:
        return "0"
    scale = magnitude + 1 - len(significant)
    if not 0 <= scale <= MOST_ZEROS:
        tail = f"e{scale}"
    else:
        tail = "0" * scale if scale <= FEW_ZEROS else f"\0{scale}\0"
    return "-" * text.startswith("-") + significant + tail


def _any_number(text: str) -> Raw:
    return Raw(_marked_number(text))


def _short_number(text: str) -> Raw:
    if "\0" in (number := _marked_number(text)):
        raise ValueError("It has many zeros")
    return Raw(number)


_LAX_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)
_CANONICAL = msgspec.json.Decoder(float_hook=_short_number)
_LAX_CANONICAL = json.JSONDecoder(parse_int=_any_number, parse_float=_any_number)


def split(data: bytes | Raw) -> Fields | list[Any] | None:
    """The parts of an object or an array, or None for a scalar. Raises ValueError if not JSON."""
    try:
        return _OBJECT.decode(data)
    except msgspec.DecodeError:
        pass
    try:
        return _ARRAY.decode(data)
    except msgspec.DecodeError:
        return _split_laxly(bytes(data).decode().strip(" \t\r\n"))


def _split_laxly(source: str) -> Fields | list[Any] | None:
    if not isinstance(_LAX_SCANNER.decode(source), dict | list):
        return None
    parts, end = [], 1
    while (separators := _SEPARATORS.match(source, end)) and separators.end() < len(source) - 1:
        start = separators.end()
        end = _LAX_SCANNER.raw_decode(source, start)[1]
        parts.append(source[start:end])
    if source[0] == "[":
        return [Raw(part) for part in parts]
    return {json.loads(name): Raw(part) for name, part in zip(parts[::2], parts[1::2], strict=True)}


def as_object(value: Any) -> Fields | None:
    """A fresh, shallow dict of an object's members, or None if `value` is no object."""
    if type(value) is not Raw:
        return dict(value) if isinstance(value, dict) else None
    try:
        return _OBJECT.decode(value)
    except msgspec.DecodeError:
        parts = split(value)
        return parts if type(parts) is dict else None


def members(value: Any) -> Fields:
    return {} if value is None else as_object(value) or {}


def items(value: Any) -> list[Any]:
    if type(value) is Raw:
        value = split(value)
    return list(value) if isinstance(value, list) else []


def plain(value: Any) -> Any:
    """`value` as ordinary Python data. Numbers may lose precision, so never send it on."""
    if type(value) is not Raw:
        return plain(Raw(encode(value))) if isinstance(value, dict | list) else value
    try:
        return _ANY.decode(value)
    except msgspec.DecodeError:
        return json.loads(bytes(value), parse_int=lambda n: int(n) if len(n) < 4000 else float(n))


def string(value: Any) -> str | None:
    if type(value) is Raw:
        try:
            value = _ANY.decode(value)
        except msgspec.DecodeError:
            value = plain(value)
    return value if type(value) is str else None


def encode(value: Any) -> bytes:
    """When memory runs out, msgspec's `encode` crashes the process, while `encode_into` raises."""
    buffer = bytearray(_USUAL_SIZE)
    try:
        _ENCODER.encode_into(value, buffer)
    except UnicodeEncodeError:
        return _encode_laxly(value)
    return bytes(buffer)


def _encode(encoder: msgspec.json.Encoder, value: Any) -> bytes:
    buffer = bytearray(_USUAL_SIZE)
    encoder.encode_into(value, buffer)
    return bytes(buffer)


def _encode_laxly(value: Any, *, sort: bool = False) -> bytes:
    if isinstance(value, dict):
        names = sorted(value) if sort else value
        pairs = (_encode_laxly(n) + b":" + _encode_laxly(value[n], sort=sort) for n in names)
        return b"{" + b",".join(pairs) + b"}"
    if isinstance(value, list | tuple):
        return b"[" + b",".join(_encode_laxly(item, sort=sort) for item in value) + b"]"
    try:
        return _encode(_ENCODER, value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()


class Abridged(bytes):
    """A canonical form that writes 1e4300 and its like as such, since it has too many of them."""

    pieces: list[bytes]  # Text and the length of a run of zeros, by turns.

    def in_full(self) -> Iterator[bytes]:
        return _spelt_out(self.pieces)


def canonical(value: Any) -> bytes:
    """The same bytes for equal JSON values, whatever their key order, spacing or escapes."""
    data = value if type(value) is Raw else encode(value)
    if len(data) <= ZERO_BUDGET or not _MANY_ZEROS.search(data):  # msgspec has no hook for ints.
        try:
            return _encode(_SORTING_ENCODER, _CANONICAL.decode(data))
        except (msgspec.DecodeError, ValueError):
            pass
    tree = _LAX_CANONICAL.decode(bytes(data).decode())
    try:
        pieces = _encode(_SORTING_ENCODER, tree).split(b"\0")
    except UnicodeEncodeError:
        pieces = _encode_laxly(tree, sort=True).split(b"\0")
    if sum(map(int, pieces[1::2])) <= ZERO_BUDGET:
        return b"".join(_spelt_out(pieces))
    form = Abridged(b"".join(b"e" + each if n % 2 else each for n, each in enumerate(pieces)))
    form.pieces = pieces
    return form


def _spelt_out(pieces: list[bytes]) -> Iterator[bytes]:
    return (b"0" * int(each) if n % 2 else each for n, each in enumerate(pieces))


def nests_deeper_than(data: bytes, limit: int) -> bool:
    """Decided without parsing, since a parser would recurse."""
    if len(data) <= limit or data.count(b"[") + data.count(b"{") <= limit:
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(map(_STEP.__getitem__, brackets)), default=0) > limit
