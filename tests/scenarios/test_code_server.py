"""The code server, through the official client."""

import asyncio
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from coding import SHOP, coder, places, write
from rig import Rig, alive
from waiting import until

pytest.importorskip("tree_sitter", reason="the extra `code` is missing")

SPEAKER = Path(__file__).parents[1] / "support" / "servers" / "language_server.py"
GREETING = "# 这是一个中文的注释，用来测试编码\ndef greet(): return '你好，世界'\n"  # noqa: RUF001
FRENCH = "# Où est le café?\ndef greet(): return 'déjà'\n"
ENCODED = {
    "gbk": (GREETING, "gbk"),
    "utf16": (GREETING, "utf-16"),
    "latin1": (FRENCH, "latin-1"),
    "windows": (FRENCH.replace("\n", "\r\n"), "utf-8-sig"),
}


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """One server for most tests. Each writes under a folder and with names of its own."""
    home = tmp_path_factory.mktemp("code")
    root = write(home / "a root #é", SHOP)
    write(root, {f"{name}.py": text.encode(codec) for name, (text, codec) in ENCODED.items()})
    write(root, {"binary.py": bytes(range(256)), "huge.js": "1;\n" * 800_000})
    write(root, {"rubble.py": "(" * 50_000, "broken.py": "def survivor(): pass\ndef (]:\n"})
    write(home, {"outside/secret.py": "def secret(): pass\n"})
    (root / "leak.py").symlink_to(home / "outside/secret.py")
    (root / "leaks").symlink_to(home / "outside")
    os.mkfifo(root / "pipe.py")
    command = shlex.join([sys.executable, str(SPEAKER), str(home)])
    with coder(Rig(home), root, "--language-server", f"go={command}") as code:
        yield code


def exact_places(answer):
    return {f"{it['path']}:{it['line']}" for it in answer["results"] if not it["likely"]}


def defined(code, name):
    return places(code.ask("find_definition", name=name))


def test_only_the_rename_claims_to_write_and_every_tool_has_an_output_schema(code):
    tools = code.portal.call(code.client.list_tools).tools
    assert [tool.name for tool in tools if not tool.annotations.read_only_hint] == ["rename_symbol"]
    assert len(tools) == 7 and all("exact" in tool.output_schema["required"] for tool in tools)


def test_a_name_may_be_plain_or_qualified(code):
    assert defined(code, "total") == ["shop/bill.py:2", "shop/cart.py:14"]
    for name in ("Cart.total", "Cart::total", "shop.cart.Cart.total", "shop.Cart.total()"):
        assert defined(code, name) == ["shop/cart.py:14"]
    missed = code.ask("find_definition", name="Till.total")
    assert (missed["total"], missed["notes"]) == (0, ["The plain name total has 2 definitions."])


def test_a_position_finds_the_one_definition_that_it_means(code):
    exact = code.ask("find_definition", path="main.py", line=7, column=17)
    assert (places(exact), exact["exact"]) == (["shop/bill.py:2"], True)
    by_name = code.ask("find_definition", path="main.py", line=7, name="total", by_name=True)
    assert (by_name["total"], by_name["exact"]) == (2, False)
    local = code.ask("find_definition", path="shop/cart.py", line=16, name="subtotal")
    assert places(local) == ["shop/cart.py:15"]
    builtin = code.ask("find_definition", path="main.py", line=6, name="print")
    assert (builtin["results"], builtin["notes"]) == ([], ["It is defined outside the root."])


def test_a_module_is_not_taken_for_what_its_first_line_defines(code):
    write(code.root, {"importer.py": "import shop.cart as basket\nbasket\n"})
    (found,) = code.ask("find_definition", path="importer.py", line=2)["results"]
    assert (found["path"], found["kind"], found["end_line"]) == ("shop/cart.py", "module", 16)


def test_a_position_is_found_in_any_script_and_on_a_crowded_line(code):
    write(code.root, {"hindi.js": "function नमस्ते() {}\nनमस्ते()\n" + "नमस्ते();" * 20_000})
    for line in (2, 3):
        assert places(code.ask("find_definition", path="hindi.js", line=line)) == ["hindi.js:1"]


def test_an_answer_that_may_lack_something_says_so(code):
    assert code.ask("outline", path="main.py")["exact"]
    broken = code.ask("outline", path="broken.py")
    assert not broken["exact"] and "could not be parsed" in broken["notes"][0]
    assert "do not spell its name" in code.ask("callers", name="Cart.__init__")["notes"][0]


def test_exact_references_leave_out_namesakes_and_none_match_comments_or_strings(code):
    exact = code.ask("find_references", name="Cart.total")
    assert exact["exact"] and places(exact) == ["main.py:6", "main.py:10", "shop/cart.py:14"]
    assert [each["role"] for each in exact["results"]] == ["call", "use", "definition"]
    by_name = code.result("find_references", name="Cart.total", by_name=True)
    assert by_name.content[0].text.splitlines()[:-1] == [
        "4 found, by name.",
        "main.py",
        ' 6: print("total", cart.total())',
        " 7: return bill.total()",
        " 10: method = Cart.total",
        "shop/cart.py",
        " 14: def total(self):",
    ]


def test_callers_are_named_even_through_an_alias(code):
    user = "from ringer import ring as r\nclass A:\n    def b(self):\n        x = r()\nkept = r\n"
    write(code.root, {"ringer.py": "def ring(): pass\nring()\n", "ringer_user.py": user})
    until(lambda: defined(code, "kept") and defined(code, "ring"))
    calls = code.ask("callers", name="ring")
    assert places(calls) == ["ringer.py:2", "ringer_user.py:4"]
    assert [call["caller"] for call in calls["results"]] == [None, "A.b"]


def test_outline_search_and_read(code):
    outline = code.ask("outline", path="shop/bill.py")["results"]
    assert [(each["name"], each["end_line"]) for each in outline] == [
        ("Bill", 3),
        ("Bill.total", 3),
    ]
    assert places(code.ask("search_symbols", query="CART tot")) == ["shop/cart.py:14"]
    assert code.ask("search_symbols", query="cart")["results"][0]["name"] == "Cart"
    assert code.ask("search_symbols", query="l", kind="class", path="shop")["total"] == 1
    (passage,) = code.ask("read_symbol", name="empty")["results"]
    assert passage["source"] == "    @staticmethod\n    def empty():\n        return Cart()"


def test_pages_add_up_to_the_whole_and_long_lines_are_cut(code):
    body = "def paged():\n" + "    paged()\n" * 24 + f"    ['{'x' * 9000}', paged]"
    write(code.root, {"paged.py": body})
    whole = code.ask("find_references", path="paged.py", line=1)
    assert whole["total"] == 26 and whole["results"][-1]["source"] == f"…{'x' * 97}', paged]"
    pages = [code.ask("find_references", name="paged", offset=at, limit=10) for at in (0, 10, 20)]
    assert [page["next_offset"] for page in pages] == [10, 20, None]
    assert [each for page in pages for each in page["results"]] == whole["results"]
    (passage,) = code.ask("read_symbol", name="paged", offset=24)["results"]
    assert (passage["start_line"], passage["end_line"]) == (25, 26)
    assert len(passage["source"]) < 2100


def test_new_changed_moved_and_deleted_files_are_followed(code):
    write(code.root, {"live/deep/a.rs": "fn first() {}"})
    until(lambda: defined(code, "first") == ["live/deep/a.rs:1"])
    write(code.root, {"live/deep/a.rs": "\nfn second() {}"})
    assert defined(code, "first") == []  # At once: no answer quotes a file that has changed.
    (code.root / "live").rename(code.root / "moved")
    until(lambda: defined(code, "second") == ["moved/deep/a.rs:2"])
    shutil.rmtree(code.root / "moved")
    write(code.root, {"moved/deep/b.rs": "fn third() {}"})
    until(lambda: defined(code, "third"))
    write(code.root, {"moved/deep/c.rs": "fn fourth() {}"})
    until(lambda: defined(code, "fourth"))
    assert defined(code, "second") == []


def test_the_language_server_hears_of_edits(code):
    write(code.root, {"heard.py": "def heard(): pass\n", "hearer.py": "import heard\n"})
    code.ask("outline", path="hearer.py")
    assert code.ask("callers", path="heard.py", line=1)["total"] == 0
    write(code.root, {"hearer.py": "import heard\nheard.heard()\n"})
    until(lambda: places(code.ask("callers", path="heard.py", line=1)) == ["hearer.py:2"])


def test_gitignore_is_honoured_at_each_level_and_followed(code):
    names = ["a.c", "gen_b.c", "sub/gen_c.c", "sub/a.c", "out/d.c", "node_modules/e.c"]
    rules = {".gitignore": "\ufeffgen_*\r\n!\r\n/out/\r\n", "sub/.gitignore": "!gen_c.c\n/a.c\n"}
    write(code.root / "git", rules | dict.fromkeys(names, "int seen;"))
    until(lambda: defined(code, "seen") == ["git/a.c:1", "git/sub/gen_c.c:1"])
    assert "it is ignored" in code.refusal("outline", path="git/gen_b.c")
    write(code.root, {"git/.gitignore": "sub\n"})
    until(lambda: defined(code, "seen") == ["git/a.c:1", "git/gen_b.c:1", "git/out/d.c:1"])


def test_exact_references_take_in_a_new_folder_but_not_its_ignored_files(code):
    assert code.ask("find_references", name="Cart")["exact"]
    user = "from made.maker import made\n"
    write(code.root / "made", {".gitignore": "out.py", "out.py": user, "user.py": user})
    write(code.root / "made", {"maker.py": "def made(): pass\n"})
    expected, asked = {"made/maker.py:1", "made/user.py:1"}, {"path": "made/maker.py", "line": 1}
    until(lambda: exact_places(code.ask("find_references", **asked)) == expected)


def test_bad_files_are_counted_and_stop_nothing(code):
    answer = code.ask("find_definition", name="survivor")
    assert places(answer) == ["broken.py:1"]
    causes = ["binary", "broken", "link", "too large", "unreadable"]
    assert answer["skipped"] == dict.fromkeys(causes, 1)
    assert "binary" in code.refusal("outline", path="binary.py")


@pytest.mark.parametrize("name", ENCODED)
def test_other_encodings_are_read_correctly(code, name):
    (passage,) = code.ask("read_symbol", name=f"{name}.greet")["results"]
    assert passage["source"] == ENCODED[name][0].splitlines()[1]


@pytest.mark.parametrize("path", ["../outside/secret.py", "leak.py", "leaks/secret.py"])
def test_nothing_outside_the_root_is_read(code, path):
    assert "outside the root" in code.refusal("outline", path=path)
    assert "outside the root" in code.refusal("read_symbol", path=path, line=1)
    assert "outside the root" in code.refusal("search_symbols", query="secret", path=path)
    assert defined(code, "secret") == []


@pytest.mark.parametrize("query", ["%", "t_tal", "to*", "' OR 1=1 --", '"', "[a-z]+", "to\0tal"])
def test_a_query_is_never_syntax(code, query):
    assert code.ask("search_symbols", query=query)["total"] == 0
    assert code.ask("find_references", name=query)["total"] == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "Give a `name`"),
        ({"name": "."}, "not a name"),
        ({"symbol": "total"}, "symbol: Extra inputs"),
        ({"name": "total", "limit": 0}, "limit:"),
        ({"path": "main.py", "line": 99}, "only 10 lines"),
        ({"path": "main.py", "line": 6}, "several names"),
        ({"path": "main.py", "line": 6, "column": 13}, "Comments and strings"),
        ({"path": "gone.py", "line": 1}, "No such file"),
    ],
)
def test_a_bad_request_is_told_its_cause(code, arguments, cause):
    assert cause in code.refusal("find_references", **arguments)


def misbehave(code, mode):
    write(code.root.parent, {"mode": mode, "received": ""})
    write(code.root, {"a.go": "package a\nfunc Run() {}\nfunc B() { Run() }\n"})
    return {"path": "a.go", "line": 2}


@pytest.mark.parametrize(("mode", "note"), [("die", "stopped"), ("nonsense", "wrong shape")])
def test_a_failing_language_server_gives_an_answer_by_name_and_is_asked_again(code, mode, note):
    answer = code.ask("find_references", **misbehave(code, mode))
    assert (answer["exact"], answer["total"]) == (False, 2) and note in answer["notes"][0]
    assert "must be exact" in code.refusal("rename_symbol", name="Run", new_name="Go")
    assert code.ask("find_references", **misbehave(code, "answer"))["exact"]


def test_what_a_language_server_says_while_it_indexes_is_not_taken(code):
    answer = code.ask("find_references", **misbehave(code, "indexing"))
    assert (answer["exact"], answer["total"]) == (True, 2)


def test_a_slow_call_shows_progress_and_its_cancel_reaches_the_language_server(code):
    steps, received = [], code.root.parent / "received"

    async def on_progress(step, total, message):
        steps.append(step)

    call = code.start("find_references", misbehave(code, "hang"), progress_callback=on_progress)
    until(lambda: len(steps) > 1 and "references" in received.read_text())
    assert steps[0] < steps[1] and defined(code, "Run") == ["a.go:2"]
    call.cancel()
    until(lambda: "$/cancelRequest" in received.read_text())
    assert code.ask("find_references", **misbehave(code, "answer"))["exact"]


def test_a_restart_catches_up_and_a_damaged_index_is_made_again(rig):
    root = write(rig.home / "root", {**SHOP, "a.go": "package a\nfunc Run() {}"})
    command = shlex.join([sys.executable, str(SPEAKER), str(write(rig.home, {"mode": "answer"}))])
    with coder(rig, root, "--language-server", f"go={command}") as code:
        assert code.ask("find_references", name="Run")["exact"]
    until(lambda: not alive((rig.home / "received").read_text().split()[0]))
    write(root, {"shop/bill.py": "def later(): pass"})
    (root / "a.go").unlink()
    with coder(rig, root, "--no-language-server", mode="legacy") as code:
        assert [len(defined(code, name)) for name in ("later", "Bill", "Run")] == [1, 0, 0]
        assert not code.ask("find_references", name="Cart")["exact"]
    for path in rig.home.rglob("index-*.db*"):
        path.write_bytes(b"damaged" * 1000)
    with coder(rig, root) as code:
        assert defined(code, "later") == ["shop/bill.py:1"]


def test_a_bad_language_server_setting_is_a_usage_error(rig):
    from onceward.servers.code.exact import commands

    for setting, cause in [("go", "LANGUAGE=COMMAND"), ("cobol=sh", "none of python")]:
        with pytest.raises(ValueError, match=cause):
            commands([setting])
    run = rig.cli("server", "code", "--root", ".", "--language-server", "go=no-such")
    assert run.returncode == 2 and "not found" in run.stderr and "Traceback" not in run.stderr


def test_references_that_may_be_incomplete_are_not_exact_and_list_the_likely_ones(tmp_path):
    package = Path(asyncio.__file__).parent
    root = shutil.copytree(package, tmp_path / "copy", ignore=shutil.ignore_patterns("*.pyc"))
    call = re.compile(r"tasks\.wait_for\(")
    real = {
        f"{file.name}:{number}"
        for file in root.glob("*.py")
        for number, line in enumerate(file.read_text().splitlines(), 1)
        if call.search(line)
    }
    write(root, {"vague.py": "def use(tasks):\n    return tasks.wait_for(1, 2)\n"})
    with coder(Rig(tmp_path), root) as code:
        found = code.ask("find_references", name="wait_for", path="tasks.py")
    assert not found["exact"] and real <= set(places(found))
    assert [it["likely"] for it in found["results"] if it["path"] == "vague.py"] == [True]
