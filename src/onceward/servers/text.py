"""Reads a file's bytes as text, whatever its encoding. Line ends stay as they are."""

import codecs
import re
from dataclasses import dataclass

_SAMPLE = 64 * 1024
# UTF-32 comes first, since its mark starts like that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_CONTROL = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_HIGH_BYTES = re.compile(rb"[\x80-\xff]+")
_GBK_PAIR = re.compile(rb"[\x81-\xfe].", re.DOTALL)
_COMMON_CHINESE = re.compile(rb"[\xa1-\xa3\xb0-\xd7][\xa1-\xfe]")


class NotText(ValueError):
    """The bytes are binary."""


@dataclass(frozen=True, slots=True)
class Decoded:
    """Unless it is `damaged`, `bom + text.encode(encoding)` gives the bytes back."""

    text: str
    encoding: str
    bom: bytes = b""
    damaged: bool = False  # Some bytes became U+FFFD.


def decode(data: bytes) -> Decoded:
    for bom, encoding in _MARKS.items():
        if data.startswith(bom):
            return _unless_binary(_read(data, encoding, bom))
    if b"\0" in data:
        return _unless_binary(_unmarked_utf16(data))
    try:
        return Decoded(data.decode(), "utf-8")
    except UnicodeDecodeError as fault:
        start = data.rfind(b"\n", 0, fault.start) + 1
    _unless_binary(_read(data[:_SAMPLE], "latin-1"))
    return _read(data, _guess(data, data[start : start + _SAMPLE]))


def _read(data: bytes, encoding: str, bom: bytes = b"") -> Decoded:
    try:
        return Decoded(data[len(bom) :].decode(encoding), encoding, bom)
    except UnicodeDecodeError:
        return Decoded(data[len(bom) :].decode(encoding, "replace"), encoding, bom, damaged=True)


def _unless_binary(decoded: Decoded) -> Decoded:
    sample = decoded.text[:_SAMPLE]
    if "\0" in sample or len(_CONTROL.findall(sample)) > len(sample) / 50:
        raise NotText("the file is binary")
    return decoded


def _unmarked_utf16(data: bytes) -> Decoded:
    """Each ASCII character has a zero byte, always on the same side."""
    even, odd = data[:_SAMPLE:2].count(0), data[1:_SAMPLE:2].count(0)
    if max(even, odd) > max(3 * min(even, odd), min(len(data), _SAMPLE) / 50):
        decoded = _read(data, "utf-16-le" if odd > even else "utf-16-be")
        if not decoded.damaged:
            return decoded
    raise NotText("the file is binary")


def _guess(data: bytes, sample: bytes) -> str:
    """Detectors misread short Latin-1 and GBK files, so those two are known by their shape."""
    high = sum(map(len, _HIGH_BYTES.findall(sample)))
    as_utf8 = data[:_SAMPLE].decode(errors="ignore")
    if len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) > 4 * _utf8_faults(data[:_SAMPLE]) > 0:
        return "utf-8"
    chinese = _looks_chinese(sample) and not _read(data, "gb18030").damaged
    runs = _HIGH_BYTES.findall(sample)
    if chinese and (max(map(len, runs)) > 2 or not _touches_a_letter(sample)):
        return "gb18030"
    if (
        sum(len(run) for run in runs if len(run) <= 3 and run[0] not in b"\x81\x82\x83")
        > high * 0.7
    ):
        return _western(data)
    from charset_normalizer import from_bytes

    best = from_bytes(data, cp_exclusion=["utf_16", "utf_16_be", "utf_16_le"]).best()
    return best.encoding if best else _western(data)


def _utf8_faults(sample: bytes) -> int:
    return sample.decode(errors="replace").count("\ufffd")


def _touches_a_letter(sample: bytes) -> bool:
    return bool(re.search(rb"[A-Za-z][\x80-\xff]|[\x80-\xff][A-Za-z]", sample))


def _looks_chinese(sample: bytes) -> bool:
    pairs = _GBK_PAIR.findall(sample)
    common = [pair for pair in pairs if _COMMON_CHINESE.match(pair)]
    # Korean shares the first half of these rows, and only that half.
    korean = len(common) >= 12 and max(common) < b"\xc9"
    return len(common) > len(pairs) * 0.7 and not korean


def _western(data: bytes) -> str:
    """Windows puts quotes and the euro sign where Latin-1 has unused controls."""
    windows = re.search(rb"[\x80-\x9f]", data) and not _read(data, "cp1252").damaged
    return "cp1252" if windows else "latin-1"
