"""File locks and process trees, as each operating system has them.

A failure to look proves nothing. So whatever looks here either raises OSError when it cannot, or
gives the answer that is safe to be wrong about.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import signal
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

REMOTE = "remote"  # Stands for a process that nobody here can see.
MACHINE_ID = Path("/etc/machine-id")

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


def give_to_owner(file: int | Path, model: Path) -> None:
    """What root makes beside another user's file must stay usable by that user."""
    if sys.platform != "win32" and os.geteuid() == 0:
        with contextlib.suppress(OSError):  # Some file systems have no owners.
            owner = model.stat()
            os.chown(file, owner.st_uid, owner.st_gid, follow_symlinks=isinstance(file, int))


def hold_file(path: Path) -> int:
    """Locks a new file until the descriptor closes, which the system does for a dead process."""
    # It gets its name once it is locked, or its holder would look dead for a moment. Windows
    # cannot rename an open file, but there nobody can remove one that is in use either.
    draft = path if sys.platform == "win32" else path.with_name(f"{path.name}.new")
    descriptor = os.open(draft, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
    try:
        _try_lock(descriptor, shared=False)
        if draft != path:
            draft.replace(path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def is_locked(path: Path) -> bool:
    """Whether a process holds this file. Raises OSError if it cannot be opened."""
    with path.open("rb") as file:
        try:
            _try_lock(file.fileno(), shared=True)
        except OSError:
            return True
    return False


class Claims:
    """Names that this process claims in a folder, until it closes them or dies.

    Each is a lock on one byte of the folder itself, so there is no file that could be removed, and
    every user and container that sees the folder sees it. Only Linux has such locks.
    """

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self._descriptor: int | None = None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # They only add to other evidence.
                self._descriptor = os.open(folder, os.O_RDONLY)
                for name in names:
                    fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _byte(fcntl.F_RDLCK, name))

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def is_claimed(folder: Path, name: str) -> bool:
    """Raises OSError if a claim may have been missed."""
    if sys.platform != "linux":
        return False
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:  # Its owner may use it but not list it, so has made no claims.
        return False
    try:
        found = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _byte(fcntl.F_WRLCK, name))
    except OSError as fault:
        if fault.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False  # The file system has no such locks.
    finally:
        os.close(descriptor)
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


_FLOCK = struct.Struct("hhqqi4x")  # Linux's `struct flock`: type, whence, start, length and pid.


def _byte(kind: int, name: str) -> bytes:
    offset = int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=7).digest())
    return _FLOCK.pack(kind, os.SEEK_SET, offset, 1, 0)


def has_open(pid: int, name: str) -> bool:
    """Whether a process has a file of this name open, even a removed one. Raises OSError."""
    if sys.platform == "win32":
        return False  # Asked only about a file that is gone, and an open one cannot be removed.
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
    """The same, among the processes that this user may look into. Raises OSError."""
    for pid in _process_ids() if sys.platform == "linux" else ():
        with contextlib.suppress(PermissionError, FileNotFoundError, ProcessLookupError):
            if has_open(int(pid), name):
                return True
    return False


# Commands that have the work done by a process that is not their descendant.
_LAUNCHERS = re.compile(
    r"(docker|podman)(-compose|-remote)?|nerdctl|ctr|crictl|finch|container|lxc|lxc-attach|incus"
    r"|ssh|autossh|sshpass|plink|mosh|tsh|kubectl|oc|k3s|microk8s|minikube|wsl|lima|limactl|colima"
    r"|orb|multipass|vagrant|devcontainer|distrobox(-enter|-host-exec)?|toolbox|flatpak-spawn"
    r"|systemd-run|run0|machinectl|gcloud|aws|az|fly|flyctl|adb|socat|nc|ncat|netcat"
)
_BRIDGES = re.compile(r"(mcp-remote|mcp-proxy|supergateway)(@.*)?")  # Often behind npx or uvx.
# Commands that run another one, which stands somewhere among their arguments.
_WRAPPERS = re.compile(
    r"sudo|doas|su|runuser|sg|gosu|pkexec|setpriv|env|nice|ionice|nohup|setsid|stdbuf|time|timeout"
    r"|flock|xargs|arch|caffeinate|direnv|busybox|(a|ba|da|k|z|c|tc|fi)?sh|cmd|powershell|pwsh"
)


def launches_elsewhere(argv: Sequence[str]) -> bool:
    """Whether a command only starts or reaches a server that can outlive it."""
    names = [_program_name(argument) for argument in argv]
    # As in `op run -- docker run`, what follows `--` is often a command of its own.
    for start in [0, *(at + 1 for at, argument in enumerate(argv) if argument == "--")]:
        programs = names[start : start + 1]
        if any(map(_WRAPPERS.fullmatch, programs)):
            words = re.split(r"""[\s;&|()<>`'"=]+""", " ".join(argv[start:]))
            programs = [_program_name(word) for word in words]
            names += programs
        if any(map(_LAUNCHERS.fullmatch, programs)):
            return True
    return any(map(_BRIDGES.fullmatch, names))


def _program_name(word: str) -> str:
    return re.sub(r"(?s)^.*[/\\]|\.(exe|cmd|bat)$", "", word.lower())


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
        self.mark = REMOTE
        if group and not launches_elsewhere(argv):
            with contextlib.suppress(OSError):
                self.mark = f"{_process_space()}/{group}"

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
    if sys.platform == "win32":
        return "windows"
    container = f":{Path('/proc/self/ns/pid').stat().st_ino}" if sys.platform == "linux" else ""
    try:  # Two machines can have one name, and outside containers they have the same inode too.
        machine = f"@{zlib.crc32(MACHINE_ID.read_bytes()):08x}"
    except FileNotFoundError:
        machine = ""
    return f"{os.uname().nodename}{container}{machine}".replace(" ", "_")
