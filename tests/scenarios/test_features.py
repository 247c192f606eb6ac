"""Everything besides tools passes through `wrap`, in every pairing of eras (P6)."""

import json

import pytest
from clients import META
from rig import NEW, OLD, until

LISTS = {
    "prompts/list": ("prompts", ["greet", "thank", "consult"]),
    "resources/list": ("resources", ["rates", "terms", "hours"]),
    "resources/templates/list": ("resourceTemplates", ["account", "card", "loan"]),
}


@pytest.fixture(params=["stdio", "http"])
def client(request, rig, era, server_era):
    flags = ["--revisions", server_era, "--page", "1"]
    if request.param == "stdio":
        return rig.stdio(era, args=rig.wrap(*flags))
    return rig.http(era, args=("wrap", rig.remote(*flags)))


def test_paged_lists_arrive_whole(client):
    for method, (field, names) in LISTS.items():
        assert [item["name"] for item in client.listing(method, field)] == names
        assert client.error(method, {"cursor": "invented"})["code"] == -32602
    names = [tool["name"] for tool in client.listing("tools/list", "tools")]
    assert {"echo", "pay", "route"} <= set(names) and len(names) == len(set(names))


def test_resources_prompts_and_completion_pass(client):
    contents = client.request("resources/read", {"uri": "bank://account/7"})["contents"]
    assert contents == [{"uri": "bank://account/7", "text": "bank holds bank://account/7"}]
    missing = client.error("resources/read", {"uri": "bank://absent"})
    assert missing["code"] == (-32602 if client.era == NEW else -32002)
    prompt = client.request("prompts/get", {"name": "greet", "arguments": {"who": "Ada"}})
    assert prompt["messages"][0]["content"]["text"] == "bank: greet Ada"
    asked = {
        "ref": {"type": "ref/prompt", "name": "greet"},
        "argument": {"name": "who", "value": "A"},
    }
    assert client.request("completion/complete", asked)["completion"]["values"] == [
        "bank",
        "greet",
        "A",
    ]


def test_each_era_sees_only_its_own_fields(rig, client, server_era):
    for method in [*LISTS, "tools/list", "resources/read"]:
        result = client.request(method, {"uri": "bank://rates"} if "read" in method else {})
        due = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        assert {k: result[k] for k in due if k in result} == (due if client.era == NEW else {})
    client.call("echo")
    stamped = any(key.startswith(META) for key in rig.calls("echo")[0]["meta"])
    assert stamped == (server_era == NEW)


def test_a_new_servers_caching_fields_are_kept(rig):
    client = rig.stdio(NEW, args=rig.wrap("--revisions", NEW))
    result = client.request("resources/read", {"uri": "bank://terms"})
    assert (result["ttlMs"], result["cacheScope"]) == (60_000, "public")


def test_what_we_do_not_know_passes(client):
    introduction = client.introduction()
    assert introduction["capabilities"]["experimental"]["vendor/abacus"] == {"beads": 7}
    assert "Ask bank before paying." in introduction["instructions"]
    assert client.request("vendor/mirror", {"value": [10**30]})["mirrored"] == [10**30]
    assert client.error("vendor/absent")["code"] == -32601
    raw = json.dumps({"content": [{"type": "text", "text": "", "x-new": 1}], "x-top": 2})
    result = client.call("literal", {"result": raw})
    assert (result["content"][0]["x-new"], result["x-top"]) == (1, 2)


def test_logs_arrive_at_the_level_that_the_client_chose(client):
    client.set_level("critical")
    client.call("chatter")
    until(lambda: len(client.heard("notifications/message")) >= 3)
    heard = [params["level"] for params in client.heard("notifications/message")]
    assert heard == ["critical", "alert", "emergency"]


def test_a_new_client_that_chose_no_level_hears_no_logs(rig, server_era):
    client = rig.stdio(NEW, args=rig.wrap("--revisions", server_era))
    client.call("chatter")
    assert client.heard("notifications/message") == []


def test_a_servers_ping_is_answered(rig, era):
    assert rig.stdio(era).call("ping_back")["content"][0]["text"] == "{}"


def test_an_old_clients_ping_is_answered_for_a_new_server(rig):
    assert rig.stdio(OLD, args=rig.wrap("--revisions", NEW)).request("ping") == {}


@pytest.mark.parametrize("method", ["notifications/roots/list_changed", "notifications/vendor/x"])
def test_a_clients_notification_reaches_the_server(rig, method):
    client = rig.stdio(args=rig.wrap(), capabilities={"roots": {"listChanged": True}})
    client.call("echo")
    client.notify(method, {})
    assert until(lambda: method in [event["method"] for event in rig.events("notification")])
