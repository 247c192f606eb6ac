"""Locks on files and folders, which the system frees when their holder dies."""

import contextlib
import errno
import hashlib
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def give_to_owner(file: int | Path, model: Path) -> None:
    """What root makes beside another user's file must stay usable by that user."""
    if sys.platform != "win32" and os.geteuid() == 0:
        with contextlib.suppress(OSError):  # Some file systems have no owners.
            owner = model.stat()
            os.chown(file, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(file, int))


def hold_file(path: Path) -> int:
    """Locks a new file until the descriptor closes, which the system does for a dead process."""
    # It gets its name once it is locked, or its holder would look dead for a moment. Windows
    # cannot rename an open file, but there nobody can remove one that is in use either.
    draft = path if sys.platform == "win32" else path.with_name(f"{path.name}.new")
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
    try:
        _try_lock(descriptor, shared=False)
        if draft != path:
            draft.replace(path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_locked(path: Path) -> bool:
    """Whether a process holds this file. Raises OSError if it cannot be opened."""
    with path.open("rb") as file:
        try:
            _try_lock(file.fileno(), shared=True)
        except OSError:
            return True
    return False


class Claims:
    """Names that this process claims in a folder, until it closes them or dies.

    Each is a lock on one byte of the folder itself, so there is no file that could be removed, and
    every user and container that sees the folder sees it. Only Linux has such locks.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._descriptor: int | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # They only add to other evidence.
                self._descriptor = os.open(folder, os.O_RDONLY)
                for name in names:
                    fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _byte(fcntl.F_RDLCK, name))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_claimed(folder: Path, name: str) -> bool:
    """Raises OSError if a claim may have been missed."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Its owner may use it but not list it, so has made no claims.
        return False
    try:
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _byte(fcntl.F_WRLCK, name))
    except OSError as fault:
        if fault.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False  # The file system has no such locks.
    finally:
        os.close(descriptor)
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and pid.


def _byte(kind: int, name: str) -> bytes:
    offset = int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=7).digest())
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)
