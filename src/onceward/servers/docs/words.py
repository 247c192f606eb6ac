"""Ranks chunks by BM25. SQLite's FTS5 holds the words and weighs each within its chunk."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Container
from functools import lru_cache
from heapq import nlargest
from operator import add
from typing import Any

import apsw

# Chinese, Japanese and Korean.
UNSPACED = re.compile(
    "[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U000323af]+"
)
_TOKENIZER = ["remove_diacritics", "2", "categories", "L* N* M* Co"]  # As in schema.sql.
# These bound a query's work in a large index. Below the first, every match is scored.
_MOST_MATCHES = 5000
_MOST_PASSED_OVER = 40_000
_LEADERS = 200

_MATCHES = "SELECT rowid, bm25(words) FROM words WHERE words MATCH ?"
_AMONG = " AND +rowid IN (SELECT value FROM json_each(?))"
_COUNT = "SELECT count(*) FROM (SELECT 1 FROM words WHERE words MATCH ? LIMIT ?)"


def spaced(text: str) -> str:
    """Where a script marks no words, each character and each adjacent pair stands for one."""
    return UNSPACED.sub(
        lambda run: " ".join(["", *run[0], *map(add, run[0], run[0][1:]), ""]),
        unicodedata.normalize("NFKC", text),
    )


class Words:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        # Common words are slow to count and recur. The totals differ after any change.
        self._count: Callable[[str, int, tuple[int, int]], int] = lru_cache(10_000)(
            lambda term, most, totals: _rows(db, _COUNT, term, most)[0][0]
        )

    def search(
        self, query: str, totals: tuple[int, int], allowed: Container[int] | None
    ) -> dict[int, float]:
        """Scores from 0 to 1 by chunk. A usual chunk that has each word once gets about 0.76.

        The rarest words choose the chunks. Commoner ones only reorder the leaders, and the
        commonest, which would add little at the highest price, are left out.
        """
        db, total = self._db, totals[0]
        too_common = max(_MOST_MATCHES, total // 5) + 1
        counts = {term: self._count(term, too_common, totals) for term in _terms(db, query)}
        scores: defaultdict[int, float] = defaultdict(float)
        ideal, seen, among = 0.0, 0, None
        for term in sorted(counts, key=counts.__getitem__):
            count = counts[term]
            seen += count
            if scores and seen > _MOST_MATCHES:
                if count == too_common or seen > _MOST_PASSED_OVER:
                    break
                if not among and len(scores) >= _LEADERS:
                    among = json.dumps(nlargest(_LEADERS, scores, key=scores.__getitem__))
            if count == too_common:
                count = self._count(term, -1, totals)
            # FTS5 gives no weight to a word in half of the chunks: in a tiny index, every word.
            odds = (total - count + 0.5) / (count + 0.5)
            weight, built_in = math.log1p(odds), math.log(odds) if odds > 1 else 1e-6
            ideal += weight
            matches = (
                _rows(db, _MATCHES + _AMONG, term, among) if among else _rows(db, _MATCHES, term)
            )
            for chunk, score in matches:
                if allowed is None or chunk in allowed:
                    scores[chunk] -= score * weight / built_in
        return {chunk: math.tanh(score / ideal) for chunk, score in scores.items()}


def _terms(db: apsw.Connection, query: str) -> list[str]:
    """Each is letters and digits between quotes, so none can be search syntax."""
    tokenize = db.fts5_tokenizer("unicode61", _TOKENIZER)
    tokens: Any = tokenize(spaced(query).encode(), apsw.FTS5_TOKENIZE_QUERY, None)
    return [f'"{word}"' for _, _, word in tokens]


def _rows(db: apsw.Connection, sql: str, *values: str | int) -> list[Any]:
    return db.execute(sql, values).fetchall()
