"""A small program that stands between the server and one command, and can end its tree.

    python keeper.py ORDERS REPORTS [LOCK]

The arguments are descriptors. The job arrives on ORDERS, and the end of that pipe means "stop".
The system closes it however the server ends, so not even `kill -9` leaves a command running.
REPORTS gets the command's process id, and then its exit code if it ended by itself. LOCK is the
receipt, which thus stays locked until the tree is gone.

It starts once for each command, so it imports little, and nothing of Onceward.
"""

import marshal
import os
import select
import signal
import sys
import time

_PR_SET_CHILD_SUBREAPER = 36
_GRACE = 1.0
_GIVE_UP = 5.0  # A process of another user, or one stuck in the kernel, cannot be ended.
OPTIONS_DESCRIPTOR = 3


def main(orders: int, reports: int, *locks: int) -> None:
    for descriptor in (orders, reports, *locks):
        os.set_inheritable(descriptor, False)
    with open(orders, "rb", closefd=False) as pipe:
        job, psutil_folder = marshal.load(pipe)
    sys.path.append(psutil_folder)
    _adopt_orphans()
    signals = _signals_as_pipe()
    try:
        leader = _spawn(*job)
    except OSError as fault:
        os.write(2, os.fsencode(f"{fault.filename}: {fault.strerror}\n"))
        os.write(reports, b"0 %d " % (127 if isinstance(fault, FileNotFoundError) else 126))
        return
    exit_code = None
    try:
        os.write(reports, b"%d " % leader)
        exit_code = _wait(leader, orders, signals)
    finally:
        if exit_code is None:
            try:
                _end_tree(leader)
            except BaseException:  # Its processes could not be listed, but its group can be ended.
                os.killpg(leader, signal.SIGKILL)
                raise
    if exit_code is not None:
        os.write(reports, b"%d " % exit_code)


def _adopt_orphans() -> None:
    """A daemon that leaves its parent and its session then still counts as our descendant."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)


def _signals_as_pipe() -> int:
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    return reading


def _spawn(program: str, argv: list[str], env: dict[str, str], cwd: str, options: bytes) -> int:
    os.chdir(cwd)
    reading, writing = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, reading, OPTIONS_DESCRIPTOR)] if options else []
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    leader = os.posix_spawn(
        program, argv, env, file_actions=actions, setpgroup=0, setsigdef=ignored_by_python
    )
    os.close(reading)
    try:
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(options)
    except BrokenPipeError:
        pass  # It ended without reading them, and its own words and exit code will say why.
    return leader


def _wait(leader: int, orders: int, signals: int) -> int | None:
    """The leader's exit code, or None if we were told to stop first."""
    poll = select.poll()
    poll.register(orders, select.POLLIN)
    poll.register(signals, select.POLLIN)
    while True:
        ready = dict(poll.poll())
        if (code := _reap().get(leader)) is not None:
            return code if code >= 0 else 128 - code
        if orders in ready or set(os.read(signals, 4096)) != {signal.SIGCHLD}:
            return None


def _reap() -> dict[int, int]:
    codes = {}
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        pass
    return codes


def _end_tree(leader: int) -> None:
    """Asks each process once, and kills what is left after the grace."""
    from contextlib import suppress

    import psutil

    def send(number: int) -> None:
        # The group as one, so that no member can fork its way past the signal.
        with suppress(OSError):
            os.killpg(leader, number)
        for process in tree:
            with suppress(OSError, psutil.Error):
                if os.getpgid(process.pid) != leader:
                    process.send_signal(number)

    keeper, began = psutil.Process(), time.monotonic()
    tree = set(keeper.children(recursive=True))
    send(signal.SIGTERM)
    send(signal.SIGCONT)
    while tree and (waited := time.monotonic() - began) < _GIVE_UP:
        if waited > _GRACE:
            send(signal.SIGKILL)
        time.sleep(0.01)
        _reap()
        tree = {old for old in tree if old.is_running()} | set(keeper.children(recursive=True))
    send(signal.SIGKILL)


if __name__ == "__main__":
    try:  # noqa: SIM105
        main(*map(int, sys.argv[1:]))
    except (EOFError, BrokenPipeError):
        pass  # The server has gone.
