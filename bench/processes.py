"""What /proc says about processes."""

import os
from pathlib import Path


def _read(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def _stat(pid):
    """The fields after the program's name, which may hold spaces."""
    return _read(pid, "stat").rpartition(")")[2].split()


def arguments(pid):
    """Empty once the process has ended."""
    return _read(pid, "cmdline").split("\0")[:-1]


def tree(root):
    pids = [int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit()]
    parents = {pid: int(stat[1]) for pid in pids if (stat := _stat(pid))}
    found = [root]
    for member in found:
        found += [pid for pid, parent in parents.items() if parent == member]
    return found


def megabytes(pids, field):
    lines = (line for pid in pids for line in _read(pid, "status").splitlines())
    return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def cpu_seconds(pids, with_ended=False):
    """`with_ended` adds the time of their children that have ended."""
    fields = slice(11, 15 if with_ended else 13)
    ticks = sum(int(field) for pid in pids for field in _stat(pid)[fields])
    return ticks / os.sysconf("SC_CLK_TCK")
