"""Processes on Windows. posix.py says what each name is for."""

import asyncio
import contextlib
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

assert sys.platform == "win32"

from asyncio import windows_utils  # noqa: E402

from onceward.system import batch_files  # noqa: E402
from onceward.system.jobs import Job  # noqa: E402
from onceward.system.launchers import REMOTE, launches_elsewhere  # noqa: E402

T = TypeVar("T")

_RUNNABLE = (".com", ".exe", ".bat", ".cmd")  # In the order in which cmd.exe tries them.
_SUSPENDED = 0x4
_ENDS_WITHIN = 5.0


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run(work)


def on_stop_signal(stop: Callable[[], None]) -> None:
    """For Ctrl-C and Ctrl-Break. Any other way to end a process is a kill."""
    loop = asyncio.get_running_loop()

    def handle(*_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(stop)

    for number in (signal.SIGINT, signal.SIGBREAK):
        signal.signal(number, handle)


def has_terminal() -> bool:
    return False


def environment(inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    """`Path` and `PATH` are one variable."""
    return {name.upper(): value for name, value in (*inherited.items(), *own.items())}


def local_path(host: str, path: str) -> str:
    path = path.replace("/", "\\")
    if host.lower() not in ("", "localhost"):
        path = f"{host}{path}" if host.endswith(":") else f"\\\\{host}{path}"
    path = re.sub(r"(?i)^\\\\[?.]\\UNC\\", r"\\\\", path)
    return re.sub(r"^(\\\\[?.])?\\(?=[A-Za-z]:)", "", path)


def find_program(command: str, path: str, cwd: str | None) -> str | None:
    """Not `shutil.which`. That looks in our own working folder first, and in some releases takes
    the shell script `npx` for the program, rather than the `npx.cmd` beside it."""
    has_ending = command.lower().endswith(_RUNNABLE)
    names = [command] if has_ending else [command + ending for ending in _RUNNABLE]
    has_folder = Path(command).name != command
    folders = [""] if has_folder else [each.strip('"') for each in path.split(";") if each]
    candidates = (Path(cwd or "", folder, name).absolute() for folder in folders for name in names)
    found = next(filter(os.path.isfile, candidates), None)
    return str(found) if found else command if has_folder else None


class ProcessTree:
    """Only this process holds the job's handle, so Windows ends the tree however this one ends."""

    wanted_terminal = False  # It shares our console, and may use it.

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        command: str | Sequence[str] = argv
        if batch_files.is_batch_file(argv[0]):
            shell = Path(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "cmd.exe")
            command = batch_files.command_line(str(shell), argv)
        name, pipe = secrets.token_hex(8), subprocess.PIPE
        self._ending = threading.Lock()
        job = Job.create(name)
        with contextlib.ExitStack() as undo:
            undo.callback(job.close)
            # The event loop needs overlapped pipes. The process starts suspended, so that it has no
            # child before it is in the job, and in a group of its own, which Ctrl-C does not reach.
            flags = _SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP
            self.process: subprocess.Popen[bytes] = windows_utils.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, creationflags=flags
            )
            undo.callback(self.process.kill)
            job.adopt(self.process.pid)
            undo.pop_all()
        self._job: Job | None = job
        self.mark = REMOTE if launches_elsewhere(argv) else f"{_process_space()}/{name}"

    def terminate(self) -> None:
        """Windows cannot ask a process to stop. The end of its input was the request."""

    def kill(self) -> None:
        with self._ending, contextlib.suppress(OSError):
            if self._job:
                self._job.kill()
                give_up_at = time.monotonic() + _ENDS_WITHIN
                while not self._job.is_empty() and time.monotonic() < give_up_at:
                    time.sleep(0.005)
                if self._job.is_empty():  # A job that is closed counts as ended.
                    self._job.close()
                    self._job = None
        self.process.kill()
        self.process.wait()


def has_open(pid: int, name: str) -> bool:
    return False  # Asked only about a file that is unlocked or gone. An open one cannot be removed.


def is_dying(pid: int) -> bool:
    return False


def is_open_anywhere(name: str) -> bool:
    return False


def has_ended(mark: str) -> bool:
    space, _, name = mark.rpartition("/")
    if space != _process_space():
        return False
    try:
        with contextlib.closing(Job.find(name)) as job:
            return job.is_empty()
    except FileNotFoundError:  # Its last handle has closed, which killed all that was in it.
        return True
    except OSError:
        return False


def is_foreign(mark: str) -> bool:
    return mark != REMOTE and mark.rpartition("/")[0] != _process_space()


def _process_space() -> str:
    return f"{socket.gethostname()}:windows".replace(" ", "_")
