"""Freezes the latest format in frozen/: a sample ledger, and its migrations' checksums.

Run it for a format that no release has had yet. The files of a released one never change.
"""

import contextlib
import hashlib
import json
import os
import shlex
import sqlite3
import tempfile
from pathlib import Path

import apsw
from planning import plan, step
from rig import OLD, Rig, until
from turns import start_running, start_waiting

import onceward
from onceward.ledger.admin import copying, export_file, tables
from onceward.ledger.schema import MIGRATIONS

FROZEN = Path(__file__).parent / "frozen"
# A key belongs to a server's command and folder, so these must be the same on every machine.
CONFIG = """retention = "36500d"
[servers.bank]
command = "witness"
cwd = "/"
prefix = ""
env = {{ PATH = {path} }}
tools.bill.approve = true
"""
RENT = {"ref": "rent", "to": "Zoë", "amount": 10**30}
LOST = {"ref": "lost", "fault": "die_after"}


def configure(rig):
    script = rig.home / "witness"
    script.write_text(f"#!/bin/sh\nexec {shlex.join(rig.witness('--revisions', OLD))}\n")
    script.chmod(0o700)
    rig.config.write_text(CONFIG.format(path=json.dumps(f"{rig.home}{os.pathsep}{os.defpath}")))


def finished_plan(rig):
    return plan(rig, step("one"), step("two"), key="finished")


def open_plan(rig):
    return plan(rig, step("first", gate="go"), step("second"), key="open")


def checksums(version):
    files = sorted(MIGRATIONS.rglob(f"{version:03}.sql"))
    return {
        file.relative_to(MIGRATIONS).as_posix(): hashlib.sha256(
            file.read_text().encode()
        ).hexdigest()
        for file in files
    }


def fill(rig):
    """Leaves an operation in each state, with its nodes still at work."""
    client = rig.stdio()
    client.call("pay", RENT, "succeeded")
    client.call("pay", {"ref": "declined", "fault": "error"}, "failed")
    client.call("pay", {"ref": "early"}, "aborted", {"onceward/after": ["failed"]})
    client.call("pay", LOST, "unknown", {"onceward/locks": ["safe"]})
    client.call("pay", {"ref": "keyless"})
    task = client.request("tools/call", {"name": "pay", "arguments": {"ref": "task"}, "task": {}})
    client.request("tasks/result", {"taskId": task["task"]["taskId"]})
    assert rig.cli(*finished_plan(rig)).returncode == 0
    with (
        onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway,
        gateway.context("Pay the gas", key="agent") as context,
    ):
        context.prompt()
        context.record(onceward.Turn(calls=(onceward.ToolCall("1", "pay", '{"ref": "gas"}'),)))
        context.prompt()
        context.record(onceward.Turn("Paid"))
    rig.http(OLD).call("pay", {"ref": "streamed"}, meta={"progressToken": 1})
    door = {"onceward/locks": ["door"]}
    start_running(rig, client, "pay", {"ref": "running", "gate": "go"}, "running", door)
    start_waiting(client, "pay", {"ref": "queued"}, "queued", door)
    start_waiting(client, "bill", {"ref": "waiting"}, "waiting")
    rig.spawn(*open_plan(rig))
    until(lambda: rig.effects("first"))


def freeze(rig, folder, version):
    copy = rig.home / "copy.db"
    with contextlib.closing(apsw.Connection(rig.ledger)) as ledger:
        ledger.execute("VACUUM INTO ?", [str(copy)])
    with contextlib.closing(sqlite3.connect(copy, isolation_level=None)) as ledger:
        ledger.execute("UPDATE operations SET processes = 'remote' WHERE processes != ''")
        marks = [
            f"PRAGMA {name} = {ledger.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version")
        ]
        (folder / "ledger.sql").write_text("\n".join([*marks, *ledger.iterdump(), ""]), "utf-8")
    with copying.snapshot(str(copy)) as ledger:
        (folder / "export.jsonl").write_bytes(b"".join(export_file.lines(copying.contents(ledger))))
    (folder / "migrations.json").write_text(json.dumps(checksums(version), indent=2) + "\n")


if __name__ == "__main__":
    latest = tables.latest_format()
    (FROZEN / str(latest)).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Rig(Path(home))) as rig:
        configure(rig)
        fill(rig)
        freeze(rig, FROZEN / str(latest), latest)
    print(f"Froze format {latest}")
