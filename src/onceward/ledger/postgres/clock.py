"""The database's clock, which replicas share however their own are set."""

import time

READING = """extract(epoch FROM pg_postmaster_start_time())::float8,
             extract(epoch FROM clock_timestamp() - pg_postmaster_start_time())::float8"""


class Clock:
    """Every write sets it. In between it runs on this machine's monotonic clock."""

    def set(self, started_at: float, uptime: float) -> None:
        self._name, self._offset = f"{started_at:.3f}", uptime - time.monotonic()

    def read(self) -> tuple[str, float]:
        return self._name, time.monotonic() + self._offset
