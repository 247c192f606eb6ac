"""What a release stored opens whole in every later one. freeze.py makes the samples."""

import json
import shutil
from pathlib import Path

import apsw
import pytest
from freeze import FROZEN, LOST, RENT, checksums, configure, finished_plan
from rig import code, operation, words

from onceward.core.operation import State
from onceward.ledger import schema
from onceward.ledger.admin import copying, export_file, tables

FORMATS = range(1, tables.latest_format() + 1)
ADVICE = (
    "A released migration never changes: add a new one. "
    "For a format that is not released yet, run `.venv/bin/python tests/support/freeze.py`"
)


@pytest.mark.parametrize("version", FORMATS)
def test_no_shipped_migration_is_edited(version):
    frozen = FROZEN / str(version) / "migrations.json"
    assert frozen.exists() and checksums(version) == json.loads(frozen.read_text()), ADVICE


def as_a_file(rig, sample):
    Path(rig.ledger).touch(0o600)
    ledger = apsw.Connection(rig.ledger)
    ledger.execute((sample / "ledger.sql").read_text("utf-8"))
    assert {state for (state,) in ledger.execute("SELECT state FROM operations")} == set(State)
    ledger.close()
    return {"queued": "aborted", "waiting": "waiting"}  # Its nodes died.


def by_import(rig, sample):
    done = rig.cli("ledger", "import", str(sample / "export.jsonl"))
    assert done.returncode == 0, done.stderr
    return {"queued": "unknown", "waiting": "unknown"}  # Its nodes went on.


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize(
    "restore",
    [
        pytest.param(as_a_file, marks=pytest.mark.sqlite),
        pytest.param(by_import, marks=pytest.mark.postgres),
    ],
)
def test_a_frozen_ledger_opens_whole_and_its_keys_are_honoured(rig, version, restore):
    configure(rig)
    expected = {state: state for state in State} | {"running": "unknown"}
    expected |= restore(rig, FROZEN / str(version))
    stored = rig.operations()
    assert {each["key"]: each["state"] for each in stored if each["key"] in expected} == expected
    assert rig.cli(*finished_plan(rig)).returncode == 0

    client = rig.stdio()
    again = client.call("pay", RENT, "succeeded")
    assert words(again) == "paid rent" and operation(again)["replayed"]
    assert code(client.call("pay", LOST, "unknown")) == "OUTCOME_UNKNOWN"
    fenced = client.call("pay", {"ref": "new"}, meta={"onceward/locks": ["safe"]})
    assert code(fenced) == "RESOURCE_IN_DOUBT"
    (task,) = (each["id"] for each in stored if each["arguments"] == {"ref": "task"})
    assert words(client.request("tasks/result", {"taskId": task})) == "paid task"
    assert rig.calls() == []
    assert words(client.call("pay", {"ref": "new"}, "new")) == "paid new"
    assert rig.cli("ledger", "check").stdout == "The ledger is sound\n"


def test_an_old_export_is_migrated_as_it_is_imported(location, tmp_path, monkeypatch):
    later = shutil.copytree(schema.MIGRATIONS, tmp_path / "migrations")
    (later / "999.sql").write_text(
        """ALTER TABLE operations ADD COLUMN shout TEXT;
           UPDATE operations SET shout = upper(key);"""
    )
    monkeypatch.setattr(schema, "MIGRATIONS", later)
    with (FROZEN / "1" / "export.jsonl").open("rb") as file:
        copying.create(location, export_file.Reader(file, "sample").contents())
    with copying.snapshot(location) as ledger:
        assert ledger.format == len(FORMATS) + 1
        assert ledger.rows("SELECT key FROM operations WHERE shout = 'FAILED'") == [("failed",)]
