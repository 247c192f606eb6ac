"""HTTP/1.1 as bytes on a socket: pipelining, chunks, 100 Continue, HEAD, 1.0 and upgrades."""

import contextlib
import http.client
import json
import socket

import pytest
from machine import mebibytes
from rig import NEW, operation, words
from waiting import PATIENCE, until

HEALTH = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def client(shared_rig):
    return shared_rig.http(NEW)


class Peer:
    """One connection, from which several responses can be read."""

    def __init__(self, client, first=b""):
        self.socket = socket.create_connection(("127.0.0.1", client.port), PATIENCE)
        self.file, self.send = self.socket.makefile("rb"), self.socket.sendall
        self.send(first)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.socket.close()

    def head(self):
        return int(self.file.readline().split()[1]), http.client.parse_headers(self.file)

    def response(self):
        status, headers = self.head()
        return status, self.file.read(int(headers["Content-Length"]))

    def result(self):
        status, body = self.response()
        assert status == 200, body
        return json.loads(body)["result"]


def call(client, tool, arguments, *more, version=b"1.1", sized=True):
    """The head and the body of a tool call."""
    body = json.dumps(client.tool_call(tool, arguments)).encode()
    lines = [b"POST /mcp HTTP/" + version, b"Host: localhost", b"Content-Type: application/json"]
    lines += [b"MCP-Protocol-Version: " + NEW.encode(), b"Mcp-Method: tools/call"]
    lines += [b"Mcp-Name: " + tool.encode(), *more]
    lines += [b"Content-Length: %d" % len(body) if sized else b"Transfer-Encoding: chunked"]
    return b"\r\n".join([*lines, b"\r\n"]), body


def pay(client, ref, *more, **arguments):
    return b"".join(call(client, "pay", {"ref": ref, **arguments}, *more))


def test_pipelined_requests_are_answered_in_their_order(client):
    with Peer(client, pay(client, "slow", hold=0.2) + HEALTH + pay(client, "quick")) as peer:
        assert words(peer.result()) == "paid slow"
        assert b'"ok"' in peer.response()[1]
        assert words(peer.result()) == "paid quick"
        peer.send(HEALTH)
        assert peer.response()[0] == 200


def test_thousands_of_pipelined_requests_that_need_no_wait_are_all_answered(client):
    body = b'{"jsonrpc": "2.0", "method": "notifications/nothing"}'
    head = b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += b"MCP-Protocol-Version: %b\r\nContent-Length: %d\r\n\r\n" % (NEW.encode(), len(body))
    with Peer(client, (head + body) * 2000) as peer:
        assert [peer.response()[0] for _ in range(2000)] == [202] * 2000


def test_a_request_may_come_a_byte_at_a_time(client):
    with Peer(client) as peer:
        peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in pay(client, "drip"):
            peer.send(bytes([byte]))
        assert words(peer.result()) == "paid drip"


def test_a_chunked_body_is_read_and_its_trailer_is_no_header_of_any_request(client):
    head, body = call(client, "pay", {"ref": "chunks"}, sized=False)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(each), each) for each in (body[:9], body[9:]))
    with Peer(
        client, head + chunks + b"0\r\nOrigin: https://other.example\r\n\r\n" + HEALTH
    ) as peer:
        assert words(peer.result()) == "paid chunks"
        assert peer.response()[0] == 200


def test_a_body_is_asked_for_only_if_it_is_wanted(client):
    head, body = call(client, "pay", {"ref": "expected"}, b"Expect: 100-continue")
    with Peer(client, head) as peer:
        assert peer.head()[0] == 100
        peer.send(body)
        assert words(peer.result()) == "paid expected"
        peer.send(head.replace(b"/mcp", b"/absent"))
        status, headers = peer.head()
        assert (status, headers["Connection"]) == (404, "close")


def test_a_refused_requests_body_is_not_taken_for_the_next_request(client):
    head = b"POST /absent HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(HEALTH)
    with Peer(client, head) as peer:
        assert peer.response()[0] == 404
        peer.send(HEALTH + pay(client, "next"))
        assert words(peer.result()) == "paid next"


def test_head_gets_a_length_and_no_body(client):
    with Peer(client, HEALTH.replace(b"GET", b"HEAD") + HEALTH) as peer:
        status, headers = peer.head()
        assert (status, int(headers["Content-Length"])) == (200, len(peer.response()[1]))


def test_a_stream_to_an_http_1_0_client_has_no_chunks_and_ends_with_its_connection(client):
    with Peer(client, b"GET /sse HTTP/1.0\r\nHost: localhost\r\n\r\n") as peer:
        status, headers = peer.head()
        assert (status, headers["Transfer-Encoding"], headers["Connection"]) == (200, None, "close")
        assert peer.file.readline() == b":\n"
    with Peer(client, b"".join(call(client, "pay", {"ref": "old"}, version=b"1.0"))) as peer:
        assert words(peer.result()) == "paid old" and peer.file.read() == b""


def test_nothing_after_connection_close_is_served(shared_rig, client):
    with Peer(client, pay(client, "last", b"Connection: close") + pay(client, "beyond")) as peer:
        assert words(peer.result()) == "paid last" and peer.file.read() == b""
    assert shared_rig.effects("beyond") == 0


def test_an_offer_of_an_upgrade_is_declined_on_any_request_and_loses_no_body(client):
    offer = b"Connection: Upgrade, HTTP2-Settings", b"Upgrade: h2c", b"HTTP2-Settings: "
    with Peer(
        client, HEALTH + pay(client, "first", *offer) + pay(client, "second", *offer)
    ) as peer:
        assert peer.response()[0] == 200
        assert [words(peer.result()), words(peer.result())] == ["paid first", "paid second"]


@pytest.mark.parametrize(
    "broken",
    [
        b"nonsense\r\n\r\n",
        b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n",
        b"POST /mcp HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
)
def test_a_broken_request_is_refused_after_those_before_it_are_answered(client, broken):
    with Peer(client, pay(client, "before", note=broken.hex()) + broken) as peer:
        assert words(peer.result()) == "paid before"
        assert peer.response()[0] == 400 and peer.file.read() == b""


def test_an_answer_to_a_client_that_has_closed_its_side_stays_owed(shared_rig, client):
    payment = {"ref": "half", "hold": 0.5}
    with Peer(client, pay(client, **payment)) as peer:
        until(lambda: any((call["args"] or {}).get("ref") == "half" for call in shared_rig.calls()))
        peer.socket.shutdown(socket.SHUT_WR)
        assert peer.file.read() == b""
    assert operation(client.call("pay", payment))["replayed"]
    assert shared_rig.effects("half") == 1


def test_a_client_that_sends_without_reading_is_held_back(client):
    before = mebibytes(client.process.pid, "VmHWM")
    with Peer(client, pay(client, "ahead", hold=3)) as peer, pytest.raises(TimeoutError):
        peer.socket.settimeout(1)
        for _ in range(200):
            peer.send(HEALTH * 25_000)
    assert mebibytes(client.process.pid, "VmHWM") - before < 40


def test_an_endless_trailer_is_cut_off(client):
    head, _ = call(client, "pay", {"ref": "endless"}, sized=False)
    with Peer(client, head + b"0\r\nX-Endless: ") as peer, pytest.raises(ConnectionError):
        for _ in range(64):
            peer.send(b"x" * (1 << 20))


def test_an_idle_connection_is_closed(rig):
    (rig.home / "sitecustomize.py").write_text(
        "import onceward.front.http.watchdog as watchdog\nwatchdog.KEEP_IDLE = 0.5\n"
    )
    rig.env["PYTHONPATH"] = str(rig.home)
    client = rig.http(NEW)
    with Peer(client, pay(client, "slow", hold=1)) as peer:
        assert words(peer.result()) == "paid slow"
        with contextlib.suppress(ConnectionError):
            assert peer.file.read() == b""
