"""Infers locks from path arguments, so that every spelling of one file is one lock."""

import contextlib
import os
import posixpath
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

from onceward.engine.target import Target
from onceward.protocol.rawjson import Fields, string

PATH_ARGUMENTS = ("path", "file_path", "filePath", "repo_path")


def inferred(target: Target, arguments: Fields) -> Iterator[tuple[str, str, str]]:
    """For each lock: the argument that it comes from, its name, and the path to show."""
    for argument in PATH_ARGUMENTS:
        if argument not in arguments or not (path := string(arguments[argument])):
            continue
        if path.startswith("file://"):
            with contextlib.suppress(ValueError):
                path = unquote(urlsplit(path).path)
        if target.folder is None:  # Another machine's links and folders cannot be seen from here.
            tidy = posixpath.normpath("/" + path.lstrip("/") if path.startswith("/") else path)
            yield argument, f"remote {target.setup} {tidy}", tidy
            continue
        path = os.path.expanduser(path)  # noqa: PTH111 (pathlib raises for an unknown user)
        for folder in [target.folder] if path.startswith("/") else _folders(target):
            # After a link, `..` leads elsewhere for a server that tidies a path before it looks.
            for reading in dict.fromkeys([folder / path, Path(os.path.normpath(folder / path))]):
                yield from ((argument, name, shown) for name, shown in _names(reading))


def _folders(target: Target) -> list[Path]:
    """A server may read a relative path against its own folder, or one on its command line."""
    assert target.folder is not None
    given = (target.folder / os.path.expanduser(arg) for arg in target.settings.args)  # noqa: PTH111
    return [target.folder, *(folder for folder in given if os.path.isdir(folder))]  # noqa: PTH112


def _names(path: Path) -> Iterator[tuple[str, str]]:
    try:
        real = os.path.realpath(path)
    except ValueError:  # No file can have this name.
        real = str(path)
    name = unicodedata.normalize("NFC", real)
    yield f"path {name if sys.platform == 'linux' else name.casefold()}", real
    with contextlib.suppress(OSError, ValueError):
        status = os.stat(real)  # noqa: PTH116
        if status.st_nlink > 1 and not Path(real).is_dir():
            yield f"inode {status.st_dev} {status.st_ino}", real
