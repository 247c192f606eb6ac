"""Answers a query from one snapshot of the index, by words and by meaning together."""

import threading
from heapq import nlargest
from typing import Any

from onceward.servers.docs import words
from onceward.servers.docs.models import Model
from onceward.servers.docs.store import Store
from onceward.servers.docs.vectors import Vectors

_CANDIDATES = 100  # From each side. No fewer than the largest `top_k`.


class Searcher:
    def __init__(self, store: Store) -> None:
        self._store, self._lock = store, threading.Lock()
        self._words = words.Words(store.db)
        self._embeddings: tuple[Model, Vectors] | None = None

    @property
    def model(self) -> Model | None:
        return self._embeddings[0] if self._embeddings else None

    def use(self, model: Model) -> None:
        vectors = Vectors(model.identity, model.size)
        with self._lock, self._store.snapshot():
            vectors.refresh(self._store)
            self._embeddings = model, vectors

    def unembedded(self) -> int:
        with self._lock, self._store.snapshot():
            return self._unembedded()

    def search(
        self, query: str, top_k: int, filters: dict[str, Any], debug: bool
    ) -> dict[str, Any]:
        with self._lock, self._store.snapshot():
            allowed = self._store.matching(filters) if filters else None
            among = None if allowed is None else set(allowed)
            scores = self._words.search(query, self._store.totals(), among)
            answer: dict[str, Any] = {"results": [], "ranking": "bm25", "notices": []}
            vector = None
            if self._embeddings:
                model, vectors = self._embeddings
                obstacle = self._obstacle(model, query)
                vector = model.embed_query(query) if debug or not obstacle else None
                if obstacle:
                    answer["notices"].append(f"Ranked by BM25 alone: {obstacle}.")
                elif vector is not None:
                    cosines = vectors.search(vector, _CANDIDATES, _best(scores), allowed)
                    scores = {id_: (scores.get(id_, 0) + cos) / 2 for id_, cos in cosines.items()}
                    answer["ranking"] = "hybrid"
            for chunk in _best(scores)[:top_k]:
                content, metadata = self._store.passage(chunk)
                score = round(scores[chunk], 4)
                answer["results"].append({"content": content, "metadata": metadata, "score": score})
        if debug:
            answer["query_vector"] = (
                [] if vector is None else [round(x, 6) for x in vector.tolist()]
            )
        return answer

    def _obstacle(self, model: Model, query: str) -> str | None:
        """Why embeddings would make this ranking worse."""
        if missing := self._unembedded():
            return f"{missing:,} chunks are still to be embedded"
        if not model.reads_chinese and words.UNSPACED.search(query):
            return f"{model.name} does not read Chinese, Japanese or Korean"
        return None

    def _unembedded(self) -> int:
        total, _ = self._store.totals()
        if not self._embeddings:
            return total
        _, vectors = self._embeddings
        vectors.refresh(self._store)
        return total - len(vectors)


def _best(scores: dict[int, float]) -> list[int]:
    return nlargest(_CANDIDATES, scores, key=scores.__getitem__)
