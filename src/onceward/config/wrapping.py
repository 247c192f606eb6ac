"""Reads a command line of `onceward wrap` back into the server that it stands in for."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from onceward.config.commands import is_url

_WITH_VALUE = ("--name", "--config", "--ledger", "--http", "--answer-within", "--deadline")


class Wrapping(Struct, frozen=True):
    options: Mapping[str, str]  # Those that have a value, such as `--name`.
    target: Sequence[str]  # A command line, or one URL. It is empty if none is given.
    headers: Mapping[str, str]
    is_remote: bool
    variables: Sequence[str]  # Those that it names as `@VARIABLE`.


def variable_in(word: str) -> str | None:
    """A header or a URL may be given as `@VARIABLE`, because anyone can read a command line."""
    return word[1:] if re.fullmatch(r"@[A-Za-z_]\w*", word, re.ASCII) else None


def read_wrapping(words: Sequence[str], env: Mapping[str, str]) -> Wrapping:
    """`words` are those after `wrap`."""
    options, headers, variables = {}, {}, []
    target: list[str] = []
    is_remote = False

    def resolve(word: str) -> str:
        if name := variable_in(word):
            variables.append(name)
            return env.get(name, f"${{{name}}}")
        return word

    rest = iter(words)
    for word in rest:
        option, has_value, value = word.partition("=")
        if option in _WITH_VALUE:
            options[option] = value if has_value else next(rest, "")
        elif option == "--header":
            name, colon, text = resolve(value if has_value else next(rest, "")).partition(":")
            headers[name.strip() if colon else ""] = text.strip()
        elif is_url([word]) or variable_in(word):
            target, is_remote = [resolve(word)], True
        elif word == "--" or not word.startswith("-"):
            target = [*rest] if word == "--" else [word, *rest]
            is_remote = is_url(target)
    return Wrapping(options, target, headers, is_remote, variables)
