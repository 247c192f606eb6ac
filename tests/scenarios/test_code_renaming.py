"""Renames, through the official client and the gateway, with `ty` as the language server."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from coding import SHOP, coder, places, write
from rig import Rig

pytest.importorskip("tree_sitter", reason="the extra `code` is missing")

from onceward.servers.code.renaming import Rewrite, write_all
from onceward.servers.code.sources import Source
from onceward.servers.code.symbols import Refused
from onceward.servers.root import Root


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("renaming"))
    root = write(rig.home / "root", {**SHOP, "a.js": "function script() {}"})
    rig.config.write_text(
        f'[servers.code]\nbuiltin = "code"\nroot = {json.dumps(str(root))}\nprefix = ""\n'
    )
    with coder(rig, root, command=["serve"]) as code:
        code.rig = rig
        yield code


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_rename_shows_its_diff_and_applies_it_on_request(code):
    asked, before = {"name": "Cart.total", "new_name": "amount"}, contents(code.root)
    (code.root / "main.py").chmod(0o751)
    shown = code.ask("rename_symbol", **asked)
    assert (shown["applied"], shown["files"], shown["edits"]) == (False, 2, 3)
    check = ["git", "apply", "--check", "-"]
    subprocess.run(check, input=shown["diff"].encode(), cwd=code.root, check=True)
    assert "-method = Cart.total\n+method = Cart.amount\n" in shown["diff"]
    assert [note.rpartition(" ")[2] for note in shown["notes"]] == ["shop/bill.py:2.", "main.py:6."]
    assert "main.py:7" in shown["notes"][0]
    assert contents(code.root) == before

    assert code.ask("rename_symbol", **asked, confirm=shown["confirm"])["applied"]
    script = "import main; assert main.checkout(main.Cart(), main.Bill()) == 0; main.Cart.amount"
    subprocess.run([sys.executable, "-Bc", script], cwd=code.root, check=True)
    assert contents(code.root).keys() == before.keys()
    assert (code.root / "main.py").stat().st_mode & 0o777 == 0o751
    found = code.ask("find_references", name="amount")
    assert found["exact"] and places(found) == ["main.py:6", "main.py:10", "shop/cart.py:14"]
    assert code.rig.operations("succeeded", "rename_symbol")


@pytest.mark.parametrize(
    "change",
    [{"one.py": "def stale(): pass\n# Edited.\n"}, {"two.py": "from one import stale\n"}],
    ids=["edited", "new-user"],
)
def test_a_diff_is_not_applied_once_a_file_has_changed(code, change):
    write(code.root, {"one.py": "def stale(): pass\n", "two.py": ""})
    asked = {"name": "stale", "new_name": "fresh"}
    shown = code.ask("rename_symbol", **asked)
    before = contents(write(code.root, change))
    assert "has changed" in code.refusal("rename_symbol", **asked, confirm=shown["confirm"])
    assert contents(code.root) == before
    assert code.ask("rename_symbol", **asked)["confirm"] != shown["confirm"]


def test_a_local_is_renamed_by_position_with_a_warning_if_it_would_hide_a_name(code):
    shown = code.ask("rename_symbol", path="shop/cart.py", line=15, column=9, new_name="RATE")
    assert shown["edits"] == 2
    assert shown["notes"] == ["The new name is already in use: shop/cart.py:1, shop/cart.py:16."]


def test_a_rename_by_name_takes_in_each_branch_and_the_stub(code):
    def files(name):
        branch = f"    def {name}(): pass\n"
        return {
            "split.py": f"import sys\nif sys.platform == 'win32':\n{branch}else:\n{branch}",
            "split.pyi": f"def {name}(): ...\n",
            "split_user.py": f"from split import {name} as alias\nalias()\n",
        }

    write(code.root, files("forked"))
    one = code.ask("rename_symbol", path="split.py", line=3, new_name="joined")
    assert "split.py:5, split.pyi:1" in one["notes"][0]
    asked = {"name": "forked", "new_name": "joined"}
    code.ask("rename_symbol", **asked, confirm=code.ask("rename_symbol", **asked)["confirm"])
    assert {name: (code.root / name).read_text() for name in files("")} == files("joined")
    assert code.ask("rename_symbol", path="split_user.py", line=2, new_name="a")["edits"] == 2


def test_a_diff_shows_only_the_lines_around_a_change(code):
    write(code.root, {"many.py": "def many(): pass\n" + "0\n0\n0\nmany()\n" * 200})
    shown = code.ask("rename_symbol", name="many", new_name="lots", offset=6, limit=5)
    assert shown["diff"] == "@@ -4,3 +4,3 @@\n 0\n-many()\n+lots()\n 0\n"


def test_a_rename_keeps_encodings_marks_and_line_ends(code):
    def files(name):
        user = f"from home import {name}\n\f\nx = 'déjà 😀', {name}\n"
        return {
            "home.py": f"def {name}(): pass".encode("utf-8-sig"),
            "wide.py": user.encode("utf-16"),
            "crlf.py": user.replace("\n", "\r\n").encode(),
            "latin.py": user.replace("😀", "").encode("latin-1"),
        }

    write(code.root, files("old"))
    assert "cannot be written in latin.py" in code.refusal(
        "rename_symbol", name="old", new_name="名字"
    )
    shown = code.ask("rename_symbol", name="old", new_name="newer")
    code.ask("rename_symbol", name="old", new_name="newer", confirm=shown["confirm"])
    assert files("newer").items() <= contents(code.root).items()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "script"}, "must be exact"),
        ({"name": "nowhere"}, "No such definition"),
        ({"name": "twin"}, "2 symbols have this name"),
        ({"name": "print", "path": "main.py", "line": 6}, "outside the root"),
        ({"path": "imports.py", "line": 1}, "is a module"),
        ({"path": "imports.py", "line": 3}, "cannot be found"),
        ({"name": "Bill", "new_name": "class"}, "not a valid name"),
        ({"name": "Bill", "new_name": "a b"}, "not a valid name"),
        ({"name": "Cart", "new_name": "RATE"}, "already defined at shop/cart.py:1"),
    ],
)
def test_a_rename_that_cannot_be_trusted_is_refused(code, arguments, cause):
    write(code.root, {"twins.py": "def twin(): pass\nclass Twins:\n    twin = 1\n"})
    write(code.root, {"imports.py": "import twins\nfrom absent import lost\nlost()\n"})
    assert cause in code.refusal("rename_symbol", **{"new_name": "other", **arguments})


def test_a_write_that_fails_halfway_puts_every_file_back(tmp_path, monkeypatch):
    root, replace = Root(write(tmp_path, {"a.py": "a", "b.py": "b"})), Path.replace

    def fail_on_b(self, target):
        if target.name == "b.py":
            assert (tmp_path / "a.py").read_text() == "new"
            raise OSError("the disk failed")
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", fail_on_b)
    with pytest.raises(Refused, match="the disk failed"):
        write_all(root, [Rewrite(Source.read(root, n), "new", b"new") for n in ("a.py", "b.py")])
    assert contents(tmp_path) == {"a.py": b"a", "b.py": b"b"}
