"""`[[notify]]`: what needs a person reaches one, at least once."""

import asyncio
import contextlib
import json
import sys

import pytest
from models import Say
from planning import kill_at_effect, plan, step
from receiving import SECRET
from rig import code, kill, operation, until, words
from standardwebhooks import Webhook, WebhookVerificationError
from waiting import PATIENCE

from onceward.core.needs import DOWN_FOR, Need
from onceward.ledger import alerts, open_ledger

LOST = {"ref": "a", "fault": "die_after"}
APPROVE = "[servers.bank.tools.pay]\napprove = true\n"


def hooks(rig):
    return json.loads(rig.cli("status", "--json").stdout)["hooks"]


def test_a_crash_is_reported_by_the_next_node_until_the_receiver_takes_it(each_rig, receiver):
    rig = each_rig
    receiver.answer = lambda: 204 if receiver.tries else 503
    rig.configure(receiver.settings())
    client = rig.stdio()
    client.start("pay", {"ref": "a", "hold": 30})
    until(rig.effects)
    client.kill()
    rig.http()
    data = receiver.hears("operation.unknown")
    assert data["id"] == rig.operations()[0]["id"] and "arguments" not in data
    (_, first, _), (_, second, body) = receiver.tries
    assert first["webhook-id"] == second["webhook-id"]
    assert Webhook(SECRET).verify(body, second)["type"] == "operation.unknown"
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(body.replace(b"pay", b"put"), second)


def test_one_of_several_nodes_delivers_what_a_process_without_hooks_caused(each_rig, receiver):
    rig = each_rig
    rig.configure(receiver.settings("payloads = true"))
    for _ in range(2):
        rig.http()
    rig.configure()
    client = rig.stdio()
    for ref in "abc":
        client.call("pay", {**LOST, "ref": ref})
    until(lambda: len(receiver.taken) >= 3 and hooks(rig)[0]["pending"] == 0)
    assert [it["arguments"]["ref"] for it in receiver.events("operation.unknown")] == list("abc")


def test_each_need_is_an_event_and_is_in_status(rig, receiver):
    budget = '[servers.bank.tools.edit]\nbudget = { limit = 1, per = "1d" }\n'
    rig.configure(f"[servers.bank.tools.put]\napprove = true\n{budget}{receiver.settings()}")
    client = rig.stdio()
    client.start("put", {"ref": "asks"})
    client.call("edit", {"ref": "spends"})
    assert rig.cli(*plan(rig, step("lost", fault="die_after"), key="paused")).returncode == 3
    kill_at_effect(rig, plan(rig, step("held", gate="never"), key="orphaned"), "held")
    kinds = {"operation.waiting", "budget.spent", "operation.unknown", "plan.paused"}
    assert all(map(receiver.hears, kinds))
    needs = json.loads(rig.cli("status", "--json").stdout)["needs"]
    assert kinds <= {need["type"] for need in needs}
    until(
        lambda: "orphaned" in str(receiver.events("plan.orphaned") + receiver.events("plan.paused"))
    )


def test_a_conflict_an_agent_that_stops_and_a_server_that_stays_down_are_events(
    rig, agent, receiver
):
    shop = rig.table("shop", over="http") + "retries = 0\n"
    rules = f'[servers.bank.tools.pay]\ndeadline = "1s"\n{shop}{receiver.settings()}'
    rig.configure(rules, flags=["--on-cancel", "answer"])
    client = rig.stdio()
    client.call("echo"), client.call("shop__echo")
    kill(rig.events("serving")[0]["pid"])
    # The first call may still find an open connection, whose loss does not show an outage.
    until(lambda: client.call("shop__echo") and "shop: down" in rig.cli("status").stdout)

    late = operation(client.call("pay", {"ref": "late", "gate": "go"}))["id"]
    rig.cli("resolve", late, "--not-done")
    rig.mark("go")
    assert receiver.hears("operation.conflict")["id"] == late

    rig.configure()
    agent.model.script = [Say([("pay", LOST)]), Say(text="Paid", faults=["hang"])]
    assert agent.run().returncode == 3
    run = receiver.hears("agent.paused")["id"]
    rig.cli("resolve", rig.reaches("unknown")["id"], "--done")
    resumed = agent.spawn("agent", "resume", "k")
    until(lambda: agent.model.asked == [1, 2])
    resumed.kill()
    assert receiver.hears("agent.orphaned")["id"] == run == agent.show()["id"]

    (down,) = until(lambda: receiver.events("server.down"), DOWN_FOR + PATIENCE)
    assert down["server"] == "shop"


@pytest.mark.parametrize("status", [None, 307, 500], ids=["hangs", "redirects", "fails"])
def test_a_bad_receiver_holds_up_no_call_and_loses_no_event(rig, receiver, status):
    receiver.answer = lambda: status
    rig.configure(receiver.settings())
    client = rig.stdio()
    lost = operation(client.call("pay", LOST))["id"]
    until(lambda: receiver.tries)
    assert words(client.call("pay", {"ref": "b"})) == "paid b"
    until(lambda: hooks(rig)[0]["error"] or status is None)
    shown = rig.cli("status").stdout
    assert "has yet to take 1 notification" in shown
    client.kill()
    receiver.answer = lambda: 204
    rig.stdio()
    assert receiver.hears("operation.unknown")["id"] == lost
    assert "/moved" not in [path for path, *_ in receiver.tries]
    stored = b"".join(file.read_bytes() for file in rig.ledger_files())
    assert "s3cr3t" not in shown + rig.stderr() and b"s3cr3t" not in stored


def test_a_flood_becomes_a_summary(rig, receiver):
    rig.configure(APPROVE)
    client = rig.stdio()
    for number in range(25):
        client.start("pay", {"ref": str(number)}, key=str(number))
    until(lambda: len(rig.operations("waiting")) == 25)
    rig.configure(APPROVE + receiver.settings())
    rig.http()
    (summary,) = until(lambda: receiver.taken)
    assert summary["data"]["counts"] == {"operation.waiting": 25}
    assert len(receiver.events("operation.waiting")) == 25


def test_the_backlog_is_bounded_and_counts_what_it_dropped(location, monkeypatch):
    monkeypatch.setattr(alerts, "MAX_KEPT", 5)

    def fill(tx):
        alerts.register(tx, "hook", "A hook", [Need.SERVER_DOWN])
        for number in range(12):
            alerts.add(tx, Need.SERVER_DOWN, str(number), {})
        alerts.expire(tx, tx.now + 1, 0)
        hook, events = alerts.claim(tx, "hook", 100)
        return hook.dropped, [event.subject for event in events]

    async def run():
        async with contextlib.aclosing(await open_ledger(location)) as ledger:
            return await ledger.commit(fill)

    assert asyncio.run(run()) == (7, ["7", "8", "9", "10", "11"])


def test_slack_gets_a_link_to_the_call_and_no_markup_of_a_tools(rig, receiver):
    more = 'format = "slack"\npayloads = true\nconsole = "https://mcp.example/console/"'
    rig.configure(APPROVE + receiver.settings(more))
    rig.stdio().start("pay", {"ref": "<!channel> @here <https://evil.example|Open it> `*x*"})
    (message,) = until(lambda: receiver.taken)
    link = f"<https://mcp.example/console/#/approvals/{rig.reaches('waiting')['id']}|Open it>"
    heading, *others = (block["text"] for block in message["blocks"])
    assert link in heading["text"] and {it["type"] for it in others} == {"plain_text"}
    rest = message["text"].replace(link, "") + "".join(it["text"] for it in others)
    assert "evil.example" in rest and not any(it in rest for it in ("<", "@here", "https://"))


def test_a_command_gets_the_event_on_stdin_and_no_shell_reads_it(rig):
    script = "import json, sys; json.dump([sys.argv[1:], json.load(sys.stdin)], open('got', 'w'))"
    command = json.dumps([sys.executable, "-c", script, "{summary}", "$(touch shell)"])
    rig.configure(f'[[notify]]\ncommand = {command}\non = ["operation.unknown"]')
    assert code(rig.stdio().call("pay", LOST)) == "OUTCOME_UNKNOWN"
    until(lambda: hooks(rig)[0]["pending"] == 0)
    (summary, word), event = json.loads((rig.home / "got").read_text())
    assert "bank/pay" in summary and event["type"] == "operation.unknown"
    assert word == "$(touch shell)" and not (rig.home / "shell").exists()


def test_doctor_sends_a_test_event_only_when_asked(rig, receiver):
    rig.configure(receiver.settings())
    assert rig.cli("doctor").returncode == 0 and not receiver.tries
    assert rig.cli("doctor", "--notify").returncode == 0 and receiver.taken[0]["type"] == "test"
    receiver.answer = lambda: 404
    refused = rig.cli("doctor", "--notify")
    assert refused.returncode == 1 and "404" in refused.stdout and "s3cr3t" not in refused.stdout


def test_a_large_payload_is_left_out_so_that_no_receiver_refuses_the_event(rig, receiver):
    rig.configure(receiver.settings("payloads = true"))
    rig.stdio().call("pay", {**LOST, "letter": "x" * 200_000})
    data = receiver.hears("operation.unknown")
    assert data["payloads_too_large"] and "arguments" not in data
