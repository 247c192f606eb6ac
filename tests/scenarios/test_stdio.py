"""The gateway's own stdin and stdout: pipes, sockets, terminals and files."""

import json
import os
import pty
import select
import socket
import subprocess
import tty

import pytest
from clients import OLD
from rig import operation, words
from waiting import until

HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "test"}}


def line(number, method, **params):
    message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
    return json.dumps(message).encode() + b"\n"


def pay(number, ref, **arguments):
    return line(number, "tools/call", name="pay", arguments={"ref": ref, **arguments})


def channel(kind):
    """The descriptors of its reading end and its writing end."""
    if kind == "pipe":
        return os.pipe()
    if kind == "socket":
        return tuple(end.detach() for end in socket.socketpair())
    ours, theirs = pty.openpty()
    tty.setraw(theirs)
    return (theirs, ours) if kind == "terminal in" else (ours, theirs)


@pytest.mark.parametrize("is_blocking", [True, False])
@pytest.mark.parametrize("kinds", [("pipe",) * 2, ("socket",) * 2, ("terminal in", "terminal out")])
def test_answers_of_any_size_arrive_whole_and_the_blocking_mode_stays(rig, kinds, is_blocking):
    (stdin, requests), (answers, stdout) = map(channel, kinds)
    for shared in (stdin, stdout):
        os.set_blocking(shared, is_blocking)
    rig.spawn("serve", stdin=stdin, stdout=stdout)
    sizes = [10, 5000, 300_000, 10, 60_000, 60_000]
    calls = [pay(n, str(n), size=size) for n, size in enumerate(sizes, 1)]
    os.write(requests, b"".join([line(0, "initialize", **HELLO), *calls]))  # It waits for nothing.
    until(lambda: len(rig.operations("succeeded")) == len(sizes))  # Though nobody reads.
    with os.fdopen(answers, "rb") as file:
        results = {m["id"]: m["result"] for m in (json.loads(next(file)) for _ in range(7))}
        assert all(len(words(results[n])) >= size for n, size in enumerate(sizes, 1))
        assert os.get_blocking(stdin) == os.get_blocking(stdout) == is_blocking
    for descriptor in (stdin, requests, stdout):
        os.close(descriptor)


def test_files_serve_as_input_and_output(rig):
    requests, answers = rig.home / "requests", rig.home / "answers"
    requests.write_bytes(line(1, "ping") + line(2, "ping").rstrip())
    with requests.open("rb") as stdin, answers.open("wb") as stdout:
        assert rig.spawn("serve", stdin=stdin, stdout=stdout).wait() == 0
    assert [json.loads(each)["id"] for each in answers.read_bytes().splitlines()] == [1, 2]


@pytest.mark.parametrize("size", [10, 300_000])
def test_an_answer_that_could_not_be_written_stays_owed(rig, size):
    gateway = rig.spawn("serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    gateway.stdin.write(line(0, "initialize", **HELLO))
    gateway.stdout.readline()
    gateway.stdout.close()
    gateway.stdin.write(pay(1, "a", size=size))
    gateway.wait()
    assert operation(rig.stdio().call("pay", {"ref": "a", "size": size}))["replayed"]
    assert rig.effects() == ["a"]


def test_a_client_that_sends_without_reading_is_held_back_until_it_reads(rig):
    rig.configure(top='max_message = "64KB"')
    gateway = rig.spawn("serve", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    gateway.stdin.write(line(0, "ping"))
    gateway.stdin.flush()
    gateway.stdout.readline()
    os.set_blocking(requests := gateway.stdin.fileno(), False)
    sent = 0
    while select.select([], [requests], [], 1)[1]:
        sent += bool(os.write(requests, line("x" * 1000, "ping")))
        assert sent < 5000
    assert all(b"result" in gateway.stdout.readline() for _ in range(sent))


def test_a_server_gets_an_accent_in_an_ascii_locale(rig):
    script = 'printf %s "$WHO $0" > got; exec "$@"'
    args = json.dumps(["-c", script, "à", *rig.witness()])
    rig.config.write_text(
        f'[servers.bank]\ncommand = "sh"\nargs = {args}\nenv.WHO = "Zo\\u00eb"\ncwd = "d\\u00e9"'
    )
    (rig.home / "dé").mkdir()
    rig.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert rig.cli("call", "bank__pay", '{"ref": "a"}').returncode == 0
    assert (rig.home / "dé" / "got").read_bytes() == "Zoë à".encode()
