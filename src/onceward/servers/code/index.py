"""Keeps the store in step with the files, from a thread of its own."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from onceward.servers.code.languages import language_of
from onceward.servers.code.parsing import parse
from onceward.servers.code.sources import Source
from onceward.servers.code.store import DAMAGE, Entry, Store
from onceward.servers.code.walking import Listing, stamp, walk
from onceward.servers.root import OutsideRoot, Root, TooLarge
from onceward.servers.text import NotText
from onceward.servers.watching import UNWATCHABLE, watch

Change = Literal["created", "changed", "deleted"]

# These are not indexed, but language servers are set up by them.
_PROJECT_FILES = (".gitignore", ".toml", "config.json", "compile_commands.json", "go.mod")
_BATCH_SECONDS = 0.5
_POLL_SECONDS = 0.5
_log = logging.getLogger(__name__)


class Stale(Exception):
    """A file has changed since it was indexed."""


class Index:
    def __init__(self, root: Root, store: Store, on_change: Callable[[str, Change], None]) -> None:
        self.root, self.store, self._on_change = root, store, on_change
        self.settled = threading.Event()
        self.progress = 0, 0  # Files done, and files to do.
        self.fault: Exception | None = None
        self._stamps: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._listing = Listing()
        self._lock = threading.Lock()
        self._stop = threading.Event()

    @contextmanager
    def following(self) -> Iterator[None]:
        thread = threading.Thread(target=self._follow, name="index", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join()

    def skipped(self) -> dict[str, int]:
        counts = Counter(self._skipped.copy().values())
        return dict(counts + Counter(unreadable=self._listing.unreadable))

    def why_absent(self, path: str) -> str | None:
        if path in self._skipped:
            return f"it was skipped ({self._skipped[path]})"
        if path in self._stamps:
            return None
        if stamp(self.root, path) is None:
            return "there is no such file"
        return "it is ignored" if language_of(path) else "it is not a file in a known language"

    def read(self, path: str) -> Source:
        """The file's text, which the index is sure to describe."""
        try:
            return Source.read(self.root, path)
        finally:
            if path in self._stamps and self._stamps.get(path) != stamp(self.root, path):
                raise Stale(path)

    def scan(self) -> None:
        with self._lock:
            before, self._listing = self._listing.folders, walk(self.root)
            for folder in sorted(before.keys() ^ self._listing.folders.keys()):
                self._on_change(folder, "deleted" if folder in before else "created")
            found = self._listing.stamps
            changed = [path for path, now in found.items() if self._stamps.get(path) != now]
            self._update([*changed, *(self._stamps.keys() - found.keys())])

    def refresh(self, path: str) -> None:
        """Takes in an edit to this file without waiting to be told of it."""
        if path not in self._stamps and language_of(path):
            self.scan()
        elif path in self._stamps and self._stamps.get(path) != stamp(self.root, path):
            with self._lock:
                self._update([path])

    def rebuild(self) -> None:
        with self._lock:
            self.store.reset()
            self._stamps, self._skipped = {}, {}
        self.scan()

    def _follow(self) -> None:
        while not self._stop.is_set():
            try:
                try:
                    self._load()
                except DAMAGE:
                    self.rebuild()
                self.fault = None
                self.settled.set()
                while not self._stop.is_set():
                    self._watch()
            except Exception as fault:  # Such as a full disk. Callers are told, and we try again.
                if not self.fault:
                    _log.exception("The index cannot be kept")
                self.fault = fault
                self.settled.set()
                self._stop.wait(_POLL_SECONDS)

    def _load(self) -> None:
        with self._lock:
            self._skipped = self.store.skipped()
            # What could not be read may be readable now, with no change to its stamp.
            retry = {path: "" for path, why in self._skipped.items() if why == "unreadable"}
            self._stamps = self.store.stamps() | retry
        self.scan()

    def _watch(self) -> None:
        """Follows edits until the set of folders changes."""
        folders = set(self._listing.folders)
        try:
            for turn, events in enumerate(watch(self.root, folders, self._stop)):
                paths = {path for _, path in events}
                for path in paths:
                    if path.endswith(_PROJECT_FILES):
                        self._on_change(path, "changed" if stamp(self.root, path) else "deleted")
                if any(self._listing.is_reshaped_by(self.root, path) for path in paths):
                    break
                if turn == 0:
                    self.scan()  # For what happened before the watch began.
                if self._listing.folders.keys() != folders:
                    break
                with self._lock:
                    self._update([path for path in paths if self._listing.admits(path)])
        except UNWATCHABLE:
            self._stop.wait(_POLL_SECONDS)
        if not self._stop.is_set():
            self.scan()

    def _update(self, paths: list[str]) -> None:
        was_settled = bool(paths) and self.settled.is_set()
        if was_settled:
            self.settled.clear()
        try:
            done = 0
            while done < len(paths) and not self._stop.is_set():
                batch: dict[str, Entry | None] = {}
                until = time.monotonic() + _BATCH_SECONDS
                while done < len(paths) and time.monotonic() < until:
                    batch[paths[done]] = self._entry(paths[done])
                    done += 1
                    self.progress = done, len(paths)
                self._commit(batch)
        finally:
            self.progress = 0, 0
            if was_settled:
                self.settled.set()

    def _commit(self, batch: dict[str, Entry | None]) -> None:
        gone = [path for path, entry in batch.items() if entry is None]
        self.store.write([entry for entry in batch.values() if entry], gone)
        for path, entry in batch.items():
            if entry:
                self._on_change(path, "changed" if path in self._stamps else "created")
                self._stamps[path] = entry.stamp
            else:
                self._on_change(path, "deleted")
                self._stamps.pop(path, None)
            if entry and entry.skipped:
                self._skipped[path] = entry.skipped
            else:
                self._skipped.pop(path, None)

    def _entry(self, path: str) -> Entry | None:
        # Stamped before it is read, so that an edit in between shows as a change.
        now, language = stamp(self.root, path), language_of(path)
        if not (now and language and self._listing.admits(path)):
            return None
        try:
            if (self.root.path / path).is_symlink():
                return Entry(path, now, skipped="link")
            source = Source.read(self.root, path)
            parsed = parse(path, source.decoded.text, language)
            return Entry(path, now, parsed, is_plain=source.is_plain)
        except TooLarge:
            why = "too large"
        except (OSError, OutsideRoot):
            why = "unreadable"
        except NotText:
            why = "binary"
        except Exception:  # Whatever a parser makes of one file, the others are indexed.
            why = "broken"
        return Entry(path, now, skipped=why)
