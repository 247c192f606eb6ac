"""The command line, run as a person or a script would run it."""

import contextlib
import getpass
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import apsw
import pytest
from rig import PATIENCE, code, operation, until, words

import onceward

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
APPROVAL = "[servers.bank.tools.pay]\napprove = true"
BIG = "123456789012345678901234567890.10"
HOSTILE = "\x1b]0;x\x07\x9b2J\u202e\u200f\r[/bold][red]:smile:"
COMMANDS = "demo wrap serve call tools status log show resolve cancel approve deny undo drill"


def pay(rig, *flags, **arguments):
    return rig.cli("call", "pay", json.dumps(arguments), *flags)


def start_paying(rig, **arguments):
    return rig.spawn("call", "pay", json.dumps(arguments), **PIPES)


def lose(rig, ref="a"):
    assert pay(rig, ref=ref, fault="die_after").returncode == 3
    return rig.operations("unknown")[-1]["id"]


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def fill(client, count, size=0):
    for call in [client.start("echo", {"text": f"{n}" + " " * size}) for n in range(count)]:
        client.finish(call)


@contextlib.contextmanager
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def on_a_terminal(rig, *args):
    rig.env |= {"COLUMNS": "80", "TERM": "xterm", "NO_COLOR": "1"}
    ours, theirs = pty.openpty()
    process = rig.spawn(*args, stdout=theirs, stderr=theirs)
    os.close(theirs)
    seen = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 65536):
            seen += chunk
    os.close(ours)
    process.wait(PATIENCE)
    return re.sub(r"\x1b\[[0-9;]*m", "", seen.decode()).replace("\r\n", "\n")


def test_help_lists_every_command_and_the_reference_has_every_flag(rig):
    listed = rig.cli("--help").stdout
    reference = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    for command in COMMANDS.split():
        assert f"\n  {command} " in listed and f"onceward {command}" in reference
        flags = set(re.findall(r"--[a-z-]+", rig.cli(command, "--help").stdout))
        assert "--help" in flags and flags <= set(re.findall(r"--[a-z-]+", reference))
    assert rig.cli("--version").stdout == f"onceward {onceward.__version__}\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["lgo"], "lgo"),
        (["log", "--state", "lost"], "lost"),
        (["log", "--limit", "-1"], "--limit"),
        (["show"], "ID"),
        (["resolve", "abc"], "--not-done"),
        (["resolve", "abc", "--done", "--not-done"], "--not-done"),
        (["call", "pey"], "pey"),
        (["call", "pay", "{ref: 1}"], "not JSON"),
        (["call", "pay", '{"ref": "a"}, "more": {}'], "not JSON"),
        (["call", "pay", "[]"], "object"),
        (["call", "pay", '{"a":' * 300 + "1" + "}" * 300], "deeper"),
        (["call", "pay", '{"ref": "a"}', "--key", ""], "key"),
        (["tools", "--config", "absent.toml"], "absent.toml"),
    ],
    ids=lambda value: " ".join(value)[:40] if isinstance(value, list) else "",
)
def test_bad_usage_is_one_line_and_status_2(rig, args, cause):
    run = rig.cli(*args)
    (line,) = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (2, "") and cause in line
    assert rig.calls() == []


def test_call_prints_the_answer_and_shows_progress_beside_it(rig):
    run = pay(rig, ref="a")
    assert (run.returncode, run.stdout) == (0, "paid a\n")
    assert run.stderr.startswith("onceward: 1") and rig.effects() == ["a"]


def test_a_key_runs_once_and_no_key_runs_each_time(rig):
    first, again = (json.loads(pay(rig, "--key", "k", "--json", ref="a").stdout) for _ in "12")
    assert words(again) == "paid a" and operation(again) == operation(first) | {"replayed": True}
    reused = pay(rig, "--key", "k", ref="b")
    assert reused.returncode == 1 and "KEY_REUSED" in reused.stderr
    assert [pay(rig, ref="c").stdout for _ in "12"] == ["paid c\n"] * 2
    assert rig.effects() == ["a", "c", "c"]


def test_arguments_from_stdin_keep_their_numbers_all_the_way_to_the_log(rig):
    process = rig.spawn("call", "pay", "-", stdin=subprocess.PIPE, **PIPES)
    out, _ = process.communicate(f'{{\n  "ref": "a",\n  "amount": {BIG}\n}}\n', PATIENCE)
    assert out == "paid a\n"
    (line,) = rig.cli("log", "--json").stdout.splitlines()
    assert BIG in line and BIG in rig.cli("show", json.loads(line)["id"]).stdout


def test_both_kinds_of_failure_are_status_1_and_stand_beside_their_calls(rig):
    declined, refused = pay(rig, ref="a", fault="error"), pay(rig, ref="b", fault="rpc_error")
    assert (declined.returncode, declined.stdout) == (1, "declined a\n")
    assert refused.returncode == 1 and "no funds for b" in refused.stderr
    first, second = rig.operations("failed")
    assert words(first["result"]) == "declined a" and second["error"]["data"] == {"short": 5}
    _, one, two = rig.cli("log").stdout.splitlines()
    assert one.startswith(first["id"][-8:]) and '"a"' in one and one.endswith("declined a")
    assert '"b"' in two and two.endswith("no funds for b")


def test_call_waits_past_answer_within(rig):
    rig.configure(top='answer_within = "0.1s"')
    assert pay(rig, ref="a", hold=0.6).stdout == "paid a\n"


def test_an_answer_that_could_not_be_printed_goes_to_the_retry(rig):
    with closed_pipe() as pipe:
        assert rig.spawn("call", "pay", '{"ref": "a"}', stdout=pipe).wait(PATIENCE) == 1
    retry = pay(rig, ref="a")
    assert "not run again" in retry.stdout and "paid a" in retry.stdout
    assert rig.effects() == ["a"]


def test_ctrl_c_cancels_a_write_and_says_that_it_may_have_happened(rig):
    process = start_paying(rig, ref="a", gate="never")
    until(rig.effects)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate(timeout=PATIENCE)
    (lost,) = rig.operations("unknown")
    assert process.returncode == 3 and f"onceward resolve {lost['id'][-8:]}" in err
    assert rig.events("cancel") and rig.servers_alive() == []


def test_ctrl_c_before_the_call_is_sent_leaves_no_effect(rig):
    rig.configure(APPROVAL)
    process = start_paying(rig, ref="a")
    assert "approv" in process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 1 and "no effect" in process.stderr.read()
    assert rig.operations("aborted") and rig.calls() == []


def test_sigterm_lets_a_sent_write_finish_for_the_retry(rig):
    process = start_paying(rig, ref="a", hold=1.5)
    until(rig.effects)
    process.terminate()
    assert process.wait(PATIENCE) == 1
    assert "paid a" in pay(rig, ref="a", hold=1.5).stdout and rig.effects() == ["a"]


def test_a_lost_write_needs_a_decision_and_the_history_says_whose(rig):
    rig.configure('locks = ["safe"]')
    lost = lose(rig)
    fenced, status = pay(rig, ref="b"), rig.cli("status")
    assert fenced.returncode == 3 and "RESOURCE_IN_DOUBT" in fenced.stderr
    assert status.returncode == 3 and lost[-8:] in status.stdout
    assert rig.cli("resolve", lost[-8:], "--done", "--note", "on the statement").returncode == 0
    shown = rig.show(lost)
    last = shown["history"][-1]
    assert (last["state"], last["actor"]) == ("succeeded", getpass.getuser())
    assert "on the statement" in last["reason"] and shown["conflict"] is None
    assert [attempt["result"] for attempt in shown["attempts"]] == ["maybe sent"]
    assert rig.cli("resolve", lost, "--not-done").returncode == 1
    assert pay(rig, ref="b").returncode == rig.cli("status").returncode == 0
    assert rig.effects() == ["a", "b"]


def test_show_reveals_an_answer_that_contradicts_a_decision(rig):
    rig.configure('[servers.bank.tools.pay]\ndeadline = "1s"', flags=["--on-cancel", "answer"])
    client = rig.stdio()
    client.call("echo")
    lost = operation(client.call("pay", {"ref": "a", "gate": "go"}))["id"]
    rig.cli("resolve", lost, "--not-done")
    rig.mark("go")
    assert "contradicts" in until(lambda: rig.show(lost)["conflict"])
    assert "Conflict" in rig.cli("show", lost).stdout


def test_looking_needs_no_configuration_and_takes_over_from_the_dead(rig):
    process = start_paying(rig, ref="a", gate="never")
    until(rig.effects)
    process.kill()
    process.wait()
    rig.await_leases()
    rig.config.write_text("this is [ not toml")
    ledger, rig.ledger = rig.ledger, str(rig.home / "another.db")
    (found,) = lines(rig.cli("log", "--json", "--ledger", ledger).stdout)
    assert found["state"] == "unknown" and rig.operations() == []


def test_an_id_must_name_exactly_one_operation(rig):
    fill(rig.stdio(), 2)
    shared = rig.operations()[0]["id"][:2]  # An id starts with the time.
    for part, cause in [(shared, "Several"), ("%", "No operation")]:
        run = rig.cli("show", part)
        assert run.returncode == 1 and cause in run.stderr


def test_cancel_reaches_another_node_and_tells_what_is_in_doubt(rig):
    process = start_paying(rig, ref="a", gate="never")
    until(rig.effects)
    cancelled = rig.cli("cancel", rig.reaches("running")["id"], "--json")
    assert (cancelled.returncode, json.loads(cancelled.stdout)["state"]) == (3, "unknown")
    assert process.wait(PATIENCE) == 3


def test_approve_shows_exactly_what_it_lets_through(rig):
    rig.configure(APPROVAL)
    memo = "word  " * 100
    process = rig.spawn("call", "pay", f'{{"ref": "a", "n": {BIG}, "memo": "{memo}"}}', **PIPES)
    waiting = rig.reaches("waiting")["id"]
    assert rig.effects() == []
    approved = rig.cli("approve", waiting)
    assert approved.returncode == 0 and BIG in approved.stdout and memo in approved.stdout
    assert process.communicate(timeout=PATIENCE)[0] == "paid a\n"
    assert rig.cli("approve", waiting).returncode == 1 and rig.effects() == ["a"]


def test_a_denied_call_is_never_sent(rig):
    rig.configure(APPROVAL)
    client = rig.stdio()
    call = client.start("pay", {"ref": "a"})
    assert rig.cli("deny", rig.reaches("waiting")["id"], "--note", "too much").returncode == 0
    refusal = client.finish(call)
    assert code(refusal) == "DENIED" and "too much" in words(refusal) and rig.calls() == []


def test_status_says_who_waits_for_whom(rig):
    rig.configure('locks = ["safe"]')
    client = rig.stdio()
    for ref in "ab":
        client.start("pay", {"ref": ref, "gate": "go"})
    holder, waiter = rig.reaches("running")["id"], rig.reaches("queued")["id"]
    status = json.loads(rig.cli("status", "--json").stdout)
    (node,) = status["nodes"]
    assert node["pid"] == client.process.pid and list(node["servers"]) == ["bank"]
    assert status["counts"] == {"running": 1, "queued": 1, "waiting": 0, "unknown": 0}
    reasons = {entry["id"]: entry["waits_for"] for entry in status["operations"]}
    assert reasons[holder] is None and holder in reasons[waiter]
    assert re.search(f"{waiter[-8:]}.*safe.*{holder[-8:]}", rig.cli("status").stdout)


def test_tools_gives_each_effect_as_the_configuration_has_it(rig):
    rig.configure('deny = ["edit"]\n[servers.bank.tools.peek]\neffect = "write"')
    effects = {tool["name"]: tool["effect"] for tool in lines(rig.cli("tools", "--json").stdout)}
    expected = {"echo": "read", "put": "idempotent", "pay": "write", "peek": "write"}
    assert expected.items() <= effects.items() and "edit" not in effects
    assert re.search(r"\nput +idempotent", rig.cli("tools").stdout)


def test_tools_lists_what_it_can_and_fails_for_a_server_that_does_not_start(rig):
    rig.configure(rig.table("broken", "--crash", "no licence"))
    run = rig.cli("tools")
    assert run.returncode == 1 and "\npay " in run.stdout and "broken" in run.stderr


def test_log_lists_every_page_in_order_and_a_limit_keeps_the_last(rig):
    fill(rig.stdio(), 450)
    until(lambda: len(rig.operations("succeeded")) == 450)
    assert [entry["arguments"]["text"] for entry in rig.operations()] == [*map(str, range(450))]
    last = lines(rig.cli("log", "--json", "--limit", "2").stdout)
    assert [words(entry["result"]) for entry in last] == ["448", "449"]
    table = rig.cli("log")
    assert len(table.stdout.splitlines()) == 51 and "--limit" in table.stderr


@pytest.mark.sqlite
def test_a_log_stuck_on_a_full_pipe_holds_no_snapshot_and_ends_quietly(rig):
    fill(rig.stdio(), 100, size=10_000)
    stuck = [rig.spawn("log", "--json", **PIPES) for _ in range(2)]
    assert all(process.stdout.read(1) for process in stuck)
    pay(rig, ref="a")
    with contextlib.closing(apsw.Connection(rig.ledger)) as database:
        database.set_busy_timeout(5000)
        assert database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall() == [(0, 0, 0)]
    stuck[0].stdout.close()
    stuck[1].send_signal(signal.SIGINT)
    assert [process.wait(PATIENCE) for process in stuck] == [0, -signal.SIGINT]
    assert [process.stderr.read() for process in stuck] == ["", ""]


def test_follow_prints_new_operations_and_changes_to_old_ones(rig):
    def next_is(ref, state):
        while (entry := json.loads(follower.stdout.readline()))["state"] == "queued":
            pass
        assert (entry["arguments"]["ref"], entry["state"]) == (ref, state)

    old = lose(rig, "old")
    lose(rig, "last")
    follower = rig.spawn("log", "--follow", "--json", "--limit", "1", **PIPES)
    next_is("last", "unknown")
    start_paying(rig, ref="new", gate="go")
    next_is("new", "running")
    rig.mark("go")
    next_is("new", "succeeded")
    rig.cli("resolve", old, "--not-done")
    next_is("old", "aborted")
    follower.stdout.close()
    assert follower.wait(PATIENCE) == 0 and follower.stderr.read() == ""


@pytest.mark.sqlite
def test_a_follower_that_fell_far_behind_misses_no_change(rig):
    lost = lose(rig)
    follower = rig.spawn("log", "--follow", "--json", **PIPES)
    follower.stdout.readline()
    follower.send_signal(signal.SIGSTOP)
    rig.cli("resolve", lost, "--done")
    with contextlib.closing(apsw.Connection(rig.ledger)) as database, database:
        database.executemany("INSERT INTO signals (node, topics) VALUES ('n', ?)", ["t"] * 3000)
    follower.send_signal(signal.SIGCONT)
    assert json.loads(follower.stdout.readline())["state"] == "succeeded"


def test_a_tools_text_is_never_control_codes_or_markup(rig):
    called = pay(rig, "--key", HOSTILE, ref=HOSTILE)
    rig.stdio().call("pay", {"ref": HOSTILE, "size": 1})
    first = rig.operations()[0]
    assert first["key"] == HOSTILE and words(first["result"]) == f"paid {HOSTILE}"
    commands = [["log"], ["log", "--json"], ["show", first["id"]], ["show", first["id"], "--json"]]
    for run in [called, *(rig.cli(*command) for command in commands)]:
        assert "[/bold][red]:smile:" in run.stdout
        assert not set("\x1b\x07\x9b\u202e") & set(run.stdout + run.stderr)
    assert "\u200f" not in run.stdout


def test_tables_fit_a_terminal_of_80_columns(rig):
    pay(rig, ref="長い" * 100)
    lost = lose(rig)
    for command in [["log"], ["status"], ["show", lost], ["tools"]]:
        shown = on_a_terminal(rig, *command)
        widths = [len(row) + row.count("長") + row.count("い") for row in shown.splitlines()]
        assert "pay" in shown and max(widths) <= 80, shown


@pytest.mark.sqlite
def test_the_demo_pays_twice_without_and_once_with_and_leaves_nothing(rig):
    (rig.home / "tmp").mkdir()
    rig.config.write_text("this is [ not toml")
    rig.env |= {"TMPDIR": str(rig.home / "tmp"), "ONCEWARD_CONFIG": str(rig.config)}
    run = rig.cli("demo")
    assert (run.returncode, run.stderr) == (0, "")
    assert re.findall(r"books: (\d+) payment", run.stdout) == ["2", "1", "1"]
    assert "POSSIBLE_REPEAT" in run.stdout
    assert not list((rig.home / "tmp").iterdir()) and not rig.ledger_files()
    rows = run.stdout.splitlines()
    assert len(rows) < 24 and max(map(len, rows)) <= 80


def test_the_demo_fails_if_the_bank_counts_otherwise(rig):
    copy = shutil.copytree(Path(onceward.__file__).parent, rig.home / "copy" / "onceward")
    bank = copy / "cli" / "commands" / "demo" / "bank.py"
    entry = 'json.dumps(payment) + "\\n"'
    bank.write_text(bank.read_text().replace(entry, f"({entry}) * 2"))
    rig.env["PYTHONPATH"] = str(copy.parent)
    run = rig.run([sys.executable, "-m", "onceward", "demo"])
    assert run.returncode == 1 and "counted [4, 2, 2]" in run.stderr
