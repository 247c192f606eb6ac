"""Keeps what a file held before each change, in the state folder, where no project commits it."""

import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path

from onceward.config.clients.source import Source
from onceward.config.errors import ConfigError
from onceward.config.locations import state_folder


def keep(before: Source, after: Source, verb: str) -> Path:
    """Writes a backup. Its name has a digest of the new content, so later edits can be noticed."""
    path = Path(before.path or "")
    folder = _folder(path)
    for level in (folder.parent.parent, folder.parent, folder):
        level.mkdir(0o700, parents=True, exist_ok=True)
    moment = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
    backup = folder / f"{moment}-{verb}-{_digest(after.raw)}{path.suffix}"
    with open(backup, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(before.raw)
        file.flush()
        os.fsync(file.fileno())
    return backup


def before_installs(path: Path) -> list[Source]:
    """What the file held before each install, the latest first."""
    return _read(path, "*-install-*")


def undone(source: Source) -> Source:
    """The file before the installs that led to this very content. `source` if it was edited."""
    seen = set()
    while source.raw not in seen:
        seen.add(source.raw)
        found = _read(Path(source.path or ""), f"*-install-{_digest(source.raw)}*")
        source = found[0] if found else source
    return source


def _read(path: Path, pattern: str) -> list[Source]:
    sources = []
    for backup in sorted(_folder(path).glob(pattern), reverse=True):
        try:
            sources.append(Source(path, backup.read_bytes()))
        except (OSError, ConfigError):
            continue  # Entries can be unwrapped without it.
    return sources


def _folder(path: Path) -> Path:
    real = path.resolve()
    return state_folder() / "backups-v1" / f"{real.name.lstrip('.')}-{_digest(os.fsencode(real))}"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
