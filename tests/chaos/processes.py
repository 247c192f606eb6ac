"""The processes below this one. Orphans become its children, so none can slip out of sight."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path
from typing import NamedTuple

LIBC = ctypes.CDLL(None, use_errno=True)
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


class Process(NamedTuple):
    pid: int
    parent: int
    group: int
    name: str


def adopt_orphans():
    if LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def die_with_parent():
    """For a gateway, so that a run that is itself killed leaves none."""
    LIBC.prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def reap():
    """Yields the id and exit status of each child that has ended."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def children(parent):
    return [process for process in _living() if process.parent == parent]


def kill_all():
    """Ends every descendant: each becomes our child once its parent is gone."""
    while left := children(os.getpid()):
        for process in left:
            os.kill(process.pid, signal.SIGKILL)
            os.waitpid(process.pid, 0)


def _living():
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            with contextlib.suppress(OSError):
                head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
                state, parent, group = tail.split()[:3]
                if state != "Z":
                    yield Process(int(folder.name), int(parent), int(group), head.partition("(")[2])
