"""Finds a person's words in stored JSON, however they are escaped, composed or capitalised."""

import json
import re
import unicodedata

_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
# What every result has around its words. With it, "error" or "text" would match every call.
_FRAME = re.compile(
    r'"(?:iserror\\*": ?false|type": ?"text"|resulttype": ?"complete"'
    r'|(?:content|structuredcontent|text)":)'
)
_LEVELS = 4  # A result's text is often JSON itself, and so is escaped again.


def fold(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFKC", text).casefold()


def readings(stored: str | bytes | None) -> str:
    """The text as it is, and after each level of its escapes is undone, without the frame."""
    text = stored if isinstance(stored, str) else bytes(stored or b"").decode(errors="replace")
    found = [text]
    while "\\" in found[-1] and len(found) <= _LEVELS:
        text = _ESCAPES.sub(lambda run: json.loads(f'"{run[0]}"'), found[-1])
        if text == found[-1]:
            break
        found.append(text)
    return _FRAME.sub(" ", fold("\0".join(found)))


class Words:
    """A search for all of its words, in any parts. With a quote in it, it is one word."""

    def __init__(self, text: str) -> None:
        self._words = [fold(text)] if '"' in text else fold(text).split()

    def are_in(self, *stored: str | bytes | None) -> bool:
        text = "\0".join(readings(each) for each in stored if each)
        return all(word in text for word in self._words)


class Phrase:
    """Raises ValueError if it is so short that it would match nearly everything."""

    def __init__(self, text: str) -> None:
        self._folded = fold(text.strip())
        if len(self._folded) < 2 or len(self._folded.encode(errors="replace")) < 3:
            raise ValueError("it is too short, and would match nearly everything")

    def is_in(self, *stored: str | bytes | None) -> bool:
        return any(self._folded in readings(each) for each in stored if each)
