"""One file for each `request_id`, which is why the same id never runs twice.

Its first line is on disk before the command starts, and its second says how that ended. Whoever
runs the command holds the file's lock, and the system frees the lock of the dead. So one line in
a file that nobody holds is a command that was cut off.
"""

import fcntl
import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

from onceward.servers.shell.shapes import Outcome, Refusal

FORMAT = 1
KEPT_SECONDS = 90 * 86_400  # Three times as long as a gateway keeps its keys by default.


class Receipt:
    def __init__(self, folder: Path, request_id: str, fingerprint: str) -> None:
        self.name = hashlib.sha256(request_id.encode()).hexdigest()[:32]
        self._request_id, self._fingerprint = request_id, fingerprint
        self._path = folder / self.name
        self.descriptor = self._open()

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def close(self) -> None:
        os.close(self.descriptor)

    def try_lock(self) -> bool:
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        if os.fstat(self.descriptor).st_nlink:
            return True
        # It expired just now, and nobody else could find what is written to it.
        expired, self.descriptor = self.descriptor, self._open()
        os.close(expired)
        return False

    def has_begun(self) -> bool:
        """Refuses if what began under this id was something else."""
        if not (lines := self._lines()):
            return False
        try:
            first = json.loads(lines[0])
            is_known, is_same = first["format"] == FORMAT, first["request"] == self._fingerprint
        except (ValueError, LookupError, TypeError):
            is_known = is_same = False
        if not is_known:
            raise Refusal(f"the receipt {self._path} is damaged, or from a newer version")
        if not is_same:
            raise Refusal(f"request_id {self._request_id!r} was already used for another command")
        return True

    def outcome(self) -> Outcome | None:
        try:
            return Outcome.model_validate_json(self._lines()[1])
        except (IndexError, ValueError):
            return None

    def begin(self) -> None:
        try:
            self.withdraw()  # Half a line may be there, from a writer that got no further.
            self._append(json.dumps({"format": FORMAT, "request": self._fingerprint}))
            sync_folder(self._path.parent)
        except OSError:
            self.withdraw()
            raise

    def withdraw(self) -> None:
        """Frees the id. Only for a command that is known not to have started."""
        os.ftruncate(self.descriptor, 0)

    def finish(self, outcome: Outcome) -> None:
        self._append(outcome.model_dump_json())

    def _lines(self) -> list[bytes]:
        return os.pread(self.descriptor, 65_536, 0).split(b"\n")[:-1]

    def _append(self, line: str) -> None:
        with open(self.descriptor, "a", encoding="ascii", closefd=False) as file:
            file.write(line + "\n")
        os.fsync(self.descriptor)


def prune(folder: Path) -> None:
    """Removes old receipts, each under its lock, so never that of a command that still runs."""
    too_old = time.time() - KEPT_SECONDS
    for path in folder.glob("*"):
        with suppress(OSError):
            if path.stat().st_mtime < too_old:
                with path.open() as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    status = os.fstat(file.fileno())
                    if status.st_nlink and status.st_mtime < too_old:
                        path.unlink()


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
