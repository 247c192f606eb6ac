"""Once an attempt has ended, its request does not leave, wherever it was waiting."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import threading
from urllib.parse import urlsplit

import pytest
from clients import NEW, OLD
from machine import mebibytes
from packeting import start_service
from rig import code, operation, words
from waiting import PATIENCE, until

from onceward.config import ServerSettings
from onceward.protocol.mcp import Client
from onceward.upstream.exchange import Exchange, NotSent
from onceward.upstream.link import Link
from onceward.upstream.pipe import InputPipe
from onceward.upstream.stdio import Stdio

SOON = {"onceward/deadlineMs": 1000}
LARGE = 30_000_000  # More than the buffers of a pair of sockets hold.


def ending(result):
    return operation(result)["state"], code(result)


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class Door:
    """A TCP proxy. While it is shut, its accept queue is full, so connecting to it hangs."""

    def __init__(self, target):
        self._target, self._is_open, self._fillers = target, threading.Event(), []
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=8)
        self._listener.setblocking(False)
        self.port, self._accepting, self._ends = (
            self._listener.getsockname()[1],
            threading.Lock(),
            [],
        )
        self._is_open.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while self._is_open.wait():
            with self._accepting, contextlib.suppress(TimeoutError):
                self._listener.settimeout(0.02)
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._ends += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def connecting(self):
        """How many sockets, other than the door's own, have sent it a SYN and wait."""
        with open("/proc/net/tcp") as table:  # noqa: PTH123
            rows = [line.split() for line in table][1:]
        own = {filler.getsockname()[1] for filler in self._fillers}
        waiting = [row for row in rows if row[3] == "02" and int(row[2][-4:], 16) == self.port]
        return sum(int(row[1][-4:], 16) not in own for row in waiting)

    @contextlib.contextmanager
    def shut(self):
        self._is_open.clear()
        with self._accepting:
            self._fillers = [socket.socket() for _ in range(16)]
            for filler in self._fillers:
                filler.setblocking(False)
                filler.connect_ex(("127.0.0.1", self.port))
        threading.Event().wait(2)  # The gateway drops its idle connections after 1.5 s.
        yield
        for filler in self._fillers:
            filler.close()
        self._fillers = []
        self._is_open.set()

    def close(self):
        self._is_open.clear()
        with self._accepting:
            for each in [self._listener, *self._ends]:
                each.close()


@pytest.fixture
def behind_door(rig):
    if not os.path.exists("/proc/net/tcp"):  # noqa: PTH110
        pytest.skip("needs Linux")
    with contextlib.ExitStack() as stack:

        def configure(url, settings=""):
            parts = urlsplit(url)
            door = stack.enter_context(contextlib.closing(Door(("127.0.0.1", parts.port))))
            url = f"http://127.0.0.1:{door.port}{parts.path}"
            rig.config.write_text(f'[servers.bank]\nurl = "{url}"\nprefix = ""\n{settings}')
            return door

        yield configure


@pytest.mark.parametrize(
    ("over", "revision", "settings"),
    [
        ("http", OLD, ""),
        ("http", OLD, "send_cancels = false"),
        ("http", NEW, ""),
        ("http", NEW, "send_cancels = false"),
        ("sse", "2024-11-05", ""),
    ],
)
def test_a_write_that_was_given_up_before_it_connected_is_never_sent(
    rig, behind_door, over, revision, settings
):
    door = behind_door(rig.remote("--revisions", revision, over=over), settings)
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    with door.shut():
        given_up = client.call("pay", {"ref": "a"}, key="k", meta=SOON)
        assert ending(given_up) == ("aborted", "DEADLINE_EXCEEDED")
        until(lambda: not door.connecting(), 3)
    assert words(client.call("pay", {"ref": "a"}, key="k")) == "paid a"
    assert rig.effects() == ["warm", "a"]


def test_a_write_that_is_cancelled_while_it_connects_is_aborted(rig, behind_door):
    door = behind_door(rig.remote())
    client = rig.stdio()
    client.call("echo")
    with door.shut():
        call = client.start("pay", {"ref": "a"})
        until(door.connecting)
        client.cancel(call)
        assert rig.reaches("aborted")["code"] == "CANCELLED"
    client.call("pay", {"ref": "b"})
    assert rig.effects() == ["b"]


def test_a_packet_that_was_given_up_before_it_connected_is_never_sent(rig, behind_door):
    _, port = start_service(rig, "flask")  # Its server closes each connection after one request.
    door = behind_door(f"http://127.0.0.1:{port}", 'protocol = "packet"')
    client = rig.stdio()
    client.call("order", {"ref": "warm"})
    with door.shut():
        given_up = client.call("order", {"ref": "a"}, key="k", meta=SOON)
        assert operation(given_up)["state"] == "aborted"
    until(lambda: not client.call("order", {"ref": "a"}, key="k").get("isError"))
    assert rig.effects() == ["warm", "a"]


@pytest.mark.parametrize("over", ["stdio", "http", "sse"])
def test_a_write_that_was_only_partly_written_is_never_completed(rig, over):
    rig.configure(over=over, revision="2024-11-05" if over == "sse" else OLD)
    client, payment = rig.stdio(), {"ref": "a", "note": "é" * (LARGE // 6)}
    client.call("pay", {"ref": "warm"})
    with frozen(rig.events("boot")[0]["pid"]):
        given_up = client.call("pay", payment, key="k", meta={"onceward/deadlineMs": 4000})
    assert ending(given_up) == ("aborted", "DEADLINE_EXCEEDED")
    assert words(client.call("pay", {"ref": "b"})) == "paid b"
    assert words(client.call("pay", {"ref": "c", "note": "x" * 1_000_000})) == "paid c"
    assert rig.effects() == ["warm", "b", "c"] and len(rig.events("boot")) == 1


def test_a_write_behind_a_full_pipe_is_withdrawn_and_one_inside_it_is_unknown(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    with frozen(rig.events("boot")[0]["pid"]):
        inside = client.call("pay", {"ref": "inside"}, meta=SOON)
        filling = client.start("echo", {"text": "x" * 2_000_000})
        behind = client.call("pay", {"ref": "behind"}, meta=SOON)
    assert ending(inside) == ("unknown", "OUTCOME_UNKNOWN")
    assert ending(behind) == ("aborted", "DEADLINE_EXCEEDED")
    assert len(words(client.finish(filling))) == 2_000_000
    client.call("pay", {"ref": "last"})
    assert sorted(rig.effects()) == ["inside", "last", "warm"]


def test_a_write_that_a_dead_server_never_got_goes_to_its_successor(rig):
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    server = rig.events("boot")[0]["pid"]
    os.kill(server, signal.SIGSTOP)
    call = client.start("pay", {"ref": "a", "note": "x" * 2_000_000})
    rig.reaches("running")
    os.kill(server, signal.SIGKILL)
    assert words(client.finish(call)) == "paid a"
    assert rig.effects() == ["warm", "a"]


def test_a_gateway_that_stops_aborts_the_write_that_it_still_holds(rig):
    rig.configure(top='stop_within = "200ms"')
    client = rig.stdio()
    client.call("pay", {"ref": "warm"})
    os.kill(rig.events("boot")[0]["pid"], signal.SIGSTOP)
    client.start("pay", {"ref": "a", "note": "x" * 2_000_000})
    rig.reaches("running")
    client.process.terminate()
    client.process.wait(PATIENCE)
    assert len(rig.operations("aborted")) == 1 and rig.effects() == ["warm"]


def test_ended_calls_are_not_kept_for_a_server_that_stopped_reading(rig):
    client = rig.stdio()
    client.call("echo")
    os.kill(rig.events("boot")[0]["pid"], signal.SIGSTOP)
    before = mebibytes(client.process.pid)
    for _ in range(8):  # 120 MB in all, 15 MB at a time.
        calls = [client.start("echo", {"text": "x" * 1_000_000}, meta=SOON) for _ in range(15)]
        assert all(operation(client.finish(call))["state"] == "aborted" for call in calls)
    assert mebibytes(client.process.pid) - before < 110


def test_notifications_are_not_kept_for_a_server_that_stopped_reading(rig):
    client = rig.stdio()
    client.call("echo")
    with frozen(rig.events("boot")[0]["pid"]):
        before = mebibytes(client.process.pid)
        for _ in range(100):
            client.notify("notifications/roots/list_changed", {"note": "x" * 1_000_000})
        client.request("ping")
        assert mebibytes(client.process.pid) - before < 50
    assert rig.stderr().count("does not read its input") == 1
    assert words(client.call("echo", {"text": "back"})) == "back"


def test_wherever_a_line_is_cut_the_server_reads_a_ping_or_the_call_counts_as_sent(monkeypatch):
    line = '{"id":1,"params":{"a":"é\\""},"method":"tools/call"}\n'.encode()

    async def withdraw_after(room):
        read, exchange = bytearray(), Exchange(1, "tools/call", None, {}, asyncio.Future())

        def write(_descriptor, data):
            read.extend(taken := data[: room - len(read)])
            return len(taken)

        def release(exchange):
            exchange.is_held = False
            return True

        ends = os.pipe()
        pipe = InputPipe(os.fdopen(ends[1], "wb"), release, pytest.fail)
        with monkeypatch.context() as patched:
            patched.setattr(os, "write", write)
            pipe.put(exchange, line)
            pipe.flush()
            if exchange.is_held:
                pipe.withdraw(exchange)
            room = 1000
            pipe.put("next", b'{"method":"next"}\n')
            pipe.flush()
        pipe.close()
        os.close(ends[0])
        return exchange.is_held, [json.loads(each)["method"] for each in read.splitlines()]

    seen = [asyncio.run(withdraw_after(room)) for room in range(len(line) + 1)]
    last_chance = line.index(b'"tools/call"')
    assert seen[0] == (True, ["next"])
    assert seen[1 : last_chance + 1] == [(True, ["ping", "next"])] * last_chance
    assert all(each == (False, ["tools/call", "next"]) for each in seen[last_chance + 1 :])


def test_a_request_does_not_leave_once_its_node_may_have_been_taken_over(tmp_path):
    async def send_both():
        settings = ServerSettings(
            name="sink", prefix="", command="sh", args=("-c", "cat > read"), cwd=str(tmp_path)
        )
        link = Link(settings, Stdio(settings, 1000), Client(OLD, {}), None)
        await link.transport.open(link)
        late, timely = (link.send("tools/call", {"name": name}) for name in ("late", "timely"))
        late.may_leave, timely.may_leave = lambda: False, lambda: True
        outcome = await asyncio.wait_for(late.ended, PATIENCE)
        await link.close()
        return outcome

    assert isinstance(asyncio.run(send_both()), NotSent)
    assert json.loads((tmp_path / "read").read_text())["params"] == {"name": "timely"}
