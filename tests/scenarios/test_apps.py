"""Behind `serve`, an MCP App reaches its own server's tools and pages."""

from quirks import quirky_table, tool
from rig import words

HOST = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
PAGE = "ui://widget/index.html"
FOR_APPS = {"visibility": ["app"]}


def serve(rig, **servers):
    tables = (quirky_table(rig, n, pages={"first": [{"tools": t}]}) for n, t in servers.items())
    rig.config.write_text("".join(tables))


def app(*more, page=PAGE):
    return [tool("show", ui={"resourceUri": page, "visibility": ["model"]}), *more]


def test_an_app_calls_its_tools_by_their_own_names(rig, era):
    serve(rig, plain=[tool("save")], shop=app(tool("save"), tool("poll", ui=FOR_APPS)))
    host = rig.stdio(era, capabilities=HOST)
    assert words(host.call("poll")) == words(host.call("save")) == "done"
    assert rig.effects() == ["shop.poll", "shop.save"]
    assert "Unknown tool" in host.error("tools/call", {"name": "show"})["message"]
    listed = host.tools()
    assert listed["save"]["_meta"]["ui"] == listed["shop__poll"]["_meta"]["ui"] == FOR_APPS
    assert "_meta" not in listed["shop__save"]


def test_a_client_without_apps_is_shown_no_tool_that_is_for_them_alone(rig, era):
    serve(rig, shop=app(tool("save"), tool("poll", ui=FOR_APPS)))
    client = rig.stdio(era)
    assert list(client.tools()) == ["shop__show", "shop__save", "onceward_operation"]
    assert "Unknown tool" in client.error("tools/call", {"name": "poll"})["message"]


def test_a_rule_applies_under_the_name_that_an_app_uses(rig):
    serve(rig, shop=app(tool("poll", ui=FOR_APPS)))
    rig.config.write_text('deny = ["shop__poll"]\n' + rig.config.read_text())
    host = rig.stdio(capabilities=HOST)
    assert "poll" not in host.tools() and "DENIED" in words(host.call("poll"))
    assert rig.effects() == []


def test_a_page_comes_from_the_server_whose_tool_names_it(rig, era):
    serve(rig, plain=[tool("save")], shop=app())
    (content,) = rig.stdio(era, capabilities=HOST).request("resources/read", {"uri": PAGE})[
        "contents"
    ]
    assert content == {"uri": PAGE, "text": f"shop {PAGE}"}


def test_two_apps_with_one_address_each_get_their_own_page(rig):
    serve(rig, one=app(), two=app())
    host = rig.stdio(capabilities=HOST)
    for server in ["one", "two"]:
        uri = host.tools()[f"{server}__show"]["_meta"]["ui"]["resourceUri"]
        (content,) = host.request("resources/read", {"uri": uri})["contents"]
        assert uri.startswith("ui://") and content == {"uri": uri, "text": f"{server} {PAGE}"}


def test_a_name_that_two_apps_have_is_not_guessed_at(rig):
    serve(rig, one=app(tool("save")), two=app(tool("save")))
    host = rig.stdio(capabilities=HOST)
    assert "save" not in host.tools()
    assert "one and two" in host.error("tools/call", {"name": "save"})["message"]
    assert rig.effects() == []
