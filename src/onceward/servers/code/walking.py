"""Finds the source files under the root, as Git would."""

import os
from dataclasses import dataclass, field

from pathspec import GitIgnoreSpec

from onceward.servers.code.languages import language_of
from onceward.servers.code.sources import Source, split_lines
from onceward.servers.root import Root

# Each set of patterns with the folder that it applies to, the innermost first.
Rules = tuple[tuple[str, GitIgnoreSpec], ...]

_NEVER = {".git", ".hg", ".svn", "__pycache__", "node_modules"}


@dataclass
class Listing:
    stamps: dict[str, str] = field(default_factory=dict)
    folders: dict[str, Rules] = field(default_factory=dict)  # As prefixes: "" and "src/".
    unreadable: int = 0

    def admits(self, path: str) -> bool:
        """Whether a file at this path belongs in the index."""
        rules = self.folders.get(path[: path.rfind("/") + 1])
        if rules is None or not language_of(path):
            return False
        return _has_a_name(path) and not _ignored(path, rules)

    def is_reshaped_by(self, root: Root, path: str) -> bool:
        """Whether a change at this path can add or remove more than one file."""
        folder, name = path[: path.rfind("/") + 1], path.rpartition("/")[2]
        if folder not in self.folders or name in _NEVER:
            return False
        if name == ".gitignore" or f"{path}/" in self.folders:
            return True
        is_folder = os.path.isdir(root.path / path)  # noqa: PTH112 (it never raises)
        return is_folder and not _ignored(f"{path}/", self.folders[folder])


def stamp(root: Root, path: str) -> str | None:
    """Differs after any change to the file. None if it is gone."""
    try:
        status = os.lstat(f"{root.path}/{path}")
    except OSError:
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def walk(root: Root) -> Listing:
    """Links to folders are not followed: what is under the root is found at its real place."""
    listing = Listing()
    waiting = [("", _rules(root, "", ".git/info/exclude"))]
    while waiting:
        folder, rules = waiting.pop()
        try:
            with os.scandir(root.path / folder) as found:
                entries = {entry.name: entry.is_dir(follow_symlinks=False) for entry in found}
        except OSError:
            listing.unreadable += 1
            continue
        if ".gitignore" in entries:
            rules = _rules(root, folder, ".gitignore") + rules
        listing.folders[folder] = rules
        if folder and "pyvenv.cfg" in entries:
            del listing.folders[folder]
            continue
        for name, is_folder in entries.items():
            path = folder + name
            if not _has_a_name(name):
                listing.unreadable += bool(is_folder or language_of(name))
            elif is_folder:
                if name not in _NEVER and not _ignored(f"{path}/", rules):
                    waiting.append((f"{path}/", rules))
            elif listing.admits(path) and (now := stamp(root, path)):
                listing.stamps[path] = now
    return listing


def _has_a_name(path: str) -> bool:
    """A name that is not UTF-8 cannot be put into JSON."""
    return path.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in path)


def _rules(root: Root, folder: str, name: str) -> Rules:
    try:
        lines = split_lines(Source.read(root, folder + name).decoded.text)
    except (OSError, ValueError):
        return ()
    patterns = filter(_is_valid, (line.rstrip("\r\n") for line in lines))
    return ((folder, GitIgnoreSpec.from_lines(patterns)),)


def _is_valid(pattern: str) -> bool:
    try:
        GitIgnoreSpec.from_lines([pattern])
    except Exception:  # Git passes over a bad pattern, and pathspec has several ways to refuse one.
        return False
    return True


def _ignored(path: str, rules: Rules) -> bool:
    for folder, patterns in rules:
        verdict = patterns.check_file(path[len(folder) :]).include
        if verdict is not None:
            return verdict
    return False
