"""Names the steady clock, which starts anew with each boot."""

import contextlib
import functools
import zlib
from pathlib import Path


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
