"""All five revisions and HTTP+SSE are spoken on both sides, and detected."""

import json

import pytest
from clients import ASKABLE
from rig import NEW, OLD, code, until, words

HANDSHAKES = ["2024-11-05", "2025-03-26", "2025-06-18", OLD]
BOTH = f"{OLD},{NEW}"


@pytest.mark.parametrize("revision", HANDSHAKES)
def test_a_client_is_answered_in_its_own_revision(rig, revision):
    rig.configure(revision=NEW)
    for client in [rig.stdio(revision), rig.http(revision)]:
        assert client.greeting["protocolVersion"] == revision
        assert words(client.call("pay", {"ref": "a"})) == "paid a"


def test_an_unknown_revision_is_answered_with_a_known_one(rig):
    assert rig.stdio("2023-01-01").greeting["protocolVersion"] in HANDSHAKES


@pytest.mark.parametrize("over", ["stdio", "http"])
@pytest.mark.parametrize("revision", [*HANDSHAKES, NEW])
def test_a_servers_revision_is_detected_without_calling_a_tool(rig, revision, over):
    rig.configure(over=over, revision=revision)
    assert words(rig.stdio(NEW).call("pay", {"ref": "a"})) == "paid a"
    (call,) = rig.events("call")
    assert call["revision"] == revision
    if over == "http" and revision >= "2025-06-18":
        assert call["headers"]["mcp-protocol-version"] == revision


def test_a_server_of_both_eras_is_reached_in_each_callers_own(rig):
    rig.configure(over="http", revision=BOTH)
    old = rig.http(OLD)
    for client in [old, old.another(NEW), old]:
        client.call("pay", {"ref": "a"})
    assert [call["revision"] for call in rig.calls()] == [OLD, NEW, OLD]


def test_a_stdio_server_stays_one_process_in_the_era_of_its_first_caller(rig, era):
    rig.configure(revision=BOTH)
    first = rig.http(era)
    first.call("pay", {"ref": "a"})
    first.another(NEW if era == OLD else OLD).call("pay", {"ref": "b"})
    assert [call["revision"] for call in rig.calls()] == [era, era]
    assert len(rig.events("boot")) == 1


@pytest.mark.parametrize("forced", ["2025-06-18", NEW])
def test_a_setting_forces_a_revision(rig, era, forced):
    rig.configure(f'revision = "{forced}"', revision=f"2025-06-18,{BOTH}")
    rig.stdio(era).call("pay", {"ref": "a"})
    assert rig.calls()[0]["revision"] == forced


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_batch_is_split_and_each_request_is_answered(rig, transport):
    rig.configure(revision="2025-03-26")
    client = getattr(rig, transport)("2025-03-26")
    calls = [client.tool_call("pay", {"ref": ref}) for ref in "ab"]
    batch = json.dumps([*calls, {"jsonrpc": "2.0", "method": "notifications/vendor/x"}])
    if transport == "stdio":
        client.write(batch.encode())
        answers = [client.answer(call["id"]) for call in calls]
    else:
        answers = [message for _, message in client.events(client.open("POST", "/mcp", batch))]
    results = {answer["id"]: words(answer["result"]) for answer in answers}
    assert results == {calls[0]["id"]: "paid a", calls[1]["id"]: "paid b"}


def test_an_older_client_gets_newer_content_as_text(rig):
    link = {"type": "resource_link", "uri": "bank://rates", "name": "rates"}
    audio = {"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}
    args = {"result": json.dumps({"content": [link, audio]})}
    for revision, kinds in [
        ("2024-11-05", ["text", "text"]),
        ("2025-03-26", ["text", "audio"]),
        ("2025-06-18", ["resource_link", "audio"]),
    ]:
        content = rig.stdio(revision).call("literal", args)["content"]
        assert [block["type"] for block in content] == kinds and "bank://rates" in str(content)


def test_structured_content_that_is_no_object_reaches_an_old_client_as_text(rig):
    rig.configure(revision=NEW)
    raw = json.dumps({"resultType": "complete", "content": [], "structuredContent": [1, 2]})
    result = rig.stdio(OLD).call("literal", {"result": raw})
    assert "structuredContent" not in result and json.loads(words(result)) == [1, 2]


def test_an_sse_client_gets_tools_progress_questions_and_cancels(rig, server_era):
    rig.configure(revision=server_era)
    client = rig.sse(capabilities=ASKABLE)
    assert words(client.call("pay", {"ref": "a"}, meta={"progressToken": 1})) == "paid a"
    assert client.steps() == [1, 2, 3, 4]
    assert "notes" in words(client.call("ask", {"ref": "b", "kinds": ["roots"]}))
    call = client.start("stuck")
    until(lambda: rig.calls("stuck"))
    client.cancel(call)
    assert until(lambda: rig.events("cancel"))


def test_a_lost_sse_stream_leaves_open_writes_unknown_and_is_replaced(rig):
    rig.configure(over="sse", revision="2024-11-05")
    client = rig.stdio()
    call = client.start("pay", {"ref": "a", "gate": "never"})
    until(rig.effects)
    rig.disturb("hang-up")
    assert code(client.finish(call)) == "OUTCOME_UNKNOWN"
    assert words(client.call("pay", {"ref": "b"})) == "paid b"
    assert rig.effects() == ["a", "b"]
