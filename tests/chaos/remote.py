"""Keeps the HTTP server running at one address, however often it is killed."""

import asyncio
import socket
import subprocess

from chaos import processes


class Remote:
    def __init__(self, command):
        # Bound but not listening: connections are refused while the server is down, and nobody
        # else can be given its port.
        self._reservation = socket.socket()
        self._reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reservation.bind(("127.0.0.1", 0))
        self.port = self._reservation.getsockname()[1]
        self._command = [*command, str(self.port)]
        self._process = None

    @property
    def is_running(self):
        return self._process is not None

    @property
    def has_crashed(self):
        return self.is_running and self._process.poll() is not None

    async def start(self):
        process = subprocess.Popen(
            self._command, stdout=subprocess.PIPE, preexec_fn=processes.die_with_parent
        )
        with process.stdout:
            assert await asyncio.to_thread(process.stdout.readline), "the HTTP server did not start"
        self._process = process

    def kill(self):
        assert not self.has_crashed, "the HTTP server ended by itself"
        process, self._process = self._process, None
        process.kill()
        process.wait()

    def close(self):
        self.kill()
        self._reservation.close()
