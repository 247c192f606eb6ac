"""What the commands that call tools share: a node, its signals, and its errors."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from onceward import config
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.ui import wording
from onceward.config.loading import load_servers
from onceward.core.operation import Code
from onceward.library.client import LocalClient, open_client
from onceward.library.errors import OncewardError, UsageError


def connected(
    file: Path | None, location: str | None, role: str
) -> AbstractAsyncContextManager[LocalClient]:
    settings = load_servers(file)
    log_to_stderr(logging.WARNING)
    return open_client(settings, config.ledger_location(location), role)


@contextlib.contextmanager
def handling_signals(handle: Callable[[int], object], *, once: bool = False) -> Iterator[None]:
    """Calls `handle` on the event loop for Ctrl-C and SIGTERM.

    After the block, or with `once` after the first signal, another ends the process at once. The
    ledger is built to survive that.
    """
    loop, numbers = asyncio.get_running_loop(), (signal.SIGINT, signal.SIGTERM)

    def restore() -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)

    def on_signal(number: int, _frame: object) -> None:
        if once:
            restore()
        loop.call_soon_threadsafe(handle, number)

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield
    finally:
        restore()


def as_failure(fault: OncewardError) -> Failure:
    said = str(fault)
    if fault.code == Code.OUTCOME_UNKNOWN and fault.operation:
        what = said.removesuffix(f" Operation {fault.operation}.")
        return Failure(f"{what} {wording.how_to_resolve(fault.operation)}", Exit.NEEDS_DECISION)
    if fault.code == Code.RESOURCE_IN_DOUBT:
        return Failure(said, Exit.NEEDS_DECISION)
    is_usage = isinstance(fault, UsageError) and fault.code != Code.KEY_REUSED
    return Failure(said, Exit.USAGE if is_usage else Exit.FAILURE)
