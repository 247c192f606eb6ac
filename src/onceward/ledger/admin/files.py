"""New files, which are their owner's alone, appear whole or not at all, and replace nothing."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from onceward.ledger.database import LedgerError


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise LedgerError(f"{path} exists already, and is never overwritten")


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives an empty file to fill, which then takes the name."""
    refuse_existing(path)
    try:
        descriptor, name = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
        draft = Path(name)
        try:
            yield draft
            os.fsync(descriptor)
            _publish(draft, path)
        finally:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
    except OSError as fault:
        raise LedgerError(f"Cannot write {path}: {fault.strerror}") from None


def _publish(draft: Path, path: Path) -> None:
    try:
        os.link(draft, path)  # Unlike a rename, it fails if the name was taken meanwhile.
    except OSError:  # Or the file system has no links.
        path.touch(0o600, exist_ok=False)
        draft.replace(path)
    with contextlib.suppress(OSError):  # Not every system can sync a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
