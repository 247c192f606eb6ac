"""`--trace` shows both hops, and no secret."""

import json

import pytest
from rig import NEW, OLD, words
from waiting import until

from onceward.upstream.masking import Masker

KEY, PIN = "key-0123456789", "pin-9876543210"


def traced(rig, *parts):
    return [line for line in rig.stderr().splitlines() if all(part in line for part in parts)]


@pytest.mark.parametrize(("over", "era"), [("http", NEW), ("sse", "2024-11-05")])
def test_http_hops_show_messages_statuses_and_headers(rig, over, era):
    settings = f'headers = {{ X-Tenant = "{KEY}" }}\nredact = ["pin"]'
    rig.configure(settings, over=over, revision=era)
    client = rig.http(OLD, args=("serve", "--trace"))
    assert words(client.call("pay", {"ref": "rent", "pin": PIN})) == "paid rent"
    until(lambda: traced(rig, " client#", " <- ", "paid rent"))
    assert traced(rig, " client#", " -> POST /mcp", "content-type: application/json")
    assert traced(rig, " client#", " <- HTTP 200")
    assert traced(rig, " bank <- POST http://127.0.0.1", "X-Tenant: [redacted]")
    assert traced(rig, " bank <- ", '"ref":"rent"', '"pin":"[redacted]"')
    assert traced(rig, " bank -> HTTP 20") and traced(rig, " bank -> ", "paid rent")
    assert KEY not in rig.stderr() and PIN not in rig.stderr()


def test_wrap_traces_stdio_and_changes_no_message(rig):
    client = rig.stdio(args=("wrap", "--trace", "--name", "bank", "--config", str(rig.config)))
    assert PIN in json.dumps(client.call("echo", {"password": PIN, "text": PIN}))
    until(lambda: traced(rig, " client <- ", "onceward/operation"))
    assert traced(rig, " client -> ", "tools/call") and traced(rig, " bank <- ", "tools/call")
    assert PIN not in rig.stderr()


def test_call_traces_only_when_asked(rig):
    plain, loud = (rig.cli("call", "pay", '{"ref": "a"}', *flag) for flag in ([], ["--trace"]))
    assert plain.stdout == loud.stdout == "paid a\n"
    for hop in ("client ->", "bank <-", "bank ->", "client <-"):
        assert hop in loud.stderr and hop not in plain.stderr


@pytest.mark.parametrize(
    "text",
    [
        '{"a": [{"apiKey": "SECRET"}]}',
        '{"text": "sent Bearer SECRET"}',
        '{"url": "https://ann:SECRET@host/x?access_token=SECRET"}',
        '{"password": "SECRET',
    ],
)
def test_a_secret_that_nobody_configured_is_masked_by_its_look(text):
    shown = Masker().message(text.replace("SECRET", KEY).encode())
    assert KEY not in shown and "[redacted]" in shown
