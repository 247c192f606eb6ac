"""No write is sent unrecorded, whatever happens to the ledger (P2)."""

import contextlib
import resource
import subprocess
from pathlib import Path

import apsw
import pytest
from rig import code, free_port, until, words

pytestmark = pytest.mark.sqlite  # test_postgres.py has the faults of that database.


def corrupt(rig):
    Path(rig.ledger).write_bytes(b"this is no database " * 500)


def newer(rig):
    assert rig.cli("call", "echo").returncode == 0
    with contextlib.closing(apsw.Connection(rig.ledger)) as database:
        database.execute("PRAGMA user_version = 9999")


def unwritable(rig):
    """Permissions do not stop root, but a file in place of a folder stops everyone."""
    (rig.home / "folder").touch()
    rig.ledger = str(rig.home / "folder" / "ledger.db")


@contextlib.contextmanager
def locked(rig):
    with contextlib.closing(apsw.Connection(rig.ledger)) as database:
        database.set_busy_timeout(10_000)
        database.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def full_disk(process):
    if not hasattr(resource, "prlimit"):
        pytest.skip("only Linux can limit the files of a running process")
    limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("spoil", [corrupt, newer, unwritable])
def test_an_unusable_ledger_is_one_clear_line_and_is_left_untouched(rig, spoil):
    spoil(rig)
    ledger = Path(rig.ledger)
    before = ledger.exists() and ledger.read_bytes()
    for args in [("call", "pay", '{"ref": "a"}'), ("serve", "--http", str(free_port()))]:
        run = rig.cli(*args)
        (line,) = run.stderr.splitlines()
        assert run.returncode != 0 and str(ledger.parent) in line
    assert rig.effects() == []
    assert (ledger.exists() and ledger.read_bytes()) == before


def test_a_locked_ledger_refuses_writes_unsent_and_still_answers_pings(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "before"})
    with locked(rig):
        call = client.start("pay", {"ref": "during"})
        assert client.request("ping") == {} and client.box(call).empty()
        assert code(client.finish(call)) == "LEDGER_UNAVAILABLE"
    client.call("pay", {"ref": "after"})
    assert rig.effects() == ["before", "after"]


def test_an_outcome_is_not_told_before_it_is_stored(rig):
    client = rig.stdio()
    call = client.start("pay", {"ref": "a", "gate": "go"})
    until(rig.effects)
    with locked(rig):
        rig.mark("go")
        until(lambda: rig.events("done"))
        client.request("resources/read", {"uri": "bank://rates"})
        assert client.box(call).empty()
    assert words(client.finish(call)) == "paid a"


def test_a_full_disk_refuses_writes_unsent_until_there_is_room(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "before"})
    with full_disk(client.process):
        assert code(client.call("pay", {"ref": "during"})) == "LEDGER_UNAVAILABLE"
    client.call("pay", {"ref": "after"})
    assert rig.effects() == ["before", "after"]


def test_an_outcome_that_cannot_be_stored_is_unknown_until_it_can(rig):
    client = rig.stdio()
    client.call("echo")
    call = client.start("pay", {"ref": "a", "gate": "go"}, meta={"onceward/deadlineMs": 2500})
    until(rig.effects)
    with full_disk(client.process):
        rig.mark("go")
        assert code(client.finish(call)) == "OUTCOME_UNKNOWN"
    assert rig.reaches("succeeded") and rig.effects() == ["a"]


def test_a_follower_on_a_full_pipe_does_not_pin_the_write_ahead_log(rig):
    clients = [rig.stdio() for _ in range(5)]
    follower = rig.spawn("log", "--follow", "--json", stdout=subprocess.PIPE)
    clients[0].call("pay", {"ref": "first"})
    assert b"first" in follower.stdout.readline()  # From here on, nobody reads its output.
    for batch in range(10):
        payments = [{"ref": f"{batch}-{number}", "memo": "x" * 4000} for number in range(20)]
        calls = [(c, c.start("pay", p)) for c, p in zip(clients * 4, payments, strict=True)]
        assert {code(client.finish(call)) for client, call in calls} == {None}
    assert follower.poll() is None and len(rig.effects()) == 201
    with contextlib.closing(apsw.Connection(rig.ledger)) as database:
        database.set_busy_timeout(1000)
        assert until(lambda: database.execute("PRAGMA wal_checkpoint(TRUNCATE)").get == (0, 0, 0))


def test_a_retry_on_a_full_disk_still_hears_that_its_write_happened(rig):
    client = rig.stdio()
    first = client.call("pay", {"ref": "a"}, key="k")
    with full_disk(client.process):
        client.start("pay", {"ref": "new"})  # Its failure takes the retry's commit with it.
        retry = client.call("pay", {"ref": "a"}, key="k")
    assert retry["content"] == first["content"] and rig.effects() == ["a"]
