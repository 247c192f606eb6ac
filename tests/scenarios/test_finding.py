"""The filters of `log`, and `ledger erase`."""

import asyncio
import json

import pytest
from planning import plan, step
from rig import code, operation, until, words

import onceward

ADA = "ada@example.com"


def found(rig, *flags):
    listed = rig.cli("log", "--json", *flags)
    assert listed.returncode in (0, 3), listed.stderr
    return [json.loads(line)["arguments"]["ref"] for line in listed.stdout.splitlines()]


def is_stored(rig, text):
    return any(text.encode() in file.read_bytes() for file in rig.ledger_files())


def test_each_filter_narrows_the_log(each_rig):
    rig = each_rig
    client = rig.stdio()
    client.call("pay", {"ref": "Москва"}, meta={"onceward/conversation": "ticket-7"})
    client.call("edit", {"ref": "b"}, key="k", meta={"onceward/conversation": "ticket-8"})
    client.call("pay", {"ref": 'say "hi"'}, meta={"onceward/conversation": "ticket-7"})
    everything = found(rig)
    second = rig.operations()[1]["created_at"]
    for flags, expected in [
        (["--conversation", "ticket-7"], ["Москва", 'say "hi"']),
        (["--tool", "edit", "--server", "bank", "--principal", "local"], ["b"]),
        (["--key", "k"], ["b"]),
        (["--server", "shop"], []),
        (["--since", "1h"], everything),
        (["--until", "1h"], []),
        (["--since", second, "--tool", "pay"], ['say "hi"']),
        (["--match", "мОСКВА"], ["Москва"]),
        (["--match", 'SAY "HI'], ['say "hi"']),
        (["--match", "paid", "--limit", "1"], ['say "hi"']),
    ]:
        assert found(rig, *flags) == expected, flags


@pytest.mark.parametrize("flags", [["--match", ""], ["--match", " a "], ["--since", "soon"]])
def test_a_filter_that_makes_no_sense_is_refused(quick_cli, flags):
    assert quick_cli("log", *flags).returncode == 2
    assert quick_cli("ledger", "erase", "--yes", *flags).returncode == 2


def test_erasing_a_person_leaves_no_trace_and_keeps_the_key(each_rig):
    rig = each_rig
    client = rig.http("2025-11-25")
    client.call("pay", {"ref": ADA, "size": 100_000}, "k", {"progressToken": "p"})
    client.call("pay", {"ref": "bob"})
    lost = operation(client.call("pay", {"ref": f"for {ADA}", "fault": "die_after"}))["id"]
    noted = operation(client.call("pay", {"ref": "noted", "fault": "die_after"}))["id"]
    rig.cli("resolve", noted, "--done", "--note", f"Asked {ADA}")
    rig.cli(*plan(rig, step("planned", to=ADA)))

    async def run_an_agent():
        async with (
            onceward.Gateway(rig.config, ledger=rig.ledger) as gateway,
            gateway.context(f"Write to {ADA}") as context,
        ):
            await context.prompt()
            await context.record(onceward.Turn(f"I wrote to {ADA}"))

    asyncio.run(run_an_agent())
    erase = "ledger", "erase", "--match", ADA.upper()
    assert rig.cli(*erase).returncode == 2 and "Would erase" in rig.cli(*erase, "--dry-run").stdout
    assert ADA in found(rig, "--key", "k")
    first = rig.cli(*erase, "--yes")
    assert first.returncode == 3 and lost in first.stdout
    rig.cli("resolve", lost, "--done")
    second = rig.cli(*erase, "--yes")
    assert second.returncode == 0, second.stdout
    assert not is_stored(rig, ADA)

    assert code(client.call("pay", {"ref": ADA, "size": 100_000}, "k")) == "RESULT_EXPIRED"
    assert words(client.call("pay", {"ref": "after"})) == "paid after" and rig.effects(ADA) == 1
    assert {"ref": "bob"} in [call["arguments"] for call in rig.operations()]
    assert len(rig.cli("ledger", "erase", "--list").stdout.splitlines()) == 2
    for command in (["ledger", "check"], ["plan", "show", "run-1"], ["show", lost], ["log"]):
        assert rig.cli(*command).returncode == 0, command


def test_an_event_that_is_still_to_be_delivered_is_erased_too(rig, receiver):
    receiver.answer = lambda: 503
    rig.configure(receiver.settings())
    client = rig.stdio()
    arguments, meta = {"ref": "a", "fault": "die_after"}, {"onceward/conversation": ADA}
    lost = operation(client.call("pay", arguments, meta=meta))["id"]
    until(lambda: receiver.tries)
    client.kill()
    rig.cli("resolve", lost, "--done")
    assert rig.cli("ledger", "erase", "--match", ADA, "--yes").returncode == 0
    receiver.answer = lambda: 204
    rig.stdio()
    assert receiver.hears("operation.unknown") == {"id": lost} and not is_stored(rig, ADA)


def test_the_frame_of_a_result_is_nobodys_words(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "Tex"})
    client.call("pay", {"ref": "Ada"})
    assert [found(rig, "--match", it) for it in ("tex", "Ten", "error")] == [["Tex"], [], []]
