"""New files, which are their owner's alone, appear whole or not at all, and replace nothing."""

import contextlib
import os
import secrets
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
    # It is named before it is made, so that a signal at any moment finds it to remove.
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}.partial")
    try:
        draft.touch(0o600, exist_ok=False)
        with draft.open("r+b") as file:
            yield draft
            os.fsync(file.fileno())
            _publish(draft, path)
    except OSError as fault:
        raise LedgerError(f"Cannot write {path}: {fault.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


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
