"""What a second `install` makes of an installed entry. What a person changed in it stays."""

from collections.abc import Sequence
from typing import Any

from onceward.config import units
from onceward.config.command_line import own_command
from onceward.install import wrapping
from onceward.install.entries import Entry
from onceward.install.wrapping import Fields, LeftAlone


def upgrade(entry: Entry, formers: Sequence[Entry]) -> Fields:
    """`formers` are the entry before each earlier install, the latest first. Raises LeftAlone."""
    if not (entry.wrapping and wrapping.is_installed(entry.wrapping)):
        raise LeftAlone("it is already wrapped")
    options, words = entry.wrapping.options, wrapping.words_of(entry)
    start = len(words) - len(own_command(entry.argv) or ())
    end = len(words) - (0 if entry.wrapping.is_remote else len(entry.wrapping.target))
    flags = words[start:end]
    original = next((former for former in formers if not former.is_wrapped), entry)
    answer_within = options["--answer-within"]
    if answer_within != "auto" and wrapping.OUTLIVE not in flags:
        if answer_within == _fixed_answer_within(original):
            answer_within = "auto"
            flags = _with_value(flags, "--answer-within", answer_within)
        flags = _with_flag(flags, wrapping.OUTLIVE)
    if answer_within == "auto" and _follows_entry(options.get("--client-timeout"), entry, formers):
        flags = _with_value(flags, "--client-timeout", wrapping.time_text(entry.timeout))
    fields = wrapping.with_argv(entry.fields, entry.form, [*words[:start], *flags, *words[end:]])
    if fields == entry.fields:
        raise LeftAlone("it is already wrapped")
    return fields


def _fixed_answer_within(entry: Entry) -> str:
    """What `install` wrote before there was `auto`. Any other time is a person's own."""
    usual = {"codex": 300, "gemini": 600, "goose": 300}
    timeout = min(
        (client.timeout.set_in(entry.whole, entry.data, is_capped=False))
        or usual.get(client.name, 60)
        for client in entry.file.clients
    )
    return f"{round(max(timeout - 10, timeout * 5 / 6), 3):.12g}s"


def _follows_entry(client_timeout: str | None, entry: Entry, formers: Sequence[Entry]) -> bool:
    """Whether `--client-timeout` is due for a change, and was not chosen by a person."""
    if client_timeout is None:
        return entry.timeout is not None
    if units.duration(client_timeout) == entry.timeout:
        return False
    if not formers:
        return entry.timeout is not None
    return client_timeout in (wrapping.time_text(former.timeout) for former in formers)


def _position(flags: list[Any], option: str) -> tuple[int, int] | None:
    """Where an option and its value start and end."""
    for at, word in enumerate(flags):
        if word == option:
            return at, at + 2
        if word.startswith(f"{option}="):
            return at, at + 1
    return None


def _with_flag(flags: list[Any], word: str) -> list[Any]:
    """Adds a word where a first `install` would have put it."""
    _, end = _position(flags, "--answer-within") or (0, 1)
    end += flags[end : end + 1] == [wrapping.OUTLIVE]
    return [*flags[:end], word, *flags[end:]]


def _with_value(flags: list[Any], option: str, value: str | None) -> list[Any]:
    """Sets an option, or with None removes it."""
    if (found := _position(flags, option)) is None:
        return _with_flag(flags, f"{option}={value}") if value else flags
    start, end = found
    spelt = [option, value] if end - start == 2 else [f"{option}={value}"]
    return [*flags[:start], *(spelt if value else ()), *flags[end:]]
