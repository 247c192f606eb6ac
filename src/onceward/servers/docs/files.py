"""Finds the documents under the root, and reads one or says why it is skipped."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from onceward.servers.docs import formats, pdf
from onceward.servers.docs.chunks import storable
from onceward.servers.docs.formats import Document
from onceward.servers.root import OutsideRoot, Root, TooLarge
from onceward.servers.text import NotText, decode

LARGEST_TEXT, LARGEST_PDF = 10_000_000, 100_000_000
REASONS = ["binary", "too_large", "unreadable", "broken", "no_text", "outside_root"]
_NOT_DOCUMENTS = {"node_modules", "site-packages", "__pycache__"}


@dataclass(frozen=True, slots=True)
class Skipped:
    reason: str
    detail: str


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    stamp: str  # Differs after any change.


@dataclass(slots=True)
class Listing:
    files: dict[str, File] = field(default_factory=dict)
    folders: set[str] = field(default_factory=set)
    other_types: int = 0


def ignored(name: str) -> bool:
    return name.startswith(".") or name in _NOT_DOCUMENTS


def walk(root: Root) -> Listing:
    """Follows no link to a folder. A folder that cannot be read is listed, and so counted."""
    listing, folders = Listing(), [root.path]

    def note(path: Path) -> None:
        listing.files[storable(root.relative(path))] = File(path, _stamp(root, path))

    while folders:
        folder = folders.pop()
        try:
            with os.scandir(folder) as entries:
                listing.folders.add(root.relative(folder))
                for entry in entries:
                    if ignored(entry.name):
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(folder / entry.name)
                    elif formats.format_of(entry.name):
                        note(folder / entry.name)
                    else:
                        listing.other_types += 1
        except OSError:
            note(folder)
    return listing


def read(root: Root, path: Path) -> Document | Skipped:
    form = formats.format_of(path.name) or "text"
    try:
        if form == "pdf":
            document = formats.from_pages(*pdf.read(root.read_bytes(path, LARGEST_PDF)))
        else:
            document = formats.parse(decode(root.read_bytes(path, LARGEST_TEXT)).text, form)
    except OutsideRoot:
        return Skipped("outside_root", "It is a link that leads outside the root")
    except TooLarge as fault:
        return Skipped("too_large", str(fault.strerror))
    except OSError as fault:
        return Skipped("unreadable", str(fault.strerror))
    except NotText:
        return Skipped("binary", "It is not text")
    except Exception as fault:  # Whatever a parser makes of one file, the others are indexed.
        return Skipped("broken", storable(str(fault) or type(fault).__name__)[:200])
    return document if document.chunks else Skipped("no_text", "It is empty, or only pictures")


def _stamp(root: Root, path: Path) -> str:
    try:
        status = (root.resolve(path) if path.is_symlink() else path).stat()
    except (OSError, OutsideRoot) as fault:
        return type(fault).__name__
    return f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
