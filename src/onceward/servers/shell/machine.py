"""The machine's load, as the `system://` resources give it."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from onceward.servers.shell.shapes import printable

_SAMPLE_SECONDS = 0.1
_PROCESSES = 200


def cpu() -> dict[str, Any]:
    cores = psutil.cpu_percent(_SAMPLE_SECONDS, percpu=True)
    return {
        "percent": round(sum(cores) / len(cores), 1),
        "cores": cores,
        "load_average": [round(load, 2) for load in os.getloadavg()],
    }


def memory() -> dict[str, Any]:
    main, swap = psutil.virtual_memory(), psutil.swap_memory()
    return {
        "total": main.total,
        "available": main.available,
        "swap_total": swap.total,
        "swap_used": swap.used,
    }


def disk(folder: Path) -> dict[str, Any]:
    return shutil.disk_usage(folder)._asdict()


def processes() -> dict[str, Any]:
    """Command lines are left out, since they may hold secrets."""
    found: list[dict[str, Any]] = []
    for pid in psutil.pids():
        with suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
            times = process.cpu_times()
            found.append(
                {
                    "pid": pid,
                    "parent": process.ppid(),
                    "name": printable(process.name()),
                    "status": process.status(),
                    "memory": process.memory_info().rss,
                    "cpu_seconds": round(times.user + times.system, 2),
                }
            )
    found.sort(key=lambda process: -process["memory"])
    return {"total": len(found), "processes": found[:_PROCESSES]}
