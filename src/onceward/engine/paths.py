"""Infers locks from path arguments, so that every spelling of one file is one lock.

Paths stay strings here: `pathlib` would cost more than all the rest of taking a lock.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import stat
import sys
import time
import unicodedata
from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from onceward import system
from onceward.protocol.rawjson import Fields, string

if TYPE_CHECKING:
    from onceward.engine.servers import Backend

PATH_ARGUMENTS = ("path", "file_path", "filePath", "repo_path")
# Searches arguments in their canonical form, so that most are never opened for a path.
MENTION = re.compile(f'"(?:{"|".join(PATH_ARGUMENTS)})":'.encode())


def inferred(backend: Backend, arguments: Fields) -> Iterator[tuple[str, str, str]]:
    """For each lock: the argument that it comes from, its name, and the path to show."""
    for argument in PATH_ARGUMENTS:
        if argument not in arguments or not (path := string(arguments[argument])):
            continue
        host = ""
        if path.startswith("file://"):
            with contextlib.suppress(ValueError):
                parts = urlsplit(path)
                host, path = parts.netloc, unquote(parts.path)
        if backend.folder is None:  # Another machine's links and folders cannot be seen from here.
            tidy = posixpath.normpath("/" + path.lstrip("/") if path.startswith("/") else path)
            yield argument, f"remote {backend.fingerprint} {tidy}", tidy
            continue
        for reading in _readings(backend, system.local_path(host, path)):
            real, status = _resolve(reading)
            name = unicodedata.normalize("NFC", real)
            yield argument, f"path {name if sys.platform == 'linux' else name.casefold()}", real
            if status and status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                yield argument, f"inode {status.st_dev} {status.st_ino}", real


def _readings(backend: Backend, path: str) -> list[str]:
    """Each absolute path that a server could take `path` for."""
    readings = [path]
    if not path.startswith("/"):
        # A relative path may be read against its working folder, or one on its command line.
        folder, path = str(backend.folder), _expand_home(path)
        given = (os.path.join(folder, _expand_home(arg)) for arg in backend.settings.args)
        readings = [os.path.join(base, path) for base in (folder, *filter(os.path.isdir, given))]
    if ".." in path:  # After a link, it leads elsewhere for a server that tidies a path first.
        readings += [os.path.normpath(reading) for reading in readings]
    return readings


def _resolve(path: str) -> tuple[str, os.stat_result | None]:
    """An absolute path without its links, and the status of its file if there is one."""
    folder, _, name = path.rpartition("/")
    try:
        if name not in ("", ".", "..") and not system.IS_WINDOWS:  # There a name has many forms.
            real = os.path.join(_real_folder(folder, os.stat(folder)[1:3], int(time.time())), name)
            status = os.lstat(real) if os.access(real, os.F_OK, follow_symlinks=False) else None
            if status is None or not stat.S_ISLNK(status.st_mode):
                return real, status
    except (OSError, ValueError, NotImplementedError):
        pass
    with contextlib.suppress(OSError, ValueError):  # No file has this name, or could have.
        path = os.path.realpath(path)
        return path, os.stat(path)
    return path, None


@functools.lru_cache(256)
def _real_folder(folder: str, identity: tuple[int, ...], second: int) -> str:
    """`realpath` is slow, so its answer stands for a second, while the folder is the same one."""
    return os.path.realpath(folder)


def _expand_home(path: str) -> str:
    try:
        return os.path.expanduser(path)
    except ValueError:  # No user can have this name.
        return path
