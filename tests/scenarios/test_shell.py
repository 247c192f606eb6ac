"""The shell server's tools and resources. One server answers all of these tests."""

import base64
import json
import os
import shutil
import sys

import psutil
import pytest
from rig import Rig, alive
from shells import TREE, grown_tree, lines, refusal, root_of, run, start, survivors
from waiting import until

UPDATED = "notifications/resources/updated"
MANUAL = ".TH GREET-ONE 1\n.SH NAME\ngreet-one \\- says hello\n.SH MORE\n" + "word\n" * 3000


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("shell"))
    yield rig
    rig.close()


@pytest.fixture(scope="module")
def shell(home):
    programs, manuals = home.home / "bin", home.home / "man" / "man1"
    programs.mkdir()
    manuals.mkdir(parents=True)
    (manuals / "greet-one.1").write_text(MANUAL)
    for name in ["greet-one", "greet-two", "a-greet-"]:
        (programs / name).write_text(f"#!/bin/sh\ntouch {home.home}/was-run\n")
        (programs / name).chmod(0o755)
    (programs / "greet-not-executable").touch()
    home.env = {"PATH": f"{programs}:{os.environ['PATH']}", "MANPATH": str(manuals.parent)}
    return start(home)


@pytest.fixture
def folder(home, tmp_path):
    folder = root_of(home) / tmp_path.name
    folder.mkdir()
    return folder


def page(shell, ran, **more):
    return shell.call("read_output", {"output_id": ran["output_id"], **more})["structuredContent"]


def read(shell, uri):
    return shell.request("resources/read", {"uri": uri})["contents"][0]


def test_a_command_gets_its_folder_variables_and_input(shell, folder):
    given = {"cwd": folder.name, "env": {"WHO": "世界"}, "stdin": "in\0put"}
    result = shell.call("run", {"command": "pwd; echo $WHO >&2; cat; exit 3", **given})
    ran = result["structuredContent"]
    assert (ran["stdout"], ran["stderr"]) == (f"{folder}\nin\0put", "世界\n")
    assert (ran["status"], ran["exit_code"], result["isError"]) == ("exited", 3, True)
    assert ran["duration"] > 0 and ran["output_id"] is None


def test_no_shell_reads_argv(shell):
    words = ["$HOME; echo no", "*", ""]
    assert run(shell, argv=["printf", "[%s]", *words])["stdout"] == "[$HOME; echo no][*][]"


def test_a_command_starts_as_it_would_from_a_shell(shell):
    assert run(shell, "yes | head -1")["stderr"] == ""  # SIGPIPE is not ignored.
    assert run(shell, "kill -KILL 0")["exit_code"] == 137
    open_ones = "for n in {3..40}; do [ -e /dev/fd/$n ] && echo $n; done"
    assert run(shell, open_ones, request_id="descriptors")["stdout"] == ""


def test_a_program_that_cannot_be_loaded_says_why(shell, folder):
    (folder / "broken").write_bytes(b"\x01\x02")
    (folder / "broken").chmod(0o755)
    ran = run(shell, argv=["./broken"], cwd=folder.name)
    assert ran["exit_code"] == 126 and "Exec format error" in ran["stderr"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "either `command` or `argv`"),
        ({"command": "true", "argv": ["true"]}, "either `command` or `argv`"),
        ({"argv": []}, "argv"),
        ({"argv": ["no-such-program"]}, "was not found"),
        ({"argv": ["x" * 5000]}, "was not found"),
        ({"command": "a\0b"}, "NUL"),
        ({"command": "true", "env": {"A=B": "c"}}, "`env`"),
        ({"command": "true", "timeout": 0}, "timeout"),
        ({"command": "true", "time_out": 5}, "time_out"),
        ({"command": "true", "request_id": ""}, "request_id"),
        ({"command": "true", "cwd": ".."}, "outside the root"),
        ({"command": "true", "cwd": "x" * 5000}, "not a folder"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(shell, given, cause):
    assert cause in refusal(shell, **given)


def test_waiting_for_input_or_ignoring_it_hangs_nothing(shell):
    assert run(shell, "read line")["exit_code"] == 1
    assert run(shell, "read line < /dev/tty")["exit_code"] == 1
    assert run(shell, "true", stdin="x" * 2_000_000)["exit_code"] == 0
    assert run(shell, "cat", stdin="x" * 2_000_000)["stdout_bytes"] == 2_000_000


def test_bad_bytes_are_replaced(shell):
    assert run(shell, r"printf 'a\377b\344\270'")["stdout"] == "a\ufffdb\ufffd"


def test_long_output_keeps_its_ends_and_its_pages_add_up(shell):
    text = "".join(f"{number}世界🙂\n" for number in range(8000))
    ran = run(shell, "cat >&2", stdin=text)
    head, gap, tail = ran["stderr"].partition(" bytes left out, from offset ")
    assert gap and text.startswith(head.rpartition("\n[")[0])
    assert text.endswith(tail.partition("]\n")[2]) and len(ran["stderr"].encode()) < 17_000
    pages = [page(shell, ran, stream="stderr", limit=10_001)]
    while offset := pages[-1]["next_offset"]:
        pages.append(page(shell, ran, stream="stderr", limit=10_001, offset=offset))
    assert "".join(part["text"] for part in pages) == text
    assert "no output is kept" in refusal(shell, "read_output", output_id="0" * 32)
    assert "output_id" in refusal(shell, "read_output", output_id="../receipts/x")


def test_a_flood_fills_neither_memory_nor_disk(shell, home):
    server, size = psutil.Process(shell.process.pid), 200_000_000
    before = server.memory_info().rss
    flood = shell.start("run", {"command": f"head -c {size} /dev/zero; echo end"})
    sizes = []
    until(lambda: sizes.append(server.memory_info().rss) or not shell.box(flood).empty(), 90)
    ran = shell.finish(flood)["structuredContent"]
    assert ran["stdout_bytes"] == size + 4 and ran["stdout"].endswith("\0end\n")
    assert max(sizes) - before < 50_000_000
    assert page(shell, ran, offset=size // 2)["offset"] == size + 4 - 2**20
    assert page(shell, ran, offset=size)["text"] == "end\n"
    kept = list(home.home.rglob(f"{ran['output_id']}*"))
    assert sum(file.stat().st_size for file in kept) < 70_000_000
    for file in kept:
        file.unlink()


def test_output_and_progress_arrive_while_it_runs_and_a_cancel_ends_the_tree(shell, folder):
    request = {"command": TREE, "cwd": folder.name, "request_id": "cancelled"}
    pending = shell.start("run", request, meta={"progressToken": "p"})
    pids = grown_tree(folder)
    message = {"level": "info", "logger": "stdout", "data": "started\n"}
    until(lambda: message in shell.heard("notifications/message") and shell.steps())
    shell.cancel(pending)
    ran = run(shell, **request)
    assert survivors(pids) == [] and lines(folder / "effects") == ["run"]
    assert (ran["status"], ran["replayed"], ran["stdout"]) == ("cut_off", True, "started\n")


def test_a_timeout_lets_the_command_clean_up_and_keeps_its_output(shell, folder):
    command = "trap 'echo cleaned; exit' TERM; sleep 300 & echo $! > pid; wait"
    seconds = 0.25
    while not lines(folder / "pid"):  # A busy machine may not get that far in time.
        ran, seconds = run(shell, command, cwd=folder.name, timeout=seconds), seconds * 2
    assert (ran["status"], ran["exit_code"], ran["stdout"]) == ("timed_out", None, "cleaned\n")
    assert not alive(int(lines(folder / "pid")[0]))


def test_a_cancel_at_any_moment_leaves_nothing_behind(shell):
    for number in range(10):
        request = {"command": "sleep 300", "request_id": f"early-{number}"}
        pending = shell.start("run", request)
        for _ in range(number):
            shell.request("ping")
        shell.cancel(pending)
        assert run(shell, **request, timeout=0.001)["status"] in ("cut_off", "timed_out")
    assert psutil.Process(shell.process.pid).children() == []


def test_a_command_whose_keeper_is_killed_is_cut_off(shell, folder):
    command = "echo $PPID $$ > pids; sleep 300"
    pending = shell.start("run", {"command": command, "cwd": folder.name})
    keeper, leader = map(int, until(lambda: lines(folder / "pids"))[0].split())
    until(lambda: psutil.Process(keeper).status() == psutil.STATUS_SLEEPING)
    psutil.Process(keeper).kill()
    assert shell.finish(pending)["structuredContent"]["status"] == "cut_off"
    until(lambda: not alive(leader))


def test_what_a_command_leaves_in_the_background_does_not_hold_up_its_answer(shell):
    left = psutil.Process(int(run(shell, "sleep 300 & echo $!", request_id="left")["stdout"]))
    try:
        assert run(shell, "sleep 300 & echo $!", request_id="left")["replayed"]
        assert alive(left.pid)
    finally:
        left.kill()


def test_a_client_can_turn_the_live_output_off(shell):
    shell.set_level("warning")
    run(shell, "echo quiet")
    shell.set_level("info")
    run(shell, "echo loud")
    heard = [message["data"] for message in shell.heard("notifications/message")]
    assert "loud\n" in heard and "quiet\n" not in heard


def test_commands_are_searched_and_paged(shell):
    def names(**given):
        found = shell.call("list_commands", given)["structuredContent"]
        return [command["name"] for command in found["commands"]], found["next_offset"]

    assert names(query="GREET-", limit=2) == (["greet-one", "greet-two"], 2)
    assert names(query="GREET-", offset=2) == (["a-greet-"], None)
    assert names(query="greet.*") == ([], None)


def test_a_command_is_described_without_being_run(shell, home):
    found = shell.call("describe_command", {"name": "greet-two"})["structuredContent"]
    assert (found["path"], found["interpreter"]) == (f"{home.home}/bin/greet-two", "/bin/sh")
    assert found["manual"] is None and not (home.home / "was-run").exists()
    assert "not among" in refusal(shell, "describe_command", name="/etc/passwd")


@pytest.mark.skipif(not shutil.which("man"), reason="man is missing")
def test_a_manual_comes_in_pages(shell):
    first = shell.call("describe_command", {"name": "greet-one"})["structuredContent"]
    more = {"name": "greet-one", "offset": first["next_offset"]}
    rest = shell.call("describe_command", more)["structuredContent"]
    assert "says hello" in first["manual"]
    assert (first["manual"] + rest["manual"]).count("word") > 2000


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("café\r\n", "utf-8-sig"),
        ("café\r\n", "utf-16"),
        ("café crème\n", "latin-1"),
        ("你好，世界\n", "gbk"),  # noqa: RUF001
    ],
)
def test_a_file_is_read_as_text(shell, folder, text, encoding):
    file = folder / "a b#?%é.txt"
    file.write_bytes(text.encode(encoding))
    assert read(shell, file.as_uri())["text"] == text


def test_odd_files_are_a_blob_or_an_error(shell, folder):
    (folder / "binary").write_bytes(bytes(range(256)))
    (folder / "huge").write_bytes(b"x" * (2**20 + 1))
    os.mkfifo(folder / "fifo")
    assert base64.b64decode(read(shell, f"{folder.as_uri()}/binary")["blob"]) == bytes(range(256))
    for name, cause in {"huge": "Larger", "fifo": "Not a regular", "no": "No such"}.items():
        error = shell.error("resources/read", {"uri": f"{folder.as_uri()}/{name}"})
        assert cause in error["message"]


@pytest.mark.parametrize(
    "path", ["../../onceward.toml", "%2e%2e/%2E%2E", "out/onceward.toml", "%00"]
)
@pytest.mark.parametrize("method", ["resources/read", "resources/subscribe"])
def test_no_resource_leaves_the_root(shell, home, folder, method, path):
    (folder / "out").symlink_to(home.home)
    error = shell.error(method, {"uri": f"{folder.as_uri()}/{path}"})
    assert "outside the root" in error["message"] or "no path can" in error["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="names must be UTF-8 here")
def test_a_folder_comes_in_pages_whatever_its_names(shell, folder):
    for number in range(500):
        (folder / f"{number:03}").touch()
    (folder / os.fsdecode(b"z\xff")).write_text("odd")
    first = json.loads(read(shell, folder.as_uri())["text"])
    (last,) = json.loads(read(shell, first["next"])["text"])["entries"]
    assert (len(first["entries"]), first["total"], last["name"]) == (500, 501, "z\ufffd")
    assert read(shell, last["uri"])["text"] == "odd"


def test_the_machine_can_be_read(shell, folder):
    listed = {entry["name"]: entry["uri"] for entry in shell.listing("resources/list", "resources")}
    assert listed[folder.name] == folder.as_uri()
    cpu, memory, disk, processes = (
        json.loads(read(shell, listed[name])["text"])
        for name in ["cpu", "memory", "disk", "processes"]
    )
    assert len(cpu["cores"]) == psutil.cpu_count()
    assert memory["total"] == psutil.virtual_memory().total
    assert disk["total"] == shutil.disk_usage(folder).total
    assert shell.process.pid in [process["pid"] for process in processes["processes"]]


def test_a_subscriber_hears_of_changes_until_it_leaves(shell, folder):
    file, whole, load = (folder / "new").as_uri(), folder.as_uri(), "system://processes"

    def heard(uri):
        return shell.heard(UPDATED).count({"uri": uri})

    shell.listen(load, file, whole)
    (folder / "new").touch()
    until(lambda: heard(file) and heard(whole) and heard(load))
    for uri in (file, load):
        shell.request("resources/unsubscribe", {"uri": uri})
    of_file = heard(file)
    for text in ("one", "three"):
        of_folder = heard(whole)
        (folder / "new").write_text(text)
        until(lambda before=of_folder: heard(whole) > before)
    assert heard(file) == of_file


def test_an_id_is_bound_to_its_command_only_once_that_has_run(shell, folder):
    request = {"command": "echo run >> ../effects; rmdir $PWD", "request_id": "../a/世界"}
    request["cwd"] = f"{folder.name}/inner"
    assert "not a folder" in refusal(shell, **request)
    (folder / "inner").mkdir()
    first = run(shell, **request)
    assert run(shell, **request, timeout=5) == {**first, "replayed": True}
    assert "already used" in refusal(shell, **request, stdin="other")
    assert lines(folder / "effects") == ["run"]


@pytest.mark.parametrize(
    ("damage", "answer"),
    [
        (lambda text: text[:-5], "cut_off"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "newer version"),
        (lambda text: "nonsense\n", "damaged"),
    ],
)
def test_a_damaged_receipt_does_not_let_the_command_run_again(shell, home, folder, damage, answer):
    request = {"command": "echo run >> effects", "cwd": folder.name, "request_id": folder.name}
    before = set(home.home.rglob("receipts/*"))
    run(shell, **request)
    (receipt,) = set(home.home.rglob("receipts/*")) - before
    receipt.write_text(damage(receipt.read_text()))
    assert answer in shell.call("run", request)["content"][0]["text"]
    assert lines(folder / "effects") == ["run"]


def test_nothing_runs_if_its_receipt_cannot_be_kept(shell, home, folder):
    (receipts,) = home.home.rglob("receipts")
    moved = receipts.rename(receipts.with_name("moved"))
    reason = refusal(shell, command="touch ran", cwd=folder.name, request_id="no receipt")
    moved.rename(receipts)
    assert "receipt cannot" in reason and not (folder / "ran").exists()


def test_a_repeat_whose_output_has_expired_says_so(shell, home):
    run(shell, "echo expired", request_id="expired")
    for file in home.home.rglob("outputs/*"):
        file.unlink()
    ran = run(shell, "echo expired", request_id="expired")
    assert (ran["exit_code"], ran["stdout"], ran["replayed"]) == (0, "", True)
    assert "no longer kept" in ran["note"]


def test_the_server_complained_of_nothing(shell, home):
    assert home.stderr() == ""
