"""Sends the log to stderr, without letting it harm a terminal or hold up the gateway."""

import atexit
import contextlib
import json
import logging
import os
import queue
import threading
import time

from onceward.core.text import printable, timestamp
from onceward.engine import Engine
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
        text = f"{self.format(record)}\n"
        if self._dropped:
            notice = f"stderr was not read in time; lines dropped: {self._dropped}"
            warning = logging.LogRecord(__name__, logging.WARNING, "", 0, notice, None, None)
            text = f"{self.format(warning)}\n{text}"
        try:
            self._lines.put_nowait(text.encode())
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def _write_all(self) -> None:
        """Writes all queued lines at once, since a busy event loop seldom lets this thread run."""
        while True:
            lines = [self._lines.get() for _ in range(self._lines.qsize() or 1)]
            unwritten = b"".join(filter(None, lines))
            with contextlib.suppress(OSError):
                while unwritten:
                    unwritten = unwritten[os.write(2, unwritten) :]
            if None in lines:
                return

    def _finish(self) -> None:
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(None)
            self._writer.join(0.5)


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = printable(super().format(record))
        if record.name != trace.log.name:
            return f"onceward: {text}"
        clock = time.strftime("%H:%M:%S", time.localtime(record.created))
        return f"onceward: {clock}.{int(record.msecs):03} {text}"


class _Json(logging.Formatter):
    """Such a log is shipped elsewhere, so what looks like a secret in its free text is masked."""

    def format(self, record: logging.LogRecord) -> str:
        line = {"time": timestamp(record.created), "level": record.levelname.lower()}
        if fields := getattr(record, "fields", None):
            line |= {"event": record.msg, **fields}
        else:
            line |= {"event": "message", "message": trace.masker.text(super().format(record))}
        return json.dumps(line, separators=(",", ":"))  # All in ASCII, and so safe in a terminal.


def log_to_stderr(level: int = logging.INFO, *, as_json: bool = False) -> None:
    if not (root := logging.getLogger()).handlers:
        root.addHandler(handler := _Stderr())
        handler.setFormatter(_Json() if as_json else _Text())
    logging.getLogger("onceward").setLevel(level)


def log_requests(engine: Engine) -> None:
    from onceward.telemetry import request_log

    trace.masker.learn(engine.settings)
    request_log.log.setLevel(logging.INFO)
    engine.observers.append(request_log.CallLog())
