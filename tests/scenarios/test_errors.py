"""An error is not always a no. The witness's error says that its backend timed out, by default."""

import contextlib
import json

import planning
import pytest
from clients import TIMED_OUT
from rig import RECONCILE, Rig, code, operation, until, words
from turns import start_running

HELD, UNKNOWN = "POSSIBLE_REPEAT", "OUTCOME_UNKNOWN"
PAY = "[servers.bank.tools.pay]\n"
SETTLES = RECONCILE + 'settle = "1s"\n'
BY_TOKEN = RECONCILE.replace('ref = "{{ args.ref }}"', 'token = "{{ operation.id }}"')
AFTER_EFFECT = {"ref": "a", "fault": "err_after"}
FORWARDED = {**AFTER_EFFECT, "code": -32001, "says": "Request timed out"}

on_one_database = pytest.mark.parametrize("location", ["sqlite"], indirect=True)


@pytest.fixture
def rig(location, tmp_path):
    with contextlib.closing(Rig(tmp_path, location if "://" in location else None)) as rig:
        yield rig
        assert "Traceback" not in rig.stderr()


def state(result):
    return operation(result)["state"]


# Words alone


def test_a_model_is_told_that_a_timeout_may_have_taken_effect(rig):
    client = rig.agent()
    failed = client.call("pay", AFTER_EFFECT)
    assert state(failed) == "failed" and words(failed).startswith("HTTPSConnectionPool")
    assert "may have taken effect" in words(failed)
    assert code(client.call("pay", AFTER_EFFECT)) == HELD and rig.effects() == ["a"]
    assert words(client.call("pay", AFTER_EFFECT)) == "paid a"


@on_one_database
def test_a_program_gets_the_error_as_it_came(rig):
    client = rig.stdio()
    failed = client.call("pay", {**AFTER_EFFECT, "says": "Read timed out"})
    assert (state(failed), words(failed)) == ("failed", "Read timed out")
    assert words(client.call("pay", {"ref": "b"})) == "paid b"


@on_one_database
def test_a_plain_refusal_can_be_tried_again_at_once(rig):
    client, declined = rig.agent(), {"ref": "a", "fault": "error"}
    assert [words(client.call("pay", declined)) for _ in range(2)] == ["declined a"] * 2


@on_one_database
@pytest.mark.parametrize("says", ["3 tests timed out", "Timeout waiting for selector '#buy'"])
@pytest.mark.parametrize("rules", ["", PAY + 'key_argument = "token"', RECONCILE])
def test_a_quoted_timeout_leaves_nothing_to_settle(rig, says, rules):
    rig.configure(rules)
    failed = rig.agent().call("pay", {"ref": "a", "fault": "refuse_always", "says": says})
    assert state(failed) == "failed" and says in words(failed)


@on_one_database
def test_unknown_when_overrules_the_wording(rig):
    rig.configure(PAY + 'unknown_when = "false"')
    client = rig.agent()
    assert "Onceward" not in words(client.call("pay", AFTER_EFFECT))
    assert code(client.call("pay", {"ref": "b"})) is None


@pytest.mark.parametrize(
    "arguments", [AFTER_EFFECT, {"ref": "a", "fault": "err_early", "lands_in": 0.3}]
)
def test_a_timeout_behind_the_server_is_reconciled(rig, arguments):
    rig.configure(RECONCILE + 'settle = "10s"')
    confirmed = rig.stdio().call("pay", arguments, key="k")
    assert state(confirmed) == "succeeded" and rig.effects() == ["a"]
    assert "Read timed out" in json.dumps(rig.show(operation(confirmed)["id"])["kept_error"])


@on_one_database
def test_a_timeout_with_no_effect_gets_a_fresh_attempt_once_it_has_settled(rig):
    rig.configure(SETTLES)
    assert words(rig.stdio().call("pay", {"ref": "a", "fault": "refuse"})) == "paid a"
    first, second = rig.calls()
    assert second["at"] - first["at"] >= 1 and rig.effects() == ["a"]


@on_one_database
@pytest.mark.parametrize(
    ("fault", "ending"), [("err_after", "succeeded"), ("err_always", "failed")]
)
def test_a_server_that_deduplicates_is_asked_once_more(rig, fault, ending):
    rig.configure(PAY + 'key_argument = "token"\nretries = 5')
    result = rig.stdio().call("pay", {"ref": "a", "fault": fault, "deduplicates": True})
    assert state(result) == ending and len(rig.calls()) == 2 and rig.effects() == ["a"]


# A forwarding SDK's own failure


def test_a_forwarders_timeout_is_unknown_and_shows_its_error(rig):
    client = rig.stdio()
    for _ in range(2):
        lost = client.call("pay", FORWARDED)
        assert code(lost) == UNKNOWN and '"Request timed out"' in words(lost)
    assert rig.effects() == ["a"]
    assert "Request timed out" in rig.cli("show", operation(lost)["id"]).stdout


@on_one_database
def test_a_servers_own_use_of_that_code_is_an_ordinary_error(rig):
    call = {"name": "pay", "arguments": {**FORWARDED, "says": "No such account"}}
    assert rig.stdio().error("tools/call", call) == {"code": -32001, "message": "No such account"}
    assert [each["state"] for each in rig.operations()] == ["failed"]


@on_one_database
def test_the_end_of_a_server_that_passed_a_write_on_proves_nothing(rig):
    rig.configure(RECONCILE)
    first, lost = rig.stdio(), {**FORWARDED, "fault": "refuse"}
    assert code(first.call("pay", lost)) == UNKNOWN
    first.kill()
    until(lambda: not rig.servers_alive())
    assert code(rig.stdio().call("pay", lost)) == UNKNOWN and len(rig.calls()) == 1


@on_one_database
def test_a_late_error_is_judged_like_any_other(rig):
    rig.configure(PAY + 'unknown_when = "true"', flags=["--on-cancel", "answer"])
    client, late = rig.stdio(), {"ref": "a", "gate": "go", "fault": "err_late"}
    client.cancel(start_running(rig, client, "pay", late))
    lost = rig.reaches("unknown")["id"]
    rig.mark("go")
    until(lambda: rig.show(lost)["kept_error"])
    assert rig.show(lost)["state"] == "unknown"


@on_one_database
def test_a_kept_error_does_not_reveal_a_redacted_value_in_a_notice(rig):
    rig.configure(PAY + 'redact = "card"\nunknown_when = "true"')
    lost = rig.agent().call("pay", {**AFTER_EFFECT, "card": "4242 4242", "says": "on 4242 4242"})
    assert code(lost) == UNKNOWN and "4242 4242" not in words(lost)


# Rules


def test_rules_say_what_an_error_means(rig):
    rules = """unknown_when = "text.contains('E42')"\nnot_done_when = "text.startsWith('503')" """
    rig.configure(PAY + rules)
    client, busy = rig.stdio(), {"ref": "b", "fault": "refuse", "says": "503 busy"}
    assert code(client.call("pay", {**AFTER_EFFECT, "says": "E42"}, key="a")) == UNKNOWN
    refused = client.call("pay", busy, key="b")
    assert (state(refused), words(refused), refused["isError"]) == ("aborted", "503 busy", True)
    assert state(client.call("pay", busy, key="b")) == "succeeded" and rig.effects() == ["a", "b"]


@on_one_database
def test_a_rule_sees_the_error_the_arguments_and_the_operation(rig):
    rule = "error.code == -32050 && result == null && args.ref == 'a' && operation.key == 'k'"
    rig.configure(PAY + f'not_done_when = "{rule}"')
    pending = (client := rig.stdio()).start("pay", {"ref": "a", "fault": "rpc_error"}, key="k")
    assert client.answer(pending)["error"]["code"] == -32050
    assert [each["state"] for each in rig.operations()] == ["aborted"]


@on_one_database
def test_a_rule_that_cannot_be_evaluated_frees_no_key(rig):
    rig.configure(PAY + 'not_done_when = "result.structuredContent.retry"')
    client = rig.stdio()
    assert [state(client.call("pay", AFTER_EFFECT, key="k")) for _ in range(2)] == ["failed"] * 2
    assert rig.effects() == ["a"] and "Cannot judge an error of pay" in rig.stderr()


@on_one_database
@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (PAY + 'unknown_when = "txt.contains(1)"', "no variable `txt`"),
        (PAY + 'not_done_when = "text.contains("', "not_done_when"),
        (RECONCILE + 'result = "operation.name"', "no field `name`"),
        (PAY + 'effect = "sesion"', "session"),
    ],
)
def test_a_wrong_rule_is_refused_with_its_place(rig, rules, cause):
    rig.configure(rules)
    refusal = rig.cli("tools")
    assert (
        refusal.returncode == 2 and cause in refusal.stderr and "onceward.toml:" in refusal.stderr
    )


# After an attempt that was lost


@pytest.mark.parametrize(
    ("rules", "says", "ending"),
    [
        ('effect = "idempotent"', "No such file", "unknown"),
        ('effect = "idempotent"\nnot_done_when = "true"', "No such file", "unknown"),
        ('key_argument = "token"', "No funds", "failed"),
        ('key_argument = "token"', "HTTP 409 Conflict", "unknown"),
        ('effect = "idempotent"\n' + RECONCILE, "No such file", "succeeded"),
    ],
)
@on_one_database
def test_an_error_after_a_lost_attempt_proves_nothing(rig, rules, says, ending):
    rig.configure(PAY + rules)
    result = rig.stdio().call("pay", {"ref": "a", "fault": "die_then_err", "says": says})
    assert state(result) == ending


# A lost write's result


def test_a_rule_looks_for_its_own_write_and_recovers_the_result(rig):
    rules = f'key_argument = "token"\nretries = 0\n{BY_TOKEN}result = "result.structuredContent"'
    rig.configure(PAY + rules)
    client, lost = rig.stdio(), {"ref": "a", "fault": "die_after", "deduplicates": True}
    for _ in range(2):
        found = client.call("pay", lost, key="k")
        assert state(found) == "succeeded" and not found.get("isError")
        assert found["structuredContent"] == {"found": True, "total": 7}
    assert rig.effects() == ["a"]


def test_a_person_can_give_the_lost_result(rig):
    client, lost = rig.stdio(), {"ref": "a", "fault": "die_after"}
    unknown = operation(client.call("bill", lost, key="k"))["id"]
    for wrong in (["--done", "--result", "{total"], ["--not-done", "--result", "{}"]):
        refusal = rig.cli("resolve", unknown, *wrong)
        assert refusal.returncode == 2 and "--result" in refusal.stderr
    assert rig.cli("resolve", unknown, "--done", "--result", '{"total": 12}').returncode == 0
    found = client.call("bill", lost, key="k")
    assert found["structuredContent"] == {"total": 12} and not found.get("isError")
    assert rig.show(unknown)["result"]["structuredContent"] == {"total": 12}
    assert rig.cli("ledger", "check").returncode == 0


# Plans


def test_a_plan_pauses_at_a_doubtful_step(rig):
    steps = planning.undoable("a"), {**planning.undoable("b", fault="err_after"), "needs": ["a"]}
    assert rig.cli(*planning.plan(rig, *steps)).returncode == 3
    run = planning.report(rig)
    assert (run["state"], planning.states(run)["b"]) == ("paused", "unknown")
    assert rig.effects() == ["a", "b"]


@on_one_database
def test_a_plans_undo_uses_a_reconciled_steps_result(rig):
    rig.configure(SETTLES + """result = "{'payment': 'p-' + args.ref}" """)
    undo = planning.call("undo-{{ steps.a.result.structuredContent.payment }}")
    first = {**planning.step("a", fault="err_after"), "undo": undo}
    rig.cli(*planning.plan(rig, first, {**planning.step("b", fault="error"), "needs": ["a"]}))
    assert rig.effects() == ["a", "b", "undo-p-a"]


# Writes to a session


def test_a_lost_write_to_a_session_fails_and_leaves_nothing_to_settle(rig):
    rig.configure(PAY + 'effect = "session"')
    client, lost = rig.agent(), {"ref": "a", "fault": "die_after"}
    failed = client.call("pay", lost)
    assert state(failed) == "failed" and failed["isError"] and "may have taken" in words(failed)
    assert code(client.call("pay", lost)) == HELD and rig.effects() == ["a"]
    assert words(client.call("pay", lost)) == "paid a"
    assert not rig.operations("unknown") and rig.operations()[0]["effect"] == "session"
    assert rig.cli("ledger", "check").returncode == 0


def test_a_killed_nodes_write_to_a_session_blocks_nobody(rig):
    rig.configure(PAY + 'effect = "session"\nlocks = "page"')
    start_running(rig, first := rig.stdio(), "pay", {"ref": "a", "gate": "go"})
    first.kill()
    rig.await_leases()
    rig.mark("go")
    assert words(rig.stdio().call("pay", {"ref": "b"})) == "paid b"
    assert sorted(each["state"] for each in rig.operations()) == ["failed", "succeeded"]


@on_one_database
def test_a_sessions_answer_is_never_replayed(rig):
    rig.configure(PAY + 'effect = "session"')
    client, page = rig.stdio(), {"ref": "a", "gate": "go"}
    client.cancel(start_running(rig, client, "pay", page), TIMED_OUT)
    until(lambda: rig.rows("SELECT delivery FROM operations") == [("missed",)])
    rig.mark("go")
    rig.reaches("succeeded")
    assert not operation(client.call("pay", page))["replayed"] and rig.effects("a") == 2
