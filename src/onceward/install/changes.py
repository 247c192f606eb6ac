"""Works out what `install` or `uninstall` would make of one file, and then writes it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from onceward.config.clients.entries import Entry, read_entries
from onceward.config.clients.files import ClientFile
from onceward.config.clients.source import Source
from onceward.config.errors import Place
from onceward.install import backups, upgrading, wrapping
from onceward.install.editing import Uneditable, edit
from onceward.install.sign_in import NeedsLogin
from onceward.install.starting import LeftAlone

_UNEDITABLE = "it cannot be edited without changing something else, such as a shared YAML anchor"


class Change(Struct, frozen=True):
    verb: str
    file: ClientFile
    before: Source
    after: Source
    changed: list[Entry]  # As they are before.
    left: list[tuple[Entry, str]]  # Each with the reason.
    need_login: Sequence[Entry] = ()  # Those of `left` that a login would let us wrap.


class _History:
    """The entries of a file as its backups have them, the latest first."""

    def __init__(self, file: ClientFile) -> None:
        sources = backups.before_installs(file.path)
        self._entries = [(each, entry) for each in sources for entry in read_entries(file, each)]

    def of(self, entry: Entry) -> list[Entry]:
        return [former for _, former in self._entries if _identity(former) == _identity(entry)]

    def last_without(self, wrapped: list[Entry]) -> Source | None:
        """The latest backup in which one of these entries was not yet wrapped."""
        wanted = set(map(_identity, wrapped))
        bare = (each for each, e in self._entries if _identity(e) in wanted and not e.is_wrapped)
        return next(bare, None)


def install(file: ClientFile) -> Change:
    """Raises ConfigError if the file does not parse."""
    before, history = Source(file.path), _History(file)
    need_login: list[Entry] = []

    def wrap(entry: Entry) -> dict[str, Any]:
        if entry.is_wrapped:
            return upgrading.upgrade(entry, history.of(entry))
        try:
            return wrapping.wrap(entry)
        except NeedsLogin:
            need_login.append(entry)
            raise

    after, left = _rewrite(before, read_entries(file, before), wrap, None)
    return structs.replace(_change("install", file, before, after, left), need_login=need_login)


def uninstall(file: ClientFile) -> Change:
    """Raises ConfigError if the file does not parse."""
    before, history = Source(file.path), _History(file)

    def unwrap(entry: Entry) -> dict[str, Any]:
        assert entry.wrapping
        return wrapping.unwrap(entry, entry.wrapping, history.of(entry))

    start = backups.undone(before)
    wrapped = [entry for entry in read_entries(file, start) if entry.is_wrapped]
    after, left = _rewrite(start, wrapped, unwrap, history.last_without(wrapped))
    return _change("uninstall", file, before, after, left)


def apply(change: Change) -> Path:
    """Replaces the file atomically, and returns the path of its backup.

    A client may rewrite its file while the user reads the diff, so the file is compared again just
    before it is replaced. Raises ConfigError or OSError, and then the file is untouched.
    """
    before, real = change.before, change.file.path.resolve()
    status = real.stat()
    if not os.access(real, os.W_OK):
        raise before.error("it is read-only")
    if status.st_nlink > 1:
        raise before.error("it has another hard link, which replacing it would break")
    handle, name = tempfile.mkstemp(prefix=f".{real.name}.", suffix=".tmp", dir=real.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(change.after.raw)
            file.flush()
            os.fsync(handle)
        if hasattr(os, "chown") and Path(name).stat()[4:6] != (status.st_uid, status.st_gid):
            os.chown(name, status.st_uid, status.st_gid)
        shutil.copymode(real, name)
        backup = backups.keep(before, change.after, change.verb)
        # Clients rewrite their own files, so look again at the last moment.
        if (now := real.read_bytes()) != before.raw:
            backup.unlink()
            cause = f"it changed in the meantime; run `onceward {change.verb}` again"
            raise before.error(cause, _first_difference(before.raw, now))
        Path(name).replace(real)
    finally:
        Path(name).unlink(missing_ok=True)
    return backup


def _rewrite(
    source: Source,
    entries: list[Entry],
    new_fields: Callable[[Entry], dict[str, Any]],
    former: Source | None,
) -> tuple[Source, list[tuple[Entry, str]]]:
    wanted: dict[Place, Any] = {}
    left = []
    for entry in entries:
        try:
            wanted[entry.place] = new_fields(entry)
        except LeftAlone as reason:
            left.append((entry, str(reason)))
    with contextlib.suppress(Uneditable):
        return edit(source, wanted, former), left
    for entry in entries:  # One at a time, to learn which of them is at fault.
        try:
            if entry.place in wanted:
                source = edit(source, {entry.place: wanted[entry.place]}, former)
        except Uneditable:
            left.append((entry, _UNEDITABLE))
    return source, left


def _change(
    verb: str, file: ClientFile, before: Source, after: Source, left: list[tuple[Entry, str]]
) -> Change:
    pairs = zip(read_entries(file, before), read_entries(file, after), strict=True)
    changed = [old for old, new in pairs if old.fields != new.fields]
    return Change(verb, file, before, after, changed, left)


def _identity(entry: Entry) -> tuple[Any, ...]:
    """An entry in a list is the same one after it has moved."""
    return entry.name, *(key for key in entry.place if isinstance(key, str))


def _first_difference(old: bytes, new: bytes) -> int:
    lines = zip_longest(old.splitlines(keepends=True), new.splitlines(keepends=True))
    return next(number for number, (one, other) in enumerate(lines, 1) if one != other)
