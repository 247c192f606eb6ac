"""For other people's programs: loopback only, no variables of ours, and few of our files."""

import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from peers.installed import PEERS, ROOT, node
from waiting import PATIENCE, until

# A client needs seconds of CPU to start, and shares the machine with other tests.
LONG = 6 * PATIENCE
SYSTEM = ["/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/hosts", "/etc/passwd"]


def bubblewrap():
    """The start of its command line. Whatever runs under it ends when it does."""
    command = ["bwrap", "--unshare-all", "--unshare-net", "--die-with-parent", "--clearenv"]
    command += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    programs = [ROOT, PEERS.resolve(), Path(node()).resolve().parents[1]]
    for folder in [*SYSTEM, sys.base_prefix, sys.prefix, *map(str, programs)]:
        command += ["--ro-bind-try", folder, folder]
    if not shutil.which("bwrap") or subprocess.run([*command, "/bin/true"]).returncode:
        pytest.skip("bwrap is missing, or cannot make a network namespace here")
    return command


class Sandbox:
    """It runs one command at a time, and what a command leaves behind lives on in it."""

    def __init__(self, rig):
        self.folder, self._log = rig.home / "project", rig.home / "output.log"
        self.folder.mkdir()
        self._variables = {
            "HOME": str(rig.home),
            "PWD": str(self.folder),
            "PATH": f"{Path(node()).resolve().parent}:/usr/bin:/bin",
        }
        command = [*bubblewrap(), "--bind", rig.home, rig.home, "--chdir", self.folder]
        command += [sys.executable, "-I", "-S", Path(__file__).with_name("inside.py")]
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, self._log.open("ab") as log:
            self._bwrap = psutil.Process(rig.launch(command, stdin=theirs, stdout=log).pid)
        self._line.settimeout(LONG)
        _, (descriptor,), _, _ = socket.recv_fds(self._line, 64, 1)
        self.listener = socket.socket(fileno=descriptor)
        (self._init,) = self._bwrap.children()
        (self._runner,) = self._init.children()
        self._output_start = 0

    def start(self, command, variables=None):
        self._output_start = self._log.stat().st_size
        self._line.send(json.dumps([command, self._variables | (variables or {})]).encode())

    def has_ended(self):
        return bool(select.select([self._line], [], [], 0)[0])

    def wait(self):
        """The command's exit status."""
        return int(self._line.recv(64))

    def output(self):
        """What the latest command has printed on stdout."""
        return self._log.read_bytes()[self._output_start :].decode()

    def run(self, command):
        self.start(command)
        assert self.wait() == 0, self.output()
        return self.output()

    def signal(self, number):
        """Signals the command's whole process group, as a terminal does."""
        (command,) = self._runner.children()
        os.killpg(command.pid, number)

    def processes(self):
        """The command lines of all that the commands have started, and that still runs."""
        found = []
        for process in self._init.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process.cmdline()] * (process != self._runner)
        return found

    def close(self):
        self._line.close()  # An idle runner ends at this, and the first process with it.
        with contextlib.suppress(psutil.NoSuchProcess):
            self._init.kill()  # The kernel then kills every process in the namespace.
        until(lambda: not self._init.is_running(), LONG)
