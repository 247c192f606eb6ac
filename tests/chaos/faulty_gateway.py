"""`onceward` with one fault put in, which a run must catch.

ONCEWARD="python faulty_gateway.py FAULT" python -m chaos ...

Its nodes share what they know through files in their working folder, so no restart cures them.
"""

import asyncio
import itertools
import sys
from pathlib import Path

from onceward.cli import main
from onceward.core import repeats
from onceward.core.operation import Code
from onceward.engine.engine import Engine
from onceward.ledger import Ledger
from onceward.ledger.database import Unstored
from onceward.ledger.operations import admission


def hangs_after_unknown():
    """Says OUTCOME_UNKNOWN of a key once, and never answers for that key again."""
    sound = Engine.submit

    def submit(engine, call, waiter, on_outcome, ticket=None):
        def note(outcome):
            if call.key and getattr(outcome, "code", None) is Code.OUTCOME_UNKNOWN:
                mark.touch()
            on_outcome(outcome)

        if not (mark := Path(f"{call.key}.unknown")).exists():
            sound(engine, call, waiter, note, ticket)
        elif ticket:  # Only this key hangs, not the session's later calls.
            ticket.pass_through()

    Engine.submit = submit


def loses_its_ledger():
    """After some calls, refuses every new write with LEDGER_UNAVAILABLE."""
    sound, calls, mark = Ledger.commit, itertools.count(), Path("ledger.lost")

    def commit(ledger, change, *arguments, **options):
        is_write = change is admission.admit and arguments[0].operation.is_write
        if is_write and next(calls) == 50:
            mark.touch()
        if not (is_write and mark.exists()):
            return sound(ledger, change, *arguments, **options)
        refusal = asyncio.get_running_loop().create_future()
        refusal.set_exception(Unstored("The ledger is gone for good"))
        return refusal

    Ledger.commit = commit


def has_no_guard():
    """Takes every call without a key for a new one."""
    repeats.judge_without_key = lambda call, *_, **__: (repeats.Verdict.RUN, call)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    sys.exit(main())
