"""The shell server's allow list and sandbox."""

import os
import shutil
import socket
import subprocess

import psutil
import pytest
from shells import arguments, refusal, root_of, run, start
from waiting import until


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def test_only_what_is_on_the_allow_list_runs(rig):
    root = root_of(rig)
    rig.env["PATH"] = f"{root}:{os.environ['PATH']}"
    shell = start(rig, "--allow", "echo", "--allow", "cat")
    program(root / "echo", "touch ran")
    assert run(shell, argv=["echo", "a; touch ran"])["stdout"] == "a; touch ran\n"
    assert "shell text is refused" in refusal(shell, command="echo hello")
    assert "`env` is refused" in refusal(shell, argv=["echo"], env={"LD_PRELOAD": "x.so"})
    for argv in (["touch", "ran"], ["./echo"], [f"{root}/echo"]):
        assert "not on the allow list: echo, cat" in refusal(shell, argv=argv)
    listed = shell.call("list_commands")["structuredContent"]["commands"]
    assert [command["name"] for command in listed] == ["cat", "echo"]
    program(root / "man", f": > {root}/ran")
    assert not shell.call("describe_command", {"name": "cat"})["isError"]
    assert not (root / "ran").exists()


def test_the_sandbox_confines_writes_and_the_network(rig):
    trial = ["bwrap", "--unshare-all", "--ro-bind", "/", "/", "--proc", "/proc", "true"]
    if not shutil.which("bwrap") or subprocess.run(trial).returncode:
        pytest.skip("bwrap is missing, or cannot work here")
    root = root_of(rig)
    shell = start(rig, "--sandbox")
    ran = run(shell, "cat > inside; echo $WHO; exit 4", stdin="kept", env={"WHO": "me"})
    assert (ran["stdout"], ran["exit_code"], (root / "inside").read_text()) == ("me\n", 4, "kept")

    more_than_a_pipe_holds = dict.fromkeys("AB", "x" * 100_000)
    assert run(shell, "echo ${#A} ${#B}", env=more_than_a_pipe_holds)["stdout"] == "100000 100000\n"

    run(shell, "touch ../outside")
    assert not (rig.home / "outside").exists()
    assert run(shell, "test -w /var/tmp")["exit_code"] == 1
    assert run(shell, "grep CapEff /proc/self/status")["stdout"].split()[1] == "0" * 16
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}"
        assert "refused" in run(shell, connect)["stderr"]

    pending = shell.start("run", {"command": "touch began; sleep 300", "env": {"KEY": "hush"}})
    until((root / "began").exists)
    tree = psutil.Process(shell.process.pid).children(recursive=True)
    assert not any("hush" in process.cmdline() for process in tree if process.name() == "bwrap")
    shell.cancel(pending)
    until(lambda: not any(process.is_running() for process in tree))


@pytest.mark.parametrize(
    ("bwrap", "cause"),
    [(None, "not on PATH"), ("bin", "no namespaces"), ("root", "could rewrite")],
)
def test_a_sandbox_that_cannot_hold_stops_the_server(rig, bwrap, cause):
    rig.env["PATH"] = str(rig.home / (bwrap or "nothing"))
    if bwrap:
        program(rig.home / bwrap / "bwrap", "echo no namespaces >&2; exit 1")
    ran = rig.cli(*arguments(rig, "--sandbox"))
    assert ran.returncode == 2 and cause in ran.stderr and "Traceback" not in ran.stderr


def test_the_sandbox_refuses_a_root_that_holds_the_receipts(rig):
    program(rig.home / "bin" / "bwrap", "exit 0")
    rig.env = {"PATH": str(rig.home / "bin"), "XDG_STATE_HOME": str(root_of(rig) / "state")}
    ran = rig.cli(*arguments(rig, "--sandbox"))
    assert ran.returncode == 2 and f"could rewrite {root_of(rig)}/state" in ran.stderr


def test_a_bad_flag_stops_the_server(rig):
    ran = rig.cli(*arguments(rig, "--allow", "git status"))
    assert ran.returncode == 2 and "'git status' names no program" in ran.stderr
    ran = rig.cli("server", "shell", "--root", "missing")
    assert ran.returncode == 2 and "'missing' is not a folder" in ran.stderr
