"""`onceward undo`: the latest first, once, and never on a guess."""

import datetime
import json
import os
import pty
import re
import shlex
import subprocess

import pytest
from clients import TIMED_OUT
from planning import call, plan, report, states, step, undoable, write
from rig import RECONCILE, code, operation, until, words
from waiting import PATIENCE

import onceward

UNDO = """[servers.bank.tools.pay.undo]
tool = "edit"
arguments.ref = "undo {{ args.ref }}"
arguments.gate = "{{ has(args.undo_gate) ? args.undo_gate : null }}"
"""
BY_PAYING = UNDO.replace('"edit"', '"pay"')
MINE = "--conversation", "mine"


def pay(client, ref, conversation="mine", key=None, tool="pay", **more):
    meta = {"onceward/conversation": conversation}
    return operation(client.call(tool, {"ref": ref, **more}, key, meta))["id"]


def undone(rig):
    return [event["ref"] for event in rig.events("end")]


def verdicts(run):
    return [(it["verdict"], it["reason"]) for it in map(json.loads, run.stdout.splitlines())]


def test_a_conversation_is_undone_latest_first_and_only_once(each_rig):
    rig = each_rig
    rig.configure(UNDO)
    client = rig.stdio()
    first = pay(client, "a", key="k")
    pay(client, "b", "theirs")
    pay(client, "{{ c }}")
    pay(client, "declined", fault="error")
    assert "undo {{ c }}" in rig.cli("undo", *MINE, "--dry-run").stdout
    assert rig.cli("undo", *MINE).returncode == 2 and not undone(rig)
    for _ in range(2):
        assert rig.cli("undo", *MINE, "--yes").returncode == 0
    assert undone(rig) == ["undo {{ c }}", "undo a"]
    undo = rig.show(first)["undo"]
    assert undo["state"] == "succeeded" and rig.show(undo["id"])["undoes"] == first
    assert undo["id"] in rig.cli("show", first).stdout
    assert pay(client, "a", key="k") == first and rig.effects("a") == 1
    assert rig.cli("undo", "--since", "1h", "--yes").returncode == 0
    assert undone(rig)[2:] == ["undo b"]
    assert rig.cli("undo", undo["id"], "--yes").returncode == 1


def test_nothing_is_undone_while_a_write_is_unknown(rig):
    rig.configure(UNDO)
    client = rig.stdio()
    lost = pay(client, "a", fault="die_before")
    pay(client, "b")
    refused = rig.cli("undo", *MINE, "--yes")
    assert refused.returncode == 3 and f"resolve {lost[-8:]}" in refused.stderr and not undone(rig)
    rig.cli("resolve", lost, "--not-done")
    assert rig.cli("undo", *MINE, "--yes").returncode == 0 and undone(rig) == ["undo b"]


def test_two_terminals_undo_nothing_twice(each_rig):
    rig = each_rig
    rig.configure(UNDO)
    client = rig.stdio()
    pay(client, "a")
    pay(client, "b", undo_gate="go")
    terminals = [rig.spawn("undo", *MINE, "--yes", stdout=subprocess.DEVNULL)]
    until(lambda: rig.events("start"))
    terminals.append(rig.spawn("undo", "--since", "1h", "--yes", stdout=subprocess.DEVNULL))
    until(lambda: len(rig.cli("plan", "list", "--json").stdout.splitlines()) == 2)
    rig.mark("go")
    assert [each.wait() for each in terminals] == [0, 0] and undone(rig) == ["undo b", "undo a"]


def test_the_same_command_finishes_an_undo_that_was_killed(rig):
    rig.configure(BY_PAYING + RECONCILE)
    client = rig.stdio()
    for ref in "abc":
        pay(client, ref, **({"undo_gate": "go"} if ref == "b" else {}))
    client.kill()
    process = rig.spawn("undo", *MINE, "--yes", stdout=subprocess.DEVNULL)
    until(lambda: rig.effects("undo b"))
    process.kill()
    process.wait()
    assert rig.cli("undo", *MINE, "--yes").returncode == 0
    assert rig.effects()[3:] == ["undo c", "undo b", "undo a"]
    (run,) = map(json.loads, rig.cli("plan", "list", "--json").stdout.splitlines())
    assert run["state"] == "succeeded"


def test_before_is_read_under_the_locks_and_picks_the_rule(rig):
    rig.configure(
        """[servers.bank.tools.pay]
        locks = "bank"
        [[servers.bank.tools.pay.undo]]
        before = { tool = "receipt", arguments = { ref = "{{ args.ref }}" } }
        when = "!before.isError && before.structuredContent.found"
        [[servers.bank.tools.pay.undo]]
        when = "!before.isError"
        tool = "edit"
        arguments = { ref = "undo {{ operation.key }}" }
        require = { tool = "echo", arguments.text = "{{ undo.ref }}", done = "!result.isError" }
        """
    )
    client = rig.stdio()
    meta = {"onceward/conversation": "mine"}
    both = [client.start("pay", {"ref": "a", "before": 0.2}, key, meta) for key in ("1", "2")]
    assert [words(client.finish(each)) for each in both] == ["paid a"] * 2
    rig.mark("receipts-down")
    blind = pay(client, "b")
    assert rig.effects("b") == 1 and "receipts are down" in json.dumps(rig.show(blind)["before"])
    run = rig.cli("undo", *MINE, "--yes", "--json")
    assert [verdict for verdict, _ in verdicts(run)] == ["cannot undo", "nothing to undo", "undone"]
    assert run.returncode == 1 and undone(rig) == ["undo 1"]


def test_it_stops_at_a_later_write_that_took_the_same_lock(rig):
    rig.configure('[servers.bank.tools.pay]\nlocks = "{{ args.account }}"\n' + UNDO)
    client = rig.stdio()
    for ref, account in [("a", "x"), ("b", "y"), ("c", "z")]:
        pay(client, ref, account=account)
    later = pay(client, "d", "theirs", account="y")
    run = rig.cli("undo", *MINE, "--yes", "--json")
    assert [verdict for verdict, _ in verdicts(run)] == ["undone", "stops here", "left"]
    assert run.returncode == 3 and later in run.stdout and undone(rig) == ["undo c"]
    rig.cli("undo", later, "--yes")
    assert rig.cli("undo", *MINE, "--yes").returncode == 0
    assert undone(rig) == ["undo c", "undo d", "undo b", "undo a"]


def test_a_node_that_picks_up_an_approved_undo_still_checks_its_require(rig):
    require = (
        'tool = "receipt", arguments = { ref = "later" }, done = "!result.structuredContent.found"'
    )
    rig.configure(f"{UNDO}require = {{ {require} }}\n[servers.bank.tools.edit]\napprove = true")
    client = rig.stdio()
    pay(client, "a")
    process = rig.spawn("undo", *MINE, "--yes", stdout=subprocess.DEVNULL)
    waiting = rig.reaches("waiting", "edit")["id"]
    process.kill()
    pay(client, "later", "theirs")
    rig.cli("approve", waiting)
    until(lambda: any("shows a change" in it["reason"] for it in rig.show(waiting)["history"]))
    assert not undone(rig)


def test_what_cannot_be_undone_is_named(rig):
    rule = UNDO.replace("args.ref", "args.to")
    rig.configure(f'[servers.bank.tools.pay]\nredact = "card"\n{rule}')
    client = rig.stdio()
    pay(client, "fine", to="ada")
    pay(client, "no field")
    pay(client, "masked", to={"card": "4111"})
    pay(client, "erase-me", to="bob")
    pay(client, "no rule", tool="put")
    rig.cli("ledger", "erase", "--match", "erase-me", "--yes")
    run = rig.cli("undo", *MINE, "--yes", "--json")
    causes = ["no `undo` rule", "dropped or erased", "redacted", "no field `to`", "By operation"]
    assert all(cause in reason for cause, (_, reason) in zip(causes, verdicts(run), strict=True))
    assert run.returncode == 1 and "4 writes" in run.stderr and undone(rig) == ["undo ada"]
    for words_ in (["ffffffff"], ["--conversation", "nobody's"]):
        missing = rig.cli("undo", *words_, "--yes")
        assert missing.returncode == 1 and words_[-1] in missing.stderr
    assert rig.cli("undo").returncode == 2


def test_pruning_keeps_an_undo_for_as_long_as_its_write(rig):
    rig.configure(UNDO)
    client = rig.stdio()
    pay(client, "heard")
    pending = client.start("pay", {"ref": "missed", "gate": "go"})
    missed = rig.reaches("running")["id"]
    client.cancel(pending, TIMED_OUT)
    client.call("echo")
    rig.mark("go")
    until(lambda: rig.show(missed)["state"] == "succeeded")
    assert rig.cli("undo", "--since", "1h", "--yes").returncode == 0
    assert rig.cli("ledger", "prune", "--older-than", "1ms").returncode == 0
    assert [it["arguments"]["ref"] for it in rig.operations()] == ["missed", "undo missed"]
    assert "undone already" in rig.cli("undo", missed, "--yes").stderr
    assert undone(rig) == ["undo missed", "undo heard"]


def test_an_undo_obeys_permission(rig):
    rig.configure('deny = "edit"\n' + UNDO)
    pay(rig.stdio(), "a")
    run = rig.cli("undo", *MINE, "--yes")
    assert run.returncode == 1 and "DENIED" in run.stdout and not undone(rig)


def test_a_wrapped_server_is_found_through_its_clients_file(rig):
    command, *args = rig.witness()
    file = rig.home / ".cursor" / "mcp.json"
    file.parent.mkdir()
    file.write_text(json.dumps({"mcpServers": {"bank": {"command": command, "args": args}}}))
    rig.config.unlink()
    assert rig.cli("install", "--yes", "--client", "cursor").returncode == 0
    rules = rig.home / ".config" / "onceward" / "onceward.toml"
    rules.parent.mkdir(parents=True, exist_ok=True)
    rules.write_text(UNDO)
    args = json.loads(file.read_text())["mcpServers"]["bank"]["args"]
    pay(rig.stdio(args=args[args.index("wrap") :]), "a")
    assert rig.cli("undo", *MINE, "--yes").returncode == 0
    assert rig.cli("drill", "bank__pay", '{"ref": "b"}', "--yes").returncode == 0
    assert undone(rig) == ["undo a", "undo b"]

    rules.write_text(BY_PAYING + 'arguments.fault = "die_after"')
    pay(rig.stdio(args=args[args.index("wrap") :]), "c")
    assert rig.cli("undo", *MINE, "--yes").returncode == 3
    rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
    (shown,) = re.findall(r"onceward plan resume .*", rig.cli("status").stdout)
    assert rig.cli(*shlex.split(shown)[1:]).returncode == rig.cli("status").returncode == 0


def test_a_run_that_succeeded_is_undone_by_its_own_undos_or_its_tools_rules(rig):
    rig.configure(UNDO)
    assert rig.cli(*plan(rig, undoable("a"), step("b"), locks=["books"])).returncode == 0
    assert rig.cli("undo", "run-1", "--yes").returncode == 0
    assert undone(rig) == ["undo b"] and rig.effects() == ["a", "b", "undo-a"]
    assert states(report(rig)) == {"a": "undone", "b": "undone"}


def test_a_step_that_its_run_undid_is_not_undone_again(rig):
    rig.configure(UNDO)
    assert rig.cli(*plan(rig, undoable("a"), step("b", fault="error"))).returncode == 1
    assert rig.cli("undo", "--since", "1h", "--yes").returncode == 0
    assert rig.effects() == ["a", "b", "undo-a"] and not undone(rig)


def test_functions_take_an_undo(rig):
    books, began = [], datetime.datetime.now(datetime.UTC)
    with onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway:

        def refund(to, result):
            books.append(("refund", to, result))

        @gateway.tool(undo=refund, locks=lambda to: to)
        def charge(to: str) -> datetime.date:
            books.append(("charge", to))
            if to == "lost":
                raise TimeoutError
            return datetime.date(2027, 1, len(books))

        with gateway.conversation("ticket"):
            charge("ada"), charge("bob")
        assert len(gateway.undo(conversation="ticket", dry_run=True).undone) == len(books) == 2
        results = [gateway.undo(conversation="ticket"), gateway.undo(since=began)]
        assert results[0] == results[1] and results[0].left == {}
        days = datetime.date(2027, 1, 2), datetime.date(2027, 1, 1)
        assert books[2:] == [("refund", "bob", days[0]), ("refund", "ada", days[1])]
        assert rig.show(rig.show(results[0].undone[0])["undo"]["id"])["locks"] == ["bob"]
        with pytest.raises(onceward.OutcomeUnknown):
            charge("lost")
        with pytest.raises(onceward.OutcomeUnknown):
            gateway.undo(since=began)
        with pytest.raises(onceward.UsageError):
            gateway.undo()


def test_a_tool_with_no_rule_reads_nothing_before(rig):
    rig.configure(UNDO)
    assert code(rig.stdio().call("pay", {"ref": "a"})) is None
    assert [event["tool"] for event in rig.events("call")] == ["pay"]


LOCKED = '[servers.bank.tools.pay]\nlocks = "books"\n'


def test_a_write_that_comes_while_the_question_waits_is_not_overwritten(rig):
    rig.configure(LOCKED + UNDO)
    client = rig.stdio()
    pay(client, "a")
    terminal, its_end = pty.openpty()
    process = rig.spawn("undo", *MINE, stdin=its_end, stdout=subprocess.PIPE)
    assert b"will undo" in process.stdout.readline()
    later = pay(client, "b", "theirs")
    os.write(terminal, b"y\n")
    assert process.wait(PATIENCE) == 1 and later in rig.stderr() and not undone(rig)
    os.close(terminal), os.close(its_end)


def test_a_write_that_comes_while_an_undo_waits_for_approval_is_not_overwritten(each_rig):
    rig = each_rig
    rig.configure(f"{LOCKED}{UNDO}[servers.bank.tools.edit]\napprove = true")
    client = rig.stdio()
    pay(client, "a")
    process = rig.spawn("undo", *MINE, "--yes", "--json", stdout=subprocess.PIPE, text=True)
    waiting = rig.reaches("waiting", "edit")["id"]
    later = pay(client, "b", "theirs")
    rig.cli("approve", waiting)
    said = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 3 and "stops here" in said and later in said and not undone(rig)


def test_a_run_is_not_undone_over_a_later_run_that_held_its_lock(each_rig):
    rig = each_rig
    for key in ("one", "two"):
        rig.cli(*plan(rig, undoable(key), step(f"{key}-note", "put"), key=key, locks=["books"]))
    assert rig.cli("undo", "one", "--yes").returncode == 3 and not rig.effects("undo-one")
    rig.cli("undo", "two", "--yes")  # Its own later step, which has no undo, does not stop it.
    assert rig.effects("undo-two") == 1


def test_an_undo_that_failed_after_a_lost_attempt_gets_no_new_key(each_rig):
    rig = each_rig
    fault = 'arguments.fault = "die_then_err"\narguments.says = "No"\n'
    rig.configure(f'[servers.bank.tools.pay]\nkey_argument = "token"\n{BY_PAYING}{fault}')
    pay(rig.stdio(), "a")
    first = rig.cli("undo", *MINE, "--yes", "--json")
    again = rig.cli("undo", *MINE, "--yes", "--json")
    assert first.returncode == 3 and "is unknown" in again.stdout
    assert again.returncode == 3
    assert len({it["args"]["token"] for it in rig.calls() if it["args"]["ref"] == "undo a"}) == 1


def test_a_conversations_plans_are_undone_by_their_steps_however_they_ended(rig):
    file = write(rig, step("a"), step("b", fault="error"))
    rig.configure(f'{UNDO}[plans.rent]\nfile = "{file}"', top="plan_tool = true")
    client, meta = rig.stdio(), {"onceward/conversation": "mine"}
    assert client.call("rent", meta=meta)["isError"]
    stored = client.call("onceward_plan", {"action": "store", "name": "p", "steps": [step("c")]})
    run = {"action": "run", "run": stored["structuredContent"]["run"]}
    client.call("onceward_plan", run, meta=meta)
    assert rig.cli("undo", *MINE, "--yes").returncode == 0 and undone(rig) == ["undo c", "undo a"]


def test_a_steps_erased_result_is_not_taken_for_none(rig):
    back = {**call("back"), "when": "result != null"}
    rig.cli(*plan(rig, {"id": "a", **call("{{ 'ada' + '@example' }}"), "undo": back}))
    rig.cli("ledger", "erase", "--match", "ada@example", "--yes")
    ((verdict, reason),) = verdicts(rig.cli("undo", rig.operations()[0]["id"], "--yes", "--json"))
    assert verdict == "cannot undo" and "erased" in reason


def test_a_write_that_is_approved_while_an_undo_waits_is_not_overwritten(each_rig):
    rig = each_rig
    asks = "approve = \"args.ref == 'b'\"\n"
    rig.configure(f"{LOCKED}{asks}{UNDO}[servers.bank.tools.edit]\napprove = true")
    client = rig.stdio()
    pay(client, "a")
    client.start("pay", {"ref": "b"}, meta={"onceward/conversation": "theirs"})
    later = rig.reaches("waiting")["id"]
    process = rig.spawn("undo", *MINE, "--yes", "--json", stdout=subprocess.PIPE, text=True)
    waiting = rig.reaches("waiting", "edit")["id"]
    rig.cli("approve", later)
    until(lambda: rig.show(later)["state"] == "succeeded")
    rig.cli("approve", waiting)
    said = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == 3 and "stops here" in said and later in said and not undone(rig)


def test_a_write_that_waits_in_the_locks_queue_stops_an_undo(each_rig):
    rig = each_rig
    rig.configure(f'{LOCKED}{UNDO}[servers.bank.tools.peek]\nlocks = "books"')
    client = rig.stdio()
    pay(client, "a")
    client.start("peek", {"ref": "slow", "gate": "go"})
    until(lambda: rig.calls("peek"))
    client.start("pay", {"ref": "b"}, meta={"onceward/conversation": "theirs"})
    later = rig.reaches("queued")["id"]
    run = rig.cli("undo", *MINE, "--yes", "--json")
    assert run.returncode == 3 and later in run.stdout and not undone(rig)
