"""The documents of one root, and what each tool does with them. Every method may block."""

import base64
import json
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onceward.servers.docs import formats, front_matter
from onceward.servers.docs.chunks import storable
from onceward.servers.docs.search import Searcher
from onceward.servers.docs.store import Store
from onceward.servers.docs.workers import Embedder, Scanner
from onceward.servers.root import Root

SMALL = 500  # A query waits for at most this many chunks to be embedded.
INDEXING_TIMEOUT = 30  # Seconds, counted from the start of the work, so that only early calls wait.


class Refusal(ValueError):
    """The call cannot be carried out, and nothing has changed."""


@dataclass(frozen=True, slots=True)
class Backlog:
    done: int
    left: int
    message: str


class Shelf:
    def __init__(self, root: Root, index: Path, models: list[str]) -> None:
        self._stopping, self._lock = threading.Event(), threading.Lock()
        self._store = Store(index, durable=True)
        self._searcher = Searcher(Store(index))
        self._scanner = Scanner(root, Store(index), self._stopping)
        self._embedder = Embedder(models, Store(index), self._stopping, self._searcher.use)

    def start(self) -> None:
        self._scanner.start()
        self._embedder.start()

    def stop(self) -> bool:
        """Whether both threads have ended. The index is sound either way."""
        self._stopping.set()
        for thread in (self._scanner, self._embedder):
            thread.join(0.3)
        return not (self._scanner.is_alive() or self._embedder.is_alive())

    def reading(self) -> Backlog | None:
        """The files that a call should wait for."""
        scanner = self._scanner
        if scanner.busy_since and _recent(scanner.busy_since):
            return Backlog(scanner.done, scanner.left, "Reading files")
        return None

    def backlog(self) -> Backlog | None:
        """The files and embeddings that a query should wait for."""
        if reading := self.reading():
            return reading
        embedder = self._embedder
        working = embedder.loading or (self._searcher.model and not embedder.fault)
        if not (working and _recent(embedder.busy_since)):
            return None
        left = self._searcher.unembedded()
        if left > SMALL or not (left or embedder.loading):
            return None
        message = "Loading the model" if embedder.loading else "Embedding"
        return Backlog(self._scanner.done + embedder.done, left, message)

    def query(
        self, query: str, top_k: int = 5, filters: dict[str, Any] | None = None, debug: bool = False
    ) -> dict[str, Any]:
        notices = self._notices()
        answer = self._searcher.search(storable(query), int(top_k), filters or {}, debug)
        return {**answer, "notices": notices + answer["notices"]}

    def add_document(
        self,
        source: str,
        content: str,
        format: str | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        try:
            parsed = formats.parse(content, format or formats.format_of(source) or "text")
        except (AssertionError, ValueError) as fault:  # Python's HTML parser raises both.
            raise Refusal(f"The content cannot be parsed: {str(fault)[:200]}") from None
        if not parsed.chunks:
            raise Refusal("The content has no text to search.")
        given = metadata or {}
        if not front_matter.fits(given):
            raise Refusal(f"The metadata is over {front_matter.LARGEST:,} characters as JSON.")
        inherited = {name: value for name, value in parsed.metadata.items() if name not in given}
        document = formats.Document(parsed.chunks, front_matter.bounded(given | inherited))
        with self._lock:
            replaced = self._store.has(source, "added")
            if not replaced and self._store.has(source, "file"):
                raise Refusal(f"{source!r} is a file under the root. Edit it, or use another name.")
            self._store.put_added(source, storable(content), document)
        return {"source": source, "chunks": len(document.chunks), "replaced": replaced}

    def remove_document(self, source: str) -> dict[str, Any]:
        with self._lock:
            removed = self._store.remove(source, "added")
            if not removed and self._store.has(source, "file"):
                raise Refusal(f"{source!r} is a file under the root. It leaves when it is deleted.")
        return {"source": source, "removed": removed}

    def list_documents(
        self, limit: int = 50, cursor: str | None = None, skipped: bool = False
    ) -> dict[str, Any]:
        limit, after = int(limit), _position(cursor) if cursor else ("", "")
        with self._lock, self._store.snapshot():
            rows = self._store.documents(after, limit + 1, skipped)
            counts, (chunks, _) = self._store.counts(), self._store.totals()
        model = self._searcher.model
        if others := self._scanner.other_types:
            counts["other_type"] = others
        answer = {
            "documents": [_entry(*row) for row in rows[:limit]],
            "total": counts.pop(None, 0),
            "chunks": chunks,
            "unembedded": self._searcher.unembedded(),
            "skipped": counts,
            "model": model.name if model else None,
            "notices": self._notices(),
        }
        if len(rows) > limit:
            last = "{1}:{0}".format(*rows[limit - 1])
            answer["next_cursor"] = base64.urlsafe_b64encode(last.encode()).decode()
        return answer

    def _notices(self) -> list[str]:
        scanner, embedder = self._scanner, self._embedder
        notices = [*embedder.notices, *filter(None, [embedder.fault, scanner.fault])]
        if scanner.busy_since and (scanner.left or not _recent(scanner.busy_since)):
            notices.append("Files are still being read, so some may be missing or out of date.")
        if not self._searcher.model:
            why = "the model is still loading" if embedder.loading else "there is no model"
            notices.append(f"Ranked by BM25 alone: {why}.")
        return notices


def _recent(since: float | None) -> bool:
    return since is None or time.monotonic() < since + INDEXING_TIMEOUT


def _position(cursor: str) -> tuple[str, str]:
    try:
        origin, _, source = base64.urlsafe_b64decode(cursor).decode().partition(":")
    except ValueError:
        origin = source = ""
    if origin not in ("file", "added"):
        raise Refusal("The cursor is not one that list_documents gave.")
    return source, origin


def _entry(
    source: str, origin: str, metadata: str, skipped: str | None, detail: str | None, chunks: int
) -> dict[str, Any]:
    entry = {"source": source, "origin": origin, "chunks": chunks, "metadata": json.loads(metadata)}
    return {**entry, "skipped": skipped, "detail": detail} if skipped else entry
