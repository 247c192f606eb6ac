"""Each real framework with a scripted model. Refunds are counted in the tool's own books."""

import asyncio
import contextlib
import json
import sys
import threading
from pathlib import Path

import frameworks
import pytest
from frameworks import FRAMEWORKS, refund

import onceward


def call(charge="ch_1", **more):
    return "refund", {"charge": charge, **more}


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def gateway(home):
    with onceward.BlockingGateway() as gateway:
        yield gateway


@pytest.fixture
def agent(framework, gateway):
    return lambda *args, **options: FRAMEWORKS[framework](gateway, *args, **options)


def run(agent, *script, **options):
    return asyncio.run(agent.run(script, **options))


def refunds():
    return Path("books").read_text().split() if Path("books").exists() else []


def codes(told):
    return [text.split(": ")[1] if text.startswith("Onceward: ") else text for text in told]


def killed(rig, framework, *script):
    done = rig.run([sys.executable, frameworks.__file__, framework, json.dumps(script)], 100)
    assert done.returncode == 9, done.stderr
    rig.await_leases()


def test_two_refunds_that_are_asked_for_are_two(agent):
    refunder = agent()
    told = run(refunder, [call()], [call()], [call(), call()]) + run(refunder, [call()])
    assert (told, len(refunds())) == (["Refunded ch_1"] * 5, 5)


def test_a_retry_after_a_timeout_is_not_run_and_a_reworded_one_is_held_in_a_new_history(agent):
    lost = call(fault="timeout")
    assert codes(run(agent(), [lost], [lost])) == ["OUTCOME_UNKNOWN"] * 2
    assert codes(run(agent(), [call(reason="again")])) == ["POSSIBLE_REPEAT"]
    assert refunds() == ["ch_1"]


def test_a_kill_in_mid_write_leaves_one_refund(home, framework):
    killed(home, framework, [call(fault="kill")])

    async def again():
        async with onceward.Gateway() as gateway:
            refunder = FRAMEWORKS[framework](gateway)
            reworded = await refunder.run([[call(reason="again")]])
            return reworded + await refunder.run([[call(fault="kill")]], forgets=True)

    assert codes(asyncio.run(again())) == ["POSSIBLE_REPEAT", "OUTCOME_UNKNOWN"]
    assert refunds() == ["ch_1"]


def test_a_kill_just_after_the_answer_leaves_one_refund_unless_the_model_insists(
    home, framework, agent
):
    killed(home, framework, [call()], "kill")
    (replay,) = run(agent(), [call()])
    assert "did not run this call again" in replay and replay.endswith("Refunded ch_1")
    (hold,) = run(refunder := agent(), [call(reason="late")])
    assert codes([hold]) == ["POSSIBLE_REPEAT"] and "Refunded ch_1" in hold
    assert refunds() == ["ch_1"]
    assert run(refunder, [call(reason="late")], [call("ch_2")]) == [
        "Refunded ch_1",
        "Refunded ch_2",
    ]


def test_a_hold_that_a_restored_history_lacks_is_given_again(agent):
    run(agent(), [call()])
    for _ in range(2):
        assert codes(run(agent(), [call(reason="late")])) == ["POSSIBLE_REPEAT"]
    assert refunds() == ["ch_1"]


def test_conversations_are_apart_except_for_an_identical_write_in_doubt(agent):
    run(agent(), [call()], [lost := call("ch_2", fault="timeout")])
    told = run(agent(), [call()], [lost], conversation="ticket-8")
    assert (codes(told), refunds()) == (
        ["Refunded ch_1", "POSSIBLE_REPEAT"],
        ["ch_1", "ch_2", "ch_1"],
    )


def test_a_tool_that_did_nothing_says_why_and_is_aborted(home, agent):
    assert run(agent(), [call(fault="declined")]) == ["The card was declined"]
    assert [each["state"] for each in home.operations()] == ["aborted"]


def test_an_mcp_tool_that_times_out_is_not_run_again_and_its_reads_are_fresh(home, agent):
    slow, look = ("pay", {"ref": "a", "hold": 3}), ("receipt", {"ref": "a"})
    told = run(agent((), server=home.witness()), [slow], [slow], [look], [look])
    assert codes(told[:2]) == ["OUTCOME_UNKNOWN"] * 2
    assert (home.effects(), len(home.calls("receipt"))) == (["a"], 2)
    assert [each["effect"] for each in home.operations()] == ["write", "read", "read"]


def test_a_decorated_function_is_one_operation_under_its_own_rules(home, gateway, agent):
    protected = gateway.tool(reconcile=lambda charge: f"Found {charge}")(refund)
    told = run(agent([protected]), [call(fault="timeout")], [call("ch_2")])
    assert (told, refunds()) == (["Found ch_1", "Refunded ch_2"], ["ch_1", "ch_2"])
    assert [each["state"] for each in home.operations()] == ["succeeded"] * 2


def test_a_model_that_repeats_an_answered_write_is_held_once_if_its_tool_confirms(gateway, agent):
    told = run(agent([gateway.tool(repeats="confirm")(refund)]), *[[call()]] * 3)
    assert codes(told)[1] == "POSSIBLE_REPEAT" and refunds() == ["ch_1", "ch_1"]


def test_an_approval_outlasts_the_tools_timeout_and_a_denial_reaches_the_model(home, agent):
    refunder = agent(tools={"ref*": {"approve": lambda charge: charge != "small"}})
    refunder.options = {"timeout": 0.2}  # Of the frameworks, only OpenAI's has one around the call.

    async def slow(charge: str) -> str:
        """Pays a charge back."""
        return refund(charge)

    def decide():
        for verb in ("approve", "deny"):
            waiting = home.reaches("waiting", "refund")["id"]
            threading.Event().wait(0.5)
            home.cli(verb, waiting)

    slow.__name__, refunder.functions = "refund", [slow]
    (person := threading.Thread(target=decide)).start()
    told = run(refunder, [call("small")], [call("large")], [call("huge")])
    person.join()
    assert codes(told) == ["Refunded small", "Refunded large", "DENIED"]


def test_openais_timeout_gives_a_receipt_and_the_repeat_gets_the_result(gateway):
    pytest.importorskip("agents")
    release = asyncio.Event()

    async def slow(charge: str) -> str:
        await release.wait()
        return refund(charge)

    async def go_on() -> str:
        release.set()
        return "ok"

    refunder = frameworks.OpenAi(gateway, [slow, go_on])
    refunder.options, first = {"timeout": 0.5}, ("slow", {"charge": "ch_1"})
    told = run(refunder, [first], [("go_on", {})], [first])
    assert (codes(told), refunds()) == (["STILL_RUNNING", "ok", "Refunded ch_1"], ["ch_1"])


def test_a_graph_that_resumes_from_its_checkpoint_gets_the_stored_command(gateway):
    pytest.importorskip("langchain")
    from langchain.tools import ToolRuntime
    from langchain_core.messages import ToolMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command, interrupt

    from onceward.adapters.langchain import Protect

    class State(MessagesState):
        total: int

    def pay(charge: str, runtime: ToolRuntime) -> Command:
        """Pays a charge back."""
        interrupt("Sure?")
        message = ToolMessage(refund(charge), tool_call_id=runtime.tool_call_id)
        return Command(update={"messages": [message], "total": 20})

    builder = StateGraph(State).add_node("tools", Protect(gateway).tool_node([pay]))
    graph = builder.add_edge(START, "tools").compile(InMemorySaver())
    config = {"configurable": {"thread_id": "ticket-7"}}
    asks = {
        "role": "ai",
        "content": "",
        "tool_calls": [{"id": "1", "name": "pay", "args": {"charge": "ch_1"}}],
    }
    graph.invoke({"messages": [asks]}, config)
    before = graph.get_state(config).config
    first, again = graph.invoke(Command(resume=True), config), graph.invoke(None, before)
    assert [(it["total"], it["messages"][-1].text) for it in (first, again)] == [
        (20, "Refunded ch_1")
    ] * 2
    assert refunds() == ["ch_1"]


def test_an_error_that_a_framework_made_up_for_a_cut_call_is_not_its_answer(gateway):
    pytest.importorskip("langchain")
    refunder = frameworks.LangChain(gateway)
    run(refunder, [call()])
    (result,) = [each for each in refunder.history if each.type == "tool"]
    result.content, result.status = "The call was interrupted", "error"
    assert run(refunder, [call()])[0].endswith("Refunded ch_1") and refunds() == ["ch_1"]


def test_the_example_refunds_once(home):
    pytest.importorskip("pydantic_ai")
    example = Path(__file__).parents[2] / "examples" / "refunds_agent.py"
    said = home.run([sys.executable, str(example)], 100).stdout
    assert "POSSIBLE_REPEAT" in said and said.endswith("Refunds made: 1\n")


def test_an_earlier_refusal_is_not_taken_for_the_result_of_its_retry(agent):
    answers = iter([onceward.NotDone("The bank is closed")])

    def pay(charge: str) -> str:
        """Pays a charge back."""
        for refusal in answers:
            raise refusal
        return refund(charge)

    refunder, again = agent([pay]), ("pay", {"charge": "ch_1"})
    run(refunder, [again])
    saved = list(refunder.history)
    assert run(refunder, [again]) == ["Refunded ch_1"]
    refunder.history = saved
    assert "did not run this call again" in run(refunder, [again])[0] and refunds() == ["ch_1"]
    assert run(refunder, [again]) == ["Refunded ch_1"] and len(refunds()) == 2


def test_a_tool_that_passes_on_other_arguments_meets_the_functions_rules(gateway, agent):
    @gateway.tool(name="send", deny=lambda amount: amount > 1000)
    def send_cents(amount: int) -> str:
        return refund(str(amount))

    def send(amount: int) -> str:
        """Sends dollars."""
        with contextlib.suppress(onceward.NotRun):
            return send_cents(amount * 100)
        return "Denied"

    told = run(agent([send]), [("send", {"amount": 500})], [("send", {"amount": 5})])
    assert told == ["Denied", "Refunded 500"] and refunds() == ["500"]


def test_a_call_that_cannot_be_stored_does_not_spoil_later_ones(gateway):
    pytest.importorskip("agents")
    told = run(frameworks.OpenAi(gateway), [call(float("nan"))], [call()])
    assert told[1] == "Refunded ch_1" and refunds() == ["ch_1"]


@pytest.mark.parametrize("order", [1, -1], ids=["inside", "outside"])
def test_middleware_that_retries_does_not_repeat_a_write_that_timed_out(gateway, order):
    pytest.importorskip("langchain")
    from langchain.agents.middleware import ToolRetryMiddleware

    refunder, lost = frameworks.LangChain(gateway), call(fault="timeout")
    refunder.middleware = lambda own: [own, ToolRetryMiddleware(initial_delay=0.01)][::order]
    assert codes(run(refunder, [lost], [lost])) == ["OUTCOME_UNKNOWN"] * 2 and refunds() == ["ch_1"]
