"""Sends the log to stderr, without letting it harm a terminal or hold up the gateway."""

import atexit
import contextlib
import logging
import os
import queue
import threading

from onceward.core.text import printable


class _Stderr(logging.Handler):
    """A client may never read our stderr. Lines are then dropped, and calls go on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | None] = queue.Queue(1000)
        self._writer = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(f"onceward: {printable(self.format(record))}\n".encode())

    def _write_all(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(2, line)

    def _finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
            self._writer.join(0.5)


def log_to_stderr(level: int = logging.INFO) -> None:
    logging.basicConfig(format="%(message)s", handlers=[_Stderr()])
    logging.getLogger("onceward").setLevel(level)
