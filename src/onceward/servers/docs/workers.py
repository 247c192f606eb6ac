"""The two threads behind the index: one follows the files, and one embeds their chunks."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from itertools import starmap
from pathlib import PurePosixPath

import apsw
from watchfiles import Change

from onceward.servers.docs import files
from onceward.servers.docs.formats import format_of
from onceward.servers.docs.models import Model
from onceward.servers.docs.store import Store
from onceward.servers.root import Root
from onceward.servers.watching import UNWATCHABLE, watch

log = logging.getLogger("onceward.docs")

_RESCAN_SECONDS = 60  # Network drives send no events.
_RETRY_SECONDS = 2


class Scanner(threading.Thread):
    def __init__(self, root: Root, store: Store, stop: threading.Event) -> None:
        super().__init__(name="scanner", daemon=True)
        self._root, self._store, self._stopping = root, store, stop
        self.busy_since: float | None = time.monotonic()
        self._folders: set[str] = set()
        self.left = self.done = self.other_types = 0
        self.fault: str | None = None

    def run(self) -> None:
        with contextlib.suppress(apsw.Error):  # The scan will meet the same fault, and report it.
            self._store.forget_unreadable()  # The cause may have passed with no change to the file.
        for _ in self._occasions():
            self.busy_since = self.busy_since or time.monotonic()
            try:
                self._scan()
                self.fault = None
            except apsw.Error as fault:
                self.fault = f"The index cannot be updated: {fault}."
            self.busy_since = None

    def _scan(self) -> None:
        known = self._store.stamps()
        listing = files.walk(self._root)
        self._folders, self.other_types = listing.folders, listing.other_types
        for source in known.keys() - listing.files.keys():
            self._store.remove(source, "file")
        changed = [item for item in listing.files.items() if known.get(item[0]) != item[1].stamp]
        self.left = len(changed)
        # PDFs are slow to read, so the rest should not wait for them.
        for source, file in sorted(changed, key=lambda item: format_of(item[0]) == "pdf"):
            if self._stopping.is_set():
                return
            self._store.put_file(source, file.stamp, files.read(self._root, file.path))
            self.left, self.done = self.left - 1, self.done + 1

    def _occasions(self) -> Iterator[None]:
        """Yields whenever the files may differ from the index."""
        yield
        while not self._stopping.is_set():
            folders, due = self._folders, 0.0  # At once, for what changed before the watch began.
            try:
                for events in watch(self._root, folders, self._stopping):
                    if self.fault or time.monotonic() > due or any(starmap(self._matters, events)):
                        yield
                        due = time.monotonic() + _RESCAN_SECONDS
                    # A folder that was deleted and made again has lost its watch.
                    gone = {path for change, path in events if change == Change.deleted}
                    if self._folders != folders or folders & gone:
                        break
            except UNWATCHABLE:
                if not self._stopping.wait(_RETRY_SECONDS):
                    yield

    def _matters(self, change: Change, path: str) -> bool:
        if any(map(files.ignored, PurePosixPath(path).parts)):
            return False
        return (
            bool(format_of(path.rpartition("/")[2]))
            or change != Change.modified
            or path in self._folders
        )


class Embedder(threading.Thread):
    def __init__(
        self, names: list[str], store: Store, stop: threading.Event, loaded: Callable[[Model], None]
    ) -> None:
        super().__init__(name="embedder", daemon=True)
        self._names, self._store, self._stopping, self._loaded = names, store, stop, loaded
        self.loading = bool(names)
        self.busy_since: float | None = time.monotonic() if names else None
        self.done = 0
        self.notices: list[str] = []
        self.fault: str | None = None

    def run(self) -> None:
        model = self._load()
        self.loading, covered = False, 0
        while model and not self._stopping.is_set():
            try:
                covered = self._embed(model, after=covered)
                self.fault = None
            except Exception as fault:  # Queries go on by BM25, and say why.
                self.fault = f"Embedding failed: {_brief(fault)}."
            self.busy_since = None
            self._stopping.wait(_RETRY_SECONDS if self.fault else 0.1)

    def _load(self) -> Model | None:
        for name in self._names:
            try:
                model = Model(name)
                self._loaded(model)
            except Exception as fault:  # Each library on the way has errors of its own.
                self._notify(f"The model {name} could not be loaded: {_brief(fault)}.")
            else:
                if self.notices:
                    self._notify(f"{name} is used instead.")
                return model
        return None

    def _embed(self, model: Model, after: int) -> int:
        newest = self._store.newest()
        for chunk_id in self._store.unembedded(model.identity, after):
            if self._stopping.is_set():
                break
            self.busy_since = self.busy_since or time.monotonic()
            if chunk := self._store.to_embed(chunk_id, model.identity):
                vector = model.embed_passage(chunk.searchable)
                self._store.put_vector(chunk_id, model.identity, vector.tobytes())
            self.done += 1
        return newest

    def _notify(self, notice: str) -> None:
        log.warning("%s", notice)
        self.notices.append(notice)


def _brief(fault: Exception) -> str:
    return (str(fault).strip() or type(fault).__name__).splitlines()[0][:200].rstrip(".")
