"""What a principal may do, what an operator may, and what the servers see of either."""

import json

import pytest
from callers import STATIC, Bearer, grant
from clients import ASKABLE
from planning import step
from rig import NEW, OLD, RECONCILE, code, operation, until, words

from onceward.core.callers import Caller
from onceward.core.limits import Limiter, Permit
from onceward.core.policy import CallerRate, Limits, Rate

NEEDS_PAY = 'allow = [{ effect = "read" }, { scope = "pay" }]\n'


def serve(rig, server="", top="", auth="", **options):
    """Gives a function that makes a client with a new token."""
    rig.configure(server, top=f"{top}\n{STATIC}{auth}", **options)
    grant(rig, "first")
    gateway = rig.gateway("serve")

    def connect(principal, *scopes, operator=False, **options):
        return Bearer(gateway, grant(rig, principal, *scopes, operator=operator), **options)

    return connect


@pytest.fixture(scope="module")
def team(shared_rig):
    """A rig, and `connect` for its one gateway. Each test has refs of its own."""
    tools = "[servers.bank.tools.put]\napprove = true\n"
    tools += '[servers.bank.tools.edit]\nallow = [{ scope = "edit" }]'
    return shared_rig, serve(shared_rig, tools, "plan_tool = true", 'operators = ["olga"]')


def test_rules_name_principals_and_scopes(rig):
    connect = serve(rig, NEEDS_PAY, top='deny = [{ principal = "intern-*", effect = "write" }]')
    payer, reader, intern = connect("ann", "pay"), connect("bob"), connect("intern-1", "pay")
    assert words(payer.call("pay", {"ref": "ann"})) == "paid ann" and "pay" in payer.tools()
    for client in (reader, intern):
        assert code(client.call("pay", {"ref": "other"})) == "DENIED"
        assert "pay" not in client.tools() and "echo" in client.tools()
    assert payer.request("tools/list")["cacheScope"] == "private"

    session = connect("ann", "pay", era=OLD)
    session.call("pay", {"ref": "in session"})
    session.token = grant(rig, "ann")  # Each request is judged by its own token.
    assert code(session.call("pay", {"ref": "weaker"})) == "DENIED"
    assert rig.effects() == ["ann", "in session"]


def test_each_principal_has_a_rate_of_its_own(rig):
    rates = 'caller_rate = [{ scope = "paid", rate = "3/h" }, { rate = "2/h" }]'
    connect = serve(rig, '[servers.bank.tools.pay]\ncaller_rate = "1/h"', top=rates)

    def codes(client, *tools):
        return [code(client.call(tool, {"ref": "a"})) for tool in tools]

    assert codes(connect("ann"), "pay", "pay", "echo") == [None, "OVERLOADED", None]
    refusal = words(connect("ann", era=OLD).call("echo"))  # A new token and session win nothing.
    assert "The rate of ann on this gateway is spent" in refusal
    assert codes(connect("bob", "paid"), "pay", "echo", "echo", "echo") == [None] * 3 + [
        "OVERLOADED"
    ]
    assert rig.effects() == ["a", "a"]


def test_a_spent_rate_is_remembered_however_many_principals_come():
    gate = Limiter("g", Limits(caller_rate=(CallerRate(Rate(1, 100)),)))

    def is_let_in(name, now):
        return Permit([gate], name).take_rate(now, Caller(name)) is None

    assert all(is_let_in(f"p{n}", n / 10) for n in range(500))
    assert not any(is_let_in(f"p{n}", 99) for n in range(500))
    assert is_let_in("p0", 100)


def listed(operator, state):
    entries = map(json.loads, words(operator.manage("list")).splitlines())
    return [(entry["id"], entry["principal"]) for entry in entries if entry["state"] == state]


def test_an_operator_sees_and_settles_others_work_and_the_history_says_who(team):
    rig, connect = team
    ann, olga, otto = connect("ann"), connect("olga"), connect("otto", operator=True)
    lost = operation(ann.call("pay", {"ref": "lost", "fault": "die_after"}))["id"]
    assert listed(olga, "unknown") == [(lost, "ann")]
    assert not otto.manage("resolve", lost, outcome="done", note="seen").get("isError")
    shown = rig.show(lost)
    assert (shown["state"], shown["history"][-1]["actor"]) == ("succeeded", "otto (the model)")

    stored = ann.call("onceward_plan", {"action": "store", "name": "p", "steps": [step("s")]})

    def act(action):
        return olga.call("onceward_plan", {"action": action, "run": run})

    run = stored["structuredContent"]["run"]
    assert run in words(act("list")) and not act("show")["isError"]
    assert "another's" in words(act("run"))
    assert "Cancelled by olga (the model)" in words(act("cancel"))
    assert (rig.effects("lost"), rig.effects("s")) == (1, 0)


def test_an_operators_look_does_not_use_up_the_callers_answer(team):
    rig, connect = team
    ann, olga, payment = connect("ann"), connect("olga", operator=True), {"ref": "a", "gate": "go"}
    dropped = ann.start("pay", payment)
    until(lambda: rig.effects("a"))
    dropped.drop()
    ((running, _),) = listed(olga, "running")
    looking = olga.start("onceward_operation", {"action": "wait", "operation": running})
    rig.mark("go")
    assert words(olga.finish(looking)) == "paid a"
    assert operation(ann.call("pay", payment))["replayed"] and rig.effects("a") == 1


def test_an_approval_in_a_dialog_is_recorded_under_its_principal(team):
    rig, connect = team
    ann = connect("ann", capabilities=ASKABLE)
    paid = ann.converse("tools/call", {"name": "put", "arguments": {"ref": "approved"}})
    history = rig.show(operation(paid)["id"])["history"]
    assert "ann (the client's user)" in [entry["actor"] for entry in history]


def test_principals_share_a_process_only_if_told_to(team, rig):
    sharing = rig, serve(rig, 'isolate = "none"')
    for (each, connect), processes in [(team, 2), (sharing, 1)]:
        for client in (connect("ann"), connect("bob"), connect("ann", era=OLD)):
            client.call("echo")
        pids = [call["pid"] for call in each.calls("echo")]
        assert len(set(pids)) == processes and pids[0] == pids[2]


def test_a_callers_token_goes_nowhere(rig):
    own = 'headers = { X-Key = "the-servers-own" }'
    rig.configure(own, top=STATIC, over="http", revision=NEW)
    token = grant(rig, "ann")
    gateway = rig.gateway("serve", "--trace")
    for era in (OLD, NEW):
        Bearer(gateway, token, era).call("pay", {"ref": era})
    for call in rig.calls():
        assert call["headers"]["x-key"] == "the-servers-own"
        assert "authorization" not in call["headers"]
    assert len(rig.calls()) == 2 and "authorization" in rig.stderr().lower()
    for file in [path for path in rig.home.rglob("*") if path.is_file()]:
        assert token.encode() not in file.read_bytes(), file


def test_the_node_that_takes_over_goes_on_as_the_same_caller(rig):
    """The step after the crash needs ann's scope, and must not land in bob's process."""
    connect = serve(rig, NEEDS_PAY + RECONCILE, top="plan_tool = true")
    ann, steps = connect("ann", "pay"), [step("a", gate="go"), step("b")]
    stored = ann.call("onceward_plan", {"action": "store", "name": "p", "steps": steps})
    run = {"action": "run", "run": stored["structuredContent"]["run"]}
    running = ann.start("onceward_plan", run)
    until(rig.effects)
    other = rig.gateway("serve")
    Bearer(other, grant(rig, "bob")).call("echo")
    ann.kill()
    running.close()
    until(lambda: rig.effects("b"))
    anns = {call["pid"] for call in [*rig.calls("receipt"), rig.calls()[-1]]}
    assert len(anns) == 1 and rig.calls("echo")[0]["pid"] not in anns
    assert rig.effects() == ["a", "b"]


def test_a_call_that_awaits_approval_keeps_its_scopes_when_its_node_dies(rig):
    ann = serve(rig, NEEDS_PAY + "approve = true")("ann", "pay", capabilities=ASKABLE)
    waiting = operation(ann.call("pay", {"ref": "a"}))["id"]
    ann.kill()
    rig.gateway("serve")
    assert rig.cli("approve", waiting).returncode == 0
    assert until(rig.effects) == ["a"]


def test_a_weaker_token_cannot_borrow_the_scopes_of_a_stored_plan(team):
    rig, connect = team
    strong, weak = connect("ann", "edit"), connect("ann")
    plan = {"action": "store", "name": "p", "steps": [step("a", "edit")]}
    assert "does not allow" in words(weak.call("onceward_plan", plan))
    run = strong.call("onceward_plan", plan)["structuredContent"]["run"]
    for action in ("run", "amend"):
        refusal = weak.call("onceward_plan", {**plan, "action": action, "run": run, "revision": 1})
        assert "this token lacks: edit" in words(refusal)
    assert rig.calls("edit") == []
