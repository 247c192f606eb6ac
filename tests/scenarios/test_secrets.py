"""Secrets reach the server, and never the ledger, a log or another server."""

import stat

import pytest
from rig import RECONCILE, code, free_port, until, words

SECRET = "s3cr3t-4111111111111111"
REDACT = '[servers.bank.tools.pay]\nredact = ["card"]\n'


def leaks(rig):
    files = [*rig.ledger_files(), rig.home / "stderr.log"]
    assert len(files) > 1
    return [path.name for path in files if SECRET.encode() in path.read_bytes()]


def test_a_redacted_argument_reaches_only_the_server(rig):
    rig.configure(REDACT)
    client, args = rig.stdio(), {"ref": "visible-ref", "card": SECRET}
    client.call("pay", args, key="k")
    assert rig.calls()[0]["args"] == args
    assert rig.operations(tool="pay")[0]["arguments"]["ref"] == "visible-ref"
    assert leaks(rig) == []


def test_redacted_arguments_still_tell_calls_apart(rig):
    rig.configure(REDACT)
    client = rig.stdio()
    for _ in range(2):
        assert words(client.call("pay", {"ref": "a", "card": SECRET}, key="k")) == "paid a"
    assert code(client.call("pay", {"ref": "a", "card": "other"}, key="k")) == "KEY_REUSED"
    assert rig.effects() == ["a"]


def test_a_redacted_argument_is_never_resent_from_the_ledger(rig):
    rig.configure(REDACT + RECONCILE)
    client, args = rig.stdio(), {"ref": "a", "card": SECRET, "before_gate": "go"}
    client.start("pay", args, key="k")
    until(rig.calls)
    client.kill()
    until(lambda: not rig.servers_alive())
    rig.mark("go")
    rig.stdio().call("pay", args, key="k")
    assert {call["args"]["card"] for call in rig.calls()} == {SECRET}
    assert rig.effects("a") <= 1 and leaks(rig) == []


def test_a_secret_in_the_environment_stays_out_of_the_ledger(rig):
    rig.env["TOKEN"] = SECRET
    rig.configure('env = { WITNESS_TOKEN = "${TOKEN}" }')
    rig.stdio().call("pay", {"ref": "a", "fault": "die_after"})
    assert rig.events("boot")[0]["env"]["WITNESS_TOKEN"] == SECRET
    assert leaks(rig) == []


def test_a_secret_that_a_crashing_server_prints_is_hidden(rig):
    rig.env["TOKEN"] = SECRET
    rig.configure(flags=["--crash", "bad token ${TOKEN}"])
    client = rig.stdio()
    answer = client.answer(client.start("pay", {"ref": "a"}))
    until(lambda: "bad token" in rig.stderr())
    assert SECRET not in str(answer) and leaks(rig) == []


def test_a_secret_header_goes_upstream_only(rig):
    url = rig.remote()
    client = rig.stdio(args=("wrap", "--header", f"Authorization: Bearer {SECRET}", url))
    client.call("pay", {"ref": "a", "fault": "status_502_after"})
    assert rig.calls()[0]["headers"]["authorization"] == f"Bearer {SECRET}"
    assert leaks(rig) == []


def test_a_secret_in_a_url_stays_out_of_errors(rig):
    url = f"http://me:{SECRET}@127.0.0.1:{free_port()}/mcp?token={SECRET}"
    result = rig.stdio(args=("wrap", url)).call("pay", {"ref": "a"})
    assert code(result) == "SERVER_UNAVAILABLE"
    assert SECRET not in words(result) and leaks(rig) == []


def test_a_callers_token_is_never_passed_upstream(rig, era, server_era):
    rig.configure(over="http", revision=server_era)
    client = rig.http(era)
    message = client.tool_call("pay", {"ref": "a"})
    client.finish(client.send(message, {"Authorization": f"Bearer {SECRET}"}))
    assert SECRET not in str(rig.calls()) and leaks(rig) == []


@pytest.mark.sqlite
def test_ledger_files_are_for_their_owner_only(rig):
    rig.stdio().call("pay", {"ref": "a"})
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in rig.ledger_files()}
    assert "ledger.db" in modes
    assert {name: oct(mode) for name, mode in modes.items() if mode & 0o077} == {}


def test_a_secret_in_a_servers_error_is_masked_in_the_log(rig):
    leaky = rig.table("leaky", "--first-list", "fail") + f'env = {{ TOKEN = "{SECRET}" }}'
    rig.configure(leaky)
    assert "pay" in rig.stdio().tools()
    until(lambda: "bad token" in rig.stderr())
    assert SECRET not in rig.stderr()
