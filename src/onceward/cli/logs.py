"""Sends the log to stderr, without letting it harm a terminal or hold up the gateway."""

import atexit
import contextlib
import logging
import os
import queue
import threading
import time

from onceward.config import Settings
from onceward.core.text import printable
from onceward.upstream import trace


class _Stderr(logging.Handler):
    """A client may never read our stderr. Lines are then dropped, and calls go on."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[bytes | None] = queue.Queue(1000)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write_all, name="log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        text = f"onceward: {printable(self.format(record))}\n"
        if self._dropped:
            text = f"onceward: stderr was not read in time; lines dropped: {self._dropped}\n{text}"
        try:
            self._lines.put_nowait(text.encode())
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if record.name != trace.log.name:
            return text
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        return f"{clock}.{int(record.msecs):03} {text}"

    def _write_all(self) -> None:
        while (line := self._lines.get()) is not None:
            with contextlib.suppress(OSError):
                os.write(2, line)

    def _finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
            self._writer.join(0.5)


def log_to_stderr(level: int = logging.INFO) -> None:
    if not logging.getLogger().handlers:
        logging.basicConfig(format="%(message)s", handlers=[_Stderr()])
    logging.getLogger("onceward").setLevel(level)


def start_tracing(settings: Settings) -> None:
    """Does `--trace`. Call it beside `log_to_stderr`, before any server or listener starts.

    The settings say what to mask, and a later call adds to that. An HTTP listener is traced only
    if its application has passed through `front.http.tracing.traced`.
    """
    trace.switch_on(settings)
