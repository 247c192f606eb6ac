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
from onceward.engine.admission import Admissions
from onceward.engine.engine import Engine
from onceward.ledger.database import Unstored


def hangs_after_unknown():
    """Says OUTCOME_UNKNOWN of a key once, and never answers for that key again."""
    sound = Engine.call

    async def call(engine, call, waiter, ticket=None):
        mark = Path(f"{call.key}.unknown")
        if mark.exists():
            if ticket:  # Only this key hangs, not the session's later calls.
                ticket.pass_through()
            await asyncio.Event().wait()
        outcome = await sound(engine, call, waiter, ticket)
        if call.key and outcome and outcome.code is Code.OUTCOME_UNKNOWN:
            mark.touch()
        return outcome

    Engine.call = call


def loses_its_ledger():
    """After some calls, refuses every new write with LEDGER_UNAVAILABLE."""
    sound, calls, mark = Admissions._submit, itertools.count(), Path("ledger.lost")

    def submit(admissions, request, **options):
        if next(calls) == 50:
            mark.touch()
        if not (request.operation.is_write and mark.exists()):
            return sound(admissions, request, **options)
        refusal = asyncio.get_running_loop().create_future()
        refusal.set_exception(Unstored("The ledger is gone for good"))
        return refusal

    Admissions._submit = submit


def has_no_guard():
    """Takes every call without a key for a new one."""
    repeats.judge_without_key = lambda call, *_, **__: (repeats.Verdict.RUN, call)


if __name__ == "__main__":
    globals()[sys.argv.pop(1)]()
    sys.exit(main())
