"""`require`: a read that must come out true before a call is sent."""

import os
import signal

import pytest
from rig import RECONCILE, code, operation, until, words
from turns import start_running, start_waiting

FOUND = "result.structuredContent.found"


def require(done=FOUND, tool="pay", read="receipt"):
    """Asks whether the payment named by the argument `on` has happened."""
    arguments = '{ ref = "{{ args.on }}" }'
    return (
        f'[servers.bank.tools.{tool}.require]\ntool = "{read}"\n'
        f'arguments = {arguments}\ndone = "{done}"\n'
    )


def test_a_call_is_sent_only_once_its_condition_holds(rig):
    rig.configure(require())
    client, shipment = rig.stdio(), {"ref": "goods", "on": "invoice"}
    refusal = client.call("pay", shipment, "k")
    assert (code(refusal), operation(refusal)["state"]) == ("PRECONDITION_FAILED", "aborted")
    assert FOUND in words(refusal) and rig.calls() == []
    client.call("put", {"ref": "invoice"})
    assert words(client.call("pay", shipment, "k")) == "paid goods"
    assert rig.effects() == ["invoice", "goods"]


@pytest.mark.parametrize(
    ("rule", "arguments", "mark"),
    [
        pytest.param(require(), {"on": "invoice"}, "receipts-down", id="the read fails"),
        pytest.param(require(read="nothing"), {"on": "invoice"}, "none", id="no such tool"),
        pytest.param(require("result.missing"), {"on": "invoice"}, "none", id="no such field"),
        pytest.param(require("result.content"), {"on": "invoice"}, "none", id="not a boolean"),
        pytest.param(require(), {}, "none", id="no such argument"),
    ],
)
def test_a_condition_that_cannot_be_checked_sends_nothing(rig, rule, arguments, mark):
    rig.configure(rule)
    client = rig.stdio()
    client.call("put", {"ref": "invoice"})
    rig.mark(mark)
    refusal = client.call("pay", {"ref": "goods", **arguments})
    assert code(refusal) == "PRECONDITION_FAILED" and "could not be checked" in words(refusal)
    assert rig.calls() == []


def test_the_check_and_the_call_are_one_turn_at_the_lock(rig):
    rig.configure(f'locks = ["seat"]\nmax_running = 1\n{require(f"!{FOUND}")}')
    client = rig.stdio()
    start_running(rig, client, "put", {"ref": "held", "gate": "go"})
    calls = [client.start("pay", {"ref": "seat", "on": "seat", "for": who}) for who in "abc"]
    start_waiting(client, "put", {"ref": "last"})
    assert rig.calls("receipt") == []
    rig.mark("go")
    codes = [code(client.finish(call)) for call in calls]
    assert codes == [None, "PRECONDITION_FAILED", "PRECONDITION_FAILED"]
    assert rig.effects("seat") == 1


def test_it_is_checked_again_before_a_lost_write_gets_a_fresh_attempt(rig):
    rig.configure(require(f"!{FOUND}") + RECONCILE)
    client = rig.stdio()
    call = client.start("pay", {"ref": "rent", "on": "freeze", "before_gate": "never"})
    (first,) = until(rig.calls)
    client.call("put", {"ref": "freeze"})
    os.kill(first["pid"], signal.SIGKILL)
    assert code(client.finish(call)) == "PRECONDITION_FAILED"
    assert len(rig.calls()) == 1 and rig.effects() == ["freeze"]


def test_a_retry_that_it_stops_leaves_the_first_attempt_in_doubt(rig):
    rig.configure(require(f"!{FOUND}", tool="put"))
    answer = rig.stdio().call("put", {"ref": "a", "on": "a", "fault": "die_after"})
    assert code(answer) == "OUTCOME_UNKNOWN" and "precondition" in words(answer)
    assert len(rig.calls("put")) == 1
