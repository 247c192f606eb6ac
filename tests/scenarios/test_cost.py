"""What one more write in a batch costs, over HTTP. Times drift, and counts do not."""

import collections
import http.client
import itertools
import json
import signal
import sys

import counted_gateway
import pytest
from clients import OLD, Http
from rig import free_port
from waiting import until

MAX_CALLS, MAX_STATEMENTS = 110, 3
SMALL, LARGE = 16, 64  # The larger is the default `max_running`.


class Meter:
    def __init__(self, rig):
        script, port = [sys.executable, counted_gateway.__file__], free_port()
        flags = ["--http", f"127.0.0.1:{port}"]
        self._rig, self._ids = rig, itertools.count(100)
        self._gateway = rig.launch([*script, "wrap", *flags, "--", *script, "server"])
        rig.await_port(self._gateway, port)
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": OLD,
            "Mcp-Session-Id": Http(self._gateway, port, OLD).session,
        }
        self._connections = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(LARGE)]

    def marginal_cost(self):
        """For `calls` and for `statements`, how many of each kind one more write takes."""
        self._batch(LARGE)  # It opens the connections, and fills the caches.
        small, large = (self._least_of(size) for size in (SMALL, LARGE))
        return {
            what: {
                name: (count - small[what][name]) / (LARGE - SMALL)
                for name, count in large[what].most_common()
            }
            for what in large
        }

    def _least_of(self, size):
        """The gateway's timers fire now and then, which can only add to a count."""
        tries = [self._batch(size) for _ in range(4)]
        return {
            what: collections.Counter(min((t[what] for t in tries), key=lambda c: sum(c.values())))
            for what in ("calls", "statements")
        }

    def _batch(self, size):
        self._counts(signal.SIGUSR1)
        self._gateway.send_signal(signal.SIGSTOP)  # So that it finds them all waiting.
        for connection in self._connections[:size]:
            connection.request("POST", "/mcp", self.request(next(self._ids), size), self._headers)
        self._gateway.send_signal(signal.SIGCONT)
        for connection in self._connections[:size]:
            assert b'"succeeded"' in connection.getresponse().read()
        until(lambda: not self._rig.rows("SELECT 1 FROM operations WHERE delivery != 'done'"))
        return self._counts(signal.SIGUSR2)

    def request(self, number, size):
        params = {"name": "write", "arguments": {"ref": number, "batch": size, "pad": "x" * 160}}
        message = {"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}
        return json.dumps(message).encode()

    def _counts(self, number):
        (file := self._rig.home / "counts.jsonl").write_text("")
        self._gateway.send_signal(number)
        return json.loads(until(lambda: (text := file.read_text()).endswith("\n") and text))


@pytest.mark.sqlite
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_write_in_a_batch_stays_within_its_calls_and_statements(rig):
    cost = Meter(rig).marginal_cost()
    calls, statements = (round(sum(cost[what].values())) for what in ("calls", "statements"))
    found = "\n".join(f"{n:5.2f} {name}" for c in cost.values() for name, n in c.items() if n > 0.1)
    print(f"{calls} calls and {statements} statements\n{found}")
    assert 0 < calls <= MAX_CALLS and 0 < statements <= MAX_STATEMENTS
