"""Starts the library's node for a command."""

import logging
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from onceward import config
from onceward.cli import wording
from onceward.cli.exits import Exit, Failure
from onceward.cli.logs import log_to_stderr
from onceward.cli.serving import load_servers
from onceward.core.operation import Code
from onceward.library.errors import OncewardError, UsageError
from onceward.library.node import Node, open_node


def connected(
    file: Path | None, location: str | None, role: str
) -> AbstractAsyncContextManager[Node]:
    settings = load_servers(file)
    log_to_stderr(logging.WARNING)
    return open_node(settings, config.ledger_location(location), role)


def as_failure(fault: OncewardError) -> Failure:
    said = str(fault)
    if fault.code == Code.OUTCOME_UNKNOWN and fault.operation:
        what = said.removesuffix(f" Operation {fault.operation}.")
        return Failure(f"{what} {wording.how_to_resolve(fault.operation)}", Exit.NEEDS_DECISION)
    if fault.code == Code.RESOURCE_IN_DOUBT:
        return Failure(said, Exit.NEEDS_DECISION)
    is_usage = isinstance(fault, UsageError) and fault.code != Code.KEY_REUSED
    return Failure(said, Exit.USAGE if is_usage else Exit.FAILURE)
