"""No write rests on a record that nobody will find, whatever becomes of the ledger's files."""

import asyncio
import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import apsw
import pytest
from rig import code, until, words
from test_ledger_data import DAMAGE, broken_rules, column, load, tamper
from test_readiness import NO_LEDGER, READY, probe
from waiting import PATIENCE

from onceward.ledger import LedgerError, open_ledger
from onceward.ledger.sqlite import database as sqlite
from onceward.ledger.sqlite import open_files

pytestmark = pytest.mark.sqlite
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


@pytest.fixture
def ledger(rig):
    """In a folder of its own, which a test may remove."""
    rig.ledger = str(rig.home / "state" / "ledger.db")
    return Path(rig.ledger)


def remove(ledger, *suffixes):
    for suffix in suffixes:
        Path(f"{ledger}{suffix}").unlink()


def another(ledger):
    other = ledger.with_name("other.db")
    load(str(other))
    return other


def another_in_wal_mode(ledger):
    other = another(ledger)
    tamper(str(other), "PRAGMA journal_mode = WAL")
    return other


LOSSES = {
    "deleted": lambda ledger: remove(ledger, "", "-wal", "-shm"),
    "deleted alone": lambda ledger: remove(ledger, ""),
    "moved": lambda ledger: ledger.rename(ledger.with_name("moved.db")),
    "replaced": lambda ledger: another(ledger).replace(ledger),
    "folder deleted": lambda ledger: shutil.rmtree(ledger.parent),
    "folder moved": lambda ledger: ledger.parent.rename(ledger.parent.with_name("moved")),
    "overwritten by a backup": lambda ledger: shutil.copyfile(another(ledger), ledger),
    "overwritten by another": lambda ledger: shutil.copyfile(another_in_wal_mode(ledger), ledger),
    "emptied": lambda ledger: ledger.write_bytes(b""),
}


def keys(ledger):
    return column(str(ledger), "SELECT key FROM operations WHERE key IS NOT NULL ORDER BY position")


def stop(client):
    client.process.terminate()
    client.process.wait(PATIENCE)


@contextlib.contextmanager
def frozen(client, ledger):
    with contextlib.closing(apsw.Connection(str(ledger))) as database:
        database.set_busy_timeout(10_000)
        database.execute("BEGIN IMMEDIATE")  # So that it does not freeze with the write lock.
        client.process.send_signal(signal.SIGSTOP)
    yield
    client.process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_node_sends_no_write_from_the_moment_that_its_ledger_is_gone(rig, ledger, loss):
    client = rig.http()
    client.call("pay", {"ref": "before"})
    LOSSES[loss](ledger)
    assert code(client.call("pay", {"ref": "a"}, key="k")) == "LEDGER_UNAVAILABLE"
    assert probe(client.port) == NO_LEDGER and code(client.call("echo")) is None
    stop(client)
    assert rig.effects() == ["before"] and "Restart this node" in rig.stderr()


def test_an_idle_node_notices_and_a_retry_on_the_next_ledger_pays_once(rig, ledger):
    one = rig.http()
    one.call("pay", {"ref": "before"})
    LOSSES["deleted"](ledger)
    until(lambda: f"{ledger} was deleted or moved" in rig.stderr())
    one.call("pay", {"ref": "a"}, key="k")
    rig.http().call("pay", {"ref": "a"}, key="k")
    assert rig.effects("a") == 1


def test_an_answer_that_cannot_be_recorded_is_not_called_a_success(rig, ledger):
    client = rig.stdio()
    client.call("echo")
    call = client.start("pay", {"ref": "a", "gate": "go"}, meta={"onceward/deadlineMs": 3000})
    until(rig.effects)
    LOSSES["deleted"](ledger)
    rig.mark("go")
    assert code(client.finish(call)) == "OUTCOME_UNKNOWN"
    client.process.terminate()
    client.process.wait(20)  # It tries to store the answer for `stop_within`, 10 s, but only once.


def test_a_commit_fails_if_its_files_went_while_it_was_made(ledger):
    async def main():
        async with contextlib.aclosing(await open_ledger(str(ledger))) as opened:
            with pytest.raises(LedgerError, match="deleted or moved"):
                await opened.commit(
                    lambda tx: (tx.signal("x"), remove(ledger, "-wal")), durable=True
                )

    asyncio.run(main())


@pytest.mark.parametrize("suffixes", [["-wal"], ["-shm"], ["-wal", "-shm"]], ids="".join)
def test_nodes_save_their_records_and_go_on_when_side_files_are_removed(rig, ledger, suffixes):
    one, two = rig.http(), rig.http()
    two.call("pay", {"ref": "a"}, key="a")
    running = one.start("pay", {"ref": "b", "gate": "go"}, key="b")
    until(lambda: rig.effects("b"))
    remove(ledger, *suffixes)
    until(lambda: rig.stderr().count("is open again") == 2)
    rig.mark("go")
    assert words(one.finish(running)) == "paid b"
    assert words(two.call("pay", {"ref": "c"}, key="c")) == "paid c" and probe(one.port) == READY
    one.kill()
    two.kill()
    assert keys(ledger) == ["a", "b", "c"] and broken_rules(str(ledger)) == []


def test_a_ledger_that_is_moved_without_its_log_still_gets_every_record(rig, ledger):
    rig.stdio().call("pay", {"ref": "a"}, key="k")
    moved = LOSSES["moved"](ledger)
    until(lambda: "Restart this node" in rig.stderr())
    assert keys(moved) == ["k"]


def test_the_old_log_is_not_played_into_a_ledger_that_took_its_place(rig, ledger):
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="k")
    expected = keys(other := another(ledger))
    other.replace(ledger)
    until(lambda: "Restart this node" in rig.stderr())
    assert keys(ledger) == expected and broken_rules(str(ledger)) == []


def test_a_stale_node_leaves_the_files_of_the_next_ledger_alone(rig, ledger):
    stale = rig.stdio()
    stale.call("pay", {"ref": "before"})
    with frozen(stale, ledger):
        LOSSES["deleted"](ledger)
        fresh = rig.stdio()
        fresh.call("pay", {"ref": "a"}, key="a")
    stop(stale)
    fresh.call("pay", {"ref": "b"}, key="b")
    fresh.kill()
    assert keys(ledger) == ["a", "b"]


@pytest.mark.parametrize("suffix", ["-wal", "-shm", pytest.param("", marks=on_linux)])
def test_nobody_opens_what_is_left_while_a_frozen_node_uses_it(rig, ledger, suffix, monkeypatch):
    monkeypatch.setattr(sqlite, "OPEN_TIMEOUT", 0)
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="k")
    with frozen(client, ledger):
        remove(ledger, suffix)
        with pytest.raises(LedgerError, match="still has the others open"):
            sqlite.Sqlite(ledger)


def test_a_node_does_not_reopen_beside_a_process_that_never_noticed(rig, ledger):
    client = rig.stdio()
    client.call("pay", {"ref": "a"}, key="a")
    with contextlib.closing(apsw.Connection(str(ledger))) as unaware:
        unaware.execute("SELECT count(*) FROM nodes").fetchall()
        remove(ledger, "-wal")
        assert code(client.call("pay", {"ref": "b"}, key="b")) == "LEDGER_UNAVAILABLE"
    assert words(client.call("pay", {"ref": "b"}, key="b")) == "paid b"
    assert keys(ledger) == ["a", "b"]


def test_checkpoints_and_a_failure_to_look_are_not_taken_for_a_loss(ledger, monkeypatch):
    def fail(path):
        raise OSError(12, "Cannot allocate memory")

    async def main():
        async with contextlib.aclosing(await open_ledger(str(ledger))) as opened:
            with monkeypatch.context() as patch, pytest.raises(LedgerError, match="allocate"):
                patch.setattr(open_files, "status_of", fail)
                await opened.commit(lambda tx: tx.signal("x"), durable=True)
            for mode in ("PASSIVE", "TRUNCATE", "RESTART"):
                tamper(str(ledger), f"PRAGMA wal_checkpoint({mode})")
                await opened.commit(lambda tx: tx.signal("x" * 100_000), durable=True)

    asyncio.run(main())


# The nodes' lock files


def lock_files(ledger):
    return list(Path(f"{ledger}-nodes").glob("*"))


def replace_by_copies(folder):
    for file in folder.iterdir():
        shutil.copyfile(file, copy := folder.with_name("copy"))
        copy.replace(file)


@pytest.mark.parametrize("spoil", [shutil.rmtree, pytest.param(replace_by_copies, marks=on_linux)])
def test_losing_the_lock_files_does_not_let_two_writers_overlap(rig, ledger, spoil):
    one, two = rig.stdio(), rig.stdio()
    two.call("echo")
    first = one.start("edit", {"ref": "e1", "path": "notes.md", "gate": "go"})
    until(lambda: rig.events("start"))
    with frozen(one, ledger):  # So it cannot put its file back.
        spoil(Path(f"{ledger}-nodes"))
        second = two.start("edit", {"ref": "e2", "path": "notes.md"})
        rig.reaches("queued", "edit")
        assert len(rig.operations("running")) == 1  # That command would have taken it over.
    until(lambda: len(lock_files(ledger)) == 2)
    rig.mark("go")
    assert [words(one.finish(first)), words(two.finish(second))] == ["edited e1", "edited e2"]
    assert [event["kind"] for event in rig.events("start", "end")] == ["start", "end"] * 2


def test_a_dead_node_whose_lock_file_is_missing_is_taken_over(rig, ledger):
    one = rig.stdio()
    one.start("edit", {"ref": "e1", "path": "notes.md", "gate": "never"})
    until(lambda: rig.events("start"))
    one.kill()
    shutil.rmtree(f"{ledger}-nodes")
    assert words(rig.stdio().call("edit", {"ref": "e2", "path": "notes.md"})) == "edited e2"


def test_a_node_that_was_taken_for_dead_registers_again(rig, ledger):
    rig.stdio().call("pay", {"ref": "a"})
    before = rig.rows("SELECT id FROM nodes")
    rig.rows("DELETE FROM nodes")
    assert until(lambda: rig.rows("SELECT id FROM nodes")) == before


# Repair


def test_repair_frees_what_check_finds_stuck_and_settles_nothing(location, quick_cli):
    load(location)
    unknown = "SELECT id FROM operations WHERE state = 'unknown' ORDER BY id"
    before = column(location, unknown), column(location, "SELECT name FROM fences")
    for _, sql in DAMAGE[:5]:
        tamper(location, sql)
    assert "onceward ledger repair" in quick_cli("ledger", "check", "--ledger", location).stdout
    run = quick_cli("ledger", "repair", "--json", "--ledger", location)
    assert {each["rule"] for each in json.loads(run.stdout)["repairs"]} == dict(DAMAGE[:5]).keys()
    assert run.returncode == 0 and broken_rules(location) == []
    assert (column(location, unknown), column(location, "SELECT name FROM fences")) == before


def test_repair_says_what_it_cannot_mend(location, quick_cli):
    load(location)
    tamper(location, dict(DAMAGE)["payloads"])
    run = quick_cli("ledger", "repair", "--ledger", location)
    assert run.returncode == 1 and "not repaired" in run.stdout and "not whole JSON" in run.stdout


def test_repair_takes_an_unrecorded_nodes_write_only_once_that_node_is_dead(rig, ledger):
    one = rig.stdio()
    one.start("edit", {"ref": "e1", "path": "notes.md", "gate": "never"})
    until(lambda: rig.events("start"))
    with frozen(one, ledger):
        shutil.rmtree(f"{ledger}-nodes")
        rig.rows("DELETE FROM nodes")
        left = rig.cli("ledger", "repair")
        assert left.returncode == 1 and "may be alive" in left.stdout
        assert rig.rows("SELECT state FROM operations") == [("running",)]
        one.kill()
    assert rig.cli("ledger", "repair").returncode == 0
    assert rig.rows("SELECT state FROM operations") == [("unknown",)]
    assert words(rig.stdio().call("edit", {"ref": "e2", "path": "notes.md"})) == "edited e2"
