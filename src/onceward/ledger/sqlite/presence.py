"""How the nodes of a SQLite ledger show that they live, and judge whether another does.

A node holds a lock on a file in `ledger.db-nodes/`. That file is all that the first release knows
of. It can be removed or be unreadable, so a node also claims its name in the ledger's folder, and
failing both, its process is looked at.
"""

import contextlib
import logging
import os
import secrets
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from onceward import system
from onceward.ledger.database import LedgerError, Row

log = logging.getLogger(__name__)

Rows = Callable[..., Sequence[Row]]

# Each call's processes, and its time left as `Operation.time_left` counts it.
_OPEN_WORK = """SELECT processes,
                       deadline_at - CASE WHEN clock = ?2 THEN ?3 + clock_offset ELSE ?4 END
                FROM operations WHERE owner = ?1
                AND state != 'succeeded' AND state IN ('queued', 'waiting', 'running')
                UNION ALL SELECT '', 0 FROM plan_runs WHERE owner = ?1
                AND state IN ('running', 'undoing', 'paused')"""


def _file_of(ledger: Path, node: str) -> Path:
    return ledger.with_name(f"{ledger.name}-nodes") / node


def is_alive(ledger: Path, node: str, rows: Rows) -> bool:
    """True unless the node is seen to be dead."""
    try:
        try:
            if system.is_locked(_file_of(ledger, node)):
                return True
            is_free = True
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            is_free = False
        return system.is_claimed(ledger.parent, node) or _process_lives(node, rows, is_free=is_free)
    except OSError:
        return True


def is_present(ledger: Path, node: str, rows: Rows) -> bool:
    """Whether its callers can still get an answer.

    A killed process keeps its locks for some milliseconds. Its caller's retry can come sooner, and
    must not be taken for a second call that was made on purpose.
    """
    recorded = rows("SELECT pid FROM nodes WHERE id = ?1", node)
    return not any(system.is_dying(pid) for (pid,) in recorded) and is_alive(ledger, node, rows)


def _process_lives(node: str, rows: Rows, *, is_free: bool) -> bool:
    """An unlocked file shows a death, unless it is a copy and the node has the original open."""
    recorded = rows("SELECT pid FROM nodes WHERE id = ?1", node)
    if is_free:
        with contextlib.suppress(OSError):
            return any(system.has_open(pid, node) for (pid,) in recorded)
        return False
    work = rows(_OPEN_WORK, node, system.boot_name(), time.monotonic(), time.time())
    if any(system.is_foreign(mark) for marks, _ in work for mark in marks.split()):
        # It ran in another container, so its process id says nothing here. A live node would end
        # its calls by their deadlines.
        return any(time_left > 0 for _, time_left in work)
    if recorded:
        return system.has_open(recorded[0][0], node)
    return bool(work) and system.is_open_anywhere(node)


def remove(ledger: Path, node: str) -> None:
    with contextlib.suppress(OSError):
        _file_of(ledger, node).unlink()


class Presence:
    """Shows that one node lives, until it is closed."""

    def __init__(self, ledger: Path, node: str, rows: Rows) -> None:
        self.node, self._ledger, self._rows = node, ledger, rows
        self._path = _file_of(ledger, node)
        self._name = str(self._path)  # Quicker to look up, and every commit does.
        self._descriptor = self._make_file()
        self._status = os.fstat(self._descriptor)
        self._claims = system.Claims(ledger.parent, [node])
        self._has_complained = False

    def restore(self) -> bool:
        """Puts the file back if need be. True if it was gone, so that others may have acted."""
        try:  # Every commit asks, and this costs less than `contextlib.suppress`.
            if os.path.samestat(os.stat(self._name), self._status):  # noqa: PTH116
                return False
        except OSError:
            pass
        try:
            descriptor = self._make_file()
        except (OSError, LedgerError) as fault:
            if not self._has_complained:
                log.warning("The lock file %s is gone, and cannot be made: %s", self._path, fault)
            self._has_complained = True
        else:
            os.close(self._descriptor)
            self._descriptor, self._has_complained = descriptor, False
            self._status = os.fstat(descriptor)
            log.warning("The lock file %s was removed or replaced, and is now back", self._path)
        return True

    def close(self) -> None:
        os.close(self._descriptor)
        self._claims.close()
        remove(self._ledger, self.node)

    def _make_file(self) -> int:
        try:
            return self._lock_new_file()
        except PermissionError:
            self._move_folder_aside()
            return self._lock_new_file()

    def _lock_new_file(self) -> int:
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        system.give_to_owner(self._path.parent, self._ledger)
        descriptor = system.hold_file(self._path)
        system.give_to_owner(descriptor, self._ledger)
        return descriptor

    def _move_folder_aside(self) -> None:
        """The first release, run as root, left a folder that the ledger's owner can only rename."""
        folder = self._path.parent
        for (other,) in self._rows("SELECT id FROM nodes WHERE id != ?1", self.node):
            if not os.access(folder, os.W_OK) and is_alive(self._ledger, other, self._rows):
                raise LedgerError(
                    f"Cannot use the ledger {self._ledger}: {folder} is another user's, whose node "
                    "may be running. Stop that node, or give the folder to the ledger's owner"
                )
        if os.access(folder, os.W_OK):  # Another node was quicker.
            return
        aside = folder.with_name(f"{folder.name}.{secrets.token_hex(4)}.old")
        with contextlib.suppress(FileNotFoundError):
            folder.rename(aside)
            log.warning("%s was another user's. It is now %s, and can be deleted", folder, aside)
