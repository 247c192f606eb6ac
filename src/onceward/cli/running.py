"""Runs a command, and turns whatever goes wrong into one line and an exit status."""

from typing import cast

import typer

from onceward.cli import output
from onceward.cli.commands import app
from onceward.cli.exits import Exit, Failure
from onceward.config import ConfigError
from onceward.engine.decisions import Refused
from onceward.ledger import LedgerError

# Typer does not export this class, and its home differs between releases.
_USAGE_ERROR = typer.BadParameter.__mro__[1]


def main() -> int:
    try:
        return int(app(prog_name="onceward", standalone_mode=False) or Exit.OK)
    except output.ReaderLeft:
        return Exit.OK
    except Exception as fault:
        failure = _as_failure(fault)
        output.remark(str(failure))
        return failure.status


def _as_failure(fault: Exception) -> Failure:
    if isinstance(fault, Failure):
        return fault
    if isinstance(fault, ConfigError):
        return Failure(str(fault), Exit.USAGE)
    if isinstance(fault, LedgerError | Refused):
        return Failure(str(fault))
    if isinstance(fault, OSError):
        return Failure(str(fault) or repr(fault))
    if isinstance(fault, _USAGE_ERROR):
        usage = cast(typer.BadParameter, fault)
        command = usage.ctx.command_path if usage.ctx else "onceward"
        return Failure(f"{usage.format_message().rstrip('.')} (see {command} --help)", Exit.USAGE)
    return Failure(f"Internal error: {fault!r}")
