"""Keeps several `onceward serve` processes running on one ledger, and collects their logs."""

import asyncio
import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from receiving import Receiver
from rig import NEW, OLD, ONCEWARD, RECONCILE

from chaos import processes, wires
from chaos.evidence import BUDGET
from chaos.remote import Remote

SERVER = Path(__file__).with_name("server.py")
SETTLE = 5  # By then a node that was taken over has thawed, and a server has done its work.
SETTLING = f'{RECONCILE}settle = "{SETTLE}s"\n'
BUDGETED = f"""[servers.bank.tools.send]
budget = {{ amount = "args.cost", by = "args.account", limit = {BUDGET}, per = "1d" }}
"""


class Node:
    """One gateway process, from its start to its end."""

    def __init__(self, process, port):
        self.process, self.pid, self.port = process, process.pid, port
        self.wires = []
        self.is_up = self.is_frozen = self.has_served = False
        self.expected_status = None
        self.last_words = ""
        self.ended = asyncio.get_running_loop().create_future()

    def signal(self, number):
        if not self.ended.done():  # Until it is reaped, its id cannot have passed to another.
            os.kill(self.pid, number)

    def retire(self):
        self.is_up = False
        for wire in self.wires:
            wire.close()

    def kill(self):
        self.expected_status = -signal.SIGKILL
        self.signal(signal.SIGKILL)
        self.retire()

    def stop(self):
        self.expected_status = 0
        if not self.process.stdin:
            self.signal(signal.SIGTERM)
        self.retire()

    def declined_to_start(self, reasons):
        is_excused = re.search(f"Cannot use the ledger .*({reasons})", self.last_words)
        return self.process.returncode == 1 and is_excused and not self.has_served

    def servers(self):
        """A server's group is led by its watchdog."""
        return [child.pid for child in processes.children(self.pid) if child.pid != child.group]


class Fleet:
    """Nodes on one machine, which callers reach directly."""

    ports = (0, None, 0, None, 0)  # One for each node. 0 is any port, and None is stdio.
    quorum = 3  # Faults wait for this many nodes, so that they strike a system at work.
    ledger_faults = "full|No space"  # The reasons that a node may give for not starting.

    def __init__(self, home, ledger, top="", rule=RECONCILE):
        self.home, self.ledger, self.record = home, ledger, home / "record"
        self.nodes = {}  # By process id.
        self.log, self.crashes = [], []
        self._is_stopping = False
        self.record.write_text("ref operation time state serial")
        arguments = ["-I", "-S", str(SERVER), str(self.record)]
        self.remote = Remote([sys.executable, *arguments])
        remotes = "".join(
            f'[servers.{era}]\nurl = "http://127.0.0.1:{self.remote.port}/{era}"\n'
            + SETTLING.replace("bank", era)
            for era in ("old", "new")
        )
        statuses = itertools.cycle([204] * 9 + [503])
        self.receiver = Receiver(lambda: next(statuses))
        (home / "onceward.toml").write_text(
            f"{top}\n[servers.bank]\ncommand = {json.dumps(sys.executable)}\n"
            f'args = {json.dumps(arguments)}\nprefix = ""\n{rule}{remotes}'
            + BUDGETED
            + self.receiver.settings()
        )

    async def start(self, tasks):
        await self.remote.start()
        self._keepers = [tasks.create_task(self._keep(port)) for port in self.ports]
        self._reaper = tasks.create_task(self._reap())

    def up(self):
        return [node for node in self.nodes.values() if node.is_up]

    def ways_in(self):
        """The wires of each place that a caller can reach."""
        return [node.wires for node in self.up()]

    def processes(self):
        """Gateways, and whatever they have left behind."""
        return processes.children(os.getpid())

    def figures(self):
        return {"megabytes in the ledger": self.ledger.stat().st_size >> 20}

    def keep_ledger(self):
        """A tmpfs ends with this process."""
        processes.kill_all()
        for file in self.ledger.parent.glob("ledger.db*"):
            if file.is_file():
                shutil.copy(file, self.home)

    async def stop(self):
        self._is_stopping = True
        for node in self.nodes.values():
            node.stop()
        await asyncio.wait(self._keepers, timeout=20)
        for task in [*self._keepers, self._reaper]:
            task.cancel()
        self.remote.close()
        self.receiver.close()

    def reported(self):
        return frozenset(data["id"] for data in self.receiver.events("operation.unknown"))

    async def _reap(self):
        while True:
            for pid, status in processes.reap():
                if node := self.nodes.pop(pid, None):
                    node.process.returncode = status
                    node.ended.set_result(status)
                    node.retire()
            await asyncio.sleep(0.01)

    async def _keep(self, port):
        eras = itertools.cycle([OLD, NEW])
        while not self._is_stopping:
            node = self._spawn(port)
            listening = asyncio.get_running_loop().create_future()
            logging = asyncio.create_task(self._collect_log(node, listening))
            await self._connect(node, listening, next(eras))
            status, _ = await asyncio.gather(node.ended, logging)
            if status != node.expected_status and not node.declined_to_start(self.ledger_faults):
                self.crashes.append(f"gateway {node.pid} ended with {status}: {node.last_words}")

    def _spawn(self, port):
        command = [*ONCEWARD, "serve", "--config", "onceward.toml", "--ledger", str(self.ledger)]
        is_http = port is not None
        stream = subprocess.DEVNULL if is_http else subprocess.PIPE
        process = subprocess.Popen(
            command + ["--http", f"127.0.0.1:{port}"] * is_http,
            stdin=stream,
            stdout=stream,
            stderr=subprocess.PIPE,
            cwd=self.home,
            preexec_fn=processes.die_with_parent,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": ""},  # Or each start may compile anew.
        )
        node = self.nodes[process.pid] = Node(process, port)
        return node

    async def _connect(self, node, port, era):
        if stdin := node.process.stdin:
            loop = asyncio.get_running_loop()
            writer, _ = await loop.connect_write_pipe(asyncio.Protocol, stdin)
            node.wires = [wires.Stdio(era, await _reader(node.process.stdout), writer)]
        else:
            await asyncio.wait([port, node.ended], return_when=asyncio.FIRST_COMPLETED)
            node.wires = [wires.Http(era, port.result()) for era in (OLD, NEW) if port.done()]
        while node.wires and not (node.is_up or node.ended.done()):
            with contextlib.suppress(ConnectionError):  # A session needs room in the ledger.
                for wire in node.wires:
                    await wire.greet()
                await node.wires[0].request("tools/list", {})
                node.is_up = node.has_served = True
                return
            await asyncio.sleep(0.05)

    async def _collect_log(self, node, port):
        async for line in await _reader(node.process.stderr):
            node.last_words = line.decode(errors="replace").rstrip()
            self.log.append(f"{node.pid} {node.last_words}")
            if listening := re.search(r"Listening on http://127.0.0.1:(\d+)", node.last_words):
                port.set_result(int(listening[1]))


class _Pipe(asyncio.StreamReaderProtocol):
    def eof_received(self):
        """Closes the pipe. Left to the collector, uvloop would close its descriptor twice."""
        super().eof_received()
        return False


async def _reader(pipe):
    reader = asyncio.StreamReader()
    protocol = _Pipe(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, pipe)
    return reader
