"""What the console's server gives, and to whom."""

import asyncio
import contextlib
import json
import signal
import socket
from urllib.parse import quote

import consoles
import pytest
from msgspec import structs
from rig import code, operation, until, words
from turns import start_running, start_waiting
from waiting import PATIENCE

from onceward.core.callers import Caller
from onceward.ledger import open_ledger
from onceward.ledger.operations import records
from onceward.ledger.reports import overview, reports

NO_SUCH_ID = "01900000-0000-7000-8000-000000000000"
VIEWERS = {
    "1": Caller("local"),
    "2": Caller("stranger"),
    "3": Caller("on-call", is_operator=True),
}
on_both_databases = pytest.mark.parametrize(
    "_", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ["sqlite", "postgres"]]
)


def lose(client, ref):
    assert code(client.call("pay", {"ref": ref, "fault": "die_before"})) == "OUTCOME_UNKNOWN"


def test_data_needs_the_token_and_the_consoles_own_origin_and_host(rig):
    console = consoles.start(rig)
    lose(rig.stdio(), "rent")
    (lost,) = console.get("attention")["calls"]
    requests = [("calls", None), (f"v1/operations/{lost['id']}/resolve", {"outcome": "done"})]
    for status, headers in [
        (401, {"authorization": None}),
        (401, {"authorization": f"Bearer {console.token[:-1]}"}),
        (401, {"authorization": "Bearer é"}),
        (403, {"origin": "https://elsewhere.example"}),
        (403, {"origin": "http://127.0.0.1:1"}),
        (403, {"origin": "null"}),
        (403, {"sec_fetch_site": "same-site"}),
        (403, {"host": "elsewhere.example"}),
        (403, {"host": "["}),
    ]:
        assert [console.ask(*each, **headers)[0] for each in requests] == [status] * 2, headers
    assert console.ask("attention", origin=console.address.rstrip("/"))[1]["calls"] == [lost]
    status, headers, _ = console.fetch("", authorization=None)
    policy = set(headers["content-security-policy"].split("; "))
    assert status == 200 and {"default-src 'none'", "trusted-types 'none'"} < policy
    assert console.fetch("", host="elsewhere.example")[0] == 403
    assert console.fetch("../app.py")[0] == 404

    process = rig.processes[0]
    process.send_signal(signal.SIGINT)
    process.wait(15)
    assert "Traceback" not in rig.stderr() and console.token not in rig.stderr()


def test_a_port_in_use_is_named(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = rig.cli("console", "--port", str(port))
    assert run.returncode == 1 and f"{port}: Address already in use" in run.stderr


@on_both_databases
def test_someone_elses_work_looks_like_none_and_an_operator_settles_it(rig, _):
    consoles.run_a_plan_and_an_agent(rig)
    lose(rig.stdio(), "rent")
    with consoles.mounted(rig, "/console", VIEWERS) as (owner, stranger, operator):
        for kind in ["calls", "plans", "agents"]:
            first, *_ = listed = owner.get(kind)[kind]
            assert operator.get(kind)[kind] == listed and stranger.get(kind)[kind] == []
            path = f"{kind}/{first['id']}"
            assert owner.get(path) == operator.get(path)
            assert stranger.ask(path) == stranger.ask(f"{kind}/{NO_SUCH_ID}")
            assert stranger.ask(path)[0] == 404
        (lost,) = owner.get("attention")["calls"]
        assert stranger.get("attention") == {"calls": [], "others": []}
        assert stranger.get("calls?q=rent")["calls"] == stranger.get("servers")["servers"] == []
        assert stranger.get(f"calls?q={lost['id']}")["calls"] == []
        assert set(stranger.get("pulse")["counts"].values()) == {0}
        health = stranger.get("health")
        assert (health["calls"], health["servers"], health["nodes"]) == (0, [], None)
        assert stranger.decide(lost, "done") == stranger.decide({**lost, "id": NO_SUCH_ID}, "done")
        assert operator.decide(lost, "done")[0] == 200
        assert owner.get(f"calls/{lost['id']}")["history"][-1]["actor"] == "on-call"


def test_a_short_id_is_found_among_any_number_of_other_principals(rig):
    async def scenario():
        async with contextlib.aclosing(await open_ledger(rig.ledger)) as ledger:
            (mine,) = await ledger.read(records.select, "TRUE")
            for number in range(150):  # They sort before it, and end as it does.
                alike = f"{number:08}{mine.id[8:]}"
                ledger.defer(records.insert, structs.replace(mine, id=alike, principal="bob"))
            await ledger.commit(lambda _: None)
            (found,) = await ledger.read(reports.find, mine.id[-8:], "local")
            assert found.id == mine.id

    rig.stdio().call("pay", {"ref": "rent"})
    asyncio.run(scenario())


def test_a_decision_that_is_faulty_or_out_of_date_changes_nothing(rig):
    lose(rig.stdio(), "rent")
    with consoles.mounted(rig, "", VIEWERS) as (console, *_):
        (lost,) = console.get("attention")["calls"]
        deep = '{"outcome": "done", "result": ' + "[" * 20_000 + "]" * 20_000 + "}"
        for body in ["{", b"\xff", "[]", {"outcome": "erase"}, {"version": 2}, deep]:
            assert console.ask(f"v1/operations/{lost['id']}/resolve", body)[0] == 400, body
        for query in ["state=lost", "before=-1", f"before={2**64}", "limit=0", "q=%00", "x=1"]:
            assert console.ask(f"calls?{query}")[0] == 400, query
        assert console.decide(lost, "done", note="x" * 70_000)[0] == 413
        assert console.ask("calls/%00")[0] == 404
        assert console.decide({**lost, "version": lost["version"] - 1}, "done")[0] == 409
        assert [console.decide(lost, action)[0] for action in ["approve", "cancel"]] == [409] * 2
        assert console.get("attention")["calls"] == [lost]
        assert [console.decide(lost, action)[0] for action in ["done", "not_done"]] == [200, 409]
        assert console.get(f"calls/{lost['id']}")["state"] == "succeeded"


def test_denying_and_cancelling_reach_the_caller_and_a_dead_node_is_noticed(rig):
    rig.configure("[servers.bank.tools.pay]\napprove = 'args.ref == \"rent\"'\n")
    client = rig.stdio()
    with consoles.mounted(rig, "", VIEWERS) as (console, *_):
        rent = start_waiting(client, "pay", {"ref": "rent"})
        console.decide(console.get("attention")["calls"][0], "deny", note="Too much")
        assert "Denied by local: Too much" in words(client.finish(rent))
        gas = start_running(rig, client, "pay", {"ref": "gas", "gate": "never"})
        console.decide(console.get("calls?state=running")["calls"][0], "cancel")
        assert code(client.finish(gas)) == "OUTCOME_UNKNOWN"
        start_running(rig, client, "pay", {"ref": "water", "gate": "never"})
        client.kill()
        until(lambda: console.get("pulse")["counts"]["unknown"] == 2)
    assert rig.effects() == ["gas", "water"]


@on_both_databases
def test_a_search_finds_each_match_once_across_steps_and_pages(rig, monkeypatch, _):
    def found(query):
        ids, before = [], 2**40
        while before:
            piece = console.get(f"calls?{query}&limit=3&before={before}")
            ids, before = ids + [call["id"] for call in piece["calls"]], piece["before"]
        return ids[::-1]

    monkeypatch.setattr(overview, "STEP", 4)
    monkeypatch.setattr(overview, "TEXT_STEP", 2)
    client = rig.stdio()
    refs = ["Zoë", "100%", 'a "b"', *(f"bill-{number}" for number in range(8))]
    paid = [operation(client.call("pay", {"ref": ref}, key=f"k{ref}"))["id"] for ref in refs]
    failed = [operation(client.call("pay", {"ref": n, "fault": "error"}))["id"] for n in "abcdef"]
    read = operation(client.call("echo", {"text": "Zoë"}, key="read"))["id"]
    with consoles.mounted(rig, "", VIEWERS) as (console, *_):
        assert found("server=bank") == [*paid, *failed, read] and found("server=ban") == []
        assert found("state=succeeded&effect=write") == paid
        assert found("state=failed") == found("q=DECLINED") == failed
        assert found("q=bill-") == paid[3:] and found(f"q={read[-8:]}") == [read]
        assert found(f"q={paid[0]}") == [paid[0]] and found(f"q={paid[0]}&state=failed") == []
        assert found(f"q={quote('ZOë')}") == [paid[0], read]
        assert found("q=%25") == [paid[1]] and found("q=" + quote('a "b"')) == [paid[2]]


def test_redacted_values_are_nowhere_and_a_large_result_is_cut(rig):
    card = "4111-1111-1111-1111"
    rig.configure('[servers.bank.tools.pay]\nredact = ["card"]\nlocks = ["{{ args.card }}"]\n')
    paid = rig.stdio().call("pay", {"ref": "rent", "card": card, "size": 1_500_000})
    with consoles.mounted(rig, "", VIEWERS) as (console, *_):
        call = console.get(f"calls/{operation(paid)['id']}")
        everything = json.dumps([call, console.get("calls"), console.get("health")])
        assert "[redacted]" in everything and card not in everything
        assert console.get(f"calls?q={card}")["calls"] == []
    result = call["payloads"]["result"]
    assert result["is_cut"] and result["size"] > 1_500_000 > len(everything)


@on_both_databases
def test_health_counts_failures_and_each_kind_of_repeat_that_was_prevented(rig, _):
    client, rent = rig.stdio(), {"ref": "rent", "gate": "open"}
    client.cancel(start_running(rig, client, "pay", rent), "timed out")
    joined = client.watch(client.start("pay", rent))
    for _ in range(3):
        client.call("pay", {"ref": "gas", "fault": "error"}, key="gas")
        client.call("echo", key="a read costs nothing")
    rig.mark("open")
    client.finish(joined)
    for _ in range(2):
        lose(client, "water")
    with consoles.mounted(rig, "", VIEWERS) as (*_, console):
        until(lambda: console.get("health")["repeats"] == 4)
        client.call("pay", {"ref": "gas", "fault": "error"}, key="gas")
        (bank,) = console.get("health")["servers"]
        client.process.stdin.close()  # A node that stops stores what it has counted.
        client.process.wait(PATIENCE)
        assert [call["repeats"] for call in console.get("calls")["calls"]] == [1, 0, 3, 1]
    assert (bank["calls"], bank["failed"]) == (4, 1) and 0 < bank["p50"] <= bank["p95"]


def test_only_an_operator_reads_the_last_words_of_a_server(rig):
    dying = ["-c", "echo whose-secret >&2; exit 1"]
    rig.config.write_text(f'[servers.bank]\ncommand = "sh"\nargs = {json.dumps(dying)}\n')
    assert code(rig.stdio().call("bank__pay")) == "SERVER_UNAVAILABLE"
    with consoles.mounted(rig, "", VIEWERS) as (owner, _, operator):
        until(lambda: "whose-secret" in str(operator.get("health")))
        assert owner.get("health")["servers"][0]["health"] == ["down"]
