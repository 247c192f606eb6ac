"""Measures the docs server through the official client: nDCG@10 on XQuAD, and the query time.

XQuAD is by Mikel Artetxe, Sebastian Ruder and Dani Yogatama, made from SQuAD 1.1, under
CC BY-SA 4.0: https://github.com/google-deepmind/xquad. FOLDER holds its xquad.en.json and
xquad.zh.json.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from mcp import Client, StdioServerParameters

from onceward.servers.docs.models import FALLBACK, Model, candidates
from onceward.servers.docs.store import Store

LANGUAGES = {"en": "English", "zh": "Chinese"}


def load(folder, language):
    """The paragraphs, and each question with the file of its own paragraph."""
    articles = json.loads((folder / f"xquad.{language}.json").read_bytes())["data"]
    paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
    questions = [(q["question"], f"{n}.txt") for n, p in enumerate(paragraphs) for q in p["qas"]]
    return [paragraph["context"] for paragraph in paragraphs], questions


@contextlib.contextmanager
def folder_of(paragraphs):
    with tempfile.TemporaryDirectory() as name:
        (root := Path(name, "root")).mkdir()
        for number, text in enumerate(paragraphs):
            (root / f"{number}.txt").write_text(text, encoding="utf-8")
        yield root


@contextlib.asynccontextmanager
async def served(root, model):
    """A client of a server that has read every file and, with a model, embedded every chunk."""
    args = ["-m", "onceward", "server", "docs", "--root", str(root), "--model", model]
    env = {**os.environ, "XDG_STATE_HOME": str(root.parent / "state")}
    async with Client(StdioServerParameters(command=sys.executable, args=args, env=env)) as client:
        while True:
            state = (await client.call_tool("list_documents", {"limit": 1})).structured_content
            notices = " ".join(state["notices"])
            if "could not be loaded" in notices or "failed" in notices:
                sys.exit(notices)
            if "still" not in notices and (model == "none" or not state["unembedded"]):
                break
            await asyncio.sleep(0.2)
        yield client, state["chunks"]


async def ask(client, questions, top_k):
    """Mean nDCG@10 by file, the usual ranking, and each query's wall and server CPU time in ms."""
    (server,) = psutil.Process().children()
    gains, rankings, walls, cpu = [], [], [], sum(server.cpu_times()[:2])
    for question, right in questions:
        start = time.perf_counter()
        result = await client.call_tool("query", {"query": question, "top_k": top_k})
        walls.append((time.perf_counter() - start) * 1000)
        answer = result.structured_content
        sources = list(dict.fromkeys(r["metadata"]["source"] for r in answer["results"]))[:10]
        gains.append(1 / math.log2(sources.index(right) + 2) if right in sources else 0)
        rankings.append(answer["ranking"])
    cpu = (sum(server.cpu_times()[:2]) - cpu) * 1000 / len(questions)
    return statistics.mean(gains), statistics.mode(rankings), walls, cpu


async def quality(data, model):
    print("| XQuAD | Model | Ranking | nDCG@10 |\n|---|---|---|---|")
    for language, name in LANGUAGES.items():
        paragraphs, questions = load(data, language)
        with folder_of(paragraphs) as root:
            for choice in ("none", model):
                async with served(root, choice) as (client, _):
                    ndcg, ranking, *_ = await ask(client, questions, 20)
                print(f"| {name} | {choice} | {ranking} | {ndcg:.4f} |", flush=True)


def pad(root, paragraphs, language, chunks):
    """Adds chunks as long as XQuAD's, made of its words (or runs of 3 characters) at random."""
    pattern, gap = (r"\S+", " ") if language == "en" else (r"\S{1,3}", "")
    pool = re.findall(pattern, " ".join(paragraphs).replace("#", ""))
    rng, length = random.Random(0), len(pool) // len(paragraphs)
    for first in range(0, chunks, 100):
        count = min(100, chunks - first)
        texts = [gap.join(rng.choices(pool, k=length)) for _ in range(count)]
        text = "".join(f"#\n\nx {text}\n\n" for text in texts)
        (root / f"padding-{first}.md").write_text(text, encoding="utf-8")


def invent_vectors(root, model):
    """Embedding them all takes too long, and the search reads every vector whatever it holds."""
    store, rng = Store(next(root.parent.glob("state/**/index.db"))), np.random.default_rng(0)
    for chunk in store.unembedded(model.identity, 0):
        vector = rng.standard_normal(model.size, np.float32)
        store.put_vector(chunk, model.identity, (vector / np.linalg.norm(vector)).tobytes())
    store.db.close()


async def speed(data, model, chunks):
    print(
        "\n| Queries | Chunks | Ranking | Median ms | p95 ms | Server CPU ms | Memory MB |", end=""
    )
    print(" Reading s (CPU) | Warm start s |\n" + "|---" * 9 + "|")
    loaded = Model(candidates(model)[0])
    for language, name in LANGUAGES.items():
        paragraphs, questions = load(data, language)
        with folder_of(paragraphs) as root:
            pad(root, paragraphs, language, chunks - len(paragraphs))
            start = time.perf_counter()
            async with served(root, "none"):
                spent = sum(psutil.Process().children()[0].cpu_times()[:2])
                reading = f"{time.perf_counter() - start:.0f} ({spent:.0f})"
            invent_vectors(root, loaded)
            start = time.perf_counter()
            async with served(root, model) as (client, total):
                warm = time.perf_counter() - start
                _, ranking, walls, cpu = await ask(client, questions[::4], 5)
                memory = psutil.Process().children()[0].memory_info().rss / 1e6
            median, p95 = statistics.median(walls), statistics.quantiles(walls, n=20)[-1]
            figures = f"{median:.1f} | {p95:.1f} | {cpu:.1f} | {memory:.0f} | {reading}"
            print(f"| {name} | {total:,} | {ranking} | {figures} | {warm:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--model", default=FALLBACK)
    parser.add_argument("--chunks", type=int, default=50_000)
    parser.add_argument("--only", choices=["quality", "speed"])
    options = parser.parse_args()
    if options.only != "speed":
        asyncio.run(quality(options.folder, options.model))
    if options.only != "quality":
        asyncio.run(speed(options.folder, options.model, options.chunks))


if __name__ == "__main__":
    main()
