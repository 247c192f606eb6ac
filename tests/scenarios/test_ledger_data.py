"""`onceward ledger`: check, backup, export, import and prune, on both databases."""

import asyncio
import contextlib
import io
import json
import os
import subprocess
import time
import tracemalloc
from pathlib import Path

import apsw
import postgres
import pytest
from freeze import FROZEN, RENT, configure, open_plan
from rig import ONCEWARD, code, operation, until, words
from turns import start_running, start_waiting

from onceward.ledger import LedgerError, open_ledger
from onceward.ledger.admin import checking, copying, export_file, files, pruning, tables

SAMPLE = FROZEN / str(tables.latest_format()) / "export.jsonl"
WHOLE = SAMPLE.read_bytes()
LINES = WHOLE.splitlines(keepends=True)
SUCCEEDED = "(SELECT id FROM operations WHERE key = 'succeeded')"


def load(location, data=WHOLE):
    return copying.create(location, export_file.Reader(io.BytesIO(data), "sample").contents())


def exported(location):
    with copying.snapshot(location) as ledger:
        return list(export_file.lines(copying.contents(ledger)))


def rows(location):
    return [json.loads(line).get("row") for line in exported(location)]


def column(location, sql):
    with copying.snapshot(location) as ledger:
        return [row[0] for row in ledger.rows(sql)]


def tamper(location, sql):
    if "://" in location:
        with postgres.connect(location) as connection:
            connection.execute(f"SET search_path = onceward; {sql}")
    else:
        with contextlib.closing(apsw.Connection(location)) as connection:
            connection.execute(sql).fetchall()


def broken_rules(location):
    with copying.snapshot(location) as ledger:
        return [problem.rule for problem in checking.problems(ledger)]


def is_absent(location):
    if "://" in location:
        return not postgres.query(location, "SELECT 1 FROM pg_namespace WHERE nspname = 'onceward'")
    return not list(Path(location).parent.glob("ledger.db*"))


def ok(rig, *args):
    done = rig.cli("ledger", *args)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def sample(location):
    load(location)
    return location


@pytest.mark.sqlite
def test_a_ledger_moves_to_postgres_and_back_with_every_row_and_its_keys(rig, database):
    calls = {"rent": RENT, "large": {"ref": "large", "text": "x" * 2_500_000}}
    client = rig.stdio()
    first = [words(client.call("pay", arguments, key)) for key, arguments in calls.items()]
    client.process.stdin.close()
    client.process.wait()
    original = rows(rig.ledger)

    told = json.loads(ok(rig, "export", "out.jsonl", "--json").stdout)
    assert (told["operations"], told["keys"], told["live_nodes"]) == (2, 2, 0)
    assert (rig.home / "out.jsonl").stat().st_mode & 0o777 == 0o600
    ok(rig, "import", "out.jsonl", "--ledger", database)
    back = rig.home / "back.db"
    out = rig.spawn("ledger", "export", "-", "--ledger", database, stdout=subprocess.PIPE)
    into = rig.spawn("ledger", "import", "-", "--ledger", str(back), stdin=out.stdout)
    assert (into.wait(), out.wait()) == (0, 0), rig.stderr()
    assert rows(database) == rows(str(back)) == original
    assert back.stat().st_mode & 0o777 == 0o600

    client = rig.stdio(args=("serve", "--ledger", database))
    again = [client.call("pay", arguments, key) for key, arguments in calls.items()]
    assert list(map(words, again)) == first and all(operation(a)["replayed"] for a in again)
    assert words(client.call("pay", {"ref": "next"})) == "paid next"
    assert rig.effects() == ["rent", "large", "next"]


def test_every_kind_of_row_survives_a_copy(tmp_path, database):
    first, last = str(tmp_path / "first.db"), str(tmp_path / "last.db")
    load(first)
    tamper(first, "UPDATE operations SET inline_arguments = x'22e282'")  # In mid-character.
    tamper(first, "INSERT INTO plan_steps SELECT id, char(0, 1, 2, 92), 1, TRUE FROM plan_runs")
    load(database, b"".join(exported(first)))
    load(last, b"".join(exported(database)))
    assert rows(first) == rows(database) == rows(last)
    assert column(database, "SELECT DISTINCT inline_arguments FROM operations") == [b'"\xe2\x82']
    for table in ("fences", "plan_steps", "agent_calls", "sessions", "events"):
        assert column(last, f"SELECT 1 FROM {table}"), table


@pytest.mark.parametrize(
    "on", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("sqlite", "postgres")]
)
def test_a_backup_does_not_repeat_what_the_original_went_on_to_do(rig, on):
    configure(rig)
    client, door = rig.stdio(), {"onceward/locks": ["door"]}
    calls = {"running": {"ref": "running", "gate": "go"}, "queued": {"ref": "queued"}}
    start_running(rig, client, "pay", calls["running"], "running", door)
    start_waiting(client, "pay", calls["queued"], "queued", door)
    run = rig.spawn(*open_plan(rig))
    until(lambda: rig.effects("first"))
    assert "in use, by 2 nodes" in ok(rig, "backup", "copy.db").stderr
    rig.mark("go")
    assert run.wait() == 0
    until(lambda: rig.effects("queued"))

    copy = str(rig.home / "copy.db")
    restored = rig.stdio(args=("serve", "--ledger", copy))
    for key, arguments in calls.items():
        assert code(restored.call("pay", arguments, key)) == "OUTCOME_UNKNOWN"
    assert column(copy, "SELECT state FROM plan_runs WHERE blocker IS NULL") == ["paused"]
    assert sorted(rig.effects()) == ["first", "queued", "running", "second"]
    assert broken_rules(copy) == broken_rules(rig.ledger) == []
    assert rig.cli("plan", "resume", "open", "--ledger", copy).returncode == 3


@pytest.mark.sqlite
def test_a_node_that_died_before_the_copy_is_known_to_have_sent_no_more(rig):
    client, door = rig.stdio(), {"onceward/locks": ["door"]}
    start_running(rig, client, "pay", {"ref": "a", "gate": "go"}, None, door)
    start_waiting(client, "pay", {"ref": "b"}, None, door)
    client.kill()
    assert ok(rig, "backup", "copy.db").stderr == ""
    states = column(str(rig.home / "copy.db"), "SELECT state FROM operations ORDER BY position")
    assert states == ["unknown", "aborted"]


def test_an_export_is_of_one_moment_and_holds_up_no_writer(sample):
    if "://" not in sample:
        tamper(sample, "PRAGMA journal_mode = WAL")  # As any node does.
    before = rows(sample)
    with copying.snapshot(sample) as ledger:
        lines = export_file.lines(copying.contents(ledger))
        start = [next(lines) for _ in range(3)]
        tamper(sample, "DELETE FROM payloads; DELETE FROM operations")
        assert [json.loads(line).get("row") for line in [*start, *lines]] == before
    assert rows(sample) != before


def test_a_copy_holds_few_rows_at_a_time(sample, tmp_path):
    tamper(
        sample,
        f"""WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000)
            INSERT INTO secrets SELECT 'filler ' || i, '{"x" * 10_000}' FROM n""",
    )
    path = tmp_path / "out.jsonl"
    tracemalloc.start()
    try:
        with copying.snapshot(sample) as ledger, path.open("wb") as file:
            file.writelines(export_file.lines(copying.contents(ledger)))
        with path.open("rb") as file:
            copying.create(str(tmp_path / "new.db"), export_file.Reader(file, "out").contents())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 10


def test_a_cut_or_damaged_export_is_refused_whole_with_its_line(location):
    last, flipped = len(LINES), LINES[59].replace(b'"row":[', b'"row":[ ')
    newer = LINES[0].replace(b'"onceward_export":1', b'"onceward_export":2')
    for lines, cause in [
        ([], "Line 1: it is empty"),
        ([b'{"mcpServers": {}}\n'], "Line 1: this is not the header"),
        ([b"SQLite format 3\0"], "Line 1: it is a SQLite file"),
        ([newer, *LINES[1:]], "Line 1: it is from a newer Onceward"),
        (LINES[:-1], f"Line {last}: it is cut short"),
        ([*LINES[:59], LINES[59][:40]], "Line 60: it is cut short"),
        ([*LINES[:59], flipped, *LINES[60:]], "Line 60: the checksum is wrong"),
        ([*LINES[:59], *LINES[60:]], "Line 60: the checksum is wrong"),
        ([*LINES[:60], *LINES[59:]], "Line 61: the checksum is wrong"),
        (LINES + LINES, f"Line {last + 1}: something follows the end marker"),
    ]:
        with pytest.raises(LedgerError, match=cause):
            load(location, b"".join(lines))
        assert is_absent(location)
    as_windows_saves_it = b"\xef\xbb\xbf" + WHOLE.replace(b"\n", b"\r\n") + b"\r\n"
    assert load(location, as_windows_saves_it).plan_runs == 2


def test_an_export_that_has_one_key_twice_is_refused_whole(location, tmp_path):
    load(source := str(tmp_path / "source.db"))
    tamper(source, "DROP INDEX one_operation_per_key; UPDATE operations SET key = 'same'")
    with pytest.raises(LedgerError, match=r"(?i)unique constraint"):
        load(location, b"".join(exported(source)))
    assert is_absent(location)


def test_a_ledger_is_imported_checked_and_exported_through_a_pooler(cluster, database):
    with cluster.pooled(database) as pooled:
        load(pooled)
        assert broken_rules(pooled) == [] and rows(pooled) == rows(database)


@pytest.mark.sqlite
@pytest.mark.parametrize("command", ["backup", "export"])
def test_a_copy_that_does_not_fit_leaves_nothing(rig, command):
    load(rig.ledger)
    small = ["sh", "-c", 'ulimit -f 8; exec "$@"', "sh"]
    done = rig.run([*small, *ONCEWARD, "ledger", command, "copy"])
    assert done.returncode == 1 and " copy: " in done.stderr
    assert not list(rig.home.glob("copy*"))


def test_an_import_overwrites_no_ledger(sample):
    before = rows(sample)
    with pytest.raises(LedgerError, match="never overwritten"):
        load(sample)
    assert rows(sample) == before


def test_no_ledger_is_made_beside_the_log_of_an_earlier_one(tmp_path):
    (tmp_path / "ledger.db-wal").touch()
    with pytest.raises(LedgerError, match="-wal exists already"):
        load(str(tmp_path / "ledger.db"))


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_not_overwritten(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with files.new_file(tmp_path / "ours") as draft:
        draft.write_text("ours")
    with pytest.raises(LedgerError, match="File exists"), files.new_file(tmp_path / "theirs"):
        (tmp_path / "theirs").write_text("theirs")
    assert {f.name: f.read_text() for f in tmp_path.iterdir()} == {
        "ours": "ours",
        "theirs": "theirs",
    }


@pytest.mark.sqlite
def test_an_import_that_is_stopped_leaves_nothing(rig):
    process = rig.spawn("ledger", "import", "-", stdin=subprocess.PIPE)
    process.stdin.write(b"".join(LINES[:60]))
    process.stdin.flush()
    until(lambda: list(rig.home.glob("*.partial")))
    process.terminate()
    assert process.wait() == 143 and is_absent(rig.ledger)


def test_a_signal_just_as_the_draft_is_made_leaves_nothing(tmp_path, monkeypatch):
    def stopped(*args, real=os.open, **more):
        os.close(real(*args, **more))
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "open", stopped)
        files.new_file(tmp_path / "copy.db").__enter__()
    assert list(tmp_path.iterdir()) == []


DAMAGE = [
    ("missing_fences", "DELETE FROM fences"),
    ("stale_fences", f"INSERT INTO fences VALUES ('x', {SUCCEEDED})"),
    ("locks", f"INSERT INTO locks (name, operation, exclusive) VALUES ('x', {SUCCEEDED}, TRUE)"),
    ("owners", "UPDATE plan_runs SET owner = 'nobody' WHERE key = 'open'"),
    ("doubt", "UPDATE operations SET lost_at = NULL WHERE key = 'unknown'"),
    ("history", "UPDATE operations SET state = 'succeeded' WHERE key = 'failed'"),
    ("orphans", "DELETE FROM operations WHERE key = 'aborted'"),
    ("payloads", "UPDATE operations SET inline_result = substr(inline_result, 1, 9)"),
    ("plan_runs", "UPDATE plan_runs SET tools = '{'"),
    ("operations", "UPDATE operations SET effect = 'wrote' WHERE key = 'succeeded'"),
    ("secret", "DELETE FROM secrets"),
]


def test_check_names_each_rule_that_is_broken(sample):
    assert broken_rules(sample) == []
    for done, (_, sql) in enumerate(DAMAGE, 1):
        tamper(sample, sql)
        assert set(broken_rules(sample)) == {rule for rule, _ in DAMAGE[:done]}
    tamper(sample, "DROP INDEX one_operation_per_key")
    assert broken_rules(sample) == ["schema"]


def test_check_finds_a_sequence_that_a_restore_by_hand_left_behind(database):
    load(database)
    tamper(database, "ALTER TABLE operations ALTER position RESTART")
    assert broken_rules(database) == ["database"]


@pytest.mark.sqlite
def test_check_finds_a_file_that_is_exposed_overwritten_or_cut(rig):
    load(rig.ledger)
    file = Path(rig.ledger)
    file.chmod(0o644)
    assert broken_rules(rig.ledger) == ["permissions"]
    whole = file.read_bytes()
    (page,) = column(rig.ledger, "SELECT rootpage FROM sqlite_schema WHERE name = 'history'")
    file.write_bytes(whole[: (page - 1) * 2048] + b"\xff" * 2048 + whole[page * 2048 :])
    checked = rig.cli("ledger", "check", "--json")
    told = json.loads(checked.stdout)
    assert (checked.returncode, told["ok"], told["problems"][0]["rule"]) == (1, False, "database")
    copied = rig.cli("ledger", "backup", "copy.db")
    assert copied.returncode == 1 and "ledger.db: it is corrupt" in copied.stderr
    assert not list(rig.home.glob("copy.db*"))
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(LedgerError, match="it is corrupt"):
        broken_rules(rig.ledger)


def prune(location, *, age=0, is_dry_run=False):
    async def run():
        async with contextlib.aclosing(await open_ledger(location)) as ledger:
            before = None if age is None else time.time() - age
            return await pruning.prune(ledger, pruning.Order(before, is_dry_run))

    return asyncio.run(run())


def test_prune_removes_what_its_dry_run_counted_and_nothing_unsettled(sample, monkeypatch):
    monkeypatch.setattr(pruning, "STEP", 3)
    before = rows(sample)
    assert prune(sample, age=None) == prune(sample, age=200 * 365 * 86400) == {}
    counted = prune(sample, is_dry_run=True)
    assert rows(sample) == before
    assert prune(sample) == counted
    assert counted == {"operations": 9, "keys": 6, "plan_runs": 1, "agent_runs": 1, "kept": 5}
    assert column(sample, "SELECT state FROM operations") == ["unknown"] * 5
    assert column(sample, "SELECT key FROM plan_runs") == ["open"]
    assert broken_rules(sample) == []


def test_prune_keeps_settled_calls_that_open_work_or_a_retry_needs(sample):
    tamper(
        sample,
        """UPDATE plan_runs SET state = 'paused'; UPDATE agent_runs SET state = 'idle';
           UPDATE operations SET delivery = 'missed' WHERE key = 'failed';
           UPDATE operations SET after = '["succeeded"]' WHERE key = 'queued'""",
    )
    prune(sample)
    kept = column(sample, "SELECT key FROM operations WHERE state != 'unknown' ORDER BY position")
    assert [key.split("/")[0] for key in kept] == ["succeeded", "failed", "plan", "plan", "agent"]
    tamper(sample, "UPDATE operations SET keep_for = 0")
    assert prune(sample, age=None) == {"operations": 1, "keys": 1, "kept": 9}


def test_a_pruned_key_runs_again_as_prune_says(rig):
    client = rig.stdio()
    client.call("pay", RENT, "rent")
    until(lambda: column(rig.ledger, "SELECT delivery FROM operations") == ["done"])
    assert rig.cli("ledger", "prune", "--older-than", "0").returncode == 2
    pruned = ok(rig, "prune", "--older-than", "0s")
    assert pruned.stdout.startswith("Removed 1 operation with 1 key")
    assert "no longer honoured" in pruned.stderr
    client.call("pay", RENT, "rent")
    assert rig.effects() == ["rent", "rent"]


@pytest.mark.parametrize(
    ("command", "on_postgres"),
    [
        ("log", False),
        ("resolve 1234 --done", True),
        ("plan resume 1234", False),
        ("ledger check", True),
        ("ledger export out.jsonl", False),
        ("ledger prune", False),
    ],
)
def test_a_mistyped_ledger_is_reported_and_not_made(rig, request, command, on_postgres):
    typo = request.getfixturevalue("database") if on_postgres else str(rig.home / "ledger.db")
    done = rig.cli(*command.split(), "--ledger", typo)
    assert (done.returncode, done.stdout) == (1, "") and "There is no ledger at" in done.stderr
    assert is_absent(typo)
