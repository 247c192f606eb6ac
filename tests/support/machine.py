"""Faults of the machine, for a rig: a wall clock that steps, and a cap on a resource."""

from pathlib import Path

import pytest

REAL_CLOCK = 'env = { LD_PRELOAD = "" }\n'  # For a server's table, to spare it the fake clock.


def _needs_linux():
    if not Path("/proc/self/status").exists():
        pytest.skip("needs Linux")


def mebibytes(pid, field="VmRSS"):
    _needs_linux()
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    (kibibytes,) = (line.split()[1] for line in lines if line.startswith(f"{field}:"))
    return int(kibibytes) // 1024


def cap(pid, limit, value):
    """`limit` names one of a running process's limits, such as "NOFILE" or "DATA"."""
    _needs_linux()
    import resource

    which = getattr(resource, f"RLIMIT_{limit}")
    resource.prlimit(pid, which, (value, resource.prlimit(pid, which)[1]))


class WallClock:
    """The wall clock of every process that the rig starts from now on."""

    def __init__(self, rig):
        library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
        if library is None:
            pytest.skip("libfaketime is missing")
        self._file = rig.home / "clock"
        self.set_off_by(0)
        rig.env |= {
            "LD_PRELOAD": str(library),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",
        }

    def set_off_by(self, seconds):
        draft = self._file.with_suffix(".draft")
        draft.write_text(f"{seconds:+}\n")
        draft.replace(self._file)
