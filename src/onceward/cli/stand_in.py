"""Lets a gateway outlive the client that started it, for as long as its sent writes need.

Clients kill their servers at exit: the process, its group or its whole tree. So the process that
the client started becomes a stand-in that only waits. The gateway goes on as an orphan in a session
of its own, where none of those kills reach it, and stops when the stand-in is gone.
"""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

_RELOAD = b"r"


class StandIn:
    """The gateway's end of a socket to its stand-in."""

    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self.is_gone = False

    def watch(self, stop: asyncio.Event) -> None:
        """For as long as the running loop lasts."""
        loop = asyncio.get_running_loop()

        def read() -> None:
            with contextlib.suppress(OSError):
                if self._line.recv(1) == _RELOAD:
                    return signal.raise_signal(signal.SIGHUP)
            loop.remove_reader(self._line.fileno())
            self.is_gone = True
            # A client may wait for its server's pipes to close. Writing an answer now fails.
            _replace(1, os.O_RDONLY)
            _replace(2, os.O_WRONLY)
            return stop.set()

        loop.add_reader(self._line.fileno(), read)


def run_behind_stand_in(serve: Callable[[StandIn | None], int]) -> int:
    """Call this before any thread, lock or database exists, since a fork would copy it."""
    if sys.platform == "win32":
        return serve(None)
    theirs, ours = socket.socketpair()
    if between := os.fork():
        ours.close()
        _stand_in(between, theirs)
    theirs.close()
    os.setsid()
    if os.fork():
        os._exit(0)
    status = serve(StandIn(ours))
    with contextlib.suppress(OSError):
        ours.sendall(bytes([status]))
    ours.detach()  # It closes with this process, so the stand-in does not exit first.
    return status


def _stand_in(between: int, line: socket.socket) -> NoReturn:
    """Passes SIGHUP on, dies of any other signal, and exits with the gateway's status."""

    def pass_on(*_: object) -> None:
        with contextlib.suppress(OSError):
            line.send(_RELOAD)

    signal.signal(signal.SIGHUP, pass_on)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(ChildProcessError):  # Our parent has left SIGCHLD ignored.
        os.waitpid(between, 0)
    said = b""
    with contextlib.suppress(OSError), line.makefile("rb") as stream:
        said = stream.read()
    os._exit(said[0] if said else 1)


def _replace(descriptor: int, mode: int) -> None:
    with contextlib.suppress(OSError):
        os.dup2(nowhere := os.open(os.devnull, mode), descriptor)
        os.close(nowhere)
