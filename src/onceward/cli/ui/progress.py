"""Shows a call's progress on stderr."""

import math
import os
import sys
import time

from rich.cells import set_cell_size

from onceward.cli.ui import output, wording
from onceward.core.text import one_line
from onceward.protocol.rawjson import Fields, plain, string


class Progress:
    """On a terminal, one line that is redrawn. Elsewhere, a line for each piece of news."""

    def __init__(self) -> None:
        self._redraws = bool(sys.stderr) and sys.stderr.isatty() and os.getenv("TERM") != "dumb"
        self._message: str | None = None
        self._shown_at = -math.inf

    def show(self, params: Fields) -> None:
        message = wording.with_short_ids(one_line(string(params.get("message")) or "", 200))
        line = ": ".join(filter(None, (_count(params), message))) or "Started"
        if self._redraws:
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            self._redraw(set_cell_size(line, width - 1))
        elif message != self._message or time.monotonic() > self._shown_at + 1:
            output.remark(line)
            self._shown_at = time.monotonic()
        self._message = message

    def clear(self) -> None:
        if self._redraws and self._message is not None:
            self._redraw("")

    def _redraw(self, line: str) -> None:
        print(f"\r\x1b[K{line}\r", end="", file=sys.stderr, flush=True)


def _count(params: Fields) -> str:
    done, total = plain(params.get("progress")), plain(params.get("total"))
    if type(done) not in (int, float):
        return ""
    if type(total) in (int, float):
        return f"{round(done, 2)} of {round(total, 2)}"
    return str(round(done, 2) or "")  # A call that only waits reports next to nothing.
