"""What is different on Windows. scripts/test-windows runs these under Wine."""

import json
import os
import subprocess
import sys

import pytest
from rig import WITNESS, alive, code, kill, operation, until, words
from turns import start_running

from onceward.system import batch_files

# As npm writes it: it finds its program, and passes every argument on.
LAUNCHER = '@ECHO OFF\r\nSETLOCAL\r\nSET "PROGRAM={}"\r\n"%PROGRAM%" -S %*\r\n'
ARGUMENTS = """import json, runpy, sys
witness, home, *given = sys.argv[1:]
with open(home + "/arguments.json", "w") as file:
    json.dump(given, file)
sys.argv[1:], sys.path[0] = [home], witness
runpy.run_path(witness, run_name="__main__")
"""


@pytest.fixture
def npx(rig):
    """Gives the command line of a witness behind a launcher on PATH, with further arguments."""
    folder = rig.home / "Program Files (x86)"
    folder.mkdir()
    (folder / "npx.cmd").write_text(LAUNCHER.format(sys.executable), newline="")
    (folder / "npx").write_text("#!/bin/sh\n")
    (rig.home / "arguments.py").write_text(ARGUMENTS)
    rig.env["PATH"] = f"{folder};{rig.environment()['PATH']}"
    return lambda *more: ["npx", "arguments.py", str(WITNESS), str(rig.home), *more]


def test_the_demo_pays_once(rig):
    run = rig.cli("demo")
    assert run.returncode == 0 and "once" in run.stdout, run


def test_a_launchers_arguments_stay_text(rig, npx):
    given = ["https://a.test/?x=1&echo>ran.txt", "a b", "", "^(a|b)<c", "C:\\a b\\"]
    given += ['{"a": "b & c"}', "!PATH!", "Zoë"]
    client = rig.stdio(args=("wrap", "--", *npx(*given)))
    assert words(client.call("pay", {"ref": "rent"})) == "paid rent"
    assert json.loads((rig.home / "arguments.json").read_text()) == given
    assert not (rig.home / "ran.txt").exists()


def test_the_shell_fills_no_variable_into_an_argument():
    """With no .cmd file between: Wine, unlike Windows, expands what `%*` has given once more."""
    given = ["%PATH%", "%PATH:a=b%", "a%20b%20c", "50%", '%"x"%']
    argv = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *given]
    line = batch_files.command_line(os.environ["COMSPEC"], argv)
    assert json.loads(subprocess.run(line, input=b"", capture_output=True).stdout) == given


def test_a_line_break_is_refused_rather_than_cut_off(rig, npx):
    refused = rig.stdio(args=("wrap", "--", *npx("a\necho>ran.txt"))).call("pay", {"ref": "rent"})
    assert code(refused) == "SERVER_UNAVAILABLE" and "line break" in words(refused)


def test_a_path_needs_no_extension(rig):
    command, *args = rig.witness()
    client = rig.stdio(args=("wrap", "--", command.removesuffix(".exe"), *args))
    assert words(client.call("pay", {"ref": "rent"})) == "paid rent"


def test_a_killed_gateway_takes_its_servers_with_it(rig, npx):
    client = rig.stdio(args=("wrap", "--", *npx()))
    start_running(rig, client, "pay", {"ref": "rent", "gate": "go"})
    (boot,) = rig.events("boot")
    assert alive(boot["pid"])
    kill(client.process.pid)
    until(lambda: not alive(boot["pid"]))


def test_a_killed_gateways_server_is_seen_to_have_ended(rig):
    rig.reconcile_after_kills()
    client, payment = rig.stdio(), {"ref": "rent", "before_gate": "go"}
    client.start("pay", payment)
    until(rig.calls)
    client.kill()
    until(lambda: not rig.servers_alive())
    rig.mark("go")
    assert operation(rig.stdio().call("pay", payment))["state"] == "succeeded"
    assert rig.effects() == ["rent"]


def test_a_stopped_gateway_leaves_no_lock_file(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "rent"})
    client.process.stdin.close()
    assert client.process.wait() == 0 and not list((rig.home / "ledger.db-nodes").iterdir())


def test_every_spelling_of_a_file_is_one_lock(rig):
    path = rig.home / "My Notes.txt"
    spellings = [str(path), path.as_uri(), path.as_posix(), str(path).upper(), f"\\\\?\\{path}"]
    spellings += [path.as_uri().replace(":/", "%3A/").replace("file%3A", "file:"), path.name]
    client = rig.stdio()
    client.start("edit", {"ref": "first", "path": spellings[0], "gate": "go"})
    until(lambda: rig.events("start"))
    later = [client.start("edit", {"ref": it, "path": it}) for it in spellings[1:]]
    until(lambda: len(rig.operations("queued")) == len(later))
    assert [event["ref"] for event in rig.events("start")] == ["first"]
    rig.mark("go")
    assert all(operation(client.finish(each))["state"] == "succeeded" for each in later)


def test_postgres_is_refused_with_the_cause(rig):
    process = rig.spawn(
        *("serve", "--ledger", "postgresql://127.0.0.1/ledger"), stdout=subprocess.PIPE
    )
    assert process.wait() != 0 and "does not work on Windows" in rig.stderr()
