"""One model's vectors, held in memory and kept level with the index."""

import json

import numpy as np
from numpy.typing import NDArray

from onceward.servers.docs.store import Store

Vector = NDArray[np.float32]


class Vectors:
    def __init__(self, model: str, size: int) -> None:
        self._model, self._last_row, self._removed = model, 0, 0
        self._chunks = np.empty(0, np.int64)
        self._matrix = np.empty((0, size), np.float32)  # With spare rows after those in use.

    def __len__(self) -> int:
        return len(self._chunks)

    def refresh(self, store: Store) -> None:
        """Call it in the transaction that goes on to read the chunks."""
        _, removed = store.totals()
        if removed != self._removed:
            alive = json.loads(store.rows("SELECT json_group_array(id) FROM chunks")[0][0])
            self._keep(np.isin(self._chunks, alive))
            self._removed = removed
        sql = "SELECT id, chunk, vector FROM vectors WHERE id > ? AND model = ? ORDER BY id LIMIT ?"
        while rows := store.rows(sql, self._last_row, self._model, 4096):
            ids, chunks, blobs = zip(*rows, strict=True)
            self._append(chunks, np.frombuffer(b"".join(blobs), "<f4").reshape(len(rows), -1))
            self._last_row = ids[-1]

    def search(
        self, query: Vector, nearest: int, also: list[int], allowed: list[int] | None
    ) -> dict[int, float]:
        """Cosines, cut to 0 to 1, of the nearest chunks and of those in `also`."""
        # `@` would wake a pool of threads that then spin, for no gain on one vector.
        cosines = np.einsum("ij,j->i", self._matrix[: len(self)], query)
        rows = np.arange(len(self))
        if allowed is not None:
            rows = rows[np.isin(self._chunks, allowed)]
        if len(rows) > nearest:
            rows = rows[np.argpartition(cosines[rows], -nearest)[-nearest:]]
        rows = np.concatenate([rows, np.flatnonzero(np.isin(self._chunks, also))])
        return dict(
            zip(self._chunks[rows].tolist(), cosines[rows].clip(0, 1).tolist(), strict=True)
        )

    def _append(self, chunks: tuple[int, ...], vectors: Vector) -> None:
        used, needed = len(self), len(self) + len(chunks)
        if needed > len(self._matrix):
            grown = np.empty((needed * 3 // 2, self._matrix.shape[1]), np.float32)
            grown[:used] = self._matrix[:used]
            self._matrix = grown
        self._matrix[used:needed] = vectors
        self._chunks = np.concatenate([self._chunks, chunks])

    def _keep(self, alive: NDArray[np.bool_]) -> None:
        """Fills the gaps with the last rows, so that an edit does not copy the whole matrix."""
        left = int(alive.sum())
        gaps, movers = np.flatnonzero(~alive[:left]), left + np.flatnonzero(alive[left:])
        self._matrix[gaps], self._chunks[gaps] = self._matrix[movers], self._chunks[movers]
        self._chunks = self._chunks[:left]
