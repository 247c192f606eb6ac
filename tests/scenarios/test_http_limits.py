"""The edge of the HTTP server: slow and oversized requests, TLS and CORS."""

import contextlib
import http.client
import json
import socket
from pathlib import Path

import pytest
from callers import STATIC, Bearer, certify, grant
from clients import Http
from rig import NEW, until, words
from waiting import PATIENCE

from onceward.cli.commands.serve import check_exposure
from onceward.config import ConfigError, Settings
from onceward.config.settings import Auth, Tls
from onceward.front.http import tls

APP = "https://app.example"
POST = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


@pytest.fixture(scope="module")
def hasty(shared_rig):
    """A client of a gateway that has little patience."""
    shared_rig.configure(top='request_within = "1s"')
    return shared_rig.http()


def connect(port, first=b""):
    peer = socket.create_connection(("127.0.0.1", port), PATIENCE)
    peer.sendall(first)
    return peer


def rest(peer):
    """All that comes until the gateway ends the connection."""
    received = bytearray()
    with peer, contextlib.suppress(ConnectionError):
        while piece := peer.recv(1 << 20):
            received += piece
    return bytes(received)


def is_cut(peer, more):
    try:
        peer.sendall(more)
    except ConnectionError:
        return True
    return False


def test_slow_requests_are_cut_off_but_slow_calls_are_not(hasty):
    slow_call = hasty.start("pay", {"ref": "a", "hold": 1.5})
    kept = http.client.HTTPConnection("127.0.0.1", hasty.port, timeout=PATIENCE)
    kept.request("GET", "/healthz")
    kept.getresponse().read()
    silent, half_a_head = connect(hasty.port), connect(hasty.port, POST)
    half_a_body = connect(hasty.port, POST + b"Content-Length: 100\r\n\r\n{")
    bodies = (b"Content-Length: %d\r\n\r\n{" % size for size in (1, 100))
    behind_another = connect(hasty.port, b"".join(POST + body for body in bodies))
    with connect(hasty.port, b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n") as dripping:
        assert dripping.recv(4096).startswith(b"HTTP/1.1 200")
        dripping.sendall(POST + b"X-Slow: ")
        until(lambda: is_cut(dripping, b"x"))
    assert rest(behind_another).count(b"HTTP/1.1 408") == 1
    assert rest(silent) == rest(half_a_head) == b""
    refusal = rest(half_a_body)
    assert refusal.startswith(b"HTTP/1.1 408") and b"request_within" in refusal
    assert words(hasty.finish(slow_call)) == "paid a"
    kept.request("GET", "/healthz")  # Idle for longer than a request may take, and still open.
    assert kept.getresponse().status == 200


def test_a_client_that_reads_nothing_is_cut_off(hasty):
    size = 20_000_000
    unread = hasty.start("blob", {"size": size})
    assert unread.response().status == 200
    until(lambda: is_cut(unread.wire, b"\n"))
    assert words(hasty.call("echo", {"text": "still here"})) == "still here"


def test_an_oversized_head_is_refused_and_an_endless_one_cut_off(rig):
    client = rig.http()  # A patient one, so that only the size can end the connection.
    long = client.open("GET", "/healthz", headers={"X-Long": "x" * 70_000}).response()
    assert long.status == 431 and b"64 KiB" in long.read()
    with connect(client.port, POST + b"X-Endless: ") as endless:
        assert any(is_cut(endless, b"x" * (1 << 20)) for _ in range(32))
    assert client.open("GET", "/healthz").response().status == 200


def test_an_allowed_page_gets_cors_and_no_other_does(rig):
    rig.configure(top=f'allowed_origins = ["{APP}"]\n{STATIC}')
    token = grant(rig, "ann")
    nobody = Bearer(rig.gateway("serve"), None)

    def preflight(origin):
        asked = {"Access-Control-Request-Method": "POST", "Origin": origin}
        asked["Access-Control-Request-Headers"] = "authorization, mcp-param-region"
        return nobody.open("OPTIONS", "/mcp", headers=asked).response()

    allowed = preflight(APP)
    assert (allowed.status, allowed.getheader("Access-Control-Allow-Origin")) == (200, APP)
    assert "mcp-param-region" in allowed.getheader("Access-Control-Allow-Headers")
    for origin, status in [("https://other.example", 403), ("http://localhost:1", 401)]:
        refused = preflight(origin)
        assert (refused.status, refused.getheader("Access-Control-Allow-Origin")) == (status, None)
    for nobody.token, status in [(None, 401), (token, 200)]:
        response = nobody.send(nobody.message("tools/list", {}), {"Origin": APP}).response()
        assert (response.status, response.getheader("Access-Control-Allow-Origin")) == (status, APP)
        assert "WWW-Authenticate" in response.getheader("Access-Control-Expose-Headers")


def test_https_is_served_from_certificate_files(rig):
    trust = certify(rig.home)
    rig.configure(top='[tls]\ncertificate = "chain.pem"\nkey = "key.pem"')
    process, port = rig.gateway("serve")
    text = "x" * 5_000_000
    message = Http(process, port, NEW).tool_call("echo", {"text": text})
    headers = {"Mcp-Method": "tools/call", "Mcp-Name": "echo", "MCP-Protocol-Version": NEW}
    secure = http.client.HTTPSConnection("127.0.0.1", port, timeout=PATIENCE, context=trust)
    secure.request(
        "POST", "/mcp", json.dumps(message), {"Content-Type": "application/json", **headers}
    )
    assert words(json.loads(secure.getresponse().read())["result"]) == text
    assert b"HTTP" not in rest(connect(port, b"GET /healthz HTTP/1.1\r\n\r\n"))
    assert f"https://127.0.0.1:{port}/mcp" in rig.stderr()


@pytest.mark.parametrize(
    ("key", "cause"),
    [("absent.pem", "cannot be read"), ("other.pem", "not the key of"), ("chain.pem", "PEM form")],
)
def test_a_wrong_key_is_explained(tmp_path, key, cause):
    certify(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        tls.context(Tls(tmp_path / "chain.pem", tmp_path / key))


def test_going_beyond_loopback_needs_tokens_or_gets_a_warning(caplog):
    auth, files = Auth(tokens=Path("tokens.json")), Tls(Path("chain.pem"))
    check_exposure("0.0.0.0", Settings(auth=auth, tls=files), allow_remote=False)
    check_exposure("127.0.0.1", Settings(), allow_remote=False)
    assert caplog.text == ""
    check_exposure("0.0.0.0", Settings(auth=auth), allow_remote=False)
    assert "unencrypted" in caplog.text
    check_exposure("0.0.0.0", Settings(), allow_remote=True)
    assert "NO AUTHENTICATION" in caplog.text
