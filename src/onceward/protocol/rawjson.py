"""JSON that is opened one level at a time, so that whatever we do not touch passes unchanged.

A value is either `Raw` bytes from the wire or an ordinary Python value, and containers may mix
the two. msgspec does the work. It refuses half a surrogate pair, which real tools do emit, so
each function falls back on the standard library's laxer parser.
"""

import json
import re
from decimal import Decimal
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Raw

Fields = dict[str, Any]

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


def _canonical_number(text: str) -> Raw:
    """One spelling for each number, exact at any precision: 100, 100.0 and 1e2 are the same."""
    try:
        sign, digits, exponent = Decimal(text).as_tuple()
    except ArithmeticError:
        return Raw(text)
    whole = "".join(map(str, digits))
    significant = whole.rstrip("0")
    if not significant:
        return Raw("0")
    scale = int(exponent) + len(whole) - len(significant)
    tail = "0" * scale if 0 <= scale <= 4300 else f"e{scale}"
    return Raw("-" * sign + significant + tail)


_LAX_SCANNER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=_refuse_constant)
_CANONICAL = msgspec.json.Decoder(float_hook=_canonical_number)
_LAX_CANONICAL = json.JSONDecoder(parse_int=_canonical_number, parse_float=_canonical_number)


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
    if type(value) is Raw:
        value = split(value)
        return value if type(value) is dict else None
    return dict(value) if isinstance(value, dict) else None


def members(value: Any) -> Fields:
    return as_object(value) or {}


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
    value = plain(value)
    return value if type(value) is str else None


def encode(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        return _encode_laxly(value)


def _encode_laxly(value: Any, *, sort: bool = False) -> bytes:
    if isinstance(value, dict):
        names = sorted(value) if sort else value
        pairs = (_encode_laxly(n) + b":" + _encode_laxly(value[n], sort=sort) for n in names)
        return b"{" + b",".join(pairs) + b"}"
    if isinstance(value, list | tuple):
        return b"[" + b",".join(_encode_laxly(item, sort=sort) for item in value) + b"]"
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()


def canonical(value: Any) -> bytes:
    """The same bytes for equal JSON values, whatever their key order, spacing or escapes."""
    data = value if type(value) is Raw else encode(value)
    try:
        return _SORTING_ENCODER.encode(_CANONICAL.decode(data))
    except msgspec.DecodeError:
        return _encode_laxly(_LAX_CANONICAL.decode(bytes(data).decode()), sort=True)


def nests_deeper_than(data: bytes, limit: int) -> bool:
    """Decided without parsing, since a parser would recurse."""
    if len(data) <= limit or data.count(b"[") + data.count(b"{") <= limit:
        return False
    structure = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    brackets = b"".join(structure.split(b'"')[::2])
    return max(accumulate(map(_STEP.__getitem__, brackets)), default=0) > limit
