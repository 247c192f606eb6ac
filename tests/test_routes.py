"""The table of routes, with routes of the test's own, under a real server."""

import asyncio
import http.client
import socket
from types import SimpleNamespace

import pytest
import uvicorn
from callers import grant
from clients import in_background
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from waiting import PATIENCE

from onceward.config import Settings
from onceward.config.access import Auth
from onceward.front.http.app import App
from onceward.front.http.routes import Route, Routes
from onceward.front.http.sockets import watched


def test_an_exact_path_goes_before_the_longest_prefix():
    routes, (exact, short, long) = Routes(), (Route(name) for name in "abc")
    routes.add("/v1/deep/exact", exact)
    routes.add_prefix("/v1", short)
    routes.add_prefix("/v1/deep/", long)
    found = map(routes.find, ["/v1/deep/exact/", "/v1", "/v1/deeper", "/v1/deep/x"])
    assert list(found) == [exact, short, short, long]
    assert routes.find("/v10") is routes.find("*") and not routes.find("/v10").is_public


async def greet(wire):
    if not wire.is_websocket:
        return await wire.reply(200, wire.caller.principal.encode(), b"text/plain")
    await wire.receive()
    await wire.send({"type": "websocket.accept"})
    return await wire.send({"type": "websocket.send", "text": wire.caller.principal})


def in_its_own_words(wire, fault):
    wire.response_headers.append((b"x-shape", b"own"))
    return b"%d" % fault.status


@pytest.fixture
def served(rig):
    token = grant(rig, "ann")
    app = App(Settings(auth=Auth(tokens=rig.home / "tokens.json")), {}, is_local=True)
    app.routes.add_prefix("/own", Route(greet, takes_websocket=True, refusal=in_its_own_words))
    protocol = watched(HttpToolsProtocol, PATIENCE)
    options = {"interface": "asgi3", "lifespan": "off", "log_config": None}
    server = uvicorn.Server(uvicorn.Config(app, http=protocol, **options))
    listener = socket.create_server(("127.0.0.1", 0))
    in_background(lambda: asyncio.run(server.serve([listener])))
    yield SimpleNamespace(port=listener.getsockname()[1], key={"Authorization": f"Bearer {token}"})
    server.should_exit = True


def test_a_prefix_shapes_its_own_refusals(served):
    def get(headers):
        connection = http.client.HTTPConnection("127.0.0.1", served.port, timeout=PATIENCE)
        connection.request("GET", "/own/x", headers=headers)
        response = connection.getresponse()
        return response.read(), response.getheader("X-Shape")

    assert get({}) == (b"401", "own")
    assert get({**served.key, "Host": "other.example"}) == (b"403", "own")
    assert get(served.key) == (b"ann", None)


def test_a_websocket_stands_behind_the_same_checks(served):
    client = pytest.importorskip("websockets.sync.client")
    from websockets.exceptions import InvalidStatus

    def open_socket(path, headers):
        url = f"ws://127.0.0.1:{served.port}{path}"
        try:
            with client.connect(url, additional_headers=headers, proxy=None) as peer:
                return peer.recv(PATIENCE)
        except InvalidStatus as refusal:
            return refusal.response.status_code

    assert open_socket("/own", {}) == 401
    assert open_socket("/own", {**served.key, "Origin": "https://other.example"}) == 403
    assert open_socket("/healthz", served.key) == 404
    assert open_socket("/own", served.key) == "ann"
