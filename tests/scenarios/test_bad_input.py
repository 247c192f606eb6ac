"""A bad message gets the right error, nothing is sent, and the connection lives."""

import json

import pytest
from rig import OLD, code, until, words

CALL = '{"jsonrpc":"2.0","id":5,"method":"tools/call","params":%s}'
MALFORMED = [
    ("not json", -32700),
    ('{"jsonrpc":"2.0","id":5,"method":"ping"', -32700),
    ("42", -32600),
    ("[]", -32600),
    ('{"jsonrpc":"1.0","id":5,"method":"ping"}', -32600),
    ('{"jsonrpc":"2.0","id":5,"method":7}', -32600),
    ('{"jsonrpc":"2.0","id":{},"method":"ping"}', -32600),
    ('{"jsonrpc":"2.0","id":null,"method":"ping"}', -32600),
    ('{"jsonrpc":"2.0","id":5,"method":"no/such"}', -32601),
    (CALL % "{}", -32602),
    (CALL % '{"name":7}', -32602),
    (CALL % '{"name":"pay","arguments":[1]}', -32602),
    (
        CALL % '{"name":"pay","arguments":{"ref":"a"},"_meta":{"onceward/deadlineMs":"soon"}}',
        -32602,
    ),
    (CALL % '{"name":"pay","arguments":{"ref":"a"},"_meta":{"onceward/locks":[1]}}', -32602),
]


@pytest.fixture(params=["stdio", "http"])
def peer(request, rig):
    """A client, and a function that sends raw text through it and returns the error."""
    rig.configure(top='max_message = "1MiB"')
    client = getattr(rig, request.param)(OLD)

    def over_http(text):
        return json.loads(client.open("POST", "/mcp", text).response().read())["error"]

    def over_stdio(text):
        seen = len(client.received)
        client.write(text.encode())
        return until(lambda: [m["error"] for m in client.received[seen:] if "error" in m])[0]

    return client, over_http if request.param == "http" else over_stdio


def test_each_malformed_message_gets_its_own_error(rig, peer):
    client, error_for = peer
    assert [(text, error_for(text)["code"]) for text, _ in MALFORMED] == MALFORMED
    assert words(client.call("pay", {"ref": "fine"})) == "paid fine"
    assert len(rig.events("call")) == 1


def test_a_message_past_a_limit_is_refused_by_name(rig, peer):
    client, error_for = peer
    pay = CALL % '{"name":"pay","arguments":{"ref":"a","memo":%s}}'
    assert "max_message" in error_for(pay % json.dumps("x" * 1_100_000))["message"]
    assert "200" in error_for(pay % ("[" * 250 + "]" * 250))["message"]
    deep = json.loads("[" * 150 + "]" * 150)
    client.call("pay", {"ref": "fine", "memo": deep, "brackets": "[" * 500})
    assert rig.effects() == ["fine"]


def test_stray_notifications_and_responses_are_ignored(rig):
    client = rig.stdio()
    client.cancel(424242)
    client.notify("notifications/cancelled", {"requestId": {}})
    client.post({"jsonrpc": "2.0", "id": "never-asked", "result": {}})
    client.write(b"")
    assert words(client.call("echo", {"text": "ok"})) == "ok"
    assert not [message for message in client.received if "error" in message]


def test_serve_refuses_a_tool_that_no_server_lists(rig):
    params = {"name": "hidden", "arguments": {"ref": "a"}}
    assert rig.stdio().error("tools/call", params)["code"] == -32602
    assert not rig.events("call")


def test_wrap_forwards_an_unlisted_tool_as_a_write(rig):
    client = rig.stdio(args=rig.wrap())
    assert client.error("tools/call", {"name": "absent"})["message"] == "Unknown tool: absent"
    assert code(client.call("hidden", {"ref": "a", "fault": "die_after"})) == "OUTCOME_UNKNOWN"
    assert rig.effects() == ["a"]
