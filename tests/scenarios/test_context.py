"""The paired context, as a program with its own loop uses it."""

import contextlib
import json
import re

import pytest
from waiting import let_pass

import onceward
from onceward import ToolCall, Turn
from onceward.library.prompt import BYTES_PER_TOKEN, size_of

CARD = "4111-1111-1111-1111"


@contextlib.contextmanager
def opened(rig, key="k", **options):
    with (
        onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway,
        gateway.context("Pay the bills", key=key, **options) as context,
    ):
        yield context


def calling(tool, **arguments):
    return Turn(calls=(ToolCall("id", tool, json.dumps(arguments)),))


def last_call(prompt):
    return prompt.turns[-1].calls[-1]


def step(context, tool, **arguments):
    context.record(calling(tool, **arguments))
    return context.prompt()


def test_a_recorded_turn_is_sent_by_whoever_opens_the_run_next(rig):
    with opened(rig) as context:
        context.prompt()
        context.record(calling("pay", ref="rent"))
    assert rig.calls() == []
    with opened(rig) as context:
        assert last_call(context.prompt()).result == "paid rent"
        context.record(Turn("All paid"))
        assert context.prompt() is None
    with opened(rig) as context:
        assert context.prompt() is None and context.turns()[-1].text == "All paid"
    assert rig.effects() == ["rent"]


def test_a_run_has_one_holder_and_a_prompt_one_answer(rig):
    with (
        onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway,
        gateway.context("Pay the bills", key="k") as context,
    ):
        for second in (gateway.context("Pay the bills", key="k"), opened(rig)):
            with pytest.raises(onceward.NotRun, match=context.id), second:
                pass
        context.prompt()
        context.record(calling("pay", ref="rent"))
        with pytest.raises(onceward.UsageError):
            context.record(calling("pay", ref="rent"))
        context.prompt()
    assert rig.effects() == ["rent"]


def test_over_budget_old_results_shrink_and_every_call_stays(rig):
    with opened(rig, budget=5000) as context:
        context.prompt()
        step(context, "onceward_roadmap", roadmap="read them all")
        for number in range(6):
            prompt = step(context, "blob", size=3000, onceward_purpose=f"part {number}")
            assert size_of(prompt) <= 5000 * BYTES_PER_TOKEN
    assert "Pay the bills" in prompt.opening and "read them all" in prompt.opening
    calls = [turn.calls[0] for turn in prompt.turns[1:]]
    assert [json.loads(c.arguments)["onceward_purpose"][-1] for c in calls] == list("012345")
    assert '"reference":"2.1"' in calls[0].result and len(calls[0].result) < 300
    assert calls[-1].result == "x" * 3000


def test_a_result_larger_than_the_budget_is_read_in_pages_without_another_call(rig):
    rig.configure('allow = ["pay"]')
    with opened(rig, budget=3000) as context:
        context.prompt()
        prompt, pages = step(context, "pay", ref="rent", size=9000), []
        while more := re.search(r"\n\[\d+ more characters: onceward_open (.*)\]$", text(prompt)):
            pages.append(text(prompt)[: more.start()])
            prompt = step(context, "onceward_open", **json.loads(more[1]))
        assert len(pages) > 5 and "".join(pages) + text(prompt) == "paid rent" + "x" * 9000
        for wrong in ({"reference": "99.1"}, {"reference": "1.1", "offset": 10**6}, {}):
            assert last_call(step(context, "onceward_open", **wrong)).is_error
    assert len(rig.calls()) == 1


def text(prompt):
    return last_call(prompt).result


def test_redacted_arguments_are_sent_but_never_stored_or_sent_from_the_store(rig):
    rig.configure('[servers.bank.tools.pay]\nredact = ["card"]')
    with opened(rig) as context:
        context.prompt()
        assert text(step(context, "pay", ref="rent", card=CARD)) == "paid rent"
        assert last_call(step(context, "pey", ref="gas", card=CARD)).is_error
        context.record(Turn(calls=(ToolCall("id", "pay", f'{{"card": "{CARD}", '),)))
        assert "not JSON" in text(context.prompt())
        context.record(calling("pay", ref="gas", card=CARD))
    with opened(rig) as context:
        assert "Call again" in text(context.prompt())
    (sent,) = rig.calls()
    assert CARD in json.dumps(sent)
    assert not any(CARD.encode() in file.read_bytes() for file in rig.ledger_files())


def test_a_call_older_than_the_ledgers_memory_is_not_sent_and_old_runs_are_forgotten(rig):
    rig.configure(top='retention = "1s"')
    with opened(rig, "old") as context:
        context.prompt()
        context.record(Turn("Nothing to pay"))
    with opened(rig) as context:
        context.prompt()
        context.record(calling("pay", ref="rent"))
        let_pass(1.1)
        assert "may or may not have happened" in text(context.prompt())
    with opened(rig, "new"):
        runs = rig.cli("agent", "show", "--json").stdout.splitlines()
    assert [json.loads(run)["key"] for run in runs] == ["k", "new"]
    assert rig.calls() == []


def test_odd_text_from_a_model_or_a_tool_is_stored_and_numbers_pass_unchanged(rig):
    half = '{"content": [{"type": "text", "text": "\\ud83d\\u0000"}]}'
    exact = '{"ref": "rent", "amount": 0.10000000000000000001, "onceward_purpose": "due"}'
    with opened(rig) as context:
        context.prompt()
        assert text(step(context, "literal", result=half)) == "\\ud83d\0"
        calls = (ToolCall("", "pay", exact), ToolCall("", "\ud83d", "\ud83d"))
        context.record(Turn("\ud83d", calls))
        assert [call.is_error for call in context.prompt().turns[-1].calls] == [False, True]
    assert re.search(r'"amount": ?0\.10000000000000000001}', rig.cli("log", "--json").stdout)


def test_redacted_arguments_are_not_stored_when_their_tool_has_left_the_list(rig):
    rig.configure('redact = ["card"]')
    rig.mark("revised")
    with (
        onceward.BlockingGateway(rig.config, ledger=rig.ledger) as gateway,
        gateway.context("Pay the bills") as context,
    ):
        context.prompt()
        (rig.home / "revised.mark").unlink()
        assert "added" not in [tool.name for tool in gateway.tools()]
        assert "Unknown tool" in text(step(context, "added", card=CARD))
    assert not any(CARD.encode() in file.read_bytes() for file in rig.ledger_files())
