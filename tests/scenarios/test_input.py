"""Sampling, elicitation and roots reach the caller, as requests or as rounds."""

import json

import pytest
from clients import ASKABLE, REPLIES, TIMED_OUT
from rig import NEW, OLD, code, operation, until, words
from turns import start_waiting
from waiting import let_pass

ASK = {"name": "ask", "arguments": {"ref": "a"}}
METHODS = {
    "elicitation": "elicitation/create",
    "sampling": "sampling/createMessage",
    "roots": "roots/list",
}


def failed(answer):
    return "error" in answer or answer["result"].get("isError")


def question_for(client):
    """Waits for an elicitation that the test will answer itself."""
    return until(lambda: [m for m in client.received if m.get("method") == METHODS["elicitation"]])[
        0
    ]


@pytest.mark.parametrize("over", ["stdio", "http"])
def test_three_questions_in_turn_are_one_operation_and_one_effect(rig, connect, server_era, over):
    rig.configure(over=over, revision=server_era)
    client = connect(capabilities=ASKABLE)
    params = {"name": "ask", "arguments": {"ref": "a", "kinds": list(METHODS)}}
    result = client.converse("tools/call", params)
    assert json.loads(words(result)) == [REPLIES[method] for method in METHODS.values()]
    assert {call["meta"]["onceward/operationId"] for call in rig.calls("ask")} == {
        operation(result)["id"]
    }
    assert len(rig.calls("ask")) == (1 if server_era == OLD else 4)
    assert rig.effects() == ["a"]


def test_a_request_to_visit_a_page_crosses_eras(rig, era):
    rig.configure(revision=NEW if era == OLD else OLD)
    client = rig.stdio(era, capabilities={"elicitation": {"url": {}}})
    client.replies["elicitation/create"] = {"action": "accept"}
    params = {"name": "sign_in", "arguments": {"ref": "a"}}
    result = client.request("tools/call", params)
    if era == OLD:
        (visit,) = client.heard("elicitation/create")
        assert visit["elicitationId"]
    else:
        (visit,) = (request["params"] for request in result["inputRequests"].values())
        result = client.request("tools/call", {**params, **client.next_round(result)})
    assert (visit["mode"], visit["url"]) == ("url", "https://bank.example/sign-in")
    assert words(result) == "paid a" and rig.effects() == ["a"]


def test_a_prompt_can_ask_too(rig, era, server_era):
    rig.configure(revision=server_era)
    prompt = rig.stdio(era, capabilities=ASKABLE).converse("prompts/get", {"name": "consult"})
    assert prompt["messages"][0]["content"]["text"] == "bank: consult Ada"


def test_a_capability_that_the_caller_lacks_is_not_declared_for_it(rig, era, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio(era, capabilities={"roots": {}})
    assert failed(client.answer(client.start("ask", {"ref": "a"})))
    assert set(rig.calls("ask")[0]["capabilities"]) & set(ASKABLE) == {"roots"}
    assert not client.heard("elicitation/create") and rig.effects() == []


def test_a_stdio_server_is_told_the_capabilities_of_its_first_caller(rig):
    first = rig.http(OLD, capabilities=ASKABLE)
    first.call("ask", {"ref": "a"})
    second = first.another()
    assert failed(second.answer(second.start("ask", {"ref": "b"})))
    assert not second.heard("elicitation/create") and len(first.heard("elicitation/create")) == 1
    assert len(rig.events("boot")) == 1 and rig.effects() == ["a"]


@pytest.mark.parametrize("over", ["stdio", "http"])
def test_a_question_never_goes_to_the_other_client(rig, server_era, over):
    rig.configure(over=over, revision=server_era)
    asker = rig.http(OLD, capabilities=ASKABLE)
    bystander = asker.another(capabilities=ASKABLE)
    bystander.listen()
    older = bystander.watch(bystander.start("pay", {"ref": "older", "gate": "go"}))
    until(rig.effects)
    call = asker.start("ask", {"ref": "a", "before_gate": "ask"})
    until(lambda: rig.calls("ask"))
    newer = bystander.watch(bystander.start("pay", {"ref": "newer", "gate": "go"}))
    until(lambda: rig.effects("newer"))
    rig.mark("ask")
    answer = asker.answer(call)
    rig.mark("go")
    assert bystander.finish(older) and bystander.finish(newer)
    assert not bystander.heard("elicitation/create")
    if (over, server_era) != ("stdio", OLD):  # Only there does a request name no parent call.
        assert not failed(answer)


def test_a_clients_error_reaches_an_old_server(rig):
    client = rig.stdio(capabilities=ASKABLE)
    client.replies.clear()
    call = client.start("ask", {"ref": "a"})
    client.reply(question_for(client), error={"code": -1, "message": "the user is away"})
    assert "the user is away" in client.answer(call)["error"]["message"]


def test_time_spent_waiting_for_the_caller_earns_no_receipt(rig, server_era):
    rig.configure(top='answer_within = "2s"', revision=server_era)
    client = rig.stdio(capabilities=ASKABLE)
    client.tools()
    client.replies.clear()
    call = client.start("ask", {"ref": "a"})
    question = question_for(client)
    let_pass(2.5)
    client.reply(question, result=REPLIES["elicitation/create"])
    assert code(client.finish(call)) is None and rig.effects() == ["a"]


def test_a_call_that_joins_one_which_waits_gets_the_pending_question(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio(NEW, capabilities=ASKABLE)
    params = {**ASK, "_meta": {"onceward/key": "k"}}
    first, joined = (client.request("tools/call", params) for _ in range(2))
    assert joined["inputRequests"] == first["inputRequests"] and len(rig.calls("ask")) == 1
    assert "Ada" in words(client.request("tools/call", {**params, **client.next_round(joined)}))
    assert rig.effects() == ["a"]


def test_a_last_round_that_is_sent_twice_takes_effect_once(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.stdio(NEW, capabilities=ASKABLE)
    params = {**ASK, "_meta": {"onceward/key": "k"}}
    last = {**params, **client.next_round(client.request("tools/call", params))}
    for _ in range(2):
        assert "Ada" in words(client.request("tools/call", last))
    assert rig.effects() == ["a"]


def test_a_round_with_a_new_server_can_continue_on_another_node(rig):
    rig.configure(revision=NEW)
    client = rig.stdio(NEW, capabilities=ASKABLE)
    reply = client.next_round(client.request("tools/call", ASK))
    result = rig.stdio(NEW, capabilities=ASKABLE).request("tools/call", {**ASK, **reply})
    assert {call["meta"]["onceward/operationId"] for call in rig.calls("ask")} == {
        operation(result)["id"]
    }
    assert rig.effects() == ["a"]


def test_a_forged_or_misplaced_request_state_is_refused(rig):
    client = rig.stdio(NEW, capabilities=ASKABLE)
    reply = client.next_round(client.request("tools/call", ASK))
    state = reply["requestState"]
    middle = len(state) // 2
    altered = state[:middle] + ("1" if state[middle] == "0" else "0") + state[middle + 1 :]
    for change in [{"requestState": "forged"}, {"requestState": altered}, {"name": "pay"}]:
        assert client.error("tools/call", {**ASK, **reply, **change})["code"] == -32602
    assert rig.effects() == [] and len(rig.events("call")) == 1
    assert "Ada" in words(client.request("tools/call", {**ASK, **reply}))


def test_an_expired_request_state_is_refused(rig):
    rig.configure('[servers.bank.tools.ask]\ndeadline = "2s"')
    client = rig.stdio(NEW, capabilities=ASKABLE)
    client.tools()
    reply = client.next_round(client.request("tools/call", ASK))
    rig.reaches("unknown", "ask")
    assert failed(client.answer(client.send(client.message("tools/call", {**ASK, **reply}))))
    assert rig.effects() == [] and len(rig.calls("ask")) == 1


def test_a_further_round_continues_the_call_with_its_own_key(rig):
    rig.configure(revision=NEW)
    client = rig.stdio(NEW, capabilities=ASKABLE)
    first, _ = (client.call("ask", {"ref": "a"}, key=key) for key in ["k1", "k2"])
    further = {"name": "ask", "arguments": {"ref": "a"}, "_meta": {"onceward/key": "k1"}}
    for _ in range(2):
        result = client.request("tools/call", {**further, **client.next_round(first)})
        assert operation(result)["id"] == operation(first)["id"]
    assert rig.effects() == ["a"]


def test_a_call_keeps_its_locks_between_rounds(rig):
    rig.configure('locks = ["x"]', revision=NEW)
    client = rig.stdio(NEW, capabilities=ASKABLE)
    question = client.request("tools/call", ASK)
    later = start_waiting(client, "pay", {"ref": "later"})
    client.request("tools/call", {**ASK, **client.next_round(question)})
    client.finish(later)
    assert rig.effects() == [ASK["arguments"]["ref"], "later"]


def test_a_question_goes_to_the_caller_and_not_to_another_client_that_waits(rig):
    caller = rig.http(OLD, capabilities=ASKABLE)
    other = caller.another(capabilities=ASKABLE)
    call = caller.watch(caller.start("ask", {"ref": "a", "before_gate": "go"}))
    wait = {"action": "wait", "operation": rig.reaches("running", "ask")["id"]}
    waiting = other.start("onceward_operation", wait)
    waiting.response()
    rig.mark("go")
    assert words(caller.finish(call)) == words(other.finish(waiting))
    assert [len(client.heard("elicitation/create")) for client in [caller, other]] == [1, 0]


def test_a_retry_is_asked_the_question_that_its_first_try_left_open(rig):
    client = rig.stdio(capabilities=ASKABLE)
    client.replies = {}
    first = client.start("ask", {"ref": "a"})
    until(lambda: client.heard("elicitation/create"))
    client.cancel(first, TIMED_OUT)
    client.replies = REPLIES
    assert "Ada" in words(client.call("ask", {"ref": "a"}))
    assert len(rig.calls("ask")) == 1
