"""The same checks hold for a call wherever it waits, and in whatever order it comes to be sent."""

import json
import signal
import subprocess

import pytest
from clients import HELLO
from rig import code, operation
from turns import start_waiting
from waiting import let_pass, until


@pytest.mark.parametrize("attempt", ["first", "second"])
def test_a_call_that_waits_for_a_restart_is_not_sent_once_its_server_is_removed(rig, attempt):
    script = 'touch starting; while [ -e shut ]; do sleep 0.05; done; exec "$@"'
    args = json.dumps(["-c", script, "sh", *rig.witness()])
    other = rig.table("other")
    bank = f'[servers.bank]\ncommand = "sh"\nargs = {args}\ntools.bill.effect = "idempotent"\n'
    rig.config.write_text(bank + other)
    client = rig.stdio()
    client.call("bank__echo")
    (rig.home / "shut").touch()
    (rig.home / "starting").unlink()
    if attempt == "first":
        client.call("bank__pay", {"ref": "x", "fault": "die_before"})
        call = client.start("bank__pay", {"ref": "a"})
    else:
        call = client.start("bank__bill", {"ref": "a", "fault": "die_before"})
    until((rig.home / "starting").exists)
    rig.config.write_text(other)
    client.process.send_signal(signal.SIGHUP)
    until(lambda: "removed server bank" in rig.stderr())
    let_pass(0.3)  # Past the reload's own look at the calls that are open.
    (rig.home / "shut").unlink()
    assert code(client.finish(call)) == ("DENIED" if attempt == "first" else "OUTCOME_UNKNOWN")
    assert rig.effects() == []


def test_a_deadline_holds_while_an_equal_writes_answer_is_on_its_way(rig):
    payment = {"ref": "a", "size": 2_000_000}
    slow, other = rig.spawn("serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE), rig.stdio()
    other.call("echo")

    def send(**message):
        slow.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        slow.stdin.flush()

    send(id=0, method="initialize", params=HELLO)
    slow.stdout.readline()  # The last that this client reads.
    send(id=1, method="tools/call", params={"name": "pay", "arguments": payment})
    until(lambda: rig.rows("SELECT 1 FROM operations WHERE tool = 'pay' AND state = 'succeeded'"))
    retry = other.call("pay", payment, meta={"onceward/deadlineMs": 200})
    assert (code(retry), operation(retry)["state"]) == ("DEADLINE_EXCEEDED", "aborted")
    assert rig.effects() == ["a"]


@pytest.mark.parametrize("held_back_by", ["approval", "a predecessor", "an abort"])
def test_no_stored_answer_is_given_once_an_earlier_admitted_write_has_overtaken_it(
    rig, held_back_by
):
    approve = "approve = \"args.ref == 'B'\"" if held_back_by == "approval" else ""
    rig.configure(f'[servers.bank.tools.pay]\nlocks = ["file"]\n{approve}')
    client, write = rig.stdio(), {"ref": "A", "gate": "go"}
    meta = {} if approve else {"onceward/after": ["first"]}
    early = start_waiting(client, "pay", {"ref": "B"}, "B", meta)
    if held_back_by == "an abort":
        client.cancel(early)
        rig.reaches("aborted")
    missed = client.start("pay", write)
    until(rig.effects)
    client.cancel(missed, "timed out")
    client.call("echo")
    rig.mark("go")
    rig.reaches("succeeded")
    if held_back_by == "approval":
        rig.cli("approve", rig.reaches("waiting")["id"])
    elif held_back_by == "a predecessor":
        client.call("echo", key="first")
    else:
        early = client.start("pay", {"ref": "B"}, "B")
    client.finish(early)
    client.call("pay", write)
    assert rig.effects() == ["A", "B", "A"]


@pytest.mark.parametrize("left", ["queued", "aborted"])
def test_a_write_that_only_queued_again_does_not_make_a_stored_answer_stale(rig, left):
    client, write = rig.stdio(), {"ref": "A", "gate": "go"}
    on_file, on_both = {"onceward/locks": ["file"]}, {"onceward/locks": ["file", "other"]}
    failing = {"ref": "B", "fault": "die_before"}
    lost = operation(client.call("pay", failing, key="B", meta=on_both))
    assert rig.cli("resolve", lost["id"], "--not-done").returncode == 0
    missed = client.start("pay", write, meta=on_file)
    until(rig.effects)
    client.cancel(missed, "timed out")
    client.call("echo")
    rig.mark("go")
    rig.reaches("succeeded")
    client.start("pay", {"ref": "C", "gate": "never"}, meta={"onceward/locks": ["other"]})
    until(lambda: rig.effects("C"))
    again = start_waiting(client, "pay", failing, "B", on_both)
    if left == "aborted":
        client.cancel(again)
        rig.reaches("aborted")
    assert operation(client.call("pay", write, meta=on_file))["replayed"]
    assert rig.effects() == ["A", "C"]
