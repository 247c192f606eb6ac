"""What a second `install` makes of an installed entry. What a person changed in it stays."""

import os
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from onceward.config import units
from onceward.config.clients.entries import Entry
from onceward.config.command_line import own_command
from onceward.install import starting, wrapping
from onceward.install.starting import LeftAlone
from onceward.install.wrapping import Fields


def is_outdated(entry: Entry) -> bool:
    """Whether a release from before `--answer-within auto` installed it."""
    found = entry.wrapping
    if not (found and wrapping.is_installed(found)):
        return False
    return found.options["--answer-within"] != "auto" and wrapping.OUTLIVE not in _parts(entry)[1]


def upgrade(entry: Entry, formers: Sequence[Entry]) -> Fields:
    """`formers` are the entry before each earlier install, the latest first. Raises LeftAlone."""
    found = entry.wrapping
    if not (found and wrapping.is_installed(found)):
        raise LeftAlone("it is already wrapped")
    (program, flags, target), fields = _parts(entry), entry.fields
    answer_within = found.options["--answer-within"]
    if is_outdated(entry):
        original = wrapping.original_among(formers) or entry
        if answer_within == _fixed_answer_within(original):
            answer_within = "auto"
        program = _program(entry, program)
        flags = _with_flag(_with_value(flags, "--answer-within", answer_within), wrapping.OUTLIVE)
        if ledger := starting.unredirected_ledger(entry):
            flags = _with_value(flags, "--ledger", ledger)
        if found.is_remote:
            flags, fields = _remote_upgraded(entry, original, flags)
    elif _is_full_path(program[0]) and not os.path.exists(entry.filled().argv[0]):  # noqa: PTH110
        program = _program(entry, program)  # Onceward has moved.
    for option, value in reversed(wrapping.limits_of(entry).items()):
        is_used = option != "--client-timeout" or answer_within == "auto"
        if is_used and _has_fallen_behind(option, entry, formers):
            flags = _with_value(flags, option, value)
    fields = wrapping.with_argv(fields, entry.form, [*program, *flags, *target])
    if fields == entry.fields:
        raise LeftAlone("it is already wrapped")
    return fields


def _parts(entry: Entry) -> tuple[list[Any], list[Any], list[Any]]:
    """The words that start Onceward, those from `wrap` on, and the server's own command line."""
    words, found = wrapping.words_of(entry), entry.wrapping
    start = len(words) - len(own_command(entry.argv) or ())
    end = len(words) - (len(found.target) if found and not found.is_remote else 0)
    return words[:start], words[start:end], words[end:]


def _program(entry: Entry, words: list[str]) -> list[str]:
    """The new flags need this release, and the entry may still name the place of an older one."""
    if words == ["onceward"]:
        return words
    if _is_full_path(words[0]) and words[1:] in ([], starting.AS_MODULE):
        return starting.program(entry)
    raise LeftAlone("it starts Onceward in a way of your own, which may lead to an older release")


def _is_full_path(word: str) -> bool:
    return bool(PureWindowsPath(word).root)  # This takes a POSIX path too.


def _remote_upgraded(entry: Entry, original: Entry, flags: list[Any]) -> tuple[list[Any], Fields]:
    found, filled = entry.wrapping, entry.filled().wrapping
    assert found and filled
    if original.is_sse and [original.url] == found.target and "--transport" not in found.options:
        flags = _with_value(flags, "--transport", "sse")
    fields = {k: v for k, v in entry.fields.items() if k not in entry.form.remote_only}
    return flags, wrapping.with_network(fields, entry, filled.target[0])


def _fixed_answer_within(entry: Entry) -> str:
    """What `install` wrote before there was `auto`. Any other time is a person's own."""
    usual = {"codex": 300, "gemini": 600, "goose": 300}
    timeout = min(
        entry.limit(client.call_limits) or usual.get(client.name, 60)
        for client in entry.file.clients
    )
    return f"{round(max(timeout - 10, timeout * 5 / 6), 3):.12g}s"


def _has_fallen_behind(option: str, entry: Entry, formers: Sequence[Entry]) -> bool:
    """Whether an option differs from the entry's limit, and was not chosen by a person."""
    assert entry.wrapping
    written, wanted = entry.wrapping.options.get(option), wrapping.limits_of(entry)[option]
    if units.duration(written) == units.duration(wanted):
        return False
    if written is None or not formers:
        return wanted is not None
    return written in (wrapping.limits_of(former)[option] for former in formers)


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
