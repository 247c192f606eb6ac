"""A session is new, ready, closing or closed, and each state answers in its own way."""

from clients import ASKABLE, REPLIES
from rig import OLD, RECONCILE, alive, until, words
from waiting import let_pass


def status(client, headers=None):
    return client.send(client.tool_call("pay", {"ref": "probe"}), headers).response().status


def test_only_ping_is_served_before_the_handshake(rig):
    client = rig.stdio(handshake=False)
    assert client.request("ping") == {}
    assert client.error("tools/call", {"name": "pay", "arguments": {"ref": "early"}})
    client.shake_hands()
    client.call("pay", {"ref": "a"})
    assert rig.effects() == ["a"]


def test_a_second_handshake_is_refused_and_the_session_goes_on(rig):
    client = rig.stdio()
    assert "error" in client.answer(client.send(client.hello()))
    assert words(client.call("echo", {"text": "ok"})) == "ok"


def test_a_missing_unknown_or_ended_session_gets_its_status(rig):
    client = rig.http(OLD)
    assert status(client, {"Mcp-Session-Id": None}) == 400
    assert status(client, {"Mcp-Session-Id": "invented"}) == 404
    assert status(client, {"MCP-Protocol-Version": "1999-01-01"}) == 400
    assert client.end_session() in (200, 202, 204)
    assert status(client) == 404 and client.open("GET", "/mcp").response().status == 404
    assert rig.effects() == []


def test_a_session_ended_on_one_node_is_ended_on_all(rig):
    client = rig.http(OLD)
    other = rig.http(OLD, client.session)
    other.call("echo")
    client.end_session()
    assert until(lambda: other.start("echo").response().status == 404)


def test_closing_aborts_the_queue_finishes_sent_writes_and_frees_subscriptions(rig):
    client = rig.http(OLD)
    client.listen("bank://rates")
    calls = [client.start("pay", {"ref": "sent", "path": "/notes", "gate": "go"})]
    until(rig.effects)
    calls.append(client.start("put", {"ref": "queued", "path": "/notes"}))
    rig.reaches("queued", "put")
    calls.append(client.open("DELETE", "/mcp"))
    rig.reaches("aborted", "put")
    rig.mark("go")
    rig.reaches("succeeded")
    until(lambda: rig.events("resources/unsubscribe"))
    assert rig.effects() == ["sent"] and not rig.events("cancel")


def test_an_idle_session_expires_and_a_busy_one_does_not(rig):
    rig.configure(top='session_idle = "2s"')
    busy = rig.http(OLD)
    busy.call("echo")
    idle = busy.another()
    for _ in range(15):
        let_pass(0.2)
        busy.request("ping")
    assert status(idle) == 404


def test_a_session_keeps_its_revision_and_capabilities_across_a_restart(rig):
    client = rig.http(OLD, capabilities={"roots": {}})
    client.kill()
    revived = rig.http(OLD, client.session)
    assert "notes" in words(revived.call("ask", {"ref": "a", "kinds": ["roots"]}))


def test_an_isolated_server_has_one_process_for_each_session(rig):
    rig.configure('isolate = "session"')
    one = rig.http(OLD)
    two = one.another()
    for client in [one, two, one]:
        client.call("pay", {"ref": "a"})
    first, second, third = (call["pid"] for call in rig.calls())
    assert first == third != second
    one.end_session()
    until(lambda: not alive(first))
    assert alive(second)


def test_a_cancel_that_reaches_another_node_still_stops_the_call(rig):
    client = rig.http(OLD)
    call = client.watch(client.start("pay", {"ref": "a", "gate": "never"}))
    until(rig.effects)
    rig.http(OLD, client.session).cancel(call)
    assert until(lambda: rig.events("cancel"))


def test_a_response_that_reaches_another_node_still_answers_the_server(rig):
    client = rig.http(OLD, capabilities=ASKABLE)
    client.replies = {}
    call = client.watch(client.start("ask", {"ref": "a"}))
    (question,) = until(lambda: [m for m in client.received if "method" in m and "id" in m])
    rig.http(OLD, client.session).reply(question, result=REPLIES["elicitation/create"])
    assert "Ada" in words(client.finish(call))


def test_a_log_message_that_may_be_of_one_clients_call_reaches_no_other(rig):
    client = rig.http(OLD)
    other = client.another()
    other.open_general_stream()
    call = other.watch(other.start("pay", {"ref": "b", "gate": "go"}))
    until(rig.effects)
    client.call("chatter")
    rig.mark("go")
    other.finish(call)
    client.call("announce")
    until(lambda: other.heard("notifications/tools/list_changed"))
    assert other.heard("notifications/message") == []


def test_a_session_of_its_own_keeps_its_server_until_its_last_write_ends(rig):
    rig.configure('isolate = "session"' + RECONCILE)
    client = rig.http(OLD)
    client.watch(client.start("pay", {"ref": "a", "before_gate": "go", "fault": "die_after"}))
    until(rig.calls)
    client.end_session()
    rig.mark("go")
    assert rig.reaches("succeeded") and until(lambda: not rig.servers_alive())
