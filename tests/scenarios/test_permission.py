"""`allow`, `deny` and `read_only`: what is listed, and what is sent."""

import os
import signal

from rig import code, operation, until, words
from turns import start_running


def codes(client, *tools):
    return [code(client.call(tool, {"ref": tool})) for tool in tools]


def wrapped(rig):
    """Unlike `serve`, `wrap` passes on a call to a tool that the server does not list."""
    options = ("--config", str(rig.config), "--name", "bank")
    return rig.stdio(args=("wrap", *options, "--", *rig.witness()))


def test_a_tool_that_is_denied_by_glob_is_neither_listed_nor_sent(rig):
    rig.configure('deny = ["p?[yt]"]')
    for client in [rig.stdio(), wrapped(rig)]:
        assert set(client.tools()) & {"pay", "put", "peek"} == {"peek"}
        refusal = client.call("pay", {"ref": "a"})
        assert (code(refusal), operation(refusal)["state"]) == ("DENIED", "aborted")
        assert codes(client, "put", "peek") == ["DENIED", None]
    assert rig.effects() == ["peek", "peek"]


def test_an_allow_list_denies_everything_else(rig):
    rig.configure('allow = ["pa*", { effect = "idempotent" }]')
    client = rig.stdio()
    assert set(client.tools()) == {"pay", "put", "onceward_operation"}
    assert codes(client, "pay", "put", "peek", "bill") == [None, None, "DENIED", "DENIED"]
    assert rig.effects() == ["pay", "put"]


def test_read_only_is_one_line_and_covers_unlisted_tools(rig):
    rig.configure(top="read_only = true")
    client = wrapped(rig)
    assert codes(client, "peek", "pay", "put", "hidden") == [None, "DENIED", "DENIED", "DENIED"]
    assert set(client.tools()) & {"pay", "put", "peek"} == {"peek"}
    assert rig.effects() == ["peek"]


def test_read_only_goes_by_the_configured_effect_when_hints_are_not_trusted(rig):
    rig.configure(
        'read_only = true\ntrust_hints = false\n[servers.bank.tools.put]\neffect = "read"'
    )
    client = rig.stdio()
    assert set(client.tools()) == {"put", "onceward_operation"}
    assert codes(client, "peek", "put") == ["DENIED", None]


def test_a_condition_decides_each_call_and_denies_if_it_cannot_be_evaluated(rig):
    rig.configure(
        '[servers.bank.tools.pay]\ndeny = "args.amount > 100"\n'
        '[servers.bank.tools.put]\nallow = "args.amount <= 100"'
    )
    client = rig.stdio()
    assert {"pay", "put"} <= set(client.tools())
    for tool in ["pay", "put"]:
        assert code(client.call(tool, {"ref": tool, "amount": 100})) is None
        assert code(client.call(tool, {"ref": "much", "amount": 100.5})) == "DENIED"
        for odd in [{}, {"amount": "101"}, {"amount": None}]:
            refusal = client.call(tool, {"ref": "odd", **odd})
            assert code(refusal) == "DENIED" and "could not be evaluated" in words(refusal)
    assert rig.effects() == ["pay", "put"]


def test_no_level_lifts_the_rule_of_another(rig):
    rig.configure(
        top='deny = ["bank__pay"]',
        server='allow = ["pay", "put"]\n[servers.bank.tools."p*"]\nallow = true\ndeny = false',
    )
    assert codes(rig.stdio(), "pay", "peek", "put") == ["DENIED", "DENIED", None]


def test_a_retry_is_denied_if_the_read_has_become_a_write(rig):
    rig.configure("read_only = true")
    client = rig.stdio()
    call = client.start("peek", {"ref": "a", "before_gate": "never"})
    (first,) = until(lambda: rig.calls("peek"))
    rig.mark("revised")
    os.kill(first["pid"], signal.SIGKILL)
    assert code(client.finish(call)) == "DENIED"
    assert len(rig.calls("peek")) == 1


def test_a_write_that_is_safe_to_repeat_is_not_resent_against_a_new_rule(rig):
    doomed, arguments = rig.stdio(), {"ref": "a", "gate": "go"}
    start_running(rig, doomed, "put", arguments, "k")
    doomed.kill()
    rig.mark("go")
    rig.configure('deny = ["put"]')
    answer = rig.stdio().call("put", arguments, "k")
    assert code(answer) == "OUTCOME_UNKNOWN" and "deny rule" in words(answer)
    assert len(rig.calls("put")) == 1
