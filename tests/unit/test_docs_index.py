"""What the docs server reads, skips, keeps and finds."""

import contextlib
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest
from documents import model_folder, pdf, sources, write
from waiting import until

from onceward.servers.docs import files, formats, words, workers
from onceward.servers.docs import pdf as pdf_reader
from onceward.servers.docs import shelf as shelves
from onceward.servers.docs.chunks import LONGEST, split
from onceward.servers.docs.models import Model
from onceward.servers.docs.store import Store
from onceward.servers.root import Root


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def start(root):
    """Starts one more server's shelf on the same index, and waits as a query would."""
    started = []

    def start(content=None, model=None):
        write(root, content or {})
        shelf = shelves.Shelf(Root(root), root.parent / "index.db", [str(model)] if model else [])
        started.append(shelf)
        shelf.start()
        until(lambda: not shelf.backlog(), 60)
        return shelf

    yield start
    for shelf in started:
        until(shelf.stop)


@pytest.fixture
def embedded(monkeypatch):
    """The texts that a model was given."""
    texts, embed = [], Model.embed_passage
    monkeypatch.setattr(Model, "embed_passage", lambda m, t: texts.append(t) or embed(m, t))
    return texts


def test_every_encoding_gives_the_same_text(start):
    french, chinese = "Le café est très réputé.\nÀ bientôt.", "数据库连接失败。\n请检查网络设置。"
    texts = {f"{code}.txt": (french, code) for code in ("utf-8-sig", "utf-16", "latin-1")}
    texts |= {f"{code}.md": (chinese, code) for code in ("gbk", "utf-16", "utf-8-sig")}
    shelf = start({n: text.replace("\n", "\r\n").encode(code) for n, (text, code) in texts.items()})
    for query, text in (("CAFE", french), ("连接", chinese)):
        assert [result["content"] for result in shelf.query(query)["results"]] == [text] * 3


def test_bad_files_are_skipped_and_counted_and_nothing_outside_is_read(start, root):
    outside = write(root.parent / "outside", {"secret.txt": "walrus"})
    (root / "link.txt").symlink_to(outside / "secret.txt")
    (root / "linked").symlink_to(outside)
    (root / "loop.md").symlink_to("loop.md")
    os.mkfifo(root / "pipe.txt")
    with (root / "huge.txt").open("wb") as huge:
        huge.truncate(files.LARGEST_TEXT + 1)
    content = {"binary.txt": bytes(range(256)), "cut.pdf": pdf("walrus")[:200], "empty.md": ""}
    content |= {".hidden/a.md": "walrus", "photo.png": "walrus", "z.md": "walrus"}
    shelf = start(content)
    assert sources(shelf.query("walrus")) == ["z.md"]
    listed = shelf.list_documents(skipped=True)
    assert {entry["source"]: entry["skipped"] for entry in listed["documents"]} == {
        "binary.txt": "binary",
        "cut.pdf": "broken",
        "empty.md": "no_text",
        "huge.txt": "too_large",
        "link.txt": "outside_root",
        "loop.md": "unreadable",
        "pipe.txt": "unreadable",
    }
    assert (listed["total"], sum(listed["skipped"].values())) == (1, 9)

    shelf.add_document("../outside/secret.txt", "other words")
    shelf.remove_document("../outside/secret.txt")
    assert (outside / "secret.txt").read_text() == "walrus"
    write(root, {"binary.txt": "mended"})
    until(lambda: sources(shelf.query("mended")) == ["binary.txt"])


def test_a_pdf_that_takes_too_long_is_skipped(root, monkeypatch):
    monkeypatch.setattr(pdf_reader, "SECONDS", 0)
    skipped = files.read(Root(write(root, {"a.pdf": pdf("slow")})), root / "a.pdf")
    assert skipped == files.Skipped("broken", "reading it took over 0 s")


def test_a_passing_failure_to_read_is_tried_again_at_the_next_start(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(files, "read", lambda *_: files.Skipped("unreadable", "Too many open files"))
        first = start({"a.txt": "owl"})
        until(first.stop)
    assert first.list_documents()["skipped"] == {"unreadable": 1}
    assert sources(start().query("owl")) == ["a.txt"]


def test_query_text_is_never_search_syntax(start):
    shelf = start({"a.txt": "walrus", "b.txt": "not near", "c.txt": "walrusberry"})
    assert sorted(sources(shelf.query("walrus NOT"))) == ["a.txt", "b.txt"]
    for query in ["walrus*", '"walrus', "text:walrus", "-walrus", "^walrus AND (", "walrus\0'; --"]:
        assert sources(shelf.query(query)) == ["a.txt"]
    rng = random.Random(0)
    for _ in range(200):
        noise = "".join(rng.choices("\"'*():^{}+-,.\\ \0\u0301\ud800\uff02😀中", k=6))
        assert sources(shelf.query(f"{noise} walrus {noise}")) == ["a.txt"]


@pytest.mark.parametrize("budget", [5000, 2], ids=["every match", "rare words first"])
def test_more_and_rarer_words_rank_higher(start, monkeypatch, budget):
    monkeypatch.setattr(words, "_MOST_MATCHES", budget)
    monkeypatch.setattr(words, "_LEADERS", 2)
    content = {f"{n}.txt": "the usual" if n < 3 else "the rest" for n in range(30)}
    shelf = start({**content, "a.txt": "rare thing", "b.txt": "rare usual"})
    assert sources(shelf.query("the usual rare"))[:2] == ["b.txt", "a.txt"]
    assert len(sources(shelf.query("thing usual"))) == 5
    assert len(sources(shelf.query("the", top_k=100))) == 30
    assert sources(shelf.query("the usual rare", filters={"source": "9.txt"})) == ["9.txt"]


def test_filters_apply_before_the_best_are_chosen(start):
    first = "---\ntags: [x, y]\nyear: 2024\nby: {team: ops}\non: 2024-05-06\n---\n# A\n## B\nowl"
    second = '+++\ntags = "y"\ndraft = true\nday = 2024-05-06\n+++\nowl'
    shelf = start({"a/1.md": first, "ab/2.md": second, "3.pdf": pdf("hen", "owl")})
    shelf.add_document("noise.md", "# owl\nowl owl\n" * 150)
    for filters, expected in [
        ({"tags": "y"}, ["a/1.md", "ab/2.md"]),
        ({"tags": ["x", "z"]}, ["a/1.md"]),
        ({"tags": "y", "year": 2024.0}, ["a/1.md"]),
        ({"by.team": "ops", "on": "2024-05-06"}, ["a/1.md"]),
        ({"draft": True, "day": "2024-05-06"}, ["ab/2.md"]),
        ({"source": "a/"}, ["a/1.md"]),
        ({"heading": "A"}, ["a/1.md"]),
        ({"page": 2}, ["3.pdf"]),
        ({"draft": 1}, []),
        ({"source": "a"}, []),
        ({"' OR 1 --": "%"}, []),
    ]:
        assert sorted(sources(shelf.query("owl", filters=filters))) == expected, filters


def test_added_documents_are_shared_replaced_and_paged(start):
    first = start({"b.txt": "file"})
    for source in "cad":
        assert not first.add_document(source, "old")["replaced"]
    second = start()
    assert second.add_document("a", "new", metadata={"n": 1})["replaced"]
    assert first.query("new")["results"][0]["metadata"] == {"source": "a", "n": 1}
    assert len(sources(second.query("old"))) == 2
    assert [first.remove_document("c")["removed"] for _ in range(2)] == [True, False]
    assert sources(second.query("old")) == ["d"]
    assert second.query("old file") == first.query("old file")
    page = second.list_documents(limit=2)
    last = second.list_documents(limit=2, cursor=page["next_cursor"])
    assert [e["source"] for e in page["documents"] + last["documents"]] == ["a", "b.txt", "d"]
    assert "next_cursor" not in last


def test_changes_are_followed_where_the_system_cannot_watch(start, root, monkeypatch):
    def refuse(*_, **__):
        raise OSError("the limit of watches is reached")

    monkeypatch.setattr(workers, "watch", refuse)
    monkeypatch.setattr(workers, "_RETRY_SECONDS", 0.05)
    shelf = start()
    write(root, {"a.txt": "owl"})
    until(lambda: sources(shelf.query("owl")))


@pytest.mark.skipif(sys.platform != "linux", reason="names must be UTF-8 here")
def test_a_folder_whose_name_is_not_utf8_is_followed(start, root, monkeypatch):
    monkeypatch.setattr(workers, "_RETRY_SECONDS", 0.05)
    shelf = start({"\udcff/a.txt": "owl"})
    write(root, {"\udcff/a.txt": "lark"})
    until(lambda: sources(shelf.query("lark")) == ["\\udcff/a.txt"])


@pytest.mark.skipif(sys.platform != "linux", reason="only here does each folder cost a watch")
def test_nothing_outside_the_root_or_passed_over_is_watched(start, root):
    def watched():
        lines = ""
        for path in Path("/proc/self/fdinfo").iterdir():
            with contextlib.suppress(OSError):
                lines += path.read_text()
        folders = [root / "sub", root / "node_modules", root / "link"]
        return [each.name for each in folders if f" ino:{each.stat().st_ino:x} " in lines]

    (root / "link").symlink_to(write(root.parent / "outside", {"a.txt": "a"}))
    shelf = start({"sub/b.txt": "b", "node_modules/c.txt": "c"})
    until(lambda: watched() == ["sub"])
    for word in ("owl", "lark"):  # A folder that is made again needs a new watch.
        shutil.rmtree(root / "sub")
        write(root, {"sub/b.txt": word})
        until(lambda word=word: sources(shelf.query(word)))
        until(lambda: watched() == ["sub"])


def test_an_index_that_cannot_be_used_is_named_and_left_alone(tmp_path):
    Store(tmp_path / "newer.db").db.pragma("user_version", 2)
    write(tmp_path, {"damaged.db": "x" * 5000})
    for name, cause in (("newer.db", "has format 2"), ("damaged.db", "cannot be opened")):
        with pytest.raises(ValueError, match=f"{name} {cause}"):
            Store(tmp_path / name)
    assert (tmp_path / "damaged.db").read_text() == "x" * 5000


def test_only_what_changed_is_embedded_again_unless_the_model_changed(
    start, root, embedded, pytestconfig
):
    model = shutil.copytree(model_folder(pytestconfig), root.parent / "model")
    content = {"a.md": "# A\nKittens nap.\n# B\nBread rises.\n# C\nTrains run.", "b.txt": "请检查"}
    until(start(content, model).stop)
    shelf = start(model=model)
    assert len(embedded) == 4 and shelf.query("请检查")["ranking"] == "bm25"
    write(root, {"a.md": "# B\nBread rises.\n# C\nTrains run.\n# D\nRain falls."})
    until(lambda: len(embedded) > 4 and not shelf.backlog())
    for query, heading in (("bakery", "B"), ("railway", "C"), ("weather", "D")):
        assert shelf.query(query)["results"][0]["metadata"]["heading"] == heading
    assert embedded[4:] == ["D\nRain falls."]

    # The same folder now holds a model whose vocabulary has Chinese.
    tokenizer = json.loads((model / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    for n, character in enumerate(set("数据库连接失败请检查网络设置") - vocabulary.keys()):
        vocabulary[character] = vocabulary.pop(f"[unused{n}]")
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    answer = start(model=model).query("请检查", top_k=1)
    assert (len(embedded), answer["ranking"], sources(answer)) == (9, "hybrid", ["b.txt"])


def test_a_large_folder_is_ranked_by_bm25_while_it_is_embedded(start, monkeypatch, pytestconfig):
    gate, embed = threading.Event(), Model.embed_passage
    monkeypatch.setattr(Model, "embed_passage", lambda m, t: gate.wait(60) and embed(m, t))
    monkeypatch.setattr(shelves, "SMALL", 1)
    shelf = start({"a.txt": "kitten", "b.txt": "bread"}, model_folder(pytestconfig))
    notice = "Ranked by BM25 alone: 2 chunks are still to be embedded."
    until(lambda: shelf.query("kitten")["notices"] == [notice], 60)
    assert (sources(shelf.query("kitten")), sources(shelf.query("cat"))) == (["a.txt"], [])
    gate.set()
    until(lambda: sources(shelf.query("cat", top_k=1)) == ["a.txt"])


def test_chunks_are_bounded_and_lose_nothing():
    rng = random.Random(0)
    for _ in range(100):
        parts = rng.choices(["word ", "End. ", "\n", "\n\n", "句子。", "x" * 700], k=60)
        pieces = list(split("".join(parts)))
        assert all(0 < len(piece) <= LONGEST for piece in pieces)
        assert "".join("".join(pieces).split()) == "".join("".join(parts).split())


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        ("markdown", "A\n=\n```\n# b\n```\n# C", [("A", "```\n# b\n```"), ("C", "C")]),
        ("markdown", "---\na: [\n---\n\nb", [(None, "---"), ("a: [", "b")]),
        (
            "html",
            "<nav>x</nav><script>y</script><h2>A <b>b</b></h2>c &amp;\n d",
            [("A b", "c & d")],
        ),
        ("html", "AT&T", [(None, "AT&T")]),
        pytest.param("html", "a" + "<!--" * 200_000, [(None, "a")], id="unfinished"),
        ("text", "\x1b[32mgreen\x1b[0m", [(None, "green")]),
        ("html", "<tr><td>a<td>b<tr><td>c<pre>d\n  e", [(None, "a\tb\nc\n\nd\n  e")]),
    ],
)
def test_sections_follow_the_markup(form, text, expected):
    assert [(c.heading, c.text) for c in formats.parse(text, form).chunks] == expected


def test_markdown_that_takes_too_long_is_still_searched(monkeypatch):
    monkeypatch.setattr(formats, "_MARKDOWN_SECONDS", 0.01)
    chunks = formats.parse("# Title\n" + "> # a\nb\n" * 10_000, "markdown").chunks
    assert chunks[0].text.startswith("# Title") and {chunk.heading for chunk in chunks} == {None}


def test_a_title_is_whole():
    assert formats.parse("<title>a < b</title>", "html").metadata == {"title": "a < b"}


def test_front_matter_cannot_grow_or_pass_for_the_place():
    text = f"---\nsource: x\nlong: {'x' * 3000}\nn: !!float .nan\nkept: [1, no, 1.10]\n---\nbody"
    assert formats.parse(text, "markdown").metadata == {"n": "nan", "kept": [1, "no", "1.10"]}
    laughs = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
    assert formats.parse(f"---\na0: &a0 x\n{laughs}---\nbody", "markdown").metadata == {}
    assert formats.parse("---\na: !!bool x\n---\nbody", "markdown").metadata == {}
