"""Processes on Linux and macOS. macOS has no /proc, so a look that needs it raises OSError."""

import asyncio
import contextlib
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from onceward.config.locations import for_the_system
from onceward.system.launchers import REMOTE, launches_elsewhere

assert sys.platform != "win32"

T = TypeVar("T")

MACHINE_ID = Path("/etc/machine-id")


def run_loop(work: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(work)


def on_stop_signal(stop: Callable[[], None]) -> None:
    """Calls `stop` on the running loop for Ctrl-C and SIGTERM."""
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)


def has_terminal() -> bool:
    """Whether this process has a controlling terminal that has not hung up."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def environment(inherited: Mapping[str, str], own: Mapping[str, str]) -> dict[str, str]:
    return {**inherited, **own}


def local_path(host: str, path: str) -> str:
    """As this system writes a path, which may be that of a file: URL with this host."""
    return path


def find_program(command: str, path: str, cwd: str | None) -> str | None:
    """None if it is not on `path`. A command that names its folder is not searched for."""
    return command if os.sep in command else shutil.which(command, path=path)


# Leads the server's process group and waits for its input to close, which happens however the
# gateway ends. It then ends the group, itself included.
#
# The terminal belongs to the client's group. If a member of this one asks there for a password, the
# system stops all of them with TTIN or TTOU, for ever. So the watchdog reports that and ends them.
_WATCHDOG = """
trap "" HUP INT TERM PIPE
trap "echo terminal; kill -KILL 0" TTIN TTOU
echo ready
read line; kill -TERM 0; /bin/sleep 1; kill -KILL 0
"""


class ProcessTree:
    """A command and its descendants, none of which outlives this process."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self.wanted_terminal = False  # Known once `kill` has returned.
        self._ending = threading.Lock()
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=nowhere,
            env={},
            process_group=0,
        )
        group = self._watchdog.pid
        try:
            assert self._watchdog.stdout is not None
            self._watchdog.stdout.readline()  # Its traps are set.
            self.process = subprocess.Popen(
                list(map(for_the_system, argv)),
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                env={for_the_system(name): for_the_system(value) for name, value in env.items()},
                cwd=cwd,
                process_group=group,
            )
        except BaseException:
            self._end_group()
            raise
        self.mark = REMOTE
        if not launches_elsewhere(argv):
            with contextlib.suppress(OSError):
                self.mark = f"{_process_space()}/{group}"

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        """Returns once the command itself has ended, so call it off the event loop."""
        self._end_group()
        self.process.kill()  # In case it left its group.
        self.process.wait()

    def _end_group(self) -> None:
        with self._ending:  # Two threads may come here, and only one can read the report.
            if self._watchdog.returncode is None:
                self._signal(signal.SIGKILL)
                self.wanted_terminal = bool(self._watchdog.communicate()[0])

    def _signal(self, number: int) -> None:
        # Until the watchdog is reaped, its id cannot have passed to a stranger.
        if self._watchdog.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._watchdog.pid, number)


def has_open(pid: int, name: str) -> bool:
    """Whether a process has a file of this name open, even a removed one. Raises OSError."""
    with contextlib.suppress(PermissionError):  # It exists, and is another user's.
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return False
    _require_own_proc()
    if _is_zombie(_status(str(pid))):
        return False
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            if descriptor.readlink().name.removesuffix(" (deleted)") == name:
                return True
    return False


def is_dying(pid: int) -> bool:
    """Whether a process was killed or is exiting, and may still hold its locks. False if unsure."""
    exiting_or_signalled, sigkill = 0x404, 0x100  # As Linux numbers its flags and signals.
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            _require_own_proc()
            status = _status(str(pid))
            return bool(int(status[6]) & exiting_or_signalled or int(status[28]) & sigkill)
    return False


def is_open_anywhere(name: str) -> bool:
    """`has_open`, among the processes that this user may look into. Raises OSError."""
    for pid in _process_ids() if sys.platform == "linux" else ():
        with contextlib.suppress(PermissionError, FileNotFoundError, ProcessLookupError):
            if has_open(int(pid), name):
                return True
    return False


def has_ended(mark: str) -> bool:
    """True only if every process of the tree with this mark is seen to be gone."""
    space, _, group = mark.rpartition("/")
    try:
        return _is_here(space) and _group_has_ended(int(group))
    except OSError:
        return False


def is_foreign(mark: str) -> bool:
    """Whether the mark was made where process ids mean something else. Raises OSError."""
    return mark != REMOTE and not _is_here(mark.rpartition("/")[0])


def _is_here(space: str) -> bool:
    """The first release left the machine's id out of its marks."""
    return space in (_process_space(), _process_space().partition("@")[0])


def _group_has_ended(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except ProcessLookupError:
        return True
    # The group exists, but it may hold only zombies, which can do nothing.
    _require_own_proc()
    if re.search(rb" /proc .*hidepid=", Path("/proc/self/mounts").read_bytes()):
        return False
    seen: set[str] = set()
    has_zombie = False
    for _ in range(10):  # A member may start a child and end while the others are looked at.
        if not (unseen := _process_ids() - seen):
            return has_zombie
        seen |= unseen
        for pid in unseen:
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just gone.
                status = _status(pid)
                if int(status[2]) == group:
                    if not _is_zombie(status):
                        return False
                    has_zombie = True
    return False


def _require_own_proc() -> None:
    if Path("/proc/self").readlink().name != str(os.getpid()):
        raise OSError("/proc shows the processes of another container")


def _process_ids() -> set[str]:
    # Not Path.glob, which gives nothing when it cannot read the folder.
    return {entry.name for entry in Path("/proc").iterdir() if entry.name.isdigit()}


def _status(pid: str) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the name."""
    fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    if not fields:
        raise OSError(f"The status of process {pid} is empty")
    return fields


def _is_zombie(status: list[bytes]) -> bool:
    """A process whose first thread has ended shows as one too, while its other threads go on."""
    return status[0] == b"Z" and status[17] == b"1"


@functools.cache
def _process_space() -> str:
    """Names the processes that this one can see: its machine and its container. Raises OSError."""
    container = f":{Path('/proc/self/ns/pid').stat().st_ino}" if sys.platform == "linux" else ""
    try:  # Two machines can have one name, and outside containers they have the same inode too.
        machine = f"@{zlib.crc32(MACHINE_ID.read_bytes()):08x}"
    except FileNotFoundError:
        machine = ""
    return f"{os.uname().nodename}{container}{machine}".replace(" ", "_")
