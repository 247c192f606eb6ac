"""Reads a file's bytes as text, whatever its encoding. Line ends stay as they are."""

from dataclasses import dataclass

import chardet


class NotText(ValueError):
    """The bytes are binary."""


@dataclass(frozen=True, slots=True)
class Decoded:
    text: str  # A byte that the encoding lacks has become U+FFFD.
    encoding: str


def decode(data: bytes) -> Decoded:
    era, size = chardet.EncodingEra.MODERN_WEB, len(data) + 1
    found = chardet.detect(data, encoding_era=era, max_bytes=size, compat_names=False)["encoding"]
    if found is None:
        raise NotText("the file is binary")
    encoding = "utf-8" if found == "ascii" else found  # So that a rename can add any character.
    return Decoded(data.decode(encoding, "replace"), encoding)
