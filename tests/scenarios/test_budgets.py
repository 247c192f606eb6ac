"""`budget`: spending has a ceiling, on every node and after every restart."""

import json
from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st
from packeting import get, packet, post
from rig import code, operation, until, words
from waiting import let_pass

from onceward.core.budgets import SLICES, Account


def budgeted(rig, budget='amount = "args.amount", limit = 100, per = "1d"', more=""):
    rig.configure(f"[servers.bank.tools.pay]\nbudget = {{ {budget} }}\n{more}")


def pay(client, ref, amount, key=None, **more):
    return client.call("pay", {"ref": ref, "amount": amount, **more}, key)


def spent(rig):
    return {
        it["by"]: it["spent"] for it in json.loads(rig.cli("status", "--json").stdout)["budgets"]
    }


def test_a_budget_holds_across_nodes_and_restarts(each_rig):
    rig = each_rig
    budgeted(rig)
    clients = [rig.stdio() for _ in range(3)]
    calls = [
        (client, client.start("pay", {"ref": f"{i}.{n}", "amount": 30, "hold": 0.2}))
        for n in range(4)
        for i, client in enumerate(clients)
    ]
    codes = sorted(code(client.finish(call)) or "" for client, call in calls)
    assert codes == [""] * 3 + ["BUDGET_EXCEEDED"] * 9
    for client in clients:
        client.kill()
    client = rig.stdio()
    for amount in (-500, "10", None, True):
        assert code(pay(client, "odd", amount)) == "INVALID_ARGUMENTS"
    assert code(pay(client, "lost", 10, fault="die_after")) == "OUTCOME_UNKNOWN"
    refusal = pay(client, "more", 0.01)
    assert code(refusal) == "BUDGET_EXCEEDED" and "0 is left. It fits in 24 h" in words(refusal)
    assert len(rig.effects()) == 4


def test_sums_are_exact_and_a_replay_spends_nothing(rig):
    budgeted(rig, 'amount = "args.amount", limit = 0.3, per = "1d"')
    client = rig.stdio()
    assert [code(pay(client, ref, 0.1, key=ref)) for ref in "aabbcca"] == [None] * 7
    assert code(pay(client, "d", 1e-9)) == "BUDGET_EXCEEDED" and rig.effects() == list("abc")


def test_only_an_aborted_call_gives_back(each_rig):
    rig = each_rig
    budgeted(rig)
    client = rig.stdio()
    pay(client, "declined", 10, fault="error")
    lost = operation(pay(client, "lost", 60, fault="die_before"))["id"]
    assert spent(rig) == {None: 70}
    rig.cli("resolve", lost, "--not-done")
    assert spent(rig) == {None: 10} and code(pay(client, "next", 90)) is None


def test_each_value_of_by_has_its_own_and_a_call_spends_of_all_or_of_none(rig):
    each = '{ amount = "args.amount", limit = 50, per = "1d", by = "args.who" }'
    rig.configure(f'[servers.bank.tools.pay]\nbudget = [{{ limit = 3, per = "1h" }}, {each}]')
    client = rig.stdio()
    tried = [("ann", 40), ("ann", 11), ("bob", 40), ("cy", 1), ("di", 1)]
    codes = [code(pay(client, f"{who}{amount}", amount, who=who)) for who, amount in tried]
    assert codes == [None, "BUDGET_EXCEEDED", None, None, "BUDGET_EXCEEDED"]
    assert {who: it for who, it in spent(rig).items() if it} == {
        None: 3,
        "ann": 40,
        "bob": 40,
        "cy": 1,
    }


def test_the_span_slides_and_a_refused_key_may_then_run(rig):
    budgeted(rig, 'limit = 1, per = "2s"')
    client = rig.stdio()
    pay(client, "a", 0)
    until(lambda: code(pay(client, "b", 0, key="b")) is None)
    first, second = (event["at"] for event in rig.events("effect"))
    admitted = rig.rows("SELECT min(created_at) FROM operations")[0][0]
    assert rig.effects() == ["a", "b"] and first < second and second - admitted >= 2


def test_packets_and_metrics_know_of_it(rig):
    budgeted(rig)
    _, port = rig.gateway("serve")
    assert [post(port, packet({"ref": ref, "amount": 60})).status for ref in "ab"] == [200, 429]
    lines = get(port, "/metrics").data.decode().splitlines()
    shown = {
        it.partition("{")[0]: it.split()[-1] for it in lines if it.startswith("onceward_budget")
    }
    assert list(map(float, shown.values())) in ([60, 100], [100, 60])


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 30), st.integers(0, 40)), max_size=300))
def test_no_span_ever_holds_more_than_the_limit(calls):
    account, now, admitted = Account("id", "bank", "pay", None, Decimal(100), 60.0, []), 0.0, []
    for pause, amount in calls:
        account.expire(now := now + pause)
        if amount <= account.left:
            account.add(Decimal(amount), now)
            admitted.append((now, amount))
        else:  # It is freed a little late, but not much.
            assert amount + sum(it for at, it in admitted if at >= now - 61) > 100
        assert sum(it for at, it in admitted if at > now - 60 + 1e-9) <= 100
        assert len(account.slices) <= SLICES + 2


def test_an_id_is_one_value_as_a_number_and_as_text_and_too_large_a_call_spends_nothing(rig):
    budgeted(rig, 'amount = "args.amount", limit = 100, per = "1d", by = "args.who"')
    client = rig.stdio()
    assert code(pay(client, "huge", 5000, who=7)) == "BUDGET_EXCEEDED"
    assert rig.rows("SELECT type FROM alerts") == []
    assert [code(pay(client, "a", 100, who=who)) for who in (7, "7")] == [None, "BUDGET_EXCEEDED"]
    assert rig.rows("SELECT type FROM alerts") == [("budget.spent",)]


def test_a_call_that_is_approved_after_its_span_must_still_fit(each_rig):
    rig = each_rig
    budgeted(rig, 'amount = "args.amount", limit = 100, per = "2s"', "approve = true")
    client = rig.stdio()
    early = client.start("pay", {"ref": "early", "amount": 100})
    first = rig.reaches("waiting")["id"]
    let_pass(2.1)
    budgeted(rig, 'amount = "args.amount", limit = 0, per = "2s"')
    assert code(pay(rig.stdio(), "lowers the limit", 0)) is None
    rig.cli("approve", first)
    assert code(client.finish(early)) == "BUDGET_EXCEEDED" and not rig.effects("early")


def test_an_amount_ages_from_its_approval(rig):
    budgeted(rig, more="approve = true")
    client = rig.stdio()
    pending = client.start("pay", {"ref": "a", "amount": 60})
    waiting = rig.reaches("waiting")["id"]
    admitted = json.loads(rig.rows("SELECT spent FROM operations")[0][0])
    rig.cli("approve", waiting)
    client.finish(pending)
    approved = json.loads(rig.rows("SELECT spent FROM operations")[0][0])
    assert approved[0][1] > admitted[0][1] and spent(rig) == {None: 60}
