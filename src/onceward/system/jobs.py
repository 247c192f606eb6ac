"""Job objects, by which Windows keeps a process and all its descendants together."""

import ctypes
import sys
from ctypes import wintypes
from typing import Any

assert sys.platform == "win32"

_ACCOUNTING, _EXTENDED_LIMITS = 1, 9  # Classes of information about a job.
_KILL_ON_CLOSE = 0x2000
_MAY_QUERY = 0x4
_MAY_ASSIGN_AND_RESUME = 0x1 | 0x100 | 0x800


class _Accounting(ctypes.Structure):
    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", wintypes.DWORD),
        ("total", wintypes.DWORD),
        ("active", wintypes.DWORD),
        ("terminated", wintypes.DWORD),
    )


class _Limits(ctypes.Structure):
    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("processes", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenJobObjectW.restype = wintypes.HANDLE
_kernel.OpenProcess.restype = wintypes.HANDLE


def _checked(result: Any) -> Any:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _full_name(name: str) -> str:
    return f"Global\\onceward-{name}"  # Otherwise a node in another logon session would miss it.


class Job:
    """Every method raises OSError if Windows refuses."""

    def __init__(self, handle: int) -> None:
        self._handle = wintypes.HANDLE(handle)

    @classmethod
    def create(cls, name: str) -> "Job":
        """No member can leave it, and all are killed when its last handle closes."""
        job = cls(_checked(_kernel.CreateJobObjectW(None, _full_name(name))))
        limits = _Limits(flags=_KILL_ON_CLOSE)
        information = _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(job._handle, *information))
        return job

    @classmethod
    def find(cls, name: str) -> "Job":
        """Raises FileNotFoundError once its last handle has closed."""
        return cls(_checked(_kernel.OpenJobObjectW(_MAY_QUERY, False, _full_name(name))))

    def adopt(self, pid: int) -> None:
        """Takes in a process that was created suspended, and lets it run."""
        process = wintypes.HANDLE(_checked(_kernel.OpenProcess(_MAY_ASSIGN_AND_RESUME, False, pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, process))
            if status := ctypes.windll.ntdll.NtResumeProcess(process):
                raise ctypes.WinError(ctypes.windll.ntdll.RtlNtStatusToDosError(status))
        finally:
            _kernel.CloseHandle(process)

    def is_empty(self) -> bool:
        counts = _Accounting()
        information = _ACCOUNTING, ctypes.byref(counts), ctypes.sizeof(counts)
        _checked(_kernel.QueryInformationJobObject(self._handle, *information, None))
        return not counts.active

    def kill(self) -> None:
        _checked(_kernel.TerminateJobObject(self._handle, 1))

    def close(self) -> None:
        _kernel.CloseHandle(self._handle)
