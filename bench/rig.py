"""One measurement's world: a scratch folder, the server's record, and the gateways started."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench import peers, processes
from bench.checks import Failed, check, eventually

ONCEWARD = Path(sys.executable).with_name("onceward")


@contextlib.contextmanager
def scratch():
    """Beside the checkout, because the system's temporary folder may be in memory."""
    peers.HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=peers.HOME) as folder:
        yield Path(folder)


@contextlib.contextmanager
def new_rig(settings=""):
    """`settings` is Onceward's configuration, in which the server is called `bench`."""
    with scratch() as folder:
        rig = Rig(folder, settings)
        try:
            yield rig
        except (Failed, OSError) as fault:
            last_words = rig.log.read_text(errors="replace").strip()[-300:]
            raise Failed(
                f"{fault}; its output ended: {last_words}" if last_words else fault
            ) from None
        finally:
            rig.kill_all()


class Rig:
    def __init__(self, folder, settings):
        self.folder, self.ledger, self.log = folder, folder / "ledger.db", folder / "log"
        self.server = [sys.executable, "-IS", str(peers.BENCH / "server.py"), str(folder)]
        self._config, self._record = folder / "onceward.toml", folder / "record"
        self._config.write_text(f"{settings}\n[servers.bench.tools]\n")
        self._record.touch()
        self.log.touch()
        self._started = []

    def http(self, name="onceward", prefix=()):
        """Starts a gateway, behind the command `prefix`, and waits until it listens."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if name in ("onceward", peers.RELEASE):
            command = self._wrap(name, "--http", port)
        else:
            command = peers.command(name, port, self.server)
        gateway = self._start([*prefix, *command], port, stdin=subprocess.PIPE)
        check(eventually(gateway.is_listening, 60), f"{name} did not start")
        return gateway

    def stdio(self, name="onceward", prefix=()):
        if name == "agentraas":
            command = peers.agentraas(self.folder, self.server)
        else:
            command = self.server if name == "direct" else self._wrap(name)
        return self._start([*prefix, *command], None, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def _wrap(self, name, *options):
        program = peers.release() if name == peers.RELEASE else [ONCEWARD]
        files = "--config", self._config, "--ledger", self.ledger
        return [*program, "wrap", "--name", "bench", *files, *options, "--", *self.server]

    def _start(self, command, port, **pipes):
        began = time.monotonic()
        with self.log.open("a") as log:
            streams = {"stdout": log, "stderr": log, **pipes}
            process = subprocess.Popen([str(word) for word in command], cwd=self.folder, **streams)
        self._started.append(process)
        return Gateway(self, process, port, began)

    def mark(self):
        """A place in the server's record, to read on from."""
        return self._record.stat().st_size

    def noted(self, event, since=0):
        """The subject and time of each such event in the server's record."""
        with self._record.open() as record:
            record.seek(since)
            lines = (line.split() for line in record if line.endswith("\n"))
            return [(line[1], float(line[2])) for line in lines if line[:1] == [event]]

    def effects(self, since=0):
        return [int(ref) for ref, _ in self.noted("effect", since)]

    def await_effect(self, ref):
        check(eventually(lambda: ref in self.effects(), 30), f"call {ref} never reached the server")

    def release(self, ref):
        (self.folder / f"release-{ref}").touch()

    def servers(self):
        """The server's processes that still run."""
        pids = (int(pid) for pid, _ in self.noted("started"))
        return [pid for pid in pids if processes.arguments(pid) == self.server]

    def kill_all(self):
        running = [process.pid for process in self._started if process.poll() is None]
        for pid in [pid for root in running for pid in processes.tree(root)] + self.servers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for process in self._started:
            process.wait()


class Gateway:
    def __init__(self, rig, process, port, began):
        self.rig, self.process, self.port, self.began = rig, process, port, began

    def is_listening(self):
        check(self.process.poll() is None, f"the gateway exited with {self.process.returncode}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _pids(self):
        return set(processes.tree(self.process.pid)) - set(self.rig.servers())

    def memory(self):
        """Resident megabytes of all its processes but the server."""
        return processes.megabytes(self._pids(), "VmRSS")

    def peak_memory(self):
        return processes.megabytes(self._pids(), "VmHWM")

    def cpu_seconds(self):
        return processes.cpu_seconds(self._pids())
