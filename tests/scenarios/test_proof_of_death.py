"""A failure to look at a process or a lock never proves that it has ended."""

import contextlib
import errno
import json
import os
import resource
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import apsw
import pytest
import rig as rigging
from machine import cap
from rig import RECONCILE, alive, code, operation, until, words
from test_doctor import doctor, troubles
from waiting import let_pass

from onceward import system
from onceward.ledger.sqlite import presence
from onceward.system import posix

pytestmark = [
    pytest.mark.sqlite,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux"),
]
OTHER_USER = 54321


@pytest.fixture
def tree():
    started = system.ProcessTree(["/bin/cat"], {}, None)
    with started.process:
        yield started
        started.kill()


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_tree_has_ended_only_when_it_is_seen_to_have(tree):
    with no_descriptors():
        assert not system.has_ended(tree.mark)
    assert not system.has_ended(tree.mark)
    os.killpg(os.getpgid(tree.process.pid), 9)
    until(lambda: system.has_ended(tree.mark))  # Nobody has reaped them yet.


@pytest.mark.parametrize("number", [errno.EMFILE, errno.EACCES, errno.ENOMEM, errno.ENOENT])
def test_a_process_that_cannot_be_read_has_not_ended(tree, monkeypatch, number):
    monkeypatch.setattr(posix, "_status", failing(number))
    assert not system.has_ended(tree.mark)


def test_a_failure_to_name_the_container_is_not_remembered(tree, monkeypatch):
    tree.kill()
    posix._process_space.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", failing(errno.ENOMEM))
        assert not system.has_ended(tree.mark)
    assert system.has_ended(tree.mark)


def test_running_out_of_descriptors_does_not_make_a_live_server_look_ended(rig):
    rig.configure(RECONCILE)
    client, args = rig.http(), {"ref": "a", "before": 9}
    client.call("echo")
    first = client.start("pay", args, key="k", meta={"onceward/deadlineMs": 3000})
    until(rig.calls)
    cap(client.process.pid, "NOFILE", 64)
    with contextlib.ExitStack() as idle:

        def take_a_descriptor():
            idle.enter_context(socket.create_connection(("127.0.0.1", client.port)))

        for _ in range(80):
            take_a_descriptor()
        assert operation(client.finish(first))["state"] == "unknown"
        for _ in range(60):  # Long enough for the node to try its reconcile rule.
            take_a_descriptor()
            let_pass(0.05)
    assert "aborted" not in [state for (state,) in rig.rows("SELECT state FROM all_history")]
    assert rig.reaches("succeeded") and rig.effects() == ["a"]


# Launchers


@pytest.mark.parametrize(
    "command",
    [
        "docker run -i image",
        "/usr/bin/podman run image",
        r"'C:\Program Files\Docker\Docker.EXE' run image",
        "wsl.exe server",
        "kubectl exec -i pod -- server",
        "sudo -u ann /usr/bin/ssh host server",
        "env A=1 nice docker compose run server",
        "/bin/bash -lc 'cd /srv&&exec \"/usr/bin/docker\" run image'",
        "cmd /c docker run image",
        "op run -- docker run image",
        "npx -y mcp-remote@latest https://mcp.example",
    ],
)
def test_a_launcher_is_known(command):
    assert system.launches_elsewhere(shlex.split(command))


@pytest.mark.parametrize(
    "command",
    ["npx server-filesystem /home/ann/docker", "/opt/docker/server", "sh -c 'exec server'", "sshd"],
)
def test_other_commands_are_not_taken_for_launchers(command):
    assert not system.launches_elsewhere(shlex.split(command))


def behind_a_launcher(rig, rule):
    launcher = rig.home / "docker"
    launcher.write_text('#!/bin/sh\nexec "$@"\n')
    launcher.chmod(0o755)
    table = f"[servers.bank]\ncommand = {json.dumps(str(launcher))}\nprefix = ''\n"
    rig.config.write_text(f"{table}args = {json.dumps(rig.witness())}\n{rule}")


def test_a_launchers_end_proves_nothing_even_if_its_own_mark_was_stored(rig, tree):
    behind_a_launcher(rig, RECONCILE)
    client, args = rig.stdio(), {"ref": "a", "fault": "die_before"}
    assert code(client.call("pay", args, key="k")) == "OUTCOME_UNKNOWN"
    assert rig.rows("SELECT processes FROM operations") == [(system.REMOTE,)]
    tree.kill()
    rig.rows(f"UPDATE operations SET processes = '{tree.mark}'")  # As the first release did.
    assert code(client.call("pay", args, key="k")) == "OUTCOME_UNKNOWN"
    assert rig.calls("receipt") and len(rig.calls()) == 1


@pytest.mark.parametrize("settle", ["", 'settle = "5s"'])
@pytest.mark.parametrize("is_url", [False, True])
def test_doctor_says_which_rules_need_settle(rig, is_url, settle):
    if is_url:
        rig.configure(RECONCILE + settle, over="http")
    else:
        behind_a_launcher(rig, RECONCILE + settle)
    found = [finding for each in doctor(rig.cli)[1].values() for finding in each]
    assert (("warning", "no_settle") in troubles(found)) == (not settle)


# Nodes


def record(pid=None, work=()):
    """What a ledger says of one node."""
    return lambda sql, *_: work if "operations" in sql else [(pid,)] * (pid is not None)


@pytest.fixture
def old_node(tmp_path):
    """As in the first release, it holds its lock file and claims nothing. The file is gone."""
    descriptor = system.hold_file(tmp_path / "a1b2c3")
    with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, pass_fds=[descriptor]) as process:
        os.close(descriptor)
        (tmp_path / "a1b2c3").unlink()
        yield process


@pytest.mark.parametrize("is_on_record", [True, False])
def test_a_node_without_a_file_is_judged_by_its_process(tmp_path, old_node, is_on_record):
    rows = record(old_node.pid if is_on_record else None, [("", 0)])
    assert presence.is_alive(tmp_path / "ledger.db", "a1b2c3", rows)
    old_node.kill()
    until(lambda: not presence.is_alive(tmp_path / "ledger.db", "a1b2c3", rows))


def test_a_killed_node_is_absent_before_its_lock_is_free(tmp_path):
    ledger = tmp_path / "ledger.db"
    with (
        contextlib.closing(presence.Presence(ledger, "a1b2c3", record())),
        subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE) as node,
    ):
        assert presence.is_present(ledger, "a1b2c3", record(node.pid))
        os.kill(node.pid, signal.SIGKILL)
        until(lambda: not presence.is_present(ledger, "a1b2c3", record(node.pid)))
        assert presence.is_alive(ledger, "a1b2c3", record(node.pid))


def test_a_stranger_with_a_dead_nodes_process_id_does_not_keep_it_alive(tmp_path):
    assert not presence.is_alive(tmp_path / "ledger.db", "a1b2c3", record(os.getpid()))
    with no_descriptors():
        assert presence.is_alive(tmp_path / "ledger.db", "a1b2c3", record(os.getpid()))


@pytest.mark.parametrize("seconds_left", [60, -60])
@pytest.mark.parametrize("step", [0, 3600, -3600])
def test_a_node_of_another_container_is_waited_for_until_its_calls_are_due(
    tmp_path, seconds_left, step
):
    then = time.time() - step  # The wall clock has stepped since the call came.
    call = system.boot_name(), then - time.monotonic(), then + seconds_left
    with contextlib.closing(apsw.Connection(":memory:")) as database:
        database.execute(
            """CREATE TABLE nodes (id, pid); CREATE TABLE plan_runs (owner, state);
            CREATE TABLE operations (owner, state, processes, clock, clock_offset, deadline_at);
            INSERT INTO operations VALUES ('a1b2c3', 'running', 'elsewhere:1/7', ?, ?, ?)""",
            call,
        )

        def rows(sql, *values):
            return database.execute(sql, values).fetchall()

        assert presence.is_alive(tmp_path / "ledger.db", "a1b2c3", rows) == (seconds_left > 0)


def test_a_node_shows_that_it_lives_without_its_file_or_its_process_id(tmp_path):
    shown = presence.Presence(tmp_path / "ledger.db", "a1b2c3", record())
    shutil.rmtree(tmp_path / "ledger.db-nodes")
    assert presence.is_alive(tmp_path / "ledger.db", "a1b2c3", record())
    shown.close()
    assert not presence.is_alive(tmp_path / "ledger.db", "a1b2c3", record())


def needs_root():
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")


@pytest.mark.parametrize("with_folder", [False, True])
def test_a_node_whose_lock_file_cannot_be_read_is_taken_over_once_dead(
    rig, monkeypatch, with_folder
):
    needs_root()
    one, folder = rig.stdio(), rig.home / "ledger.db-nodes"
    one.start("edit", {"ref": "e1", "path": "notes.md", "gate": "never"})
    until(lambda: rig.events("start"))
    for path in [*folder.iterdir(), *[folder] * with_folder]:
        os.chown(path, OTHER_USER, OTHER_USER)
    # Without its capabilities, root is kept from another's files like any user.
    plain = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *rigging.ONCEWARD]
    monkeypatch.setattr(rigging, "ONCEWARD", plain)
    assert len(rig.operations("running")) == 1
    one.kill()
    until(lambda: not alive(one.process.pid))
    assert words(rig.stdio().call("edit", {"ref": "e2", "path": "notes.md"})) == "edited e2"


def test_root_gives_its_lock_file_and_the_folder_to_the_ledgers_owner(rig):
    needs_root()
    Path(rig.ledger).touch(0o600)
    os.chown(rig.ledger, OTHER_USER, OTHER_USER)
    rig.stdio().call("pay", {"ref": "a"})
    folder = rig.home / "ledger.db-nodes"
    assert [path.stat().st_uid for path in (folder, *folder.iterdir())] == [OTHER_USER] * 2


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_a_server_on_another_machine_of_the_same_name_is_not_seen_to_end(tmp_path, monkeypatch):
    def be_on(machine):
        (tmp_path / "id").write_text(machine)
        posix._process_space.cache_clear()

    monkeypatch.setattr(posix, "MACHINE_ID", tmp_path / "id")
    try:
        be_on("one")
        tree = system.ProcessTree([sys.executable, "-c", ""], {}, None)
        tree.kill()
        assert system.has_ended(tree.mark)
        be_on("two")
        assert not system.has_ended(tree.mark)
    finally:
        posix._process_space.cache_clear()
