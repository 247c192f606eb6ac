"""The real previous release, taken from git's history, shares a ledger with this one."""

import contextlib
import io
import json
import signal
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import postgres
import pytest
import rig as rigging
from clients import TIMED_OUT
from planning import plan, report, step
from rig import OLD, Rig, code, operation, until, words
from turns import id_of, start_running, start_waiting

RELEASE = "8550ed5"  # It has format 1.
LOST = {"ref": "lost", "fault": "die_after"}
# This release abridges the digest of so many zeros, unless an old node must recognise it.
ZEROS = {"ref": "zeros", "gate": "zeros", "n": [1e308] * 1000}
SAFE = {"onceward/locks": ["safe"]}
USES_FIRST = {**step("last"), "arguments": {"ref": "{{ steps.first.result.content[0].text }}"}}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """While this context is open, a rig starts the previous release."""
    command = ["git", "-C", Path(__file__).parents[2], "archive", RELEASE, "src"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"git's history lacks the release {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    onceward = ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-m", "onceward"]
    return lambda: mock.patch.object(rigging, "ONCEWARD", onceward)


@pytest.fixture
def rig(location, tmp_path):
    with contextlib.closing(Rig(tmp_path, location if "://" in location else None)) as rig:
        configure(rig)
        yield rig


def configure(rig, top="", lease="5s"):
    rig.configure("tools.bill.approve = true", top=f'lease = "{lease}"\n{top}')


def ledger_format(rig):
    return rig.rows("SELECT version FROM format" if rig.url else "PRAGMA user_version")[0][0]


def start_old(rig, release):
    with release():
        old = rig.stdio()
    old.call("pay", {"ref": "before"}, "before")
    assert ledger_format(rig) == 1
    return old


def state_of(rig, operation_id):
    return rig.rows(f"SELECT state, delivery FROM operations WHERE id = '{operation_id}'")[0]


def miss_answer(rig, client, arguments):
    """Its caller times out, and the write then ends."""
    call = start_running(rig, client, "pay", arguments)
    sent = id_of(rig, arguments["ref"])
    client.cancel(call, TIMED_OUT)
    until(lambda: state_of(rig, sent) == ("running", "missed"))
    rig.mark(arguments["gate"])
    until(lambda: state_of(rig, sent) == ("succeeded", "missed"))


def stop(client):
    client.process.terminate()
    client.process.wait(30)


def assert_replayed(result, text):
    assert text in words(result) and operation(result)["replayed"] and code(result) is None


def assert_sound(rig):
    assert rig.cli("ledger", "check").stdout == "The ledger is sound\n"
    assert "Traceback" not in rig.stderr()


def test_a_running_old_node_finishes_its_write_and_repeats_none_of_a_new_nodes(rig, release):
    old, running = start_old(rig, release), {"ref": "running", "gate": "go"}
    in_flight = start_running(rig, old, "pay", running, "running")

    new = rig.stdio()
    assert words(new.call("pay", {"ref": "keyed"}, "keyed")) == "paid keyed"
    assert ledger_format(rig) == 2
    joined = new.start("pay", running, "running")
    rig.mark("go")
    assert words(old.finish(in_flight)) == "paid running"
    assert_replayed(new.finish(joined), "paid running")

    assert_replayed(old.call("pay", {"ref": "keyed"}, "keyed"), "paid keyed")
    missed = {"ref": "missed", "gate": "missed"}
    miss_answer(rig, new, missed)
    assert_replayed(old.call("pay", missed), "paid missed")
    miss_answer(rig, new, ZEROS)
    assert_replayed(old.call("pay", ZEROS), "paid zeros")

    cut_short = {"ref": "cut short", "gate": "never"}
    start_running(rig, new, "pay", cut_short, None, SAFE)
    new.kill()
    until(lambda: state_of(rig, id_of(rig, "cut short"))[0] == "unknown")
    assert code(old.call("pay", cut_short, None, SAFE)) == "OUTCOME_UNKNOWN"
    assert code(old.call("pay", {"ref": "fenced"}, None, SAFE)) == "RESOURCE_IN_DOUBT"
    assert rig.effects() == ["before", "running", "keyed", "missed", "zeros", "cut short"]
    assert_sound(rig)


def test_an_old_node_goes_on_with_a_new_nodes_plan_from_its_answers(rig, release):
    old = start_old(rig, release)
    runner = rig.spawn(*plan(rig, step("first"), step("second", gate="never"), USES_FIRST))
    until(lambda: rig.effects("second"))
    runner.kill()
    until(lambda: rig.rows("SELECT 1 FROM plan_runs WHERE state = 'paused'"))
    old.manage("resolve", id_of(rig, "second"), outcome="done", note="seen")
    until(lambda: rig.rows("SELECT 1 FROM plan_runs WHERE state = 'succeeded'"))
    assert rig.effects() == ["before", "first", "second", "paid first"]
    assert_sound(rig)


def test_an_old_node_that_was_not_on_record_repeats_nothing_that_is_stored_inline(rig, release):
    """As when a replica was frozen for longer than its lease, and then comes back."""
    configure(rig, 'max_ledger_size = 1\nrepeat_window = "1h"')
    old = start_old(rig, release)
    (registered,) = rig.rows("SELECT * FROM nodes")
    until(lambda: not rig.rows("SELECT 1 FROM payloads"))  # Its housekeeping is at work.
    rig.rows("DELETE FROM nodes RETURNING 1")
    configure(rig)
    new, cut_short = rig.stdio(), {"ref": "cut short", "gate": "never"}
    new.call("pay", {"ref": "keyed"}, "keyed")
    missed = {"ref": "missed", "gate": "missed"}
    miss_answer(rig, new, missed)
    start_running(rig, new, "pay", cut_short, "cut short")
    assert rig.rows("SELECT count(inline_arguments) FROM operations") == [(3,)]
    rig.rows(f"INSERT INTO nodes VALUES {registered} RETURNING 1")
    new.kill()

    assert code(old.call("pay", {"ref": "keyed"}, "keyed")) == "RESULT_EXPIRED"
    assert_replayed(old.call("pay", missed), "paid missed")
    assert code(old.call("pay", cut_short, "cut short")) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["before", "keyed", "missed", "cut short"]
    shown = rig.show(id_of(rig, "cut short"))
    assert [entry["state"] for entry in shown["history"]] == ["running", "unknown"]
    assert shown["arguments"] == cut_short
    assert_sound(rig)


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
def test_an_old_replica_that_thaws_does_not_repeat_a_write_that_it_cannot_recognise(rig, release):
    old = start_old(rig, release)
    old.process.send_signal(signal.SIGSTOP)
    new = rig.stdio()
    new.call("pay", {"ref": "new"})
    until(lambda: rig.rows("SELECT pid FROM nodes") == [(new.process.pid,)])
    miss_answer(rig, new, ZEROS)
    old.process.send_signal(signal.SIGCONT)
    refused = old.call("pay", ZEROS)
    assert code(refused) == "LEDGER_UNAVAILABLE" and "Upgrade this node" in words(refused)
    assert_replayed(new.call("pay", ZEROS), "paid zeros")
    assert rig.effects() == ["before", "new", "zeros"]


def test_a_node_of_format_1_cannot_join_while_an_abridged_digest_is_undelivered(rig):
    join = "INSERT INTO nodes VALUES ('old', 1, 'serve', 0, '{}') RETURNING 1"
    client = rig.stdio()
    miss_answer(rig, client, ZEROS)
    with pytest.raises(Exception, match="Upgrade this node"):
        rig.rows(join)
    assert_replayed(rig.stdio().call("pay", ZEROS), "paid zeros")
    until(lambda: state_of(rig, id_of(rig, "zeros")) == ("succeeded", "done"))
    assert rig.rows(join) == [(1,)]


def test_replicas_roll_from_one_release_to_the_next(rig, release):
    with release():
        replicas = [rig.http(OLD), rig.http(OLD)]
    refs = []

    def every_replica_answers_for_every_write():
        refs.extend([f"ref {len(refs) + number}" for number in range(4)])
        calls = [(r, ref, r.start("pay", {"ref": ref}, ref)) for ref in refs for r in replicas]
        assert all(words(replica.finish(call)) == f"paid {ref}" for replica, ref, call in calls)

    every_replica_answers_for_every_write()
    assert ledger_format(rig) == 1
    for _ in range(2):
        replicas.append(rig.http(OLD, replicas[0].session))
        every_replica_answers_for_every_write()
        assert rig.rows("SELECT count(inline_result) FROM operations") == [(0,)]
        stop(replicas.pop(0))
        every_replica_answers_for_every_write()
    assert rig.rows("SELECT count(inline_result) FROM operations") == [(4,)]
    assert sorted(rig.effects()) == sorted(refs)
    assert_sound(rig)


def test_a_ledger_that_the_release_wrote_opens_whole_and_its_work_goes_on(rig, release):
    old, missed = start_old(rig, release), {"ref": "missed", "gate": "missed"}
    assert code(old.call("pay", LOST, "lost", SAFE)) == "OUTCOME_UNKNOWN"
    miss_answer(rig, old, missed)
    start_waiting(old, "bill", {"ref": "approved"}, "approved")
    until(lambda: rig.rows("SELECT 1 FROM operations WHERE pause = 'approval'"))
    with release():
        run = plan(rig, step("first"), step("second", fault="die_after"), USES_FIRST)
        assert rig.cli(*run).returncode == 3
        stop(old)
        before = [rig.show(each["id"]) for each in rig.operations()]
    assert ledger_format(rig) == 1 and len(before) == 6

    after = [rig.show(each["id"]) for each in rig.operations()]
    assert [
        {name: now[name] for name in then} for then, now in zip(before, after, strict=True)
    ] == before
    assert ledger_format(rig) == 2 and report(rig)["state"] == "paused"
    assert_sound(rig)

    new = rig.stdio()
    assert_replayed(new.call("pay", missed), "paid missed")
    assert code(new.call("pay", LOST, "lost", SAFE)) == "OUTCOME_UNKNOWN"
    assert code(new.call("pay", {"ref": "fenced"}, None, SAFE)) == "RESOURCE_IN_DOUBT"
    assert rig.cli("resolve", id_of(rig, "lost"), "--done").returncode == 0
    assert words(new.call("pay", {"ref": "fenced"}, None, SAFE)) == "paid fenced"
    (waiting,) = (each["id"] for each in after if each["state"] == "waiting")
    assert rig.cli("approve", waiting).returncode == 0
    until(lambda: rig.effects("approved"))
    assert rig.cli("resolve", report(rig)["blocker"], "--done").returncode == 0
    until(lambda: rig.rows("SELECT 1 FROM plan_runs WHERE state = 'succeeded'"))
    done_before = ["before", "lost", "missed", "first", "second"]
    assert rig.effects() == [*done_before, "fenced", "approved", "paid first"]


@pytest.mark.parametrize("location", ["postgres"], indirect=True)
def test_a_migration_that_must_wait_for_a_backup_holds_up_no_call(rig, release):
    old = start_old(rig, release)
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'"
    with postgres.connect(rig.url) as backup, backup.transaction():
        backup.execute("SELECT count(*) FROM onceward.operations")
        migrating = rig.spawn("call", "pay", json.dumps({"ref": "new"}), stdout=subprocess.DEVNULL)
        until(lambda: rig.rows(waiting))
        assert words(old.call("pay", {"ref": "meanwhile"})) == "paid meanwhile"
    assert migrating.wait(30) == 0 and rig.effects() == ["before", "meanwhile", "new"]
