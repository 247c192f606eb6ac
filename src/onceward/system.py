"""Everything that differs between operating systems: file locks and process trees."""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

REMOTE = "remote"  # Stands for a process that nobody here can see.

if sys.platform == "win32":
    import msvcrt

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _try_lock(descriptor: int, *, shared: bool) -> None:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def has_terminal() -> bool:
    """Whether this process has a controlling terminal that has not hung up."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | getattr(os, "O_NONBLOCK", 0)))
    except OSError:
        return False
    return True


@functools.cache
def boot_name() -> str:
    """Processes that get the same name read the same `time.monotonic()`."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        import psutil

        return f"{psutil.boot_time():.0f}"
    with contextlib.suppress(OSError):  # A container may have its clocks shifted.
        boot += Path("/proc/self/timens_offsets").read_bytes()
    return f"{zlib.crc32(boot):08x}"


def hold_file(path: Path) -> int:
    """Locks a new file until the descriptor closes, which the system does for a dead process."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    _try_lock(descriptor, shared=False)
    return descriptor


def is_held(path: Path) -> bool:
    """Whether the holder of `path` still lives. A dead holder's file is removed."""
    try:
        with path.open("rb") as file:
            _try_lock(file.fileno(), shared=True)
    except FileNotFoundError:
        return False
    except OSError:
        return True
    with contextlib.suppress(OSError):
        path.unlink()
    return False


# Leads the server's process group and waits for its input to close, which happens however the
# gateway ends. It then ends the group, itself included.
_WATCHDOG = 'trap "" HUP INT TERM; read line; kill -TERM 0; /bin/sleep 1; kill -KILL 0'


class ProcessTree:
    """A command and its descendants, none of which outlives this process."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: str | None) -> None:
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        self._watchdog = None
        if sys.platform != "win32":
            self._watchdog = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG],
                stdin=pipe,
                stdout=nowhere,
                stderr=nowhere,
                env={},
                process_group=0,
            )
        group = self._watchdog.pid if self._watchdog else None
        try:
            self.process = subprocess.Popen(
                argv, 0, stdin=pipe, stdout=pipe, stderr=pipe, env=env, cwd=cwd, process_group=group
            )
        except BaseException:
            self._end_group()
            raise
        self.mark = f"{_process_space()}/{group}" if group else REMOTE

    def terminate(self) -> None:
        if self._watchdog:
            self._signal(signal.SIGTERM)

    def kill(self) -> None:
        """Returns once the command itself has ended, so call it off the event loop."""
        if self._watchdog:
            self._end_group()
        else:
            command = ["taskkill", "/F", "/T", "/PID", str(self.process.pid)]
            subprocess.run(command, capture_output=True, check=False)
        self.process.kill()  # In case it left its group.
        self.process.wait()

    def _end_group(self) -> None:
        if self._watchdog:
            self._signal(signal.SIGKILL)
            self._watchdog.communicate()

    def _signal(self, number: int) -> None:
        # Until the watchdog is reaped, its id cannot have passed to a stranger.
        if self._watchdog and self._watchdog.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._watchdog.pid, number)


def has_ended(mark: str) -> bool:
    """True only if every process of the tree with this mark is seen to be gone."""
    space, _, group = mark.rpartition("/")
    if space != _process_space():
        return False
    try:
        os.killpg(int(group), 0)
    except OSError as fault:
        return isinstance(fault, ProcessLookupError)
    if sys.platform != "linux":
        return False
    return not any(_is_running_member(group, process) for process in Path("/proc").glob("[0-9]*"))


def _is_running_member(group: str, process: Path) -> bool:
    """A zombie still counts as a member of its group, but can do nothing."""
    try:
        fields = (process / "stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return fields[2] == group.encode() and (fields[0] != b"Z" or fields[17] != b"1")


@functools.cache
def _process_space() -> str:
    """Names the set of processes that this one can see: its machine and its container."""
    with contextlib.suppress(OSError):
        return f"{os.uname().nodename}:{Path('/proc/self/ns/pid').stat().st_ino}".replace(" ", "_")
    return os.uname().nodename.replace(" ", "_") if hasattr(os, "uname") else "windows"
