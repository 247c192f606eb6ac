"""Tools, progress and cancellation work between any client and any server."""

from clients import META
from rig import NEW, operation, until, words


def test_tools_and_progress_pass(rig, connect, upstream):
    upstream()
    client = connect()
    assert client.tools()["pay"]["inputSchema"]["required"] == ["ref"]
    for ref, token in [("a", "text"), ("b", 0)]:
        result = client.call("pay", {"ref": ref}, meta={"progressToken": token})
        assert words(result) == f"paid {ref}" and operation(result)["state"] == "succeeded"
        assert result.get("resultType") == ("complete" if client.era == NEW else None)
        assert (META + "serverInfo" in result["_meta"]) == (client.era == NEW)
    heard = [(p["progressToken"], p["progress"]) for p in client.heard("notifications/progress")]
    assert heard == [(token, step) for token in ["text", 0] for step in [1, 2, 3, 4]]

    assert client.call("pay", {"ref": "c", "fault": "error"})["isError"]
    failure = client.answer(client.start("pay", {"ref": "d", "fault": "rpc_error"}))
    assert failure["error"] == {"code": -32050, "message": "no funds for d", "data": {"short": 5}}
    assert len(client.steps()) == 8, "progress that nobody asked for"
    assert rig.effects() == ["a", "b", "c", "d"]


def test_a_cancel_reaches_the_server_and_ends_only_that_call(rig, connect, upstream):
    upstream('on_abandon = "cancel"')  # A closed stream is the only cancel of new-era HTTP.
    client = connect()
    kept = client.start("pay", {"ref": "kept", "gate": "go"})
    dropped = client.start("pay", {"ref": "dropped", "gate": "go"})
    until(lambda: len(rig.effects()) == 2)
    client.cancel(dropped)
    until(lambda: rig.events("cancel"))
    rig.mark("go")
    assert words(client.finish(kept)) == "paid kept"
    assert len(rig.events("cancel")) == 1 and len(rig.calls()) == 2


def test_two_clients_with_one_progress_token_each_hear_their_own(rig, era, server_era):
    rig.configure(revision=server_era)
    one = rig.http(era)
    two = one.another()
    calls = [
        (
            client,
            client.start(
                "pay", {"ref": str(n), "steps": n, "gate": "go"}, meta={"progressToken": 1}
            ),
        )
        for client, n in [(one, 2), (two, 5)]
    ]
    until(lambda: len(rig.effects()) == 2)
    rig.mark("go")
    for client, call in calls:
        client.finish(call)
    assert (one.steps(), two.steps()) == ([1, 2], [1, 2, 3, 4, 5])


def test_a_server_that_answers_in_plain_json_works(rig, era, server_era):
    rig.configure(flags=["--json"], over="http", revision=server_era)
    assert words(rig.stdio(era).call("pay", {"ref": "a"})) == "paid a"
