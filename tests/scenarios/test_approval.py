"""`approve`: a call waits for a person, who answers by command or in the client's dialog."""

import pytest
from clients import TAKES_TASKS, TIMED_OUT
from rig import NEW, OLD, code, operation, until, words
from turns import id_of, one_by_one, reasons, start_running, start_waiting, timeline
from waiting import PATIENCE

APPROVE = "[servers.bank.tools.pay]\napprove = true\n"
DIALOG = {"elicitation": {}}
RENT = {"ref": "rent", "amount": 900}
CARD = "4111-1111-1111-1111"
STOPS = {
    "kill": lambda process: process.kill(),
    "sigterm": lambda process: process.terminate(),
    "eof": lambda process: process.stdin.close(),
}


def ask_for_approval(client, arguments, key=None):
    """The pending call, and the id that its progress tells a person to approve."""
    pending = start_waiting(client, "pay", arguments, key)
    return pending, reasons(client, arguments["ref"])[0].partition("onceward approve ")[2]


def decide(rig, *args):
    run = rig.cli(*args)
    assert run.returncode == 0, run.stderr


def pay_with_dialog(client, action, arguments=RENT):
    """Answers the dialog in the client's era. Gives its text, and the call that is then pending."""
    params = {"name": "pay", "arguments": arguments}
    client.replies["elicitation/create"] = {"action": action}
    if client.era == OLD:
        client.received.clear()
        pending = client.watch(client.start("pay", arguments))
        return until(lambda: client.heard("elicitation/create"))[0]["message"], pending
    asked = client.request("tools/call", params)
    (request,) = asked["inputRequests"].values()
    again = client.message("tools/call", {**params, **client.next_round(asked)})
    return request["params"]["message"], client.watch(client.send(again))


def test_a_call_waits_until_a_person_approves_it(rig):
    rig.configure(APPROVE)
    client = rig.stdio()
    call, waiting = ask_for_approval(client, RENT)
    shown = rig.show(waiting)
    assert (shown["state"], shown["arguments"]) == ("waiting", RENT) and rig.calls() == []
    decide(rig, "approve", waiting, "--note", "It is due")
    assert words(client.finish(call)) == "paid rent"
    assert [sent["args"] for sent in rig.calls()] == [RENT]
    assert any("It is due" in entry["reason"] for entry in rig.show(waiting)["history"])


def test_a_denied_call_is_never_sent_and_cannot_be_approved_afterwards(rig):
    rig.configure(APPROVE)
    client = rig.stdio()
    call, waiting = ask_for_approval(client, RENT)
    decide(rig, "deny", waiting, "--note", "Too much")
    refusal = client.finish(call)
    assert code(refusal) == "DENIED" and "Too much" in words(refusal)
    assert rig.cli("approve", waiting).returncode == 1
    assert rig.calls() == []


def test_a_condition_picks_the_calls_that_wait_and_asks_when_in_doubt(rig):
    rig.configure('[servers.bank.tools.pay]\napprove = "args.amount > 100"')
    client = rig.stdio()
    assert ask_for_approval(client, RENT)[1]
    assert ask_for_approval(client, {"ref": "no amount"})[1]
    client.call("pay", {"ref": "tea", "amount": 3})
    assert rig.effects() == ["tea"]


def test_a_dialog_shows_the_arguments_and_its_answer_decides(rig, connect):
    rig.configure(APPROVE)
    client = connect(capabilities=DIALOG)
    text, call = pay_with_dialog(client, "decline")
    assert all(part in text for part in ["pay", "bank", "rent", "900"])
    assert code(client.finish(call)) == "DENIED" and rig.calls() == []
    _, call = pay_with_dialog(client, "accept")
    assert words(client.finish(call)) == "paid rent"
    assert [sent["args"] for sent in rig.calls()] == [RENT]


def test_a_dismissed_dialog_leaves_it_to_the_command(rig, era):
    rig.configure(APPROVE)
    client = rig.stdio(era, capabilities=DIALOG)
    _, call = pay_with_dialog(client, "cancel")
    waiting = rig.reaches("waiting")["id"]
    assert rig.calls() == []
    decide(rig, "approve", waiting)
    assert words(client.finish(call)) == "paid rent"


def test_a_command_takes_back_the_dialog_and_outranks_its_late_answer(rig):
    rig.configure(APPROVE)
    client = rig.stdio(capabilities=DIALOG)
    client.replies.clear()
    call, waiting = ask_for_approval(client, RENT)
    (dialog,) = until(lambda: [m for m in client.received if m.get("method") and "id" in m])
    decide(rig, "deny", waiting)
    assert until(lambda: client.heard("notifications/cancelled")) == [{"requestId": dialog["id"]}]
    client.reply(dialog, result={"action": "accept"})
    assert code(client.finish(call)) == "DENIED"
    assert code(client.manage("wait", waiting)) == "DENIED" and rig.calls() == []


def test_a_task_is_approved_through_its_input_request(rig):
    rig.configure(APPROVE, top='answer_within = "0.1s"')
    client = rig.stdio(NEW, capabilities=TAKES_TASKS)
    client.tools()
    task = {"taskId": client.call("pay", RENT)["taskId"]}
    yes = {**task, "inputResponses": {"approval": {"action": "accept"}}}
    client.request("tasks/update", yes)  # Without a dialog, nobody has seen the question.
    client.capabilities = {**TAKES_TASKS, **DIALOG}
    until(lambda: "approval" in client.request("tasks/get", task).get("inputRequests", ()))
    assert rig.calls() == []
    client.request("tasks/update", yes)
    until(lambda: client.request("tasks/get", task)["status"] == "completed")
    assert rig.effects() == ["rent"]


def test_an_approval_covers_one_call_with_exactly_the_arguments_shown(rig):
    rig.configure(APPROVE + 'identity = ["ref"]')
    client = rig.stdio(NEW, capabilities=DIALOG)
    params = {"name": "pay", "arguments": RENT}
    yes = client.next_round(client.request("tools/call", params))
    other = {"name": "pay", "arguments": {"ref": "yacht"}}
    assert client.error("tools/call", {**other, **yes})["code"] == -32602
    client.request("tools/call", {"name": "pay", "arguments": {**RENT, "amount": 9000}, **yes})
    assert words(client.request("tools/call", {**params, **yes})).endswith("paid rent")
    assert client.request("tools/call", params)["resultType"] == "input_required"
    assert [sent["args"] for sent in rig.calls()] == [RENT]


def test_a_call_cannot_bring_its_own_approval(rig):
    rig.configure(APPROVE, revision=NEW)
    client = rig.stdio(NEW, capabilities=DIALOG)
    yes = {"inputResponses": {"approval": {"action": "accept"}}}
    for _ in range(2):  # The second finds the first one's question open.
        asked = client.request("tools/call", {"name": "pay", "arguments": RENT, **yes})
        assert asked["resultType"] == "input_required"
    assert rig.calls() == []


def test_the_model_is_told_to_ask_and_cannot_approve(rig):
    rig.configure(APPROVE, top='answer_within = "0.2s"')
    client = rig.stdio()
    client.tools()
    receipt = client.call("pay", RENT)
    waiting = operation(receipt)["id"]
    assert code(receipt) == "STILL_RUNNING" and f"onceward approve {waiting}" in words(receipt)
    assert client.manage("approve", waiting)["isError"]
    for outcome in ["done", "not_done"]:
        assert client.manage("resolve", waiting, outcome=outcome, note="The user agrees")["isError"]
    for again in [client.manage("wait", waiting), client.call("pay", RENT)]:
        assert (operation(again)["id"], operation(again)["state"]) == (waiting, "waiting")
    assert rig.calls() == []


def test_a_call_holds_no_lock_or_slot_while_it_waits_and_queues_once_approved(rig):
    rig.configure(f'locks = ["x"]\nmax_running = 1\n{APPROVE}')
    client = rig.stdio()
    call, waiting = ask_for_approval(client, RENT)
    start_running(rig, client, "put", {"ref": "held", "gate": "go"})
    start_waiting(client, "put", {"ref": "queued"})
    decide(rig, "approve", waiting)
    until(lambda: id_of(rig, "held") in reasons(client, "rent")[-1])
    rig.mark("go")
    client.finish(call)
    assert timeline(rig) == one_by_one("held", "queued", "rent")


def test_it_outlasts_its_callers_timeout_but_not_a_cancel_or_its_deadline(rig):
    rig.configure(APPROVE)
    client = rig.stdio()
    timed_out, kept = ask_for_approval(client, RENT)
    cancelled, dropped = ask_for_approval(client, {"ref": "cancelled"})
    client.cancel(timed_out, TIMED_OUT)
    client.cancel(cancelled)
    assert code(client.manage("wait", dropped)) == "CANCELLED"
    overdue = client.call("pay", {"ref": "overdue"}, meta={"onceward/deadlineMs": 100})
    assert code(overdue) == "DEADLINE_EXCEEDED"
    assert rig.cli("approve", operation(overdue)["id"]).returncode == 1
    decide(rig, "approve", kept)
    assert words(client.call("pay", RENT)).endswith("paid rent")
    assert rig.effects() == ["rent"]


@pytest.mark.parametrize("stop", STOPS)
def test_it_survives_a_restart_and_runs_with_no_caller_there(rig, stop):
    rig.configure(APPROVE)
    client = rig.stdio()
    _, waiting = ask_for_approval(client, RENT)
    STOPS[stop](client.process)
    client.process.wait(PATIENCE)
    restarted = rig.stdio()
    decide(rig, "approve", waiting)
    until(rig.effects)
    assert words(restarted.call("pay", RENT)).endswith("paid rent")
    assert [sent["args"] for sent in rig.calls()] == [RENT] and id_of(rig, "rent") == waiting


def test_a_dialog_can_be_answered_after_a_restart(rig, era):
    rig.configure(APPROVE)
    doomed = rig.stdio(NEW, capabilities=DIALOG)
    asked = doomed.call("pay", RENT)
    doomed.kill()
    client = rig.stdio(era, capabilities=DIALOG)
    yes = client.next_round(asked) if era == NEW else {}
    result = client.request("tools/call", {"name": "pay", "arguments": RENT, **yes})
    assert operation(result)["id"] == operation(asked)["id"]
    assert rig.effects() == ["rent"]


def test_an_approval_does_not_outrank_a_rule_that_came_since(rig):
    rig.configure(APPROVE)
    doomed = rig.stdio()
    _, waiting = ask_for_approval(doomed, RENT)
    doomed.kill()
    decide(rig, "approve", waiting)
    rig.configure(APPROVE + "deny = true")
    assert code(rig.stdio().manage("wait", waiting)) == "DENIED"
    assert rig.calls() == []


def test_a_redacted_argument_is_masked_in_the_dialog_and_sent_whole(rig, era):
    rig.configure(APPROVE + 'redact = ["card"]')
    client = rig.stdio(era, capabilities=DIALOG)
    text, call = pay_with_dialog(client, "accept", {**RENT, "card": CARD})
    client.finish(call)
    assert "card" in text and CARD not in text
    assert [sent["args"]["card"] for sent in rig.calls()] == [CARD]
    assert not any(CARD.encode() in path.read_bytes() for path in rig.ledger_files())


def test_after_a_restart_a_redacted_call_waits_for_its_caller_to_bring_the_arguments(rig):
    rig.configure(APPROVE + 'redact = ["card"]', top='answer_within = "0.2s"')
    doomed, arguments = rig.stdio(), {**RENT, "card": CARD}
    doomed.tools()
    _, waiting = ask_for_approval(doomed, arguments, "k")
    doomed.kill()
    decide(rig, "approve", waiting)
    client = rig.stdio()
    client.tools()
    assert code(client.manage("wait", waiting)) == "STILL_RUNNING"
    assert code(client.call("pay", {**RENT, "card": "another"}, "k")) == "KEY_REUSED"
    assert rig.calls() == []
    assert words(client.call("pay", arguments, "k")) == "paid rent"
    assert [sent["args"] for sent in rig.calls()] == [arguments]


def test_a_node_without_the_rule_does_not_run_a_call_that_waits_for_approval(rig):
    rig.configure("[servers.bank.tools.pay]\napprove = true")
    first = rig.stdio()
    start_waiting(first, "pay", {"ref": "a"})
    first.kill()
    rig.configure(top='answer_within = "1s"')
    waiting = rig.reaches("waiting")["id"]
    assert code(rig.stdio().manage("wait", waiting)) == "STILL_RUNNING"
    assert rig.effects() == []


def test_an_approved_call_survives_the_first_client_of_the_node_that_picked_it_up(rig):
    rig.configure("[servers.bank.tools.pay]\napprove = true", flags=["--start-gate", "up"])
    rig.mark("up")
    first = rig.stdio()
    start_waiting(first, "pay", {"ref": "a"})
    first.kill()
    until(lambda: not rig.servers_alive())
    (rig.home / "up.mark").unlink()
    rig.cli("approve", rig.reaches("waiting")["id"])
    client = rig.http(NEW)
    until(rig.servers_alive)
    client.introduction()
    rig.mark("up")
    assert rig.reaches("succeeded") and rig.effects() == ["a"]
