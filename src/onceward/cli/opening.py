"""Opens the ledger for a command that needs no configuration."""

import contextlib
import getpass
import os
import sys
from collections.abc import AsyncIterator

from onceward import config
from onceward.cli.ui.output import remark
from onceward.config.locations import is_ledger_named
from onceward.core.text import one_line
from onceward.ledger import Ledger, LedgerError, nodes, open_ledger


@contextlib.asynccontextmanager
async def ledger_at(location: str | None) -> AsyncIterator[Ledger]:
    """The ledger, after any takeover that is due, so that no dead node's call looks alive.

    Only the default one is made if it is missing. Any other name may have been mistyped.
    """
    place = config.ledger_location(location)
    opening = open_ledger(place, may_create=not is_ledger_named(location))
    async with contextlib.aclosing(await opening) as ledger:
        try:
            await nodes.reap(ledger)
        except LedgerError as fault:  # A ledger that cannot be written may still be read.
            remark(f"{fault}. A dead node's calls may still be shown as running")
        yield ledger


async def require_ledger(location: str | None) -> None:
    """Fails if a named ledger is missing. For commands that only resume stored work."""
    async with ledger_at(location):
        pass


def actor() -> str:
    """The name that the history records for a decision made on the command line."""
    try:
        user, person = getpass.getuser(), os.environ.get("SUDO_USER")
        return one_line(f"{person} (as {user})" if person not in (None, "", user) else user)
    except (KeyError, OSError):  # A container may run as a user who has no name.
        return "the local user" if sys.platform == "win32" else f"uid {os.getuid()}"
