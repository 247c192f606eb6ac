"""Ends a gateway that ran out of memory where no single message could be refused."""

import asyncio
import contextlib
import os
import select
import threading
from typing import Any, NoReturn

_LAST_WORDS = (
    b"onceward: Out of memory, so the gateway exits. Its ledger is intact."
    b" Give it more memory, or lower max_message\n"
)


def exit_when_out_of_memory() -> None:
    """Otherwise it would live on without the thread or task that failed, and answer nobody."""
    report_thread = threading.excepthook

    def on_thread_fault(failure: threading.ExceptHookArgs) -> None:
        if isinstance(failure.exc_value, MemoryError):
            _exit()
        report_thread(failure)

    def on_loop_fault(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if isinstance(context.get("exception"), MemoryError):
            _exit()
        loop.default_exception_handler(context)

    threading.excepthook = on_thread_fault
    asyncio.get_running_loop().set_exception_handler(on_loop_fault)


def _exit() -> NoReturn:
    """An orderly stop needs memory too, and the ledger is made to survive a crash."""
    with contextlib.suppress(OSError):
        if select.select([], [2], [], 1)[1]:  # A full pipe must not keep the process alive.
            os.write(2, _LAST_WORDS)
    os._exit(1)
