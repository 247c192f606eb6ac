"""What the bundled servers share: the root, the reading of text, and the state folder."""

import os
import random
import stat

import pytest

from onceward.servers.folders import state_folder
from onceward.servers.root import OutsideRoot, Root, TooLarge
from onceward.servers.text import NotText, decode

CHINESE = "# 这是一个中文的注释\r\nname = '世界'\r\n"
FRENCH = "# Le café est déjà prêt, à côté de l'hôtel.\r\n"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю. Это обычный текст.\n" * 4


@pytest.fixture
def root(tmp_path):
    inside = tmp_path / "root"
    (inside / "sub").mkdir(parents=True)
    (inside / "sub" / "file").write_text("inside")
    (tmp_path / "root-beside").write_text("outside")
    for name, target in {"in": "sub", "out": "..", "loop": "loop", "dangling": "../new"}.items():
        (inside / name).symlink_to(target)
    return Root(inside)


@pytest.mark.parametrize(
    "path",
    ["..", "../root-beside", "/", "out/root-beside", "dangling", "loop/../out/root-beside", "a\0"],
)
def test_no_path_leaves_the_root(root, path):
    with pytest.raises(OutsideRoot):
        root.read_bytes(path, 100)


@pytest.mark.parametrize("path", ["sub/file", "in/file", "sub/../sub/file", "out/root/sub/file"])
def test_a_path_that_ends_under_the_root_is_followed(root, path):
    assert root.read_bytes(path, 6) == b"inside"
    assert root.relative(root.resolve(path)) == "sub/file"


def test_the_root_may_itself_be_a_link(root):
    assert Root(root.path / "in").read_bytes(root.path / "in" / "file", 6) == b"inside"


def test_only_a_regular_file_within_the_limit_is_read(root):
    os.mkfifo(root.path / "fifo")
    with pytest.raises(TooLarge):
        root.read_bytes("sub/file", 5)
    for path in ("fifo", "sub", "loop", "missing"):
        with pytest.raises(OSError):
            root.read_bytes(path, 100)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("", "utf-8"),
        *((CHINESE, name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"]),
        *((FRENCH, name) for name in ["latin-1", "utf-16-le", "utf-16-be"]),
        ("你好", "gbk"),
        ("é", "latin-1"),
        ("Größe, Füße, Übung", "latin-1"),
        ("informação, ações", "latin-1"),
        ("“Quoted” for 5 €", "cp1252"),
        (RUSSIAN, "cp1251"),
        ("Właściciel prosi o zapłatę czynszu do końca miesiąca, później będą odsetki.", "cp1250"),
        ("ascii\n" * 50_000 + CHINESE, "utf-8"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_text_is_read_in_its_own_encoding_and_can_be_written_back(text, encoding):
    data = text.encode(encoding)
    decoded = decode(data)
    assert decoded.text == text
    assert decoded.text.encode(decoded.encoding) == data


def test_binary_is_not_text():
    noise = random.Random(1).randbytes(4000)
    for data in (noise, noise.replace(b"\0", b""), bytes(100), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
        with pytest.raises(NotText):
            decode(data)


def test_each_server_and_root_has_a_private_folder(root, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    namesake = root.path / "root"
    namesake.mkdir()
    folder = state_folder("shell", root)
    assert folder.is_relative_to(tmp_path / "state")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert folder == state_folder("shell", Root(root.path / "in" / ".."))
    assert folder not in (state_folder("code", root), state_folder("shell", Root(namesake)))
