"""The HTTP way in: who may connect, where, and with which headers."""

import base64
import json
import socket

import pytest
from clients import META
from rig import NEW, OLD, words


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        yield holder.getsockname()[1]


def outcome(exchange):
    response = exchange.response()
    return response.status, json.loads(response.read())["error"]["code"]


def pay(client, ref, headers):
    exchange = client.send(client.tool_call("pay", {"ref": ref}), headers)
    exchange.response().read()
    return exchange.response().status


def test_a_foreign_origin_or_host_is_refused(rig, era):
    client = rig.http(era)
    for origin in ["http://evil.example", "http://localhost.evil.example", "null"]:
        assert pay(client, "origin", {"Origin": origin}) == 403
    assert pay(client, "host", {"Host": f"evil.example:{client.port}"}) in (403, 421)
    assert client.open("GET", "/sse", headers={"Origin": "null"}).response().status == 403
    local = f"localhost:{client.port}"
    assert pay(client, "local", {"Origin": f"http://{local}", "Host": local}) == 200
    assert rig.effects() == ["local"]


def test_an_origin_and_a_host_can_be_allowed(rig):
    rig.configure(top='allowed_origins = ["https://app.example"]\nallowed_hosts = ["mcp.example"]')
    assert pay(rig.http(), "a", {"Origin": "https://app.example", "Host": "mcp.example"}) == 200
    assert rig.effects() == ["a"]


def test_listening_beyond_loopback_needs_a_flag(rig, taken_port):
    # The port is taken, so that even a broken guard could not open it.
    run = rig.cli("serve", "--http", f"0.0.0.0:{taken_port}")
    assert run.returncode == 2 and "--allow-remote" in run.stderr


def test_a_port_in_use_is_one_clear_line(rig, taken_port):
    run = rig.cli("serve", "--http", str(taken_port))
    (line,) = run.stderr.splitlines()
    assert run.returncode != 0 and str(taken_port) in line


def test_health_and_single_servers_have_their_own_paths(rig):
    rig.config.write_text(rig.table("bank") + rig.table("shop"))
    client = rig.http()
    assert client.open("GET", "/healthz").response().status == 200
    assert client.open("POST", "/servers/absent/mcp", "{}").response().status == 404
    shop = client.another(path="/servers/shop/mcp")
    assert "pay" in shop.tools() and "bank__pay" not in shop.tools()
    shop.call("pay", {"ref": "a"})
    assert [call["server"] for call in rig.calls()] == ["shop"]


def test_new_era_headers_must_mirror_the_body(rig):
    client = rig.http(NEW)
    for headers in [
        {"Mcp-Name": "echo"},
        {"Mcp-Name": None},
        {"Mcp-Method": "tools/list"},
        {"Mcp-Method": None},
        {"MCP-Protocol-Version": OLD},
        {"Mcp-Param-Region": "south"},
        {"Mcp-Param-Region": None},
    ]:
        message = client.tool_call("route", {"ref": "a", "region": "north"})
        sent = client.send(message, {"Mcp-Param-Region": "north", **headers})
        assert outcome(sent) == (400, -32020), headers
    assert rig.effects() == []


def test_new_era_errors_have_their_http_status(rig):
    client = rig.http(NEW)
    assert outcome(client.send(client.message("no/such", {}))) == (404, -32601)
    bare = client.message("tools/list", {})
    del bare["params"]["_meta"][META + "clientCapabilities"]
    assert outcome(client.send(bare)) == (400, -32602)
    future = client.message("tools/list", {"_meta": {META + "protocolVersion": "2099-01-01"}})
    exchange = client.send(future, {"MCP-Protocol-Version": "2099-01-01"})
    error = client.answer(exchange)["error"]
    assert (exchange.response().status, error["code"]) == (400, -32022)
    assert NEW in error["data"]["supported"] and error["data"]["requested"] == "2099-01-01"


def test_an_old_client_gets_a_new_servers_errors_with_status_200(rig):
    url = rig.remote("--revisions", NEW)
    client = rig.http(OLD, args=("wrap", url))
    assert outcome(client.send(client.message("no/such", {}))) == (200, -32601)


@pytest.mark.parametrize("region", ["north", "Zürich", " padded ", "=?base64?x?=", None])
def test_headers_are_built_for_a_new_server_after_renaming(rig, region):
    rig.config.write_text(rig.table("bank", over="http", revision=NEW))
    result = rig.stdio().call("bank__route", {"ref": "a", "region": region})
    assert words(result) == "paid a"  # The witness refuses any header that differs from the body.


def test_encoded_and_unknown_parameter_headers_are_forwarded(rig):
    client = rig.http(NEW, args=("wrap", rig.remote("--revisions", NEW)))
    encoded = f"=?base64?{base64.b64encode('Zürich'.encode()).decode()}?="
    message = client.tool_call("route", {"ref": "a", "region": "Zürich"})
    client.finish(client.send(message, {"Mcp-Param-Region": encoded, "Mcp-Param-Other": "kept"}))
    assert rig.calls("route")[0]["headers"]["mcp-param-other"] == "kept"
