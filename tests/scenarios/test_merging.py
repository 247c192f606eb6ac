"""`serve` shows several servers as one, and routes each request to its owner."""

import pytest
from rig import NEW, until

SERVERS = ["bank", "shop"]


@pytest.fixture
def client(rig, era):
    shop = rig.table("shop", "--page", "2", over="http", revision=NEW)
    rig.config.write_text(rig.table("bank", "--page", "2") + shop)
    return rig.stdio(era)


def test_tools_are_prefixed_and_routed(rig, client):
    names = [tool["name"] for tool in client.listing("tools/list", "tools")]
    assert names.count("onceward_operation") == 1 and len(names) == len(set(names))
    for server in SERVERS:
        assert f"{server}__route" in names
        client.call(f"{server}__pay", {"ref": server})
    assert [(e["server"], e["ref"]) for e in rig.events("effect")] == [(s, s) for s in SERVERS]


def test_prompts_are_prefixed_and_routed(client):
    names = {prompt["name"] for prompt in client.listing("prompts/list", "prompts")}
    assert names == {f"{s}__{name}" for s in SERVERS for name in ["greet", "thank", "consult"]}
    for server in SERVERS:
        prompt = client.request(
            "prompts/get", {"name": f"{server}__thank", "arguments": {"who": "Ada"}}
        )
        assert prompt["messages"][0]["content"]["text"] == f"{server}: thank Ada"
    assert client.error("prompts/get", {"name": "thank"})["code"] == -32602


def test_resources_keep_their_uris_and_are_routed_without_a_listing_first(client):
    for server in SERVERS:
        for uri in [f"{server}://account/7", f"{server}://hours"]:
            text = client.request("resources/read", {"uri": uri})["contents"][0]["text"]
            assert text == f"{server} holds {uri}"
    uris = {resource["uri"] for resource in client.listing("resources/list", "resources")}
    assert uris == {f"{s}://{name}" for s in SERVERS for name in ["rates", "terms", "hours"]}
    assert len(client.listing("resources/templates/list", "resourceTemplates")) == 6
    missing = client.error("resources/read", {"uri": "nobody://home"})
    assert missing["code"] == (-32602 if client.era == NEW else -32002)


def test_completion_is_routed_by_what_it_completes(client):
    def complete(**ref):
        params = {"ref": ref, "argument": {"name": "who", "value": "A"}}
        return client.request("completion/complete", params)["completion"]["values"]

    for server in SERVERS:
        template = f"{server}://card/{{id}}"
        assert complete(type="ref/prompt", name=f"{server}__greet") == [server, "greet", "A"]
        assert complete(type="ref/resource", uri=template) == [server, template, "A"]


def test_logs_and_updates_come_from_every_server(client):
    def updated():
        return {params["uri"] for params in client.heard("notifications/resources/updated")}

    def announced(server):
        client.call(f"{server}__announce", {"uris": [f"{server}://rates"]})
        return f"{server}://rates" in updated()

    client.set_level("emergency")
    client.listen(*(f"{server}://rates" for server in SERVERS))
    for server in SERVERS:
        client.call(f"{server}__chatter")
    until(lambda: all(map(announced, SERVERS)))
    assert [params["level"] for params in client.heard("notifications/message")] == [
        "emergency"
    ] * 2
