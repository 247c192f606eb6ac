"""What is wrong with a configuration, and where."""

import json
import re
from collections.abc import Iterable

Place = tuple[str | int, ...]  # The keys and list positions that lead to a value.


class ConfigError(Exception):
    """One line for the user: the file, the place and the cause. It never holds a secret."""


class Invalid(Exception):
    """A wrong setting, before its file and line are known."""

    def __init__(self, place: Place, cause: str) -> None:
        self.place = place
        self.cause = cause


def dotted(place: Place) -> str:
    text = ""
    for step in place:
        if isinstance(step, int):
            text += f"[{step}]"
        else:
            text += "." + (step if re.fullmatch(r"[\w-]+", step) else json.dumps(step))
    return text.removeprefix(".")


def nearest(name: str, valid: Iterable[str]) -> str:
    from difflib import SequenceMatcher

    return max(valid, key=lambda other: SequenceMatcher(None, name[:100].lower(), other).ratio())
