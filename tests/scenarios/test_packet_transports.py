"""Packets over HTTP/2 and the WebSocket, and in bulk."""

import asyncio
import json
import shutil
import socket
import subprocess

import pytest
import zttp
from callers import STATIC, certify, grant
from packeting import get, packet, post
from waiting import PATIENCE, until
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from onceward.front.packets import spool

LINES = {"Content-Type": "application/x-ndjson"}


def has_http2():
    return shutil.which("curl") and b"HTTP2" in subprocess.check_output(["curl", "--version"])


needs_curl = pytest.mark.skipif(not has_http2(), reason="curl with HTTP/2 is missing")


def curl(rig, url, body, *flags):
    (file := rig.home / "body").write_text(body)
    options = ["-sS", "-H", "Content-Type: application/json", "-w", "\n%{http_version}"]
    run = rig.run(["curl", *options, "--data-binary", f"@{file}", *flags, url])
    assert run.returncode == 0, run.stderr
    *answers, version = run.stdout.splitlines()
    return version, [json.loads(answer) for answer in answers if answer]


@needs_curl
@pytest.mark.parametrize(("flag", "version"), [("-prior-knowledge", "2"), ("", "1.1")])
def test_large_packets_pass_whichever_way_http2_is_asked_for(rig, flag, version):
    url = f"http://127.0.0.1:{rig.gateway('serve')[1]}/v1/bank/pay"
    sent = packet({"ref": "a", "padding": "x" * 900_000, "size": 3_000_000})
    spoken, (answer,) = curl(rig, url, json.dumps(sent), f"--http2{flag}")
    assert (spoken, len(answer["payload"][0]["text"])) == (version, 3_000_006)


@needs_curl
def test_http2_is_chosen_over_tls(rig):
    certify(rig.home)
    rig.configure(top='[tls]\ncertificate = "chain.pem"\nkey = "key.pem"')
    url = f"https://127.0.0.1:{rig.gateway('serve')[1]}/v1/bank/pay"
    for flag, version in [("--http2", "2"), ("--http1.1", "1.1")]:
        sent = json.dumps(packet({"ref": version}))
        assert curl(rig, url, sent, flag, "--cacert", "authority.pem")[0] == version
    assert rig.effects() == ["2", "1.1"]


@needs_curl
@pytest.mark.parametrize(("size", "token"), [(10, None), (1_000_000, None), (10, 1)])
def test_an_mcp_call_is_answered_over_http2_as_json_or_as_a_stream(rig, size, token):
    client = rig.http("2026-07-28")
    message = client.tool_call("pay", {"ref": "a", "size": size, "steps": 2})
    message["params"]["_meta"] |= {"progressToken": token} if token else {}
    headers = ["Content-Type: application/json", "Accept: application/json, text/event-stream"]
    headers += ["MCP-Protocol-Version: 2026-07-28", "Mcp-Method: tools/call", "Mcp-Name: pay"]
    command = ["curl", "-sS", "--http2-prior-knowledge", *(f"-H{each}" for each in headers)]
    run = rig.run([*command, "-d", json.dumps(message), f"http://127.0.0.1:{client.port}/mcp"])
    assert run.returncode == 0 and ("notifications/progress" in run.stdout) == bool(token)
    assert "paid a" in run.stdout and len(run.stdout) > size
    until(lambda: rig.rows("SELECT 1 FROM operations WHERE delivery = 'done'"))


def test_an_mcp_stream_that_is_reset_gives_its_read_up(rig):
    _, port = rig.gateway("serve")
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    params = {"name": "peek", "arguments": {"ref": "a", "gate": "never"}, "_meta": meta}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {
        "host": "localhost",
        "content-type": "application/json",
        "mcp-protocol-version": "2026-07-28",
        "mcp-method": "tools/call",
        "mcp-name": "peek",
    }
    client = zttp.Connection(zttp.CLIENT, protocol=zttp.HTTP2)
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    stream = client.send_request(b"POST", b"/mcp", b"2", pairs)
    stream.send_data(body.encode())
    stream.end_message()
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(client.data_to_send())
        until(rig.effects)
        stream.reset()
        peer.sendall(client.data_to_send())
        rig.reaches("aborted", "peek")


def batch(refs, **more):
    return [json.dumps(packet({"ref": ref, "steps": 0, **more})).encode() + b"\n" for ref in refs]


def send_batch(port, lines):
    answer = post(port, iter(lines), "/v1/bank/pay/bulk", LINES)
    assert (answer.status, answer.headers["X-MCP-Version"]) == (200, "1.2")
    return [json.loads(line) for line in answer.data.splitlines()]


def test_one_bad_line_does_not_fail_a_batch(rig):
    first, last = batch("ab")
    bad = [b"{oops\n", b"\r\n", b'"' + b"x" * 1_100_000 + b'"\n', json.dumps(packet({})).encode()]
    answers = send_batch(rig.gateway("serve")[1], [first, *bad, b"\r\n", last.strip()])
    assert [(a["metadata"]["line"], a.get("error", {}).get("code")) for a in answers] == [
        (1, None),
        (2, "INVALID_JSON"),
        (4, "PAYLOAD_TOO_LARGE"),
        (5, "INVALID_PAYLOAD_SCHEMA"),
        (6, None),
    ]
    assert sorted(rig.effects()) == ["a", "b"]


def test_lines_that_share_a_lock_run_in_order(rig):
    refs = [str(number) for number in range(60)]
    send_batch(rig.gateway("serve")[1], batch(refs, path="/ledger.txt"))
    assert rig.effects() == refs


def test_a_sender_that_reads_only_at_the_end_is_not_deadlocked(rig):
    lines = batch(map(str, range(120)), size=200_000, padding="x" * 200_000)
    answers = send_batch(rig.gateway("serve")[1], lines)
    assert [a["context_id"] for a in answers] == [json.loads(n)["context_id"] for n in lines]


def test_a_sender_is_not_cut_off_for_waiting_on_a_slow_tool(rig):
    rig.configure(top='request_within = "1s"')
    unread, held_back = batch("a" * 8, size=2_000_000), batch("c" * 100, padding="x" * 200_000)
    lines = [*unread, *batch("b", steps=4, hold=3), *held_back]
    assert len(send_batch(rig.gateway("serve")[1], lines)) == len(lines)


@pytest.mark.skipif(not shutil.which("node"), reason="node is missing")
def test_a_batch_goes_on_although_http2_window_updates_wait_behind_its_lines(rig):
    rig.configure(top='request_within = "1s"')
    lines = batch("a", size=1_000_000, steps=4, hold=1) + batch("b", steps=4, hold=4)
    (rig.home / "body").write_bytes(b"".join(lines + batch("c" * 60, padding="x" * 50_000)))
    program = f"""
    const session = require("http2").connect("http://127.0.0.1:{rig.gateway("serve")[1]}");
    const head = {{":method": "POST", ":path": "/v1/bank/pay/bulk", ...{json.dumps(LINES)}}};
    const stream = session.request(head).on("close", () => session.close());
    stream.end(require("fs").readFileSync("body")).pipe(process.stdout);
    """
    run = rig.run(["node", "-e", program])
    assert (run.returncode, len(run.stdout.splitlines())) == (0, 62), run.stderr


def test_batches_share_one_bound_on_disk(monkeypatch):
    monkeypatch.setattr(spool, "LIMIT", 3 << 20)

    async def fill():
        spools = set()
        first, second, small = (spool.Spool(spools) for _ in range(3))
        for each, size in [(first, 2 << 20), (second, 2 << 20), (small, 10), (small, 10)]:
            await each.put(b"x" * size)
        assert [each.is_full for each in (first, second, small)] == [True, True, False]
        first.discard()
        assert not second.is_full
        second.discard()
        small.discard()

    asyncio.run(fill())


def test_an_interrupted_batch_runs_only_what_is_missing(rig):
    refs = [str(number) for number in range(40)]
    lines, (gateway, port) = batch(refs), rig.gateway("serve")
    head = "POST /v1/bank/pay/bulk HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n"
    part = b"".join(lines[:15]) + lines[15][:30]
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
        peer.sendall(f"{head}Content-Type: application/x-ndjson\r\n\r\n".encode())
        peer.sendall(b"%x\r\n%b\r\n" % (len(part), part))
        streamed = b""
        while streamed.count(b"context_id") < 15:  # They come while the request is still open.
            streamed += peer.recv(65536)
        gateway.kill()
    answers = send_batch(rig.gateway("serve")[1], lines)
    assert [a["metadata"]["operation"]["replayed"] for a in answers] == [True] * 15 + [False] * 25
    assert sorted(rig.effects()) == sorted(refs)


@needs_curl
def test_a_batch_passes_over_http2(rig):
    url = f"http://127.0.0.1:{rig.gateway('serve')[1]}/v1/bank/pay/bulk"
    body = b"".join(batch(map(str, range(300)), padding="x" * 2000)).decode()
    version, answers = curl(rig, url, body, "--http2-prior-knowledge")
    assert (version, [a["metadata"]["line"] for a in answers]) == ("2", list(range(1, 301)))
    assert len(set(rig.effects())) == len(rig.effects()) == 300


class Socket:
    def __init__(self, port, **options):
        self.peer = connect(f"ws://127.0.0.1:{port}/v1/ws", proxy=None, **options).__enter__()

    def init(self, sent, endpoint="bank/pay", **more):
        self.peer.send(json.dumps({"type": "INIT", "endpoint": endpoint, "packet": sent, **more}))
        return self.next()

    def next(self):
        while (message := json.loads(self.peer.recv(PATIENCE)))["type"] == "HEARTBEAT":
            pass
        return message

    def rest(self):
        messages = [self.next()]
        while messages[-1]["kind"] != "answer":
            messages.append(self.next())
        return messages


def numbered(messages):
    return [(message["sequence"], message["kind"]) for message in messages]


def refused(message):
    assert message["type"] == "ERROR"
    return message["packet"]["error"]["code"]


def test_a_reconnect_to_another_node_has_no_gap_no_repeat_and_no_second_effect(rig):
    (_, port), (_, other) = rig.gateway("serve"), rig.gateway("serve")
    sent, first = packet({"ref": "a", "gate": "open"}), Socket(port)
    ack = first.init(sent)
    assert ack == {"type": "INIT_ACK", "context_id": sent["context_id"], "endpoint": "bank/pay"}
    seen = [first.next()]
    first.peer.close()
    second, third = Socket(other), Socket(port)
    assert second.init(sent, after=1) == third.init(sent, after=1) == ack
    rig.mark("open")
    seen += (rest := second.rest())
    assert numbered(seen) == [*((n, "progress") for n in (1, 2, 3, 4)), (5, "answer")]
    assert [message["packet"]["payload"]["progress"] for message in seen[:4]] == [1, 2, 3, 4]
    assert numbered(third.rest()) == numbered(rest)
    assert post(port, sent).json["payload"] == seen[-1]["packet"]["payload"]
    assert rig.effects() == ["a"]


def test_a_stream_whose_node_was_killed_ends_honestly(rig):
    gateway, port = rig.gateway("serve")
    sent, first = packet({"ref": "a", "gate": "never"}), Socket(port)
    first.init(sent)
    first.next()
    gateway.kill()
    second = Socket(rig.gateway("serve")[1])
    second.init(sent, after=1)
    (answer,) = second.rest()
    assert (answer["sequence"], answer["packet"]["error"]["code"]) == (2, "OUTCOME_UNKNOWN")
    assert rig.effects() == ["a"]


def test_a_calls_output_comes_before_its_answer(rig):
    peer = Socket(rig.gateway("serve")[1])
    peer.init(packet({}), "bank/chatter")
    assert numbered(peer.rest()) == [*((n, "output") for n in range(1, 8)), (8, "answer")]


def test_one_socket_carries_several_calls_and_output_that_may_be_anothers_is_dropped(rig):
    peer = Socket(rig.gateway("serve")[1])
    slow, quick = packet({"ref": "a", "steps": 0, "before_gate": "open"}), packet({})
    peer.init(slow)
    until(rig.calls)
    peer.init(quick, "bank/chatter")
    said = peer.rest()
    assert {message["context_id"] for message in said} == {quick["context_id"]}
    assert numbered(said) == [(1, "answer")]
    rig.mark("open")
    assert peer.next()["context_id"] == slow["context_id"]


def test_a_gap_is_refused_and_never_passed_over(rig):
    rig.configure(top="max_stream_events = 3")
    port = rig.gateway("serve")[1]
    sent, peer = packet({"ref": "a", "steps": 10}), Socket(port)
    peer.init(sent)
    rig.reaches("succeeded")
    late = Socket(port)
    late.init(sent, after=1)
    error = late.next()
    assert refused(error) == "CURSOR_EXPIRED"
    late.init(sent, **error["packet"]["error"]["details"])
    assert [message["sequence"] for message in late.rest()] == [8, 9, 10, 11]
    assert refused(late.init(packet({"ref": "b"}), after=3)) == "CURSOR_EXPIRED"
    assert rig.effects() == ["a"]


def test_a_bad_message_leaves_the_socket_open(rig):
    rig.configure(top='request_within = "0.5s"')
    peer, sent = Socket(rig.gateway("serve")[1]), packet({"ref": "a", "steps": 1, "hold": 6})
    peer.peer.send("{oops")
    assert refused(peer.next()) == "INVALID_JSON"
    assert refused(peer.init(packet({}))) == "INVALID_PAYLOAD_SCHEMA"
    assert refused(peer.init(sent, "bank/nothing")) == "NOT_FOUND"
    error = peer.init(sent, after=-1)
    assert (refused(error), error["context_id"]) == ("INVALID_PACKET", sent["context_id"])
    assert refused(peer.init(packet({"ref": "x" * 1_100_000}))) == "PAYLOAD_TOO_LARGE"
    peer.peer.send('{"type": "HEARTBEAT"}')
    assert peer.next() == {"type": "HEARTBEAT_ACK"}
    peer.init(sent)
    assert numbered(peer.rest()) == [(1, "progress"), (2, "answer")]
    assert refused(peer.init({**sent, "payload": {"ref": "b"}})) == "KEY_REUSED"
    assert rig.effects() == ["a"]


def test_every_transport_needs_a_token_and_keeps_principals_apart(rig):
    rig.configure(top=STATIC)
    ann, bob = ({"Authorization": f"Bearer {grant(rig, name)}"} for name in ("ann", "bob"))
    port, sent = rig.gateway("serve")[1], packet({"ref": "a"})
    for path in ["/v1/bank/pay", "/v1/bank/pay/bulk"]:
        nobody = post(port, sent, path)
        assert (nobody.code, nobody.headers["X-MCP-Version"]) == ("UNAUTHENTICATED", "1.2")
    with pytest.raises(InvalidStatus, match="401"):
        Socket(port)
    hers, his = (Socket(port, additional_headers=headers) for headers in (ann, bob))
    hers.init(sent)
    hers.rest()
    poll = f"/v1/bank/pay/{sent['context_id']}"
    assert [get(port, poll, headers).status for headers in (ann, bob)] == [200, 404]
    assert refused(his.init(sent, after=1)) == "CURSOR_EXPIRED"
    assert rig.effects() == ["a"]


def test_a_socket_of_another_origin_is_refused(rig):
    with pytest.raises(InvalidStatus, match="403"):
        Socket(rig.gateway("serve")[1], origin="https://evil.example")


def test_a_node_that_stops_sends_its_sockets_away_and_finishes_their_writes(rig):
    (gateway, port), (_, other) = rig.gateway("serve"), rig.gateway("serve")
    peer, sent = Socket(port), packet({"ref": "a", "gate": "open"})
    peer.init(sent)
    peer.next()
    gateway.terminate()
    with pytest.raises(ConnectionClosed, match="1012"):
        peer.next()
    rig.mark("open")
    (peer := Socket(other)).init(sent, after=1)
    rest = peer.rest()
    assert [message["sequence"] for message in rest] == [2, 3, 4, 5]
    assert rest[-1]["packet"]["payload"][0]["text"] == "paid a"
    assert gateway.wait(PATIENCE) == 0 and "Traceback" not in rig.stderr()
